"""Decides how many draft tokens each request verifies."""

from collections.abc import Sequence
from typing import NamedTuple

from longstride.speculation.constants import INITIAL_MAX_DRAFTS, MIN_ACCEPT_PROB
from longstride.speculation.policy.cost_model import CostModel, Load

# A draft token's acceptance probability, its request's index, and that request's context length. It is a plain tuple
# since hundreds are made and sorted between two steps.
RankedDraft = tuple[float, int, int]


class Candidates(NamedTuple):
    """The draft tokens that one request could verify."""

    accept_probs: Sequence[float]  # that each is accepted, with all before it
    context_len: int


class Forecast(NamedTuple):
    """What a step is expected to yield and to cost if it verifies `num_drafts` draft tokens."""

    num_drafts: int
    num_tokens: float
    seconds: float


class VerifyBudget:
    """Ranks all draft tokens by acceptance probability, and takes as many as give the most tokens a second."""

    def __init__(self, costs: CostModel) -> None:
        self.min_accept_prob = MIN_ACCEPT_PROB  # a less likely draft token is not worth verifying at the latest load
        self._costs = costs
        self._latest_load: Load | None = None
        self._most_verified = 0  # in any step so far

    def choose(self, load: Load, candidates: Sequence[Candidates], token_budget: int) -> list[RankedDraft]:
        """Returns the draft tokens to verify. There are none until a plain step has been timed."""
        if not self._costs.has_timings:
            return []
        self._latest_load = load
        # A draft token must be as likely as its share of a request's cost. Half that allows for the estimate's error.
        self.min_accept_prob = max(MIN_ACCEPT_PROB, self._costs.curve(load).cheapest_draft / 2)

        ranked = rank_drafts(candidates, self.min_accept_prob, min(token_budget, self._max_drafts(load)))
        if not ranked:
            return []
        num_drafts = best_forecast(self._costs, load, ranked).num_drafts
        self._most_verified = max(self._most_verified, num_drafts)
        return ranked[:num_drafts]

    def precompute(self) -> None:
        """Computes the latest load's cost curve now, so that the next `choose` is likely to find it cached."""
        if self._latest_load:
            self._costs.curve(self._latest_load, self._max_drafts(self._latest_load))

    def _max_drafts(self, load: Load) -> int:
        return 2 * self._most_verified + max(INITIAL_MAX_DRAFTS, load.num_requests)


def rank_drafts(candidates: Sequence[Candidates], min_prob: float, limit: int) -> list[RankedDraft]:
    """Returns the likeliest draft tokens first. A request's probabilities only fall, so its tokens stay in order."""
    drafts = [
        (accept_prob, index, context_len)
        for index, (accept_probs, context_len) in enumerate(candidates)
        for accept_prob in accept_probs
        if accept_prob >= min_prob
    ]
    drafts.sort(reverse=True)
    return drafts[:limit]


def best_forecast(costs: CostModel, load: Load, ranked: list[RankedDraft]) -> Forecast:
    """Finds how many of the first ranked draft tokens give the most tokens a second."""
    curve = costs.curve(load, len(ranked))
    base_seconds = curve.seconds[0]
    mean_context_len = load.context_len / load.num_requests

    num_tokens = float(load.num_requests)
    extra_context_len = 0.0  # beyond the mean, which the curve assumes
    best_num_drafts = 0
    best_num_tokens = num_tokens
    best_seconds = base_seconds
    for num_drafts, (accept_prob, _, context_len) in enumerate(ranked, 1):
        num_tokens += accept_prob
        extra_context_len += context_len - mean_context_len
        seconds = curve.seconds[num_drafts] + curve.seconds_per_context_token * extra_context_len
        if seconds < base_seconds:
            seconds = base_seconds
        if num_tokens * best_seconds > best_num_tokens * seconds:
            best_num_drafts = num_drafts
            best_num_tokens = num_tokens
            best_seconds = seconds
    return Forecast(best_num_drafts, best_num_tokens, best_seconds)
