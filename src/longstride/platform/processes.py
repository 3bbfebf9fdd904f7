"""Settings of this process as a whole, and the starting and ending of its children. This imports no torch."""

import ctypes
import gc
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

# A terminal or a supervisor sends these to every process. Only the parent acts on them, since it needs its children
# while it drains.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_SWITCH_INTERVAL_SECONDS = 0.0005
_M_ARENA_MAX = -8  # from glibc's malloc.h


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Blocks the stop signals on this thread. A child inherits the mask, so it is safe from its first instruction."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def slow_imports() -> Iterator[None]:
    """Keeps the garbage collector from searching what is imported, now and at exit. With torch that saves a second.

    It affects every object of the process, so it is for our own commands and not for the library.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def tune_for_worker_threads() -> None:
    """Prepares a process in which one thread must stay prompt while others parse requests or compile grammars."""
    # The prompt thread takes the GIL back many times a step, and each time waits this long for a busy worker.
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)

    # glibc gives each thread a heap of its own, and what is freed in one, such as a grammar, serves no other.
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def kill_descendants(pid: int | None = None) -> None:
    """Kills all that a process has started, by default this one. Children go first, so none logs its parent's death."""
    parents_first = psutil.Process(pid).children(recursive=True)
    for process in reversed(parents_first):
        with suppress(psutil.Error):
            process.kill()
