"""Connects the scheduler to a drafter and to the speculation policy."""

from collections.abc import Sequence
from typing import NamedTuple

from longstride.engine.batch import Batch, Chunk
from longstride.engine.capacity import Capacity
from longstride.engine.request import Request
from longstride.speculation.drafters.base import Drafter, DraftSamples
from longstride.speculation.policy.budget import Candidates
from longstride.speculation.policy.cost_model import Load, StepTiming
from longstride.speculation.policy.policy import RequestDrafts, SpeculationPolicy


class DraftChoice(NamedTuple):
    """What the policy would like a step to do. The scheduler grants as much as it has pages for."""

    drafts: dict[Request, list[int]]  # the tokens to verify; every request whose last row had drafts is listed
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

    def choose(self, chunks: Sequence[Chunk], token_budget: int) -> DraftChoice:
        """Chooses at most `token_budget` draft tokens to add to a step's chunks, and whom the draft model runs for."""
        sampling = []
        context_len = 0
        candidates = {}
        for chunk in chunks:
            request = chunk.request
            if not chunk.is_sampling or request.is_isolated:
                continue
            length_after = chunk.end + 1
            sampling.append(request)
            context_len += length_after

            drafts = self._drafts.get(request)
            if drafts and (drafts.accept_probs or request.had_drafts) and chunk.start >= request.prompt_length:
                accept_probs = drafts.accept_probs[: request.max_length - length_after]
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
            chosen[request] = self._drafts[request].token_ids[:num_drafts]
        return DraftChoice(chosen, drafting)

    def propose(self, request: Request, new_token_ids: list[int], draft_samples: DraftSamples | None) -> None:
        """Makes a request's next draft tokens. `draft_samples` is the draft model's output, if that ran for it."""
        drafts = self._drafts.get(request)
        if drafts is None:
            drafts = self.policy.new_request(self.drafter.new_proposer())
            self._drafts[request] = drafts
        else:
            self.num_rounds += 1
            self.num_tokens += len(new_token_ids)

        max_drafts = request.max_length - len(request.tokens) - 1
        self.policy.propose(drafts, request.tokens, new_token_ids, draft_samples, max_drafts)

    def record_step(self, batch: Batch, seconds: float, *, overlapped: bool) -> None:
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
        self.policy.record_step(StepTiming(load, num_drafts, draft_context_len, seconds, batch.needs_sync, overlapped))

    def forget(self, request: Request) -> None:
        self._drafts.pop(request, None)

    def reset(self) -> None:
        """Forgets all requests. What the policy has learnt stays, since it cannot change an output."""
        self._drafts.clear()
        self.policy.reset()

    def _draftable(self, sampling: list[Request]) -> list[Request]:
        """Returns the requests that have room for a draft token, as many as the draft model's step holds."""
        if not self.drafter.has_draft_model:
            return []
        with_room = [request for request in sampling if request.num_tokens + 1 < request.max_length]
        return with_room[: self._capacity.draft_tiers[-1]]
