"""The messages between the front end's process and the engine's.

The front end sends `Start`, and the engine replies with `Ready`. From then on commands go one way, and a `Report` comes
back after each step. `Failed` may come at any time, and is the engine's last message.

Options and exceptions are pickled. That is safe, since only the two processes hold the socket.
"""

import pickle
import traceback
from typing import NamedTuple, Self

from msgspec import Struct

from longstride.config.options import EngineOptions
from longstride.engine.protocol import Control, EngineInfo, EngineOutput, EngineRequest, LoraAdapter, Stats


class _Message(Struct, tag=True, array_like=True):
    """A message is an array that begins with the name of its class."""


# From the front end to the engine.


class StartArguments(NamedTuple):
    """What the engine's process needs to load the model that the front end has opened."""

    model: str
    options: EngineOptions
    commits: dict[str, str]  # the hub commits that the front end has pinned
    log_level: int


class Start(_Message):
    pickled_arguments: bytes


class Add(_Message):
    request: EngineRequest


class KeepAdapter(_Message):
    """Sends an adapter, which later requests give by its digest alone."""

    adapter: LoraAdapter


class DropAdapter(_Message):
    """No later request gives this digest. Open requests keep their adapter."""

    digest: bytes


class PixelsKey(NamedTuple):
    cache_salt: str | None
    digest: bytes


class KeepPixels(_Message):
    """Sends an image's pixels, which later requests leave out."""

    key: PixelsKey
    pixels: bytes


class DropPixels(_Message):
    """Forgets an image's pixels. Open requests keep them."""

    key: PixelsKey


class Abort(_Message):
    request_id: int


class AbortAll(_Message):
    """Aborts every open request."""


class FlushCache(_Message):
    """Forgets every cached prefix."""


class RunControl(_Message):
    command: Control


class Ping(_Message):
    """Asks for a report that shows that all earlier commands have been run."""

    number: int


class Close(_Message):
    """Makes the engine free what it holds, and exit with status 0."""


_Transfer = KeepAdapter | DropAdapter | KeepPixels | DropPixels
Command = Start | Add | _Transfer | Abort | AbortAll | FlushCache | RunControl | Ping | Close


# From the engine to the front end.


class Ready(_Message):
    info: EngineInfo
    stats: Stats


class Report(_Message):
    """All the outputs of one step, and the engine's state after it. An idle engine reports after commands too."""

    outputs: list[EngineOutput]
    stats: Stats
    last_ping: int


class Failed(_Message):
    """The exception that stopped the engine, or kept it from starting."""

    pickled_error: bytes
    traceback_text: str

    @classmethod
    def from_exception(cls, error: Exception) -> Self:
        try:
            pickled_error = pickle.dumps(error)
            pickle.loads(pickled_error)
        except Exception:  # some classes cannot be rebuilt from their arguments
            pickled_error = pickle.dumps(RuntimeError(repr(error)))

        text = "".join(traceback.format_exception(error)).rstrip()
        return cls(pickled_error, text.encode(errors="backslashreplace").decode())

    def to_exception(self) -> Exception:
        """Returns an exception of the same type. Its cause holds the engine's traceback."""
        error: Exception = pickle.loads(self.pickled_error)
        error.__cause__ = EngineTraceback(self.traceback_text)
        return error


class EngineTraceback(Exception):
    """Shows where an exception was raised in the engine's process."""


Event = Ready | Report | Failed
