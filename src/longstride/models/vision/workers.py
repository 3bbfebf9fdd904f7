"""Runs a tower's tasks so that their bits do not depend on the number of threads."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property

import torch

Task = Callable[[], None]


class Workers:
    """Runs tasks that do not depend on each other. On a GPU it launches them in order, and does not wait.

    On a CPU, the way in which torch splits a sum among its threads depends on their number, and idle ones spin on the
    cores that the next step needs. So each task runs on one thread of our own, where torch uses no others.
    """

    def __init__(self, device: torch.device, num_threads: int) -> None:
        self._is_cpu = device.type == "cpu"
        self.num_parallel = max(1, num_threads) if self._is_cpu else 1  # how many tasks run at once

    def run(self, tasks: Sequence[Task]) -> None:
        if not self._is_cpu:
            for task in tasks:
                task()
            return

        futures = [self._pool.submit(task) for task in tasks]
        wait(futures)
        for future in futures:
            future.result()

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        """Starts all the threads, which end when the pool is freed."""
        pool = ThreadPoolExecutor(self.num_parallel, thread_name_prefix="longstride-vision")
        all_started = threading.Barrier(self.num_parallel)

        def limit_own_threads() -> None:
            torch.get_num_threads()  # a thread's first call applies torch's default, which would undo the next line
            torch.set_num_threads(1)
            all_started.wait()

        # The setting belongs to the thread that makes it, but it also becomes the default for new threads.
        default = torch.get_num_threads()
        try:
            wait([pool.submit(limit_own_threads) for _ in range(self.num_parallel)])
        finally:
            all_started.abort()  # if a thread could not start, the others must not wait for it
            torch.set_num_threads(default)
        return pool
