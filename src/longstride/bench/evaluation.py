"""Runs `eval gsm8k`: sends the problems to a server, and scores its completions."""

import math
from collections.abc import Sequence
from functools import partial

from longstride.bench import gsm8k
from longstride.bench.client import Json, OpenAIClient, RequestResult
from longstride.bench.report import count_failures, format_failures
from longstride.bench.sender import new_progress_bar, send_requests
from longstride.errors import LongstrideError

_LABEL_WIDTH = 29


def run_evaluation(
    client: OpenAIClient,
    prompts: Sequence[Json],
    problems: Sequence[gsm8k.Problem],
    common_fields: Json,
    max_concurrency: int,
) -> Json:
    """Runs an evaluation, and returns its report. A failed request is neither right nor wrong."""
    bodies = [prompt | common_fields for prompt in prompts]
    results = _send_all(client, bodies, max_concurrency)
    end_time = max(result.end_time for result in results)

    entries = [_grade(result, problem) for result, problem in zip(results, problems, strict=True)]
    scored = [entry for entry in entries if not entry["error"]]
    num_correct = sum(entry["correct"] for entry in scored)
    accuracy = num_correct / len(scored)
    variance = accuracy * (1 - accuracy)

    return {
        "base_url": client.url,
        "request": common_fields,
        "accuracy": accuracy,
        "standard_error": math.sqrt(variance / len(scored)),
        "scored": len(scored),
        "correct": num_correct,
        "without_number": sum(entry["given"] is None for entry in scored),
        "cut_off": sum(entry["finish_reason"] == "length" for entry in scored),
        "failed": len(entries) - len(scored),
        "failures": count_failures(results),
        "duration": end_time - results[0].start_time,
        "answers": entries,
    }


def format_report(report: Json) -> str:
    """Formats an evaluation's report for the terminal."""
    values_by_label = {
        "Accuracy": f"{report['accuracy']:.3f} +- {report['standard_error']:.3f}",
        "Right": f"{report['correct']} of {report['scored']}",
        "Without a number": report["without_number"],
        "Cut off by --max-tokens": report["cut_off"],
        "Failed requests, not scored": report["failed"],
        "Seconds": f"{report['duration']:.1f}",
    }
    lines = [f"{label:<{_LABEL_WIDTH}}{value}" for label, value in values_by_label.items()]
    lines += format_failures(report)
    return "\n".join(lines)


def _send_all(client: OpenAIClient, bodies: Sequence[Json], max_concurrency: int) -> list[RequestResult]:
    with new_progress_bar() as progress:
        task = progress.add_task("Evaluating", total=len(bodies))
        advance = partial(progress.advance, task)

        # The first goes alone. It shows whether any can succeed, and leaves the shots in the server's prefix cache.
        [first_result] = send_requests(client, bodies[:1], max_concurrency=1, on_done=advance)
        if first_result.error:
            raise LongstrideError(f"the first request failed, so nothing was scored: {first_result.error}")

        later_results = send_requests(client, bodies[1:], max_concurrency=max_concurrency, on_done=advance)
    return [first_result, *later_results]


def _grade(result: RequestResult, problem: gsm8k.Problem) -> Json:
    """Returns the report's entry for one problem."""
    number = None
    is_correct = None
    if not result.error:
        content = result.text[result.content_start :]
        number = gsm8k.final_number(content)
        is_correct = number == problem.number

    return {
        "question": problem.question,
        "text": result.text,
        "expected": str(problem.number),
        "given": None if number is None else str(number),
        "correct": is_correct,
        "finish_reason": result.finish_reason,
        "error": result.error,
    }
