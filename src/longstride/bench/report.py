"""Computes a load test's throughput and latencies, as JSON and as text."""

import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from longstride.bench.client import Json, RequestResult

_TOTAL_LABELS = {
    "completed": "Completed requests",
    "failed": "Failed requests",
    "duration": "Seconds",
    "total_input_tokens": "Input tokens",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Requests/s",
    "input_throughput": "Input tokens/s",
    "output_throughput": "Output tokens/s",
}
_LATENCY_LABELS = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2e_latency": "End-to-end latency",
}
_STATISTICS = ("mean", "median", "p90", "p99")
_LABEL_WIDTH = 22
_CELL_WIDTH = 12


def summarize(results: Sequence[RequestResult]) -> Json:
    """Returns the figures of a run. A failed request adds to the duration and to no other figure."""
    completed = [result for result in results if not result.error]
    start_time = min(result.start_time for result in results)
    end_time = max(result.end_time for result in results)
    duration = end_time - start_time
    num_input_tokens = sum(result.num_prompt_tokens or 0 for result in completed)
    num_output_tokens = sum(result.num_output_tokens for result in completed)

    report: Json = {
        "completed": len(completed),
        "failed": len(results) - len(completed),
        "failures": count_failures(results),
        "duration": duration,
        "total_input_tokens": num_input_tokens,
        "total_output_tokens": num_output_tokens,
        "request_throughput": len(completed) / duration,
        "input_throughput": num_input_tokens / duration,
        "output_throughput": num_output_tokens / duration,
    }
    for latency, seconds in _latency_samples(completed).items():
        for statistic, milliseconds in _statistics_in_ms(seconds).items():
            report[f"{statistic}_{latency}_ms"] = milliseconds

    report["answers"] = [_completion_entry(result) for result in results]
    return report


def count_failures(results: Sequence[RequestResult]) -> dict[str, int]:
    """Returns how many requests failed with each error, the commonest first."""
    counts = Counter(result.error for result in results if result.error)
    return dict(counts.most_common())


def summarize_acceptance(states_before: Sequence[Json], states_after: Sequence[Json]) -> Json:
    """Returns the accept length, from a server's internal states on either side of a run, if it speculates.

    Longstride reports running totals, which give the figure for this run. SGLang reports only a mean over its life.
    """

    def increase(key: str) -> float:
        return sum(_numbers(states_after, key)) - sum(_numbers(states_before, key))

    if _numbers(states_before, "spec_rounds"):
        num_rounds = increase("spec_rounds")
        if num_rounds <= 0:
            return {}
        return {"accept_length": increase("spec_tokens") / num_rounds, "accept_length_over": "this run"}

    lifetime_means = _numbers(states_after, "avg_spec_accept_length")
    if not lifetime_means:
        return {}
    return {"accept_length": statistics.fmean(lifetime_means), "accept_length_over": "the server's life"}


def format_report(report: Json) -> str:
    """Formats a load test's report for the terminal."""
    lines = []
    for key, label in _TOTAL_LABELS.items():
        lines.append(_format_row(label, report[key]))
    if "accept_length" in report:
        row = _format_row("Accept length", report["accept_length"])
        lines.append(f"{row}  (over {report['accept_length_over']})")

    headings = [statistic.capitalize() for statistic in _STATISTICS]
    lines += ["", _format_row("Milliseconds", *headings)]
    for latency, label in _LATENCY_LABELS.items():
        values = [report[f"{statistic}_{latency}_ms"] for statistic in _STATISTICS]
        lines.append(_format_row(label, *values))

    lines += format_failures(report)
    return "\n".join(lines)


def format_failures(report: Json) -> list[str]:
    return [f"{count} failed: {error}" for error, count in report["failures"].items()]


def _latency_samples(results: Sequence[RequestResult]) -> dict[str, list[float]]:
    """Returns the seconds that were seen of each latency."""
    samples: dict[str, list[float]] = {latency: [] for latency in _LATENCY_LABELS}
    for result in results:
        samples["ttft"].append(result.first_token_time - result.start_time)
        samples["e2e_latency"].append(result.end_time - result.start_time)

        if result.num_output_tokens > 1:
            decode_seconds = result.end_time - result.first_token_time
            samples["tpot"].append(decode_seconds / (result.num_output_tokens - 1))
        for earlier, later in pairwise(result.chunk_times):
            samples["itl"].append(later - earlier)
    return samples


def _statistics_in_ms(seconds: Sequence[float]) -> dict[str, float | None]:
    milliseconds = [1e3 * value for value in seconds]
    if not milliseconds:
        return dict.fromkeys(_STATISTICS, None)
    if len(milliseconds) == 1:
        return dict.fromkeys(_STATISTICS, milliseconds[0])

    percentiles = statistics.quantiles(milliseconds, n=100, method="inclusive")  # the first is the 1st percentile
    return {
        "mean": statistics.fmean(milliseconds),
        "median": percentiles[49],
        "p90": percentiles[89],
        "p99": percentiles[98],
    }


def _completion_entry(result: RequestResult) -> Json:
    """Describes one completion. It holds no times, so that equal completions are equal in two reports."""
    return {
        "text": result.text,
        "input_tokens": result.num_prompt_tokens,
        "output_tokens": result.num_output_tokens,
        "finish_reason": result.finish_reason,
        "error": result.error,
    }


def _numbers(states: Sequence[Json], key: str) -> list[float]:
    values = [state.get(key) for state in states]
    return [value for value in values if isinstance(value, int | float)]


def _format_row(label: str, *values: str | float | None) -> str:
    cells = [_format_value(value).rjust(_CELL_WIDTH) for value in values]
    return label.ljust(_LABEL_WIDTH) + "".join(cells)


def _format_value(value: str | float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.2f}"
