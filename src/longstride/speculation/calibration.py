"""Corrects a drafter's confidence by its record."""

import math

from longstride.speculation.drafter import Chain

RANGE = 6  # log-odds are rounded into bins from -RANGE to RANGE
SHARED_RATE, OWN_RATE = 0.05, 0.15


class Record:
    """One request's. All requests share a correction for each level of confidence, and each adds its own."""

    def __init__(self, shared: list[float]) -> None:
        self._shared = shared
        self._own = 0.0
        self._scored = 0

    @staticmethod
    def new_shared() -> list[float]:
        return [0.0] * (2 * RANGE + 1)

    def survivals(self, chain: Chain, least: float = 0) -> list[float]:
        """The chance that each draft is accepted, which needs all before it to be, for as long as it is `least`."""
        survivals, survival = [], 1.0
        for odds in chain.odds.tolist():
            survival *= self.chance(odds)
            if survival < least:
                break
            survivals.append(survival)
        return survivals

    def learn(self, chain: Chain, tokens: list[int]) -> None:
        """Scores a chain against the tokens that came. The first draft is scored even if none was verified."""
        for guess, odds, token in zip(chain.tokens, chain.odds.tolist(), tokens, strict=False):
            surprise = (guess == token) - self.chance(odds)
            self._shared[_bin(odds)] += SHARED_RATE * surprise
            self._own += max(OWN_RATE, 2 / (3 + self._scored)) * surprise  # a short record is quick to change
            self._scored += 1
            if guess != token:
                return

    def chance(self, odds: float) -> float:
        return 1 / (1 + math.exp(-_bounded(odds) - self._shared[_bin(odds)] - self._own))


def _bounded(odds: float) -> float:
    return min(odds, RANGE) if odds > -RANGE else -RANGE  # NaN too


def _bin(odds: float) -> int:
    return round(_bounded(odds)) + RANGE
