"""Corrects a drafter's confidence by its record."""

import math

from longstride.speculation.drafters.base import Proposal

RANGE = 6  # log-odds are rounded into bins from -RANGE to RANGE
SHARED_RATE, OWN_RATE = 0.05, 0.15


class Calibrator:
    """One request's. All requests share a correction for each level of confidence, and each adds its own."""

    def __init__(self, shared: list[float]) -> None:
        self._shared = shared
        self._own = 0.0
        self._scored = 0

    @staticmethod
    def new_shared() -> list[float]:
        return [0.0] * (2 * RANGE + 1)

    def survivals(self, chain: Proposal, least: float = 0) -> list[float]:
        """The chance that each draft is accepted, which needs all before it to be, for as long as it is `least`."""
        survivals, survival = [], 1.0
        for odds in chain.log_odds:
            survival *= self._rate(odds)[0]
            if survival < least:
                break
            survivals.append(survival)
        return survivals

    def learn(self, chain: Proposal, tokens: list[int]) -> None:
        """Scores a chain against the tokens that came. The first draft is scored even if none was verified."""
        for place, token in enumerate(tokens[: len(chain.tokens)]):
            (chance, level), right = self._rate(chain.log_odds[place]), chain.tokens[place] == token
            self._shared[level] += SHARED_RATE * (right - chance)
            self._own += (OWN_RATE if self._scored > 10 else 2 / (3 + self._scored)) * (right - chance)
            self._scored += 1  # a short record is quick to change
            if not right:
                return

    def _rate(self, odds: float) -> tuple[float, int]:
        """A draft's chance, and its level of confidence."""
        odds = bounded(odds)
        level = int(odds + RANGE + 0.5)
        return 1 / (1 + math.exp(-odds - self._shared[level] - self._own)), level


def bounded(odds: float) -> float:
    return RANGE if odds > RANGE else odds if odds > -RANGE else -RANGE  # NaN too
