"""Counts and times answers on the engine's thread, where the tokens of whole replies are seen as they come too."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from longstride.frontend.output_state import OutputDelta, OutputState

_SECONDS = [round(step * 10**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2, 2.5, 4, 5, 6, 8)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Histogram:
    """prometheus-client's takes locks and walks its buckets for each value, and has only one name."""

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


class Tally:
    """Of the streamed answers, or of the others."""

    def __init__(self) -> None:
        self.prompt_tokens = self.generated_tokens = 0
        self.endings = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self.queue, self.prefill, self.decode = Histogram(), Histogram(), Histogram()
        self.first_token, self.step_gap, self.token_gap = Histogram(), Histogram(), Histogram()
        self.mean_token_gap, self.end_to_end = Histogram(), Histogram()
        self.prompt_length, self.answer_length = Histogram(_TOKENS), Histogram(_TOKENS)


@dataclass(slots=True)
class _Clock:
    answer: OutputState
    tally: Tally
    arrived: float
    submitted: float
    first_token: float = 0
    last_token: float = 0
    tokens: int = 0


class RequestMetrics:
    """Only the engine's thread writes. Any may read the tallies."""

    def __init__(self) -> None:
        self.streamed, self.whole = Tally(), Tally()
        self._clocks: dict[OutputState, _Clock] = {}

    @property
    def open_answers(self) -> int:
        return len(self._clocks)

    def open(self, answer: OutputState, arrived: float) -> None:
        tally = self.streamed if answer.streamed else self.whole
        self._clocks[answer] = _Clock(answer, tally, arrived, time.monotonic())

    def step(self, grown: list[OutputState], pieces: list[OutputDelta]) -> None:
        now = time.monotonic()
        for answer in grown:
            self._advance(self._clocks[answer], now)
        for piece in pieces:
            if piece.finish_reason:
                self.close(piece.state, piece.finish_reason)

    def close(self, answer: OutputState, reason: str) -> None:
        if not (clock := self._clocks.pop(answer, None)):
            return
        tally, decoding = clock.tally, clock.last_token - clock.first_token
        # An answer that stops for its tool calls has a reason of its own, which the peers' metrics lack.
        tally.endings[reason if reason in tally.endings else "stop"] += 1
        if reason not in ("abort", "error"):
            tally.end_to_end.add(clock.last_token - clock.arrived)
            tally.decode.add(decoding)
            tally.prompt_length.add(len(answer.prompt_ids))
            tally.answer_length.add(clock.tokens)
            if clock.tokens > 1:
                tally.mean_token_gap.add(decoding / (clock.tokens - 1))

    def _advance(self, clock: _Clock, now: float) -> None:
        tally, new = clock.tally, clock.answer.token_count - clock.tokens
        if not new:
            return
        if clock.tokens:
            tally.step_gap.add(now - clock.last_token)
            tally.token_gap.add((now - clock.last_token) / new, new)
        else:
            clock.first_token = now
            tally.first_token.add(now - clock.arrived)
            tally.queue.add(clock.answer.queue_seconds)
            tally.prefill.add(now - clock.submitted - clock.answer.queue_seconds)
            tally.prompt_tokens += len(clock.answer.prompt_ids)
        tally.generated_tokens += new
        clock.tokens += new
        clock.last_token = now
