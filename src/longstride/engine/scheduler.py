"""Chooses each step's rows: first come, first served. It knows no tensors."""

from collections import deque
from dataclasses import dataclass, field

from longstride.cache.pool import Pool
from longstride.engine.capacity import Capacity
from longstride.engine.request import Request
from longstride.kernels.layout import Row


@dataclass
class Batch:
    """One step, and the room left in it."""

    tokens_left: int
    outputs_left: int
    generated_left: int
    rows: dict[Request, Row] = field(default_factory=dict)
    drafted: list[Request] = field(default_factory=list)  # a draft step follows for these
    awaited: bool = False  # whether the next batch needs this one's results

    # What the device needs first.
    admitted: list[Request] = field(default_factory=list)  # their settings
    written: list[tuple[int, int, list[int]]] = field(default_factory=list)  # tokens, by slot and position
    grown: list[Request] = field(default_factory=list)  # their pages


class Scheduler:
    """Only the youngest running request can have more than one token to compute, so a prompt never delays a decode.

    When pages run out, the youngest gives up its own and is later computed again from its first token.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pages, self.slots = Pool(capacity.pages), Pool(capacity.slots)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def schedule(self) -> Batch:
        batch = Batch(self.capacity.step_tokens, self.capacity.step_outputs, self.capacity.step_outputs)
        for request in [r for r in self.running if r.length == r.max_length]:
            self.remove(request)  # its last step is launched, and later steps run after it
        index = 0
        while index < len(self.running) or self._admit(batch):
            request = self.running[index]
            if not self._grow(request, batch) or not self._add_row(request, batch):
                break
            index += 1
        return batch

    def remove(self, request: Request) -> None:
        if request.slot >= 0:
            self.running.remove(request)
            self.slots.give([request.slot])
            self.pages.give(request.pages)
            request.slot, request.pages, request.computed, request.accepted = -1, [], 0, 0
        elif request in self.waiting:
            self.waiting.remove(request)

    def preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.appendleft(request)

    def reserve(self, request: Request, tokens: int, batch: Batch) -> bool:
        """Gives a request pages for that many tokens, if they are free."""
        needed = self._pages_needed(request, tokens)
        if needed > self.pages.available or tokens > self.capacity.context:
            return False
        if needed > 0:
            request.pages += self.pages.take(needed)
            batch.grown.append(request)
        return True

    def accept(self, request: Request, drafts: int) -> None:
        """Counts drafts of its last row as computed."""
        request.next_output += drafts
        if request.slot >= 0:
            request.computed += drafts
            request.accepted = drafts

    def _admit(self, batch: Batch) -> bool:
        if not self.waiting or not self.slots.available or not batch.tokens_left:
            return False
        request = self.waiting[0]
        if len(request.tokens) < request.length or self._pages_needed(request, request.length) > self.pages.available:
            return False  # it was preempted with a token still in flight, or it does not fit yet
        [request.slot] = self.slots.take(1)
        self.running.append(self.waiting.popleft())
        batch.admitted.append(request)
        batch.written.append((request.slot, 0, request.tokens))
        return True

    def _pages_needed(self, request: Request, tokens: int) -> int:
        return -(-tokens // self.capacity.page_size) - len(request.pages)

    def _grow(self, request: Request, batch: Batch) -> bool:
        """Gives a request pages for all its tokens. False if it had to be preempted itself."""
        while request.slot >= 0 and not self.reserve(request, request.length, batch):
            if not self._reclaim():
                self.preempt(self.running[-1])
        return request.slot >= 0

    def _reclaim(self) -> bool:
        """Takes back the pages that only drafts had a use for. False if there are none."""
        before = self.pages.available
        for request in self.running:
            if (spare := -self._pages_needed(request, request.length)) > 0:
                self.pages.give(request.pages[-spare:])
                del request.pages[-spare:]
        return self.pages.available > before

    def _add_row(self, request: Request, batch: Batch) -> bool:
        """Adds as many of a request's tokens as fit. False if some are left for a later step."""
        start = request.computed
        end = min(request.length, start + batch.tokens_left, request.next_output + batch.outputs_left)
        if start >= request.prompt_length:
            end = min(end, start + batch.generated_left)
            batch.generated_left -= end - start
        elif end >= request.prompt_length:
            end = request.prompt_length
        else:
            end -= end % self.capacity.prompt_grid
        if end <= start:
            return False
        outputs = max(0, end - request.next_output)
        batch.rows[request] = Row(request.slot, start, end - start, request.prompt_length, outputs, 0, request.accepted)
        batch.tokens_left -= end - start
        batch.outputs_left -= outputs
        caught_up = end == request.length
        request.computed, request.accepted = end, 0
        request.next_output += outputs
        return caught_up
