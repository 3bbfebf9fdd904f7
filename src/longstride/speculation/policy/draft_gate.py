"""Decides whether a draft step is worth running."""

from collections import deque
from collections.abc import Sequence
from itertools import cycle, islice

from longstride.speculation.policy.budget import HOPELESS, Candidates, VerifyBudget, rank
from longstride.speculation.policy.cost_model import Load

RETRY_SHARE = 0.01  # of the time goes to finding out whether drafting has begun to pay
PATIENCE = 2  # and up to this many times less, as tries keep failing
MARGIN = 0.06  # by which drafting must seem to pay, since the costs of drafts are hopeful
SAMPLES, FADING = 16, 0.85  # the draft step is judged by this many of its latest chains, and less by older steps'
HOPED = tuple(0.7**place for place in range(1, 9))  # the survivals of a chain, before it has made any


class DraftGate:
    """The step runs while chains like its latest would repay it. Now and then the opposite is tried.

    A try takes two cycles, since the first has drafts left to verify, or overlaps a plain step and cannot be timed.
    Only plain cycles tell what the step has to beat, so one that barely pays is often left out.
    """

    def __init__(self, budget: VerifyBudget) -> None:
        self._budget, self._costs = budget, budget.costs
        self._chains: deque[Sequence[float]] = deque(maxlen=128)  # the newest is first
        self._made = 0  # of such chains
        self._verdicts: dict[tuple[int, int], tuple[bool, float]] = {}
        self._reviewed = 0, 0  # the counts of chains and of timings when the verdicts were last cleared
        self._asked: tuple[Load, int] | None = None
        self._resting = False
        self._next: tuple[bool, bool] | None = None  # a try's second cycle
        self._credit, self._tries = 0.0, 0

    def choose(self, load: Load, room: int) -> tuple[bool, bool]:
        """Whether a cycle runs the draft step, and whether it may verify drafts."""
        if not self._budget.adaptive or not self._costs.known:
            return not self._budget.adaptive, True
        if choice := self._next:
            self._next = None
            return choice
        self._asked = load, room
        pays, price = self._verdict(load, room)
        self._resting, self._tries = not pays, 0 if pays else self._tries
        self._credit += RETRY_SHARE / min(1 + self._tries, PATIENCE)
        if self._credit < price:
            return pays, True
        self._credit, self._tries, self._next = 0, self._tries + 1, (not pays, not pays)
        return not pays, True

    def see(self, survivals: Sequence[float]) -> None:
        """Takes a chain that the draft step made."""
        self._chains.appendleft(survivals)
        self._made += 1
        if self._resting:
            self._verdicts.clear()

    def review(self) -> None:
        """If enough has been learnt, judges the latest load anew, before the verdict is needed."""
        if self._asked:
            (load, room), (made, timings) = self._asked, self._reviewed
            if self._costs.timings > timings or self._made - made > min(made // 2, SAMPLES * load.num_requests):
                self._verdicts, self._reviewed = {}, (self._made, self._costs.timings)
                self._verdict(load, room)

    def _verdict(self, load: Load, room: int) -> tuple[bool, float]:
        """Whether a draft step pays, and the credit that it takes to try the opposite."""
        if (key := (load.num_requests, load.num_drafting)) not in self._verdicts:
            plain = self._costs.curve(Load(load.num_requests, load.context_len), 0).seconds[0]
            chains, context = cycle(self._chains or [HOPED]), load.context_len // load.num_requests
            tokens, seconds, gains = 0.0, 0.0, []  # the gains of the newest steps: of one, of two, and so on
            for age in range(-(-SAMPLES // load.num_drafting)):
                ranked = rank(
                    [Candidates(chain, context) for chain in islice(chains, load.num_drafting)], HOPELESS, room
                )
                best = max(self._budget.outcomes(load, ranked), key=lambda each: each[0] / each[1])
                tokens, seconds = tokens + best[0] * FADING**age, seconds + best[1] * FADING**age
                gains.append(tokens / seconds * plain / load.num_requests - 1 - MARGIN)
            gain = max(gains[-1], gains[0]) if self._resting else gains[-1]  # one good try takes a drafter back
            price = 2 * gain**2 if gain > 0 else 2 * (self._costs.curve(load, 0).seconds[0] / plain - 1)
            self._verdicts[key] = gain > 0, max(price, 0.1)
        return self._verdicts[key]
