"""Runs Python's signal handlers between steps, so that what they raise cannot leave a step half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Holds each signal that has a Python handler until the yielded function is called, or the block ends."""
    handlers = _python_handlers()
    pending: dict[int, FrameType | None] = {}
    deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if deferring:
            pending[number] = frame
        else:  # a handler that was already restored raised before this one could be
            handlers[number](number, frame)

    def deliver() -> None:
        while pending:
            number, frame = pending.popitem()
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield deliver
    finally:
        deferring = False
        for number, handler in handlers.items():
            if signal.getsignal(number) is defer:  # a handler may have installed another
                signal.signal(number, handler)
        deliver()


def _python_handlers() -> dict[int, Callable[[int, FrameType | None], Any]]:
    """The handlers that can interrupt this thread."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    installed = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
    return {number: handler for number, handler in installed.items() if callable(handler)}
