"""What SIGTERM does until the server takes requests. This imports no torch, so that it is in place at once."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import psutil


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM end the process and its TP workers with status 0. The HTTP server has its own handler."""
    previous = signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _exit(number: int, frame: FrameType | None) -> None:
    """Raises no SystemExit, which an import or a finaliser could swallow, and which would wait for downloads."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            child.kill()
    os._exit(0)
