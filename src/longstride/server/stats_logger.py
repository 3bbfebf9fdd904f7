"""Computes the engine's recent rates, for gauges and for a periodic line in the log."""

import asyncio
import logging
import time
from typing import NamedTuple

from longstride.engine.protocol import EngineClient, Stats

log = logging.getLogger("longstride")

LOG_INTERVAL_SECONDS = 10.0


class Activity(NamedTuple):
    """What the engine did in a span of time."""

    seconds: float
    num_prompt_tokens: int
    num_prefix_hit_tokens: int
    num_output_tokens: int
    num_draft_tokens: int
    num_accepted_tokens: int
    num_spec_rounds: int
    num_spec_tokens: int

    @property
    def prompt_throughput(self) -> float:
        return _ratio(self.num_prompt_tokens, self.seconds)

    @property
    def output_throughput(self) -> float:
        return _ratio(self.num_output_tokens, self.seconds)

    @property
    def prefix_hit_rate(self) -> float:
        return _ratio(self.num_prefix_hit_tokens, self.num_prompt_tokens)

    @property
    def accept_rate(self) -> float:
        return _ratio(self.num_accepted_tokens, self.num_draft_tokens)

    @property
    def accept_length(self) -> float:
        return _ratio(self.num_spec_tokens, self.num_spec_rounds)


class _Sample(NamedTuple):
    """The engine's stats at one moment."""

    time: float
    stats: Stats


class StatsLogger:
    """Samples the engine's stats at a fixed interval, and logs each interval in which it had work."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._latest_sample = self._take_sample()
        self._previous_sample = self._latest_sample

    def recent_activity(self) -> Activity:
        """Returns what happened in the last whole interval and since. Any thread may call it."""
        start = self._previous_sample
        return _activity_between(start, self._take_sample())

    async def run(self) -> None:
        """Samples and logs until it is cancelled."""
        while True:
            await asyncio.sleep(LOG_INTERVAL_SECONDS)
            self._previous_sample = self._latest_sample
            self._latest_sample = self._take_sample()

            activity = _activity_between(self._previous_sample, self._latest_sample)
            self._log(self._latest_sample.stats, activity)

    def _take_sample(self) -> _Sample:
        return _Sample(time.monotonic(), self._client.stats())

    def _log(self, stats: Stats, activity: Activity) -> None:
        has_requests = stats.num_running or stats.num_waiting
        had_tokens = activity.num_prompt_tokens or activity.num_output_tokens
        if not (has_requests or had_tokens):
            return

        kv_cache_usage = stats.kv_cache_usage(self._client.info.kv_cache_tokens)
        line = (
            f"{stats.num_running} running, {stats.num_waiting} waiting; "
            f"prompts {activity.prompt_throughput:,.1f} tokens/s ({activity.prefix_hit_rate:.0%} cached), "
            f"outputs {activity.output_throughput:,.1f} tokens/s; "
            f"KV cache {kv_cache_usage:.0%} used"
        )
        if activity.num_spec_rounds:
            line += f"; accept length {activity.accept_length:.2f}"
        log.info(line)


def _activity_between(start: _Sample, end: _Sample) -> Activity:
    before = start.stats
    after = end.stats
    return Activity(
        seconds=end.time - start.time,
        num_prompt_tokens=after.num_prompt_tokens - before.num_prompt_tokens,
        num_prefix_hit_tokens=after.num_prefix_hit_tokens - before.num_prefix_hit_tokens,
        num_output_tokens=after.num_generated_tokens - before.num_generated_tokens,
        num_draft_tokens=after.num_draft_tokens - before.num_draft_tokens,
        num_accepted_tokens=sum(after.num_accepted_by_position) - sum(before.num_accepted_by_position),
        num_spec_rounds=after.num_spec_rounds - before.num_spec_rounds,
        num_spec_tokens=after.num_spec_tokens - before.num_spec_tokens,
    )


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0
