"""The speculation policy, as the engine sees it. It takes and returns plain values, and knows no request or batch.

The policy maximizes tokens a second. `Calibrator` estimates the tokens, and `CostModel` the seconds. From those two,
`VerifyBudget` picks the draft tokens that a step verifies, and `DraftGate` decides whether the draft model runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from longstride.speculation.constants import MIN_ACCEPT_PROB
from longstride.speculation.drafters.base import NO_PROPOSAL, DraftSamples, Proposal, Proposer
from longstride.speculation.policy.budget import Candidates, VerifyBudget, rank_drafts
from longstride.speculation.policy.calibrator import Calibrator
from longstride.speculation.policy.cost_model import CostModel, Load, StepTiming
from longstride.speculation.policy.draft_gate import DRAFT_AND_VERIFY, DraftGate, DraftPlan


@dataclass(slots=True)
class RequestDrafts:
    """One request's latest draft tokens, which follow the tokens that the host has seen. Only the policy writes it."""

    proposer: Proposer
    proposal: Proposal = NO_PROPOSAL
    accept_probs: Sequence[float] = ()  # of the first draft tokens, as far as they are worth considering

    @property
    def token_ids(self) -> list[int]:
        return self.proposal.token_ids


class SpeculationPolicy:
    """Decides when the draft model runs and how many draft tokens are verified.

    Unless it is `adaptive`, the draft model always runs, and every draft token that fits is verified.
    """

    def __init__(self, costs: CostModel, adaptive: bool) -> None:
        self.costs = costs
        self.adaptive = adaptive
        self._calibrator = Calibrator()
        self._budget = VerifyBudget(costs)
        self._gate = DraftGate(costs)

        # Queued until `update`.
        self._outcomes: list[tuple[Proposal, list[int]]] = []  # a proposal, and the tokens that really followed
        self._timings: list[StepTiming] = []

        self._unsynced_timings: list[StepTiming] = []
        self._last_step_synced = True

    def new_request(self, proposer: Proposer) -> RequestDrafts:
        return RequestDrafts(proposer)

    def propose(
        self,
        drafts: RequestDrafts,
        token_ids: Sequence[int],
        new_token_ids: list[int],
        samples: DraftSamples | None,
        max_drafts: int,
    ) -> None:
        """Replaces a request's draft tokens after a step has added `new_token_ids` to its `token_ids`.

        `samples` is the draft step's output, if the request was in one. The request has room for `max_drafts` more.
        """
        if drafts.proposal.token_ids:
            self._outcomes.append((drafts.proposal, new_token_ids))
        proposal = drafts.proposer(token_ids, samples)
        drafts.proposal = proposal

        if not self.adaptive:
            drafts.accept_probs = self._calibrator.accept_probs(proposal)
        elif samples is None:
            drafts.accept_probs = self._calibrator.accept_probs(proposal, self._budget.min_accept_prob)
        else:
            # The gate judges other loads by this proposal too, so it is not cut to what pays at the latest one.
            drafts.accept_probs = self._calibrator.accept_probs(proposal, MIN_ACCEPT_PROB)
            draft_model_probs = proposal.draft_model_probs
            if draft_model_probs is None:
                draft_model_probs = drafts.accept_probs
            self._gate.record_proposal(draft_model_probs[: max(0, max_drafts)])

    def plan_draft_step(self, load: Load, token_budget: int) -> DraftPlan:
        """Decides whether the draft model runs for `load.num_drafting` requests after the next step."""
        return self._gate.plan(load, token_budget) if self.adaptive else DRAFT_AND_VERIFY

    def choose_num_drafts(self, load: Load, candidates: Sequence[Candidates], token_budget: int) -> list[int]:
        """Returns how many of each request's draft tokens to verify, at most `token_budget` in all."""
        if self.adaptive:
            chosen = self._budget.choose(load, candidates, token_budget)
        else:
            chosen = rank_drafts(candidates, min_prob=0, limit=token_budget)

        num_drafts = [0] * len(candidates)
        for _, request_index, _ in chosen:
            num_drafts[request_index] += 1
        return num_drafts

    def record_step(self, timing: StepTiming) -> None:
        """Queues the timing of a step that held only decode rows."""
        self._timings.append(timing)

    def update(self) -> None:
        """Learns from what is queued. Call it after the next launch, so that a GPU does not wait for it."""
        for proposal, new_token_ids in self._outcomes:
            self._calibrator.learn(proposal, new_token_ids)
        self._outcomes.clear()

        for timing in self._timings:
            self._learn_timing(timing)
        self._timings.clear()

        self._budget.precompute()
        self._gate.refresh()

    def reset(self) -> None:
        """Drops what is queued. What was learnt stays, since it cannot change an output."""
        self._outcomes.clear()
        self._timings.clear()
        self._unsynced_timings.clear()

    def _learn_timing(self, timing: StepTiming) -> None:
        """Passes on the timings that can be trusted.

        A step that was launched behind another seems short if the host collected that one late. So plain steps in a
        run count only by the median of three, which also spares the host most of the learning.
        """
        if not timing.overlapped and (timing.needs_sync or self._last_step_synced):
            self.costs.record(timing)
        elif not timing.needs_sync:
            self._unsynced_timings.append(timing)
            if len(self._unsynced_timings) == 3:
                _, median, _ = sorted(self._unsynced_timings, key=attrgetter("seconds"))
                self.costs.record(median)
                self._unsynced_timings.clear()
        self._last_step_synced = timing.needs_sync
