"""Runs a function on a thread with a large stack.

llguidance's compiler recurses, at several kilobytes a level, and a stack overflow would end the process.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from longstride.platform.memory import process_limits

T = TypeVar("T")

_STACK_BYTES = 256 * 2**20
_STACK_SIZE_LOCK = threading.Lock()


def run_on_deep_stack(function: Callable[[], T]) -> T:
    if process_limits():  # ulimit leaves room for only one such stack
        return _shared_executor().submit(function).result()
    with _start_executor() as executor:
        return executor.submit(function).result()


def reserve_deep_stack() -> None:
    """Under ulimit, starts the shared thread now, before another thread can be given such a stack by accident."""
    if process_limits():
        _shared_executor()


@cache
def _shared_executor() -> ThreadPoolExecutor:
    return _start_executor()


def _start_executor() -> ThreadPoolExecutor:
    executor = ThreadPoolExecutor(max_workers=1)
    # Python can only set the stack size of all new threads at once.
    with _STACK_SIZE_LOCK:
        usual_size = threading.stack_size(_STACK_BYTES)
        try:
            executor.submit(lambda: None)  # starts the thread
        finally:
            threading.stack_size(usual_size)
    return executor
