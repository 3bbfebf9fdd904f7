"""Recomputes finished answers as prompts, so that the next turn finds them in the prefix cache."""

from collections import deque
from dataclasses import dataclass, replace

from longstride.cache.prefix_tree import Node
from longstride.engine.batch import Batch
from longstride.engine.kv_cache_manager import TAIL
from longstride.engine.request import Request
from longstride.engine.scheduler import Scheduler

BACKLOG = 64
PIECES = 8  # to a full step; a request that arrives waits for one


@dataclass
class _Job:
    request: Request
    prompt_length: int  # before its answer
    reached: Node | None = None  # it has a checkpoint only so that the next piece can start there


class IdlePrefill:
    """Each piece is a request of one step, so between two it holds nothing that a real request could need."""

    def __init__(self, scheduler: Scheduler) -> None:
        capacity, self._scheduler = scheduler.capacity, scheduler
        self._page = capacity.page_size
        self._piece = max(1, capacity.max_batch_tokens // PIECES // self._page) * self._page
        wanted = (
            capacity.prefix_caching and not capacity.decode_kv_reusable and self._piece <= capacity.max_batch_tokens
        )
        # The backlog fits in half of the cache, so that old answers cannot push out new ones.
        most = min(BACKLOG, max(1, capacity.num_snapshots // 4)) if capacity.num_snapshots else BACKLOG
        self._room = capacity.max_cached_pages * self._page // 2
        self.jobs: deque[_Job] = deque(maxlen=most if wanted else 0)

    def add(self, request: Request) -> None:
        if request.isolated:
            return
        length = len(request.tokens)
        if (length - 1) // self._page > (request.prompt_length - 1) // self._page:
            whole = replace(request, prompt_length=length, next_output=length - 1, guide=None)
            self.jobs.append(_Job(whole, request.prompt_length))
            while len(self.jobs) > 1 and sum(job.request.prompt_length for job in self.jobs) > self._room:
                self.jobs.popleft()

    def schedule(self) -> Batch | None:
        """A piece of the oldest answer, for an idle engine. Its request must be removed once it is launched."""
        scheduler = self._scheduler
        while self.jobs:
            job, batch = self.jobs[0], Batch(self._piece, 0, 0)
            request, last = job.request, (job.request.prompt_length - 1) // self._page * self._page
            scheduler.start(request, batch)
            evicted = request.computed <= job.prompt_length - TAIL - self._page
            end = min(request.computed + self._piece, last)
            if end == last or evicted:
                self.jobs.popleft()
            if end > request.computed and not evicted:
                scheduler.reserve(request, request.length, batch)
                if job.reached:
                    scheduler.pages.unsave(job.reached)
                request.cuts = [end]
                scheduler.add_row(request, batch)
                job.reached = request.path[end // self._page - 1]
                return batch
            scheduler.remove(request)
        return None
