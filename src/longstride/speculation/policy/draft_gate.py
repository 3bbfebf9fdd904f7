"""Decides whether the draft model is worth running."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from longstride.speculation import constants
from longstride.speculation.policy.budget import Candidates, best_forecast, rank_drafts
from longstride.speculation.policy.cost_model import CostModel, Load

_PROBE_STEPS = 2
_MAX_KEPT_PROPOSALS = 128  # as many as the largest draft step makes


class DraftPlan(NamedTuple):
    """What the next step does about speculation."""

    run_draft_step: bool
    verify: bool  # whether it may verify the draft tokens that requests already have


DRAFT_AND_VERIFY = DraftPlan(run_draft_step=True, verify=True)
VERIFY_ONLY = DraftPlan(run_draft_step=False, verify=True)
PLAIN = DraftPlan(run_draft_step=False, verify=False)


class _Decision(NamedTuple):
    should_draft: bool
    probe_cost: float  # of trying the opposite, in plain steps


class DraftGate:
    """Runs the draft model while proposals like its latest would repay it, and now and then probes the opposite.

    While the draft model is off, only a probe can show that it has begun to pay. While it is on, only a probe times
    the plain step that it has to beat. A probe lasts two steps, since the first still has draft tokens to verify, or
    has none yet.
    """

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._is_drafting = True

        # The acceptance probabilities of the draft model's latest proposals, newest first.
        self._proposals: deque[Sequence[float]] = deque(maxlen=_MAX_KEPT_PROPOSALS)
        self._num_proposals = 0

        # Decisions are cached by the numbers of requests and of drafting requests.
        self._decisions: dict[tuple[int, int], _Decision] = {}
        self._num_proposals_at_refresh = 0
        self._num_timings_at_refresh = 0
        self._latest_load: Load | None = None
        self._latest_token_budget = 0

        self._probe_credit = 0.0  # the time saved up for the next probe, in plain steps
        self._has_probed = False  # since the draft model last seemed to pay
        self._second_probe_step: DraftPlan | None = None

    def plan(self, load: Load, token_budget: int) -> DraftPlan:
        if not self._costs.has_timings:
            return VERIFY_ONLY  # a plain step is timed first
        if self._second_probe_step:
            plan = self._second_probe_step
            self._second_probe_step = None
            return plan

        self._latest_load = load
        self._latest_token_budget = token_budget
        decision = self._cached_decision(load, token_budget)
        self._is_drafting = decision.should_draft
        if self._is_drafting:
            self._has_probed = False

        self._probe_credit += constants.PROBE_TIME_FRACTION / 2 if self._has_probed else constants.PROBE_TIME_FRACTION
        if self._probe_credit >= max(decision.probe_cost, constants.MIN_PROBE_COST):
            return self._start_probe()
        return DRAFT_AND_VERIFY if self._is_drafting else VERIFY_ONLY

    def record_proposal(self, accept_probs: Sequence[float]) -> None:
        """Takes the acceptance probabilities of a proposal that the draft model made."""
        self._proposals.appendleft(accept_probs)
        self._num_proposals += 1
        if not self._is_drafting:
            self._decisions.clear()  # a probe's result counts at once

    def refresh(self) -> None:
        """If enough has been learnt, decides anew for the latest load, so that the next `plan` finds it cached."""
        load = self._latest_load
        if load is None:
            return
        num_new_proposals = self._num_proposals - self._num_proposals_at_refresh
        enough_proposals = min(self._num_proposals_at_refresh // 2, constants.GATE_WINDOW * load.num_requests)
        if self._costs.num_timings > self._num_timings_at_refresh or num_new_proposals > enough_proposals:
            self._num_proposals_at_refresh = self._num_proposals
            self._num_timings_at_refresh = self._costs.num_timings
            self._decisions.clear()
            self._cached_decision(load, self._latest_token_budget)

    def _start_probe(self) -> DraftPlan:
        self._probe_credit = 0
        self._has_probed = True
        if self._is_drafting:
            self._second_probe_step = PLAIN
            return VERIFY_ONLY
        self._second_probe_step = DRAFT_AND_VERIFY
        return DRAFT_AND_VERIFY

    def _cached_decision(self, load: Load, token_budget: int) -> _Decision:
        key = (load.num_requests, load.num_drafting)
        if key not in self._decisions:
            self._decisions[key] = self._decide(load, token_budget)
        return self._decisions[key]

    def _decide(self, load: Load, token_budget: int) -> _Decision:
        plain_seconds = self._costs.curve(load._replace(num_drafting=0)).seconds[0]
        plain_rate = load.num_requests / plain_seconds
        gain = self._drafting_rate(load, token_budget) / plain_rate - 1 - constants.GATE_MARGIN

        if gain > 0:
            # The more clearly drafting pays, the less a plain timing could change, and the rarer the probes.
            return _Decision(should_draft=True, probe_cost=_PROBE_STEPS * gain**2)
        draft_step_cost = self._costs.curve(load).seconds[0] / plain_seconds - 1
        return _Decision(should_draft=False, probe_cost=_PROBE_STEPS * draft_step_cost)

    def _drafting_rate(self, load: Load, token_budget: int) -> float:
        """Returns the tokens a second of steps at this load whose requests have the latest proposals."""
        proposals = cycle(self._proposals or [constants.INITIAL_ACCEPT_PROBS])
        context_len = load.context_len // load.num_requests
        forecasts = []
        for _ in range(math.ceil(constants.GATE_WINDOW / load.num_drafting)):
            candidates = [Candidates(probs, context_len) for probs in islice(proposals, load.num_drafting)]
            ranked = rank_drafts(candidates, constants.MIN_ACCEPT_PROB, token_budget)
            forecasts.append(best_forecast(self._costs, load, ranked))

        num_tokens = sum(forecast.num_tokens for forecast in forecasts)
        seconds = sum(forecast.seconds for forecast in forecasts)
        if self._is_drafting:
            return num_tokens / seconds
        newest = forecasts[0]  # one good probe is enough to switch the draft model on again
        return max(num_tokens / seconds, newest.num_tokens / newest.seconds)
