"""Recent rates, for gauges and for a line in the log."""

import asyncio
import logging
import time
from collections import deque
from typing import NamedTuple

from longstride.engine.protocol import EngineClient

log = logging.getLogger("longstride")

PERIOD_SECONDS = 10.0


class Counts(NamedTuple):
    seconds: float
    prompt_tokens: float
    prompt_hits: float
    generated_tokens: float
    drafts: float
    accepted: float
    rounds: float
    round_tokens: float

    @property
    def throughput(self) -> float:
        return _ratio(self.generated_tokens, self.seconds)

    @property
    def hit_rate(self) -> float:
        return _ratio(self.prompt_hits, self.prompt_tokens)

    @property
    def accept_rate(self) -> float:
        return _ratio(self.accepted, self.drafts)

    @property
    def accept_length(self) -> float:
        return _ratio(self.round_tokens, self.rounds)


class StatsLogger:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._beats = deque([self.totals()], maxlen=2)

    def totals(self) -> Counts:
        stats = self._engine.stats()
        return Counts(
            time.monotonic(),
            stats.num_prompt_tokens,
            stats.num_prefix_hit_tokens,
            stats.num_generated_tokens,
            stats.num_draft_tokens,
            sum(stats.num_accepted_by_position),
            stats.num_spec_rounds,
            stats.num_spec_tokens,
        )

    def recent(self) -> Counts:
        """What happened in the last whole period and since."""
        return _difference(self.totals(), self._beats[0])

    async def beat(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_SECONDS)
            self._beats.append(self.totals())
            self._report(_difference(self._beats[1], self._beats[0]))

    def _report(self, period: Counts) -> None:
        stats = self._engine.stats()
        if stats.num_running or stats.num_waiting or period.prompt_tokens or period.generated_tokens:
            log.info(
                f"{stats.num_running} running, {stats.num_waiting} waiting; "
                f"prompts {period.prompt_tokens / period.seconds:,.1f} tokens/s ({period.hit_rate:.0%} cached), "
                f"answers {period.throughput:,.1f} tokens/s; "
                f"KV cache {stats.num_used_tokens / self._engine.info.kv_cache_tokens:.0%} used"
                + (f"; accept length {period.accept_length:.2f}" if period.rounds else "")
            )


def _difference(later: Counts, earlier: Counts) -> Counts:
    return Counts(*(a - b for a, b in zip(later, earlier, strict=True)))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0
