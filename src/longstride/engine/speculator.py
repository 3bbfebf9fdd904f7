"""Adds drafts to a scheduled batch, and learns from what became of them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longstride.engine.batch import Batch
from longstride.engine.request import Request
from longstride.engine.scheduler import Scheduler
from longstride.speculation.drafters.base import Drafter
from longstride.speculation.policy.budget import Candidates
from longstride.speculation.policy.cost_model import Load, StepTiming
from longstride.speculation.policy.policy import RequestDrafts, SpeculationPolicy


@dataclass(slots=True)
class _Track:
    drafts: RequestDrafts
    verified: bool = False  # whether its last row had drafts, so that the device may hold a wrong one as its anchor


class Speculator:
    def __init__(self, drafter: Drafter, policy: SpeculationPolicy, scheduler: Scheduler) -> None:
        self.drafter, self.policy = drafter, policy
        self.rounds = self.tokens = 0  # generated rows, and the tokens that came of them
        self._scheduler = scheduler
        self._tracks: dict[Request, _Track] = {}

    def extend(self, batch: Batch) -> None:
        """Drafts take only the tokens and pages that the scheduler left, so they delay and preempt nobody."""
        sampling, offering, offers, context = [], [], [], 0
        for request, (_, position, length, prompt_length, outputs, _, _) in batch.rows.items():
            if not outputs or position + length < prompt_length or request.isolated:
                continue
            sampling.append(request)
            context += (reached := position + length + 1)
            track = self._tracks.get(request)
            if track and (track.drafts.accept_probs or track.verified) and position >= prompt_length:
                offering.append(request)
                offers.append(Candidates(track.drafts.accept_probs[: request.max_length - reached], reached))
        if not sampling:
            return
        drafted, verifies = self._choose_drafted(sampling, context) if self.drafter.has_draft_model else ([], True)
        room = min(batch.tokens_left, batch.outputs_left, batch.generated_left) if verifies else 0
        lengths = self.policy.choose_num_drafts(Load(len(sampling), context, len(drafted)), offers, room)
        for request, length in zip(offering, lengths, strict=True):
            self._add_drafts(batch, request, length)
        batch.drafted = [request for request in drafted if self._reserve_draft_step(batch, request)]
        batch.awaited |= bool(batch.drafted) or any(lengths)

    def chain(self, request: Request) -> list[int]:
        return self._tracks[request].drafts.token_ids

    def advance(self, request: Request, tokens: list[int], records: NDArray[np.void] | None) -> None:
        """Takes the tokens that a row gave, and the records of the draft step if the request was in one."""
        if track := self._tracks.get(request):
            self.rounds, self.tokens = self.rounds + 1, self.tokens + len(tokens)
        else:
            track = self._tracks[request] = _Track(self.policy.new_request(self.drafter.proposer()))
        self.policy.propose(track.drafts, request.tokens, tokens, records, request.max_length - len(request.tokens) - 1)

    def forget(self, request: Request) -> None:
        self._tracks.pop(request, None)

    def reset(self) -> None:
        """Forgets all requests and cycles. What was learnt stays, since it cannot change an output."""
        self._tracks.clear()
        self.policy.reset()

    def time(self, batch: Batch, seconds: float, overlapped: bool) -> None:
        """Only cycles that do nothing but answer tell what drafts cost."""
        context = drafts = keys = 0
        for _, position, length, prompt_length, _, count, _ in batch.rows.values():
            if position < prompt_length or length != 1 + count:
                return
            context, drafts, keys = context + position + 2, drafts + count, keys + count * position
        load = Load(len(batch.rows), context, len(batch.drafted))
        self.policy.record_step(StepTiming(load, drafts, keys, seconds, batch.awaited, overlapped))

    def _choose_drafted(self, sampling: list[Request], context: int) -> tuple[list[Request], bool]:
        """The requests of the draft step, and whether the cycle may verify drafts."""
        capacity = self._scheduler.capacity
        drafted = [r for r in sampling if r.next_output + 2 < r.max_length][: capacity.draft_tiers[-1]]
        if not drafted:
            return [], True
        room = min(capacity.max_batch_tokens, capacity.max_batch_outputs) - len(sampling)
        runs, verifies = self.policy.plan_draft_step(Load(len(sampling), context, len(drafted)), room)
        return drafted if runs else [], verifies

    def _add_drafts(self, batch: Batch, request: Request, length: int) -> None:
        track, row = self._tracks[request], batch.rows[request]
        anchor = row.position + row.length - 1
        if len(request.tokens) <= anchor:
            return  # its anchor is still in flight; if its drafts look good, the host waits and has them next time
        if length and not self._scheduler.reserve(request, anchor + 1 + length, batch):
            length = 0
        if length or track.verified:
            batch.guessed.append((request.slot, anchor, [request.tokens[anchor], *track.drafts.token_ids[:length]]))
            batch.rows[request] = row.with_drafts(length)
        track.verified = length > 0

    def _reserve_draft_step(self, batch: Batch, request: Request) -> bool:
        row = batch.rows[request]
        return self._scheduler.reserve(request, row.position + row.length + 1 + self.drafter.num_drafts, batch)
