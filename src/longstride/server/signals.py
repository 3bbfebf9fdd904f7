"""What SIGTERM does until the server takes requests. This imports no torch, so that it is in place at once."""

import os
import signal
from contextlib import suppress
from types import FrameType

import psutil


def exit_on_sigterm() -> None:
    """Makes SIGTERM end the process and its TP workers with status 0. The HTTP server later replaces the handler."""
    signal.signal(signal.SIGTERM, _exit)


def _exit(number: int, frame: FrameType | None) -> None:
    """Raises no SystemExit, which an import or a finaliser could swallow, and which would wait for downloads."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            child.kill()
    os._exit(0)
