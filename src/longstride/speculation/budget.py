"""Decides how many drafts each request verifies, and whether a draft step is worth running."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from longstride.speculation.costs import Costs, Load

HOPELESS = 0.02  # a draft less likely than this is not worth weighing
RETRY_SHARE = 0.01  # of the time goes to finding out whether drafting has begun to pay
HALVE_EVERY = 12


class Offer(NamedTuple):
    """One request's drafts."""

    survivals: Sequence[float]
    context: int


class Budget:
    """Ranks all drafts by their chance of being accepted, and takes those that give the most tokens a second."""

    def __init__(self, costs: Costs, adaptive: bool) -> None:
        self.costs = costs
        self.least = HOPELESS if adaptive else 0.0  # the survival below which a draft need not be offered
        self._adaptive = adaptive
        self._refused = 0.0  # drafts no likelier than this were lately not worth verifying
        self._credit = 0.0
        self._choices = 0
        self._reach = 0  # the most drafts that a cycle has verified

    def lengths(self, load: Load, offers: Sequence[Offer], room: int) -> list[int]:
        """How many drafts of each offer to verify, at most `room` in all."""
        ranked = self._rank(offers, room)
        if self._adaptive and ranked:
            ranked = ranked[: self._count(load, offers, ranked)]
        lengths = [0] * len(offers)
        for _, owner in ranked:
            lengths[owner] += 1
        return lengths

    def drafting_pays(self, load: Load, expected: Sequence[Offer], room: int) -> bool:
        """Whether to run a draft step, given what its chains are expected to be worth."""
        if not self._adaptive or not self.costs.known:
            return not self._adaptive
        rates = self._rates(load, expected, self._rank(expected, room))
        plain = self._rates(load._replace(drafted=0), (), [])[0]
        if rates.max() > plain:
            return True
        self._credit += RETRY_SHARE
        price = max(plain / rates[0] - 1, 0.1)  # in plain cycles
        if self._credit < price:
            return False
        self._credit = 0
        return True

    def _count(self, load: Load, offers: Sequence[Offer], ranked: list[tuple[float, int]]) -> int:
        """The best count, but for two rules that let costs be learnt safely.

        Counts grow by doubling, so that no cycle is far slower than expected. And now and then one is halved, since
        cycles that all verify as many say nothing about what one draft costs.
        """
        self._refused *= 0.99
        if not self.costs.known or ranked[0][0] <= self._refused:  # weighing them again would cost a few percent
            return 0
        count = int(self._rates(load, offers, ranked[: 2 * self._reach + 4]).argmax())
        self._refused = 0 if count else ranked[0][0]
        self._reach = max(self._reach, count)
        self._choices += count > 0
        return count // 2 if self._choices % HALVE_EVERY == 0 else count

    def _rank(self, offers: Sequence[Offer], room: int) -> list[tuple[float, int]]:
        drafts = [
            (chance, owner) for owner, offer in enumerate(offers) for chance in offer.survivals if chance >= self.least
        ]
        return sorted(drafts, reverse=True)[:room]

    def _rates(self, load: Load, offers: Sequence[Offer], ranked: list[tuple[float, int]]) -> np.ndarray:
        """Tokens for the cost, on taking none of the ranked drafts, the first, the first two, and so on."""
        steps = [(load.requests, 0, 0), *((chance, 1, offers[owner].context) for chance, owner in ranked)]
        tokens, drafts, keys = np.array(steps, dtype=np.float64).cumsum(0).T
        rates: np.ndarray = tokens / self.costs.estimate(load, drafts, keys)
        return rates
