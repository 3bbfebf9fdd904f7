"""The speculation policy, as the engine sees it. It takes and returns plain values, and knows no request or batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from longstride.speculation.drafters.base import NO_PROPOSAL, DraftSamples, Proposal, Proposer
from longstride.speculation.policy.budget import Candidates, VerifyBudget
from longstride.speculation.policy.calibrator import Calibrator
from longstride.speculation.policy.cost_model import CostModel, Load, StepTiming
from longstride.speculation.policy.draft_gate import DraftGate


class DraftPlan(NamedTuple):
    """What the next step does about speculation."""

    run_draft_step: bool
    verify: bool


@dataclass(slots=True)
class RequestDrafts:
    """One request's latest draft tokens, which follow the tokens that the host has seen. Only the policy writes it."""

    proposer: Proposer
    calibrator: Calibrator
    proposal: Proposal = NO_PROPOSAL
    accept_probs: Sequence[float] = ()  # of the first draft tokens, as far as they are worth considering

    @property
    def token_ids(self) -> list[int]:
        return self.proposal.tokens


class SpeculationPolicy:
    """Decides when the draft model runs and how many draft tokens are verified."""

    def __init__(self, costs: CostModel, adaptive: bool) -> None:
        self.costs = costs
        self.adaptive = adaptive
        self._budget = VerifyBudget(costs, adaptive)
        self._gate = DraftGate(self._budget)
        self._corrections = Calibrator.new_shared()
        self._outcomes: list[tuple[Calibrator, Proposal, list[int]]] = []
        self._timings: list[StepTiming] = []
        self._overlapped: list[StepTiming] = []
        self._last_step_synced = True

    def new_request(self, proposer: Proposer) -> RequestDrafts:
        return RequestDrafts(proposer, Calibrator(self._corrections))

    def propose(
        self,
        drafts: RequestDrafts,
        token_ids: list[int],
        new_token_ids: list[int],
        samples: DraftSamples | None,
        max_drafts: int,
    ) -> None:
        """Replaces a request's draft tokens after a step has added `new_token_ids` to its `token_ids`.

        `samples` is the draft step's output, if the request was in one. The request has room for `max_drafts` more.
        """
        if drafts.proposal.tokens:
            self._outcomes.append((drafts.calibrator, drafts.proposal, new_token_ids))
        drafts.proposal = drafts.proposer(token_ids, samples)
        if samples is None:
            drafts.accept_probs = drafts.calibrator.survivals(drafts.proposal, self._budget.least)
            return

        drafts.accept_probs = drafts.calibrator.survivals(drafts.proposal, self._budget.hopeless)
        earned = drafts.accept_probs if drafts.proposal.unmixed is None else drafts.proposal.unmixed
        self._gate.see(earned[: max(0, max_drafts)])

    def plan_draft_step(self, load: Load, token_budget: int) -> DraftPlan:
        """Decides whether the draft model runs for `load.num_drafting` requests after the next step."""
        return DraftPlan(*self._gate.choose(load, token_budget))

    def choose_num_drafts(self, load: Load, candidates: Sequence[Candidates], token_budget: int) -> list[int]:
        """Returns how many of each request's draft tokens to verify, at most `token_budget` in all."""
        return self._budget.lengths(load, candidates, token_budget)

    def record_step(self, timing: StepTiming) -> None:
        """Queues the timing of a step that held only decode rows."""
        self._timings.append(timing)

    def update(self) -> None:
        """Learns from what is queued. Call it after the next launch, so that a GPU does not wait for it."""
        for calibrator, proposal, new_token_ids in self._outcomes:
            calibrator.learn(proposal, new_token_ids)
        self._outcomes.clear()

        for timing in self._timings:
            self._learn_timing(timing)
        self._timings.clear()

        self._budget.review()
        self._gate.review()

    def reset(self) -> None:
        """Drops what is queued. What was learnt stays, since it cannot change an output."""
        self._outcomes.clear()
        self._timings.clear()
        self._overlapped.clear()

    def _learn_timing(self, timing: StepTiming) -> None:
        """A step that was launched behind another seems short if the host collected that one late.

        So such steps count only by the median of three, which also spares the host most of the learning.
        """
        if not timing.overlapped and (timing.needs_sync or self._last_step_synced):
            self.costs.note(timing.load, timing.num_drafts, timing.draft_context_len, timing.seconds)
        elif not timing.needs_sync:
            self._overlapped.append(timing)
            if len(self._overlapped) == 3:
                median = sorted(self._overlapped, key=lambda each: each.seconds)[1]
                self.costs.note(median.load, 0, 0, median.seconds)
                self._overlapped.clear()
        self._last_step_synced = timing.needs_sync
