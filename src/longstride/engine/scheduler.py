"""Chooses each step's rows: first come, first served. It knows no tensors."""

import time
from collections import deque
from itertools import islice

from longstride.cache.pool import Pool
from longstride.engine.batch import Batch
from longstride.engine.capacity import Capacity
from longstride.engine.kv_cache_manager import TAIL, KVCacheManager
from longstride.engine.protocol import Stats
from longstride.engine.request import Request
from longstride.kernels.layout import Row

LOOK_AHEAD = 4  # waiting requests that are searched for a prefix in common with the one being admitted


class Scheduler:
    """Only the youngest running request can have much to compute, so a prompt does not hold up a decode.

    When pages run out, the youngest gives up its own, and later starts again from what the prefix cache still has.
    """

    def __init__(self, capacity: Capacity, max_drafts: int = 0) -> None:
        self.capacity = capacity
        self.stats = Stats(num_accepted_by_position=[0] * max_drafts)
        self.reset()

    def reset(self) -> None:
        """Starts again with no requests, every slot and page free, and nothing cached."""
        self.prefixes = KVCacheManager(self.capacity)
        self.pages = self.prefixes.tree
        self.slots = Pool(self.capacity.num_slots)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.requests: dict[int, Request] = {}  # every unfinished one, by its id

    def schedule(self) -> Batch:
        batch = Batch(self.capacity.max_batch_tokens, self.capacity.max_batch_outputs, self.capacity.max_batch_outputs)
        running, page = self.running, self.capacity.page_size
        for request in [r for r in running if r.next_output + 1 == r.max_length]:
            self.remove(request)  # its last step is launched, and later steps run after it
        index = 0
        while index < len(running) or self._admit(batch):
            request = running[index]
            if request.length > len(request.pages) * page and not self._grow(request, batch):
                break
            if not self.add_row(request, batch):
                break
            index += 1
        return batch

    def start(self, request: Request, batch: Batch) -> bool:
        """Gives a request a slot, which must be free, and its cached prefix. False if it cannot start yet."""
        [slot] = self.slots.allocate(1)
        if not self.prefixes.attach(request, islice(self.waiting, 1, 1 + LOOK_AHEAD), slot, batch):
            self.slots.free([slot])
            return False
        request.slot = slot
        self.running.append(request)
        batch.admitted.append(request)
        batch.written.append((slot, 0, request.tokens))
        return True

    def remove(self, request: Request) -> None:
        if request.slot >= 0:
            self.running.remove(request)
            self.slots.free([request.slot])
            self.prefixes.detach(request)
            request.slot, request.computed, request.accepted = -1, 0, 0
        elif request in self.waiting:
            self.waiting.remove(request)

    def preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.appendleft(request)
        self.stats.num_preemptions += 1

    def isolate(self, request: Request) -> None:
        """Has a request recomputed in pages of its own, up to the last output that the host has taken."""
        self.remove(request)
        self.prefixes.discard(request)
        request.isolated = True
        if request.params.prompt_logprobs is None or len(request.tokens) > request.prompt_length:
            request.next_output = len(request.tokens) - 1
        else:
            request.next_output = len(request.prompt_logprobs)
        self.waiting.appendleft(request)

    def reserve(self, request: Request, tokens: int, batch: Batch) -> bool:
        """Gives a request pages for that many tokens, if they are free."""
        needed = self._pages_needed(request, tokens)
        if tokens > self.capacity.max_model_len or (needed > 0 and needed > self.pages.available):
            return False
        if needed > 0:
            request.pages += self.pages.allocate(needed)
            batch.grown[request] = None
        return True

    def accept(self, request: Request, drafts: int, accepted: int) -> None:
        """Counts the accepted drafts of its last row as computed."""
        request.next_output += accepted
        if request.slot >= 0:
            request.computed += accepted
            request.accepted = accepted
        self.stats.num_verifies += 1
        self.stats.num_draft_tokens += drafts
        for place in range(accepted):
            self.stats.num_accepted_by_position[place] += 1

    def add_row(self, request: Request, batch: Batch) -> bool:
        """Adds as many of a request's tokens as fit. False if what is left should come before any younger request."""
        start, length, prompt = request.computed, request.length, request.prompt_length
        if start >= prompt:  # its only output is its newest token; this is the hot path, so it calls no `min`
            room = batch.generated_left if batch.generated_left < batch.tokens_left else batch.tokens_left
            end = length if batch.outputs_left else length - 1
            end = end if end - start <= room else start + room
            batch.generated_left -= end - start
        else:
            end = min(prompt, start + batch.tokens_left, request.next_output + batch.outputs_left, *request.cuts[:1])
            end -= end % self.capacity.chunk_alignment if end < prompt else 0
        if end <= start:
            return False
        outputs = end - request.next_output if end > request.next_output else 0
        batch.rows[request] = Row(request.slot, start, end - start, prompt, outputs, 0, request.accepted)
        batch.tokens_left -= end - start
        batch.outputs_left -= outputs
        others_may_follow = end == length or (request.cuts == [end] and length - end < self.capacity.page_size + TAIL)
        request.computed, request.accepted = end, 0
        request.next_output += outputs
        self.prefixes.advance(request, batch)
        return others_may_follow

    def _admit(self, batch: Batch) -> bool:
        if not self.waiting or not self.slots.available or not batch.tokens_left:
            return False
        request = self.waiting[0]
        if len(request.tokens) < request.length or not self.start(request, batch):
            return False  # it was preempted with a token still in flight, or it does not fit yet
        self.waiting.popleft()
        if not request.started:
            request.started, request.cached_tokens = True, request.computed
            request.queue_seconds = time.monotonic() - request.arrival_time
            self.stats.num_prompt_tokens += request.prompt_length
            self.stats.num_prefix_hit_tokens += request.computed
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
                self.pages.free(request.pages[-spare:])
                del request.pages[-spare:]
        return self.pages.available > before
