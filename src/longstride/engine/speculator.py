"""Adds drafts to a scheduled batch, and learns from what became of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longstride.engine.batch import Batch
from longstride.engine.request import Request
from longstride.engine.scheduler import Scheduler
from longstride.speculation.drafters.base import NO_PROPOSAL, Drafter, Proposal, Proposer
from longstride.speculation.policy.budget import Offer, VerifyBudget
from longstride.speculation.policy.calibrator import Calibrator
from longstride.speculation.policy.cost_model import Load
from longstride.speculation.policy.draft_gate import DraftGate


@dataclass(slots=True)
class _Track:
    propose: Proposer
    record: Calibrator
    chain: Proposal = NO_PROPOSAL  # it follows the tokens that the host has seen
    survivals: Sequence[float] = ()
    verified: bool = False  # whether its last row had drafts, so that the device may hold a wrong one as its anchor


class Speculator:
    def __init__(self, drafter: Drafter, budget: VerifyBudget, scheduler: Scheduler) -> None:
        self.drafter, self.budget = drafter, budget
        self.rounds = self.tokens = 0  # generated rows, and the tokens that came of them
        self.cycles: list[tuple[Batch, float, bool]] = []  # the arguments of `time`, until `review`
        self._lessons: list[tuple[Calibrator, Proposal, list[int]]] = []
        self._scheduler, self._rests = scheduler, DraftGate(budget)
        self._plain: list[tuple[float, Load]] = []
        self._awaited = True  # whether the last cycle timed was
        self._tracks: dict[Request, _Track] = {}
        self._corrections = Calibrator.new_shared()

    def extend(self, batch: Batch) -> None:
        """Drafts take only the tokens and pages that the scheduler left, so they delay and preempt nobody."""
        sampling, offering, offers, context = [], [], [], 0
        for request, (_, position, length, prompt_length, outputs, _, _) in batch.rows.items():
            if not outputs or position + length < prompt_length or request.isolated:
                continue
            sampling.append(request)
            context += (reached := position + length + 1)
            track = self._tracks.get(request)
            if track and (track.survivals or track.verified) and position >= prompt_length:
                offering.append(request)
                offers.append(Offer(track.survivals[: request.max_length - reached], reached))
        if not sampling:
            return
        drafted, verifies = self._choose_drafted(sampling, context) if self.drafter.has_draft_model else ([], True)
        room = min(batch.tokens_left, batch.outputs_left, batch.generated_left) if verifies else 0
        lengths = self.budget.lengths(Load(len(sampling), context, len(drafted)), offers, room)
        for request, length in zip(offering, lengths, strict=True):
            self._add_drafts(batch, request, length)
        batch.drafted = [request for request in drafted if self._reserve_draft_step(batch, request)]
        batch.awaited |= bool(batch.drafted) or any(lengths)

    def chain(self, request: Request) -> list[int]:
        return self._tracks[request].chain.tokens

    def advance(self, request: Request, tokens: list[int], records: NDArray[np.void] | None) -> None:
        """Takes the tokens that a row gave, and the records of the draft step if the request was in one."""
        if track := self._tracks.get(request):
            self.rounds, self.tokens = self.rounds + 1, self.tokens + len(tokens)
            if track.chain.tokens:
                self._lessons.append((track.record, track.chain, tokens))
        else:
            track = self._tracks[request] = _Track(self.drafter.proposer(), Calibrator(self._corrections))
        track.chain = chain = track.propose(request.tokens, records)
        if records is None:
            track.survivals = track.record.survivals(chain, self.budget.least)
        else:
            track.survivals = track.record.survivals(chain, self.budget.hopeless)
            earned = track.survivals if chain.unmixed is None else chain.unmixed
            self._rests.see(earned[: max(0, request.max_length - len(request.tokens) - 1)])

    def forget(self, request: Request) -> None:
        self._tracks.pop(request, None)

    def reset(self) -> None:
        """Forgets all requests and cycles. What was learnt stays, since it cannot change an output."""
        self._tracks.clear()
        self._lessons.clear()
        self._plain.clear()
        self.cycles.clear()

    def review(self) -> None:
        """Learns from the last cycle. It is kept for after the next launch, so that a GPU does not wait for it."""
        for record, chain, tokens in self._lessons:
            record.learn(chain, tokens)
        for cycle in self.cycles:
            self.time(*cycle)
        self._lessons, self.cycles = [], []
        self.budget.review()
        self._rests.review()

    def time(self, batch: Batch, seconds: float, overlapped: bool) -> None:
        """Only cycles that do nothing but answer tell what drafts cost.

        A step that was launched behind another seems short if the host collected that one late. So such steps count
        only by the median of three plain ones, which also spares the host most of the learning.
        """
        context = drafts = keys = 0
        for _, position, length, prompt_length, _, count, _ in batch.rows.values():
            if position < prompt_length or length != 1 + count:
                return
            context, drafts, keys = context + position + 2, drafts + count, keys + count * position
        load = Load(len(batch.rows), context, len(batch.drafted))
        if not overlapped and (batch.awaited or self._awaited):
            self.budget.costs.note(load, drafts, keys, seconds)
        elif not batch.awaited:
            self._plain.append((seconds, load))
            if len(self._plain) == 3:
                seconds, load = sorted(self._plain)[1]
                self.budget.costs.note(load, 0, 0, seconds)
                self._plain.clear()
        self._awaited = batch.awaited

    def _choose_drafted(self, sampling: list[Request], context: int) -> tuple[list[Request], bool]:
        """The requests of the draft step, and whether the cycle may verify drafts."""
        capacity = self._scheduler.capacity
        drafted = [r for r in sampling if r.next_output + 2 < r.max_length][: capacity.draft_tiers[-1]]
        if not drafted:
            return [], True
        room = min(capacity.max_batch_tokens, capacity.max_batch_outputs) - len(sampling)
        runs, verifies = self._rests.choose(Load(len(sampling), context, len(drafted)), room)
        return drafted if runs else [], verifies

    def _add_drafts(self, batch: Batch, request: Request, length: int) -> None:
        track, row = self._tracks[request], batch.rows[request]
        anchor = row.position + row.length - 1
        if len(request.tokens) <= anchor:
            return  # its anchor is still in flight; if its drafts look good, the host waits and has them next time
        if length and not self._scheduler.reserve(request, anchor + 1 + length, batch):
            length = 0
        if length or track.verified:
            batch.guessed.append((request.slot, anchor, [request.tokens[anchor], *track.chain.tokens[:length]]))
            batch.rows[request] = row.with_drafts(length)
        track.verified = length > 0

    def _reserve_draft_step(self, batch: Batch, request: Request) -> bool:
        row = batch.rows[request]
        return self._scheduler.reserve(request, row.position + row.length + 1 + self.drafter.num_drafts, batch)
