"""The figures of a load test, as JSON and as text."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence

from longstride.bench.client import Exchange, Json

_LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2e_latency": "End-to-end latency",
}
_STATISTICS = ("mean", "median", "p90", "p99")
_TOTALS = {
    "completed": "Completed requests",
    "failed": "Failed requests",
    "duration": "Seconds",
    "total_input_tokens": "Input tokens",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Requests/s",
    "input_throughput": "Input tokens/s",
    "output_throughput": "Output tokens/s",
    "accept_length": "Accept length",
}


def summarise(exchanges: Sequence[Exchange]) -> Json:
    """A failed request adds to the duration and to nothing else."""
    good = [exchange for exchange in exchanges if not exchange.error]
    duration = max(exchange.ended for exchange in exchanges) - min(exchange.sent for exchange in exchanges)
    inputs, outputs = sum(each.prompt_tokens or 0 for each in good), sum(each.tokens for each in good)
    report: Json = {
        "completed": len(good),
        "failed": len(exchanges) - len(good),
        "failures": dict(Counter(exchange.error for exchange in exchanges if exchange.error).most_common()),
        "duration": duration,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(good) / duration,
        "input_throughput": inputs / duration,
        "output_throughput": outputs / duration,
    }
    samples = {
        "ttft": [_first(each) - each.sent for each in good],
        "tpot": [(each.ended - _first(each)) / (each.tokens - 1) for each in good if each.tokens > 1],
        "itl": [later - earlier for each in good for earlier, later in itertools.pairwise(each.arrivals)],
        "e2e_latency": [each.ended - each.sent for each in good],
    }
    for name, seconds in samples.items():
        report |= {f"{kind}_{name}_ms": value for kind, value in zip(_STATISTICS, _spread(seconds), strict=True)}
    return report | {"answers": [_answer(exchange) for exchange in exchanges]}


def accept_length(before: Sequence[Json], after: Sequence[Json]) -> Json:
    """From a server's states on either side of a run. Without our counts there is only the mean over its life."""

    def growth(key: str) -> float:
        return sum(_numbers(after, key)) - sum(_numbers(before, key))

    if _numbers(before, "spec_rounds"):
        rounds = growth("spec_rounds")
        return {"accept_length": growth("spec_tokens") / rounds, "accept_length_over": "this run"} if rounds > 0 else {}
    means = _numbers(after, "avg_spec_accept_length")
    return {"accept_length": statistics.fmean(means), "accept_length_over": "the server's life"} if means else {}


def as_text(report: Json) -> str:
    notes = {"accept_length": f"  (over {report.get('accept_length_over')})"}
    lines = [f"{label:22}{_cell(report[key])}{notes.get(key, '')}" for key, label in _TOTALS.items() if key in report]
    lines += ["", f"{'Milliseconds':22}" + "".join(f"{kind.capitalize():>12}" for kind in _STATISTICS)]
    for name, label in _LATENCIES.items():
        lines.append(f"{label:22}" + "".join(_cell(report[f"{kind}_{name}_ms"]) for kind in _STATISTICS))
    lines += [f"{count} failed: {cause}" for cause, count in report["failures"].items()]
    return "\n".join(lines)


def _first(exchange: Exchange) -> float:
    return exchange.arrivals[0] if exchange.arrivals else exchange.ended


def _spread(seconds: Sequence[float]) -> Sequence[float | None]:
    values = [1e3 * each for each in seconds]
    if len(values) < 2:
        return [values[0] if values else None] * len(_STATISTICS)
    percentiles = statistics.quantiles(values, n=100, method="inclusive")
    return statistics.fmean(values), percentiles[49], percentiles[89], percentiles[98]


def _answer(exchange: Exchange) -> Json:
    """Has no times, so that equal answers are equal in two reports."""
    return {
        "text": exchange.text,
        "input_tokens": exchange.prompt_tokens,
        "output_tokens": exchange.tokens,
        "finish_reason": exchange.finish_reason,
        "error": exchange.error,
    }


def _numbers(states: Sequence[Json], key: str) -> list[float]:
    return [state[key] for state in states if isinstance(state.get(key), int | float)]


def _cell(value: float | None) -> str:
    return ("-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.2f}").rjust(12)
