"""Runs Python's signal handlers between steps, so that what they raise cannot leave a step half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]


@contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Holds back each signal that has a Python handler, until the yielded function is called or the block ends."""
    handlers = _find_python_handlers()
    pending: dict[int, FrameType | None] = {}
    is_deferring = True

    def defer(signum: int, frame: FrameType | None) -> None:
        if is_deferring:
            pending[signum] = frame
        else:  # a handler that was already restored has raised before this one could be restored
            handlers[signum](signum, frame)

    def deliver() -> None:
        while pending:
            signum, frame = pending.popitem()
            handlers[signum](signum, frame)

    try:
        for signum in handlers:
            signal.signal(signum, defer)
        yield deliver
    finally:
        is_deferring = False
        for signum, handler in handlers.items():
            if signal.getsignal(signum) is defer:  # a handler may have installed another
                signal.signal(signum, handler)
        deliver()


def _find_python_handlers() -> dict[int, _Handler]:
    """Returns the handlers that can interrupt this thread, by signal number."""
    if threading.current_thread() is not threading.main_thread():
        return {}

    handlers: dict[int, _Handler] = {}
    for signum in signal.valid_signals():
        handler = signal.getsignal(signum)
        if callable(handler):
            handlers[int(signum)] = handler
    return handlers
