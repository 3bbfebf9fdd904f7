"""The speculation policy, as the engine sees it. It takes and returns plain values, and knows no request or batch.

The policy maximizes tokens a second. `Calibrator` estimates the tokens, and `CostModel` the seconds. From those two,
`VerifyBudget` picks the draft tokens that a step verifies, and `DraftGate` decides whether the draft model runs.
Where the host runs a step ahead of the device, `Forecaster` stands in for the proposals that it has not seen.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from longstride.speculation.constants import MIN_ACCEPT_PROB
from longstride.speculation.drafters.base import NO_PROPOSAL, DraftSamples, Proposal, Proposer
from longstride.speculation.policy.budget import Candidates, VerifyBudget, rank_drafts
from longstride.speculation.policy.calibrator import Calibrator
from longstride.speculation.policy.cost_model import CostModel, Load, StepTiming
from longstride.speculation.policy.draft_gate import DRAFT_AND_VERIFY, DraftGate, DraftPlan
from longstride.speculation.policy.forecaster import Forecaster


@dataclass(slots=True)
class RequestDrafts:
    """One request's latest draft tokens, which follow the tokens that the host has seen. Only the policy writes it."""

    proposer: Proposer
    forecaster: Forecaster
    proposal: Proposal = NO_PROPOSAL
    samples: DraftSamples | None = None  # the draft step's output, from which the proposal was made
    accept_probs: Sequence[float] = ()  # of the first draft tokens, as far as they are worth considering

    @property
    def token_ids(self) -> list[int]:
        return self.proposal.token_ids


class SpeculationPolicy:
    """Decides when the draft model runs and how many draft tokens are verified.

    Unless it is `adaptive`, the draft model always runs, and every draft token that fits is verified. If it
    `runs_ahead`, it chooses for most rows while the row before is still in flight.
    """

    def __init__(self, costs: CostModel, adaptive: bool, runs_ahead: bool = False) -> None:
        self.costs = costs
        self.adaptive = adaptive
        self.runs_ahead = runs_ahead
        self._forecaster = Forecaster()  # of all requests together; a new one starts from it
        self._calibrator = Calibrator()
        self._budget = VerifyBudget(costs)
        self._gate = DraftGate(costs)

        # Queued until `update`.
        self._outcomes: list[tuple[Proposal, list[int]]] = []  # a proposal, and the tokens that really followed
        self._timings: list[StepTiming] = []

    def new_request(self, proposer: Proposer) -> RequestDrafts:
        return RequestDrafts(proposer, Forecaster(self._forecaster.accept_probs))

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
        drafts.samples = samples

        if not self.adaptive:
            drafts.accept_probs = self._calibrator.accept_probs(proposal)
        elif samples is None:
            drafts.accept_probs = self._calibrator.accept_probs(proposal, self._budget.min_accept_prob)
        else:
            # The gate judges other loads by this proposal too, so it is not cut to what pays at the latest one.
            drafts.accept_probs = self._calibrator.accept_probs(proposal, MIN_ACCEPT_PROB)
        if samples is not None:
            self._record_draft_step(drafts, max_drafts)

    def forecast(self, drafts: RequestDrafts, num_drafts_in_flight: int, num_model_drafts: int) -> list[float]:
        """Returns the acceptance probabilities of the draft tokens that will follow a row in flight.

        The lookahead must first hold through that row. If it does not, the draft model's tokens take its place.
        """
        model_probs = drafts.forecaster.forecast(num_model_drafts)
        lookahead = drafts.proposal.lookahead
        if lookahead is None:
            return model_probs

        min_prob = self._budget.min_accept_prob if self.adaptive else 0
        lookahead_probs = self._calibrator.accept_probs(lookahead, min_prob)[num_drafts_in_flight:]
        if not lookahead_probs:
            return model_probs
        prob_holds, *draft_probs = lookahead_probs
        pairs = zip_longest(draft_probs, model_probs, fillvalue=0.0)
        return [draft_prob + (1 - prob_holds) * model_prob for draft_prob, model_prob in pairs]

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
            self.costs.record(timing)
        self._timings.clear()

        self._budget.precompute()
        self._gate.refresh()

    def reset(self) -> None:
        """Drops what is queued. What was learnt stays, since it cannot change an output."""
        self._outcomes.clear()
        self._timings.clear()

    def _record_draft_step(self, drafts: RequestDrafts, max_drafts: int) -> None:
        accept_probs = drafts.proposal.draft_model_probs
        if accept_probs is None:
            accept_probs = drafts.accept_probs
        if self.runs_ahead:
            self._forecaster.learn(accept_probs)
            drafts.forecaster.learn(accept_probs)
            accept_probs = drafts.forecaster.accept_probs  # the gate must not count on widths that fit each proposal
        if self.adaptive:
            self._gate.record_proposal(accept_probs[: max(0, max_drafts)])
