"""Builds requests' constraints on other threads, so that a slow grammar compile stalls no step."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import NamedTuple

from longstride.engine.protocol import ConstraintFactory, Constraints, EngineRequest

NUM_THREADS = 4  # so that a few slow compiles do not hold up the quick ones
WAIT_SECONDS = 0.005  # short, since the caller takes no new request meanwhile
MAX_POPPED = 32  # at a time, since a whole batch can be waiting for one compile


class Build(NamedTuple):
    """A request and the building of its constraints."""

    request: EngineRequest
    arrival_time: float
    constraints: Future[Constraints]


class ConstraintQueue:
    """Holds requests until their constraints are built. Only the engine's thread calls it."""

    def __init__(self, factory: ConstraintFactory | None) -> None:
        self._factory = factory
        self._builds: dict[int, Build] = {}
        # It exists only while there is work, since a forked child would inherit the pool without its threads.
        self._pool: ThreadPoolExecutor | None = None

    def __len__(self) -> int:
        return len(self._builds)

    def add(self, request: EngineRequest, arrival_time: float) -> None:
        assert self._factory, "the engine was built without a constraint factory"
        if self._pool is None:
            self._pool = ThreadPoolExecutor(NUM_THREADS, thread_name_prefix="longstride-constraints")
        constraints = self._pool.submit(self._factory, request)
        self._builds[request.request_id] = Build(request, arrival_time, constraints)

    def remove(self, request_id: int) -> None:
        build = self._builds.pop(request_id, None)
        if build:
            build.constraints.cancel()
        if not self._builds:
            self.clear()

    def wait(self) -> None:
        """Waits a moment, or until a build is done."""
        futures = [build.constraints for build in self._builds.values()]
        wait(futures, WAIT_SECONDS, return_when=FIRST_COMPLETED)

    def pop_done(self) -> list[Build]:
        """Removes and returns the first builds that have ended, in order of arrival."""
        all_done = (build for build in self._builds.values() if build.constraints.done())
        done = list(islice(all_done, MAX_POPPED))
        for build in done:
            self.remove(build.request.request_id)
        return done

    def clear(self) -> None:
        pool = self._pool
        self._pool = None
        self._builds.clear()
        if pool:
            pool.shutdown(wait=False, cancel_futures=True)
