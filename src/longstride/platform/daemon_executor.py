"""A thread pool for jobs that may never return, such as reads from a hung disk.

Python cannot exit until every job of a `ThreadPoolExecutor` has ended.
"""

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

_Result = TypeVar("_Result")
_Jobs = SimpleQueue[Callable[[], None] | None]  # None ends a thread

_POLL_SECONDS = 0.05


class DaemonExecutor:
    """Runs jobs in order. Python's exit waits for them, unless one takes more than `hung_seconds`."""

    def __init__(self, num_threads: int, name: str, hung_seconds: float) -> None:
        self._jobs: _Jobs = SimpleQueue()
        self._lock = threading.Lock()  # so that no job is queued behind the end
        self._is_shut_down = False
        self._end_threads = weakref.finalize(self, self._jobs.put, None)
        for index in range(num_threads):
            _Worker(self._jobs, f"{name}-{index}", hung_seconds).start()

    def submit(self, function: Callable[..., _Result], *args: object) -> Future[_Result]:
        future: Future[_Result] = Future()
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("the executor has been shut down")
            self._jobs.put(partial(_run_job, future, partial(function, *args)))
        return future

    def shutdown(self) -> None:
        """Returns at once. The threads end after the jobs that are queued."""
        with self._lock:
            self._is_shut_down = True
            self._end_threads()


class _Worker(threading.Thread):
    def __init__(self, jobs: _Jobs, name: str, hung_seconds: float) -> None:
        super().__init__(name=name, daemon=True)
        self._jobs = jobs
        self._hung_seconds = hung_seconds
        self._job_start_time: float | None = None

    def run(self) -> None:
        for job in iter(self._jobs.get, None):
            self._job_start_time = time.monotonic()
            job()
            self._job_start_time = None
            del job  # or its arguments would live until the next one
        self._jobs.put(None)  # for the next thread

    def finish(self) -> None:
        self._jobs.put(None)
        while self.is_alive() and not self._is_hung():
            self.join(_POLL_SECONDS)

    def _is_hung(self) -> bool:
        start_time = self._job_start_time
        return start_time is not None and time.monotonic() - start_time > self._hung_seconds


def _run_job(future: Future[_Result], function: Callable[[], _Result]) -> None:
    is_wanted = future.set_running_or_notify_cancel()
    if not is_wanted:
        return
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)


@atexit.register
def _finish_workers() -> None:
    """A thread that is inside torch while the interpreter ends may abort the process."""
    for thread in threading.enumerate():
        if isinstance(thread, _Worker):
            thread.finish()
