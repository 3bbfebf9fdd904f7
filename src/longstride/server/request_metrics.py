"""Counts and times outputs as their tokens leave the engine, whether they are streamed or not."""

import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from longstride.frontend.output_state import OutputState

FINISH_REASONS = ("stop", "length", "abort", "error")


def _buckets(mantissas: Sequence[float], exponents: range) -> list[float]:
    """Returns the same few bounds in each decade."""
    bounds = []
    for exponent in exponents:
        for mantissa in mantissas:
            bounds.append(round(mantissa * 10.0**exponent, 4))
    return bounds


_SECONDS_BUCKETS = _buckets([1, 1.5, 2, 2.5, 4, 5, 6, 8], range(-3, 4))
_TOKEN_BUCKETS = _buckets([1, 2, 5], range(6))


class Histogram:
    """Counts values by bucket. prometheus-client's locks and walks its buckets for each value, and has one name."""

    def __init__(self, upper_bounds: Sequence[float]) -> None:
        self.upper_bounds = upper_bounds
        self.counts = [0] * (len(upper_bounds) + 1)  # the last bucket has no bound
        self.sum = 0.0

    def observe(self, value: float, count: int = 1) -> None:
        self.counts[bisect_left(self.upper_bounds, value)] += count
        self.sum += value * count


class OutputStats:
    """The counters and histograms of the streamed outputs, or of the others."""

    def __init__(self) -> None:
        self.num_prompt_tokens = 0
        self.num_output_tokens = 0
        self.num_finished = dict.fromkeys(FINISH_REASONS, 0)

        self.time_to_first_token = Histogram(_SECONDS_BUCKETS)
        self.e2e_latency = Histogram(_SECONDS_BUCKETS)
        self.inter_token_latency = Histogram(_SECONDS_BUCKETS)
        self.inter_step_latency = Histogram(_SECONDS_BUCKETS)
        self.time_per_output_token = Histogram(_SECONDS_BUCKETS)
        self.queue_time = Histogram(_SECONDS_BUCKETS)
        self.prefill_time = Histogram(_SECONDS_BUCKETS)
        self.decode_time = Histogram(_SECONDS_BUCKETS)
        self.prompt_length = Histogram(_TOKEN_BUCKETS)
        self.output_length = Histogram(_TOKEN_BUCKETS)


@dataclass(slots=True)
class _Progress:
    """What has been recorded of one open output."""

    stats: OutputStats
    arrival_time: float
    submit_time: float
    first_token_time: float = 0
    last_token_time: float = 0
    num_tokens: int = 0
    num_steps: int = 0


class RequestMetrics:
    """Records each output from its submission to its end. One thread records, and any may read the stats."""

    def __init__(self) -> None:
        self.streamed = OutputStats()
        self.not_streamed = OutputStats()
        self._progress: dict[OutputState, _Progress] = {}

    @property
    def num_open_outputs(self) -> int:
        return len(self._progress)

    def record_submitted(self, state: OutputState, arrival_time: float) -> None:
        stats = self.streamed if state.is_streamed else self.not_streamed
        self._progress[state] = _Progress(stats, arrival_time, submit_time=time.monotonic())

    def record_progress(self, states: Iterable[OutputState]) -> None:
        """Records the new tokens of these outputs, and the end of those that are finished."""
        now = time.monotonic()
        for state in states:
            progress = self._progress[state]
            if state.embedding:
                _record_prefill(state, progress, now)
            if state.num_output_tokens and not progress.num_tokens:
                _record_first_token(state, progress, now)
            if state.num_output_tokens > progress.num_tokens:
                _record_later_tokens(state, progress, now)
            if state.finish_reason:
                self.record_ended(state, state.finish_reason)

    def record_ended(self, state: OutputState, finish_reason: str) -> None:
        """Does nothing if the output has ended already."""
        progress = self._progress.pop(state, None)
        if progress is None:
            return

        if finish_reason == "tool_calls":  # SGLang's and vLLM's metrics have no such reason
            finish_reason = "stop"
        stats = progress.stats
        stats.num_finished[finish_reason] += 1
        if finish_reason in ("abort", "error"):
            return

        decode_seconds = progress.last_token_time - progress.first_token_time
        stats.e2e_latency.observe(progress.last_token_time - progress.arrival_time)
        stats.decode_time.observe(decode_seconds)
        stats.prompt_length.observe(len(state.prompt_token_ids))
        stats.output_length.observe(progress.num_tokens)
        if progress.num_tokens > 1:
            stats.time_per_output_token.observe(decode_seconds / (progress.num_tokens - 1))


def _record_prefill(state: OutputState, progress: _Progress, now: float) -> None:
    stats = progress.stats
    stats.time_to_first_token.observe(now - progress.arrival_time)
    stats.queue_time.observe(state.queue_seconds)
    stats.prefill_time.observe(now - progress.submit_time - state.queue_seconds)
    stats.num_prompt_tokens += len(state.prompt_token_ids)
    progress.first_token_time = now
    progress.last_token_time = now


def _record_first_token(state: OutputState, progress: _Progress, now: float) -> None:
    """The step that ends a prefill gives exactly one token."""
    _record_prefill(state, progress, now)
    progress.stats.num_output_tokens += 1
    progress.num_tokens = 1
    progress.num_steps = 1


def _record_later_tokens(state: OutputState, progress: _Progress, now: float) -> None:
    """Tokens that arrive together share the time since the last ones, and so do their steps."""
    num_new_tokens = state.num_output_tokens - progress.num_tokens
    num_new_steps = state.num_steps - progress.num_steps
    seconds = now - progress.last_token_time

    stats = progress.stats
    stats.inter_token_latency.observe(seconds / num_new_tokens, num_new_tokens)
    stats.inter_step_latency.observe(seconds / num_new_steps, num_new_steps)
    stats.num_output_tokens += num_new_tokens

    progress.last_token_time = now
    progress.num_tokens = state.num_output_tokens
    progress.num_steps = state.num_steps
