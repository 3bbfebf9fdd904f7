"""Handles SIGTERM until the server takes requests. This imports no torch, so that it is in place at once."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from longstride.platform.processes import kill_descendants


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM end this process with status 0, and its engine and TP workers too.

    The HTTP server installs a handler of its own, which drains.
    """
    previous_handler = signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _exit(signum: int, frame: FrameType | None) -> None:
    """Raises no SystemExit, which an import or a finalizer could swallow, and which would wait for downloads."""
    kill_descendants()
    os._exit(0)
