"""Connects the scheduler to a drafter and to the speculation policy."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from longstride.engine.batch import Batch, Chunk
from longstride.engine.capacity import Capacity
from longstride.engine.request import Request
from longstride.kernels.layout import Row
from longstride.speculation.draft_source import DraftSource
from longstride.speculation.drafters.base import Drafter, DraftSamples
from longstride.speculation.policy.budget import Candidates
from longstride.speculation.policy.cost_model import Load, StepTiming
from longstride.speculation.policy.policy import RequestDrafts, SpeculationPolicy


class DraftChoice(NamedTuple):
    """What the policy would like a step to do. The scheduler grants as much as it has pages for."""

    drafts: dict[Request, DraftSource]  # of the requests that verify any
    drafting: list[Request]  # the draft model should run for these after the step


class Speculator:
    """Keeps each request's latest draft tokens, and chooses which to verify. It changes no request and no batch."""

    def __init__(self, drafter: Drafter, policy: SpeculationPolicy, capacity: Capacity) -> None:
        self.drafter = drafter
        self.policy = policy
        self.num_rounds = 0  # decode rows
        self.num_tokens = 0  # the tokens that they gave
        self._capacity = capacity
        self._drafts: dict[Request, RequestDrafts] = {}

    def choose(self, chunks: Sequence[Chunk], token_budget: int, drafted: Container[Request]) -> DraftChoice:
        """Chooses at most `token_budget` draft tokens to add to a step's chunks, and whom the draft model runs for.

        `drafted` holds the requests for which it ran in the previous step.
        """
        sampling = []
        context_len = 0
        candidates = {}
        for chunk in chunks:
            request = chunk.request
            if not chunk.is_sampling or request.is_isolated or request.forced_output:
                continue
            length_after = chunk.end + 1
            sampling.append(request)
            context_len += length_after

            if chunk.start >= request.prompt_length:
                accept_probs = self._accept_probs(request, is_drafted=request in drafted)
                if accept_probs:
                    candidates[request] = Candidates(accept_probs, length_after)
        if not sampling:
            return DraftChoice({}, [])

        drafting = self._draftable(sampling)
        if drafting:
            max_verify_tokens = min(self._capacity.max_batch_tokens, self._capacity.max_batch_outputs)
            load = Load(len(sampling), context_len, len(drafting))
            draft_plan = self.policy.plan_draft_step(load, max_verify_tokens - len(sampling))
            if not draft_plan.run_draft_step:
                drafting = []
            if not draft_plan.verify:
                token_budget = 0

        load = Load(len(sampling), context_len, len(drafting))
        counts = self.policy.choose_num_drafts(load, list(candidates.values()), token_budget)
        chosen = {}
        for request, num_drafts in zip(candidates, counts, strict=True):
            if num_drafts:
                chosen[request] = self._draft_source(request, num_drafts, is_drafted=request in drafted)
        return DraftChoice(chosen, drafting)

    def draft_ids(self, request: Request, row: Row, source: DraftSource) -> list[int]:
        """Returns a launched row's draft tokens. The host must have seen the row before it, and not yet this one."""
        earliest_anchor = row.position + row.length - row.num_drafts - 1
        return source.token_ids(request.tokens[earliest_anchor:], self._drafts[request].samples)

    def propose(self, request: Request, new_token_ids: list[int], draft_samples: DraftSamples | None) -> None:
        """Makes a request's next draft tokens. `draft_samples` is the draft model's output, if that ran for it."""
        drafts = self._drafts_of(request)
        if len(request.tokens) - len(new_token_ids) > request.prompt_length:
            self.num_rounds += 1
            self.num_tokens += len(new_token_ids)

        max_drafts = request.max_length - len(request.tokens) - 1
        self.policy.propose(drafts, request.tokens, new_token_ids, draft_samples, max_drafts)

    def record_step(self, batch: Batch, seconds: float) -> None:
        """Tells the policy how long a step took, if it only decoded. No other step shows what draft tokens cost."""
        context_len = 0
        num_drafts = 0
        draft_context_len = 0
        for row in batch.rows.values():
            if row.position < row.prompt_length or row.length != 1 + row.num_drafts:
                return
            context_len += row.position + 2  # with its last token and the one that it samples, as in `choose`
            num_drafts += row.num_drafts
            draft_context_len += row.num_drafts * row.position

        load = Load(len(batch.rows), context_len, len(batch.drafting))
        self.policy.record_step(StepTiming(load, num_drafts, draft_context_len, seconds))

    def forget(self, request: Request) -> None:
        self._drafts.pop(request, None)

    def reset(self) -> None:
        """Forgets all requests. What the policy has learnt stays, since it cannot change an output."""
        self._drafts.clear()
        self.policy.reset()

    def _drafts_of(self, request: Request) -> RequestDrafts:
        if request not in self._drafts:
            self._drafts[request] = self.policy.new_request(self.drafter.new_proposer())
        return self._drafts[request]

    def _accept_probs(self, request: Request, *, is_drafted: bool) -> Sequence[float]:
        """Returns the acceptance probabilities of the draft tokens that a request's new row could take."""
        drafts = self._drafts_of(request)
        accept_probs = drafts.accept_probs
        if not _has_seen_anchor(request):
            num_model_drafts = self.drafter.num_drafts if is_drafted else 0
            accept_probs = self.policy.forecast(drafts, request.num_drafts_in_flight, num_model_drafts)
        num_wanted = request.max_length - request.num_tokens
        room = self._capacity.max_model_len - request.max_num_tokens
        return accept_probs[: min(num_wanted, room, self.drafter.max_drafts)]

    def _draft_source(self, request: Request, num_drafts: int, *, is_drafted: bool) -> DraftSource:
        proposal = self._drafts[request].proposal
        if _has_seen_anchor(request):
            return DraftSource(num_drafts, [request.tokens[-1], *proposal.token_ids[:num_drafts]])
        lookahead = proposal.lookahead.token_ids if proposal.lookahead else []
        return DraftSource(num_drafts, lookahead, self.drafter.num_drafts if is_drafted else 0)

    def _draftable(self, sampling: list[Request]) -> list[Request]:
        """Returns the requests that have room for a draft token, as many as the draft model's step holds."""
        if not self.drafter.has_draft_model:
            return []
        with_room = [request for request in sampling if request.num_tokens + 1 < request.max_length]
        return with_room[: self._capacity.draft_tiers[-1]]


def _has_seen_anchor(request: Request) -> bool:
    """Returns whether the host has the token with which a request's newly scheduled row samples."""
    return len(request.tokens) == request.num_computed_tokens
