"""Scores a server's answers to GSM8K."""

import math
from collections import Counter
from collections.abc import Sequence

from longstride.bench import gsm8k
from longstride.bench.client import Client, Exchange, Json
from longstride.bench.traffic import progress, send
from longstride.errors import LongstrideError


def score(
    client: Client, prompts: Sequence[Json], problems: Sequence[gsm8k.Problem], fields: Json, concurrency: int
) -> Json:
    """The report of one run. A failed request is neither right nor wrong."""
    bodies = [prompt | fields for prompt in prompts]
    with progress() as bar:
        task = bar.add_task("Asking", total=len(bodies))
        # The first goes alone: it shows whether any can succeed, and leaves the shots in the server's cache.
        exchanges = send(client, bodies[:1], [0], 1, lambda: bar.advance(task))
        if exchanges[0].error:
            raise LongstrideError(f"the first request failed, so nothing was scored: {exchanges[0].error}")
        exchanges += send(client, bodies[1:], [0] * len(bodies[1:]), concurrency, lambda: bar.advance(task))
    answers = [_marked(exchange, problem) for exchange, problem in zip(exchanges, problems, strict=True)]
    scored = [answer for answer in answers if not answer["error"]]
    correct = sum(answer["correct"] for answer in scored)
    accuracy = correct / len(scored)
    return {
        "base_url": client.url,
        "request": fields,
        "accuracy": accuracy,
        "standard_error": math.sqrt(accuracy * (1 - accuracy) / len(scored)),
        "scored": len(scored),
        "correct": correct,
        "without_number": sum(answer["given"] is None for answer in scored),
        "cut_off": sum(answer["finish_reason"] == "length" for answer in scored),
        "failed": len(answers) - len(scored),
        "failures": dict(Counter(answer["error"] for answer in answers if answer["error"]).most_common()),
        "duration": max(exchange.ended for exchange in exchanges) - exchanges[0].sent,
        "answers": answers,
    }


def as_text(report: Json) -> str:
    rows = {
        "Accuracy": f"{report['accuracy']:.3f} +- {report['standard_error']:.3f}",
        "Right": f"{report['correct']} of {report['scored']}",
        "Without a number": report["without_number"],
        "Cut off by --max-tokens": report["cut_off"],
        "Failed requests, not scored": report["failed"],
        "Seconds": f"{report['duration']:.1f}",
    }
    lines = [f"{name:<29}{value}" for name, value in rows.items()]
    return "\n".join([*lines, *(f"{count} failed: {cause}" for cause, count in report["failures"].items())])


def _marked(exchange: Exchange, problem: gsm8k.Problem) -> Json:
    given = None if exchange.error else gsm8k.final_number(exchange.text[exchange.reasoning_end :])
    return {
        "question": problem.question,
        "text": exchange.text,
        "expected": str(problem.number),
        "given": None if given is None else str(given),
        "correct": None if exchange.error else given == problem.number,
        "finish_reason": exchange.finish_reason,
        "error": exchange.error,
    }
