"""Decides how many drafts each request verifies."""

from collections.abc import Sequence
from typing import NamedTuple

from longstride.speculation.policy.cost_model import CostModel, Load

HOPELESS = 0.02  # a draft less likely than this is not worth weighing
VARY_EVERY = 12

Ranked = list[tuple[float, int, int]]  # each draft's chance, the index of its offer, and its context


class Candidates(NamedTuple):
    """One request's drafts."""

    accept_probs: Sequence[float]
    context_len: int


class VerifyBudget:
    """Ranks all drafts by their chance of being accepted, and takes those that give the most tokens a second."""

    def __init__(self, costs: CostModel, adaptive: bool) -> None:
        self.costs, self.adaptive = costs, adaptive
        self.hopeless = HOPELESS if adaptive else 0.0
        self.least = self.hopeless  # the survival below which a draft need not be offered, at the latest load
        self._load: Load | None = None
        self._counts: list[int] = []
        self._fewer = True
        self._reach = 0  # the most drafts that a cycle has verified

    def lengths(self, load: Load, offers: Sequence[Candidates], room: int) -> list[int]:
        """How many drafts of each offer to verify, at most `room` in all."""
        lengths = [0] * len(offers)
        if self.adaptive:
            if not self.costs.known:
                return lengths
            self._load, self.least = load, max(HOPELESS, 0.5 * self.costs.curve(load, 0).cheapest)
        ranked = rank(offers, self.least, room)
        if self.adaptive and ranked:
            del ranked[self._count(load, ranked[: self._most(load)]) :]
        for _, owner, _ in ranked:
            lengths[owner] += 1
        return lengths

    def review(self) -> None:
        """Has the costs of the latest load ready before they are needed again."""
        if self._load:
            self.costs.curve(self._load, self._most(self._load))

    def outcomes(self, load: Load, ranked: Ranked) -> list[tuple[float, float]]:
        """The tokens and seconds on taking none of the ranked drafts, the first, the first two, and so on."""
        seconds, per_key, _ = self.costs.curve(load, len(ranked))
        tokens, keys, usual = float(load.num_requests), 0.0, load.context_len / load.num_requests
        outcomes = [(tokens, seconds[0])]
        for count, (chance, _, context) in enumerate(ranked, 1):
            tokens, keys = tokens + chance, keys + context - usual
            cost = seconds[count] + per_key * keys
            outcomes.append((tokens, cost if cost > seconds[0] else seconds[0]))
        return outcomes

    def _most(self, load: Load) -> int:
        """It starts at a draft a request, since fewer might never repay a GPU's wait for them."""
        return 2 * self._reach + max(4, load.num_requests)

    def _count(self, load: Load, ranked: Ranked) -> int:
        """The best count, but for two rules that let costs be learnt safely.

        Counts grow by doubling, so that no cycle is far slower than expected. And after many that were alike, which
        say nothing about what one draft costs, one is halved or doubled, in turn.
        """
        rates = [tokens / seconds for tokens, seconds in self.outcomes(load, ranked)]
        count = rates.index(max(rates))
        self._counts.append(count)
        if len(self._counts) >= VARY_EVERY:
            if 2 * min(self._counts) > max(self._counts):
                count, self._fewer = count // 2 if self._fewer else min(2 * count, len(ranked)), not self._fewer
            self._counts.clear()
        self._reach = max(self._reach, count)
        return count


def rank(offers: Sequence[Candidates], least: float, room: int) -> Ranked:
    """The likeliest drafts first."""
    drafts = [
        (chance, owner, context)
        for owner, (survivals, context) in enumerate(offers)
        for chance in survivals
        if chance >= least
    ]
    drafts.sort(reverse=True)
    return drafts[:room]
