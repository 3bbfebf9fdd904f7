"""Starts the engine's thread and the HTTP server, and ends each when the other ends."""

import asyncio
import ctypes
import gc
import logging
import platform
import signal
import socket
import sys
import time
from types import FrameType

import uvicorn
import uvloop

from longstride.errors import LongstrideError
from longstride.frontend.front_end import FrontEnd
from longstride.server.app import App
from longstride.server.connection import Connection
from longstride.server.engine_thread import EngineThread
from longstride.server.listener import is_loopback, url
from longstride.server.settings import ServerSettings
from longstride.server.stats_logger import StatsLogger

log = logging.getLogger("longstride")

_LAST_WORDS_SECONDS = 2  # for clients to read their errors once the engine has stopped
# A step takes the GIL back several times, and each time waits this long for a thread that parses or words a request.
_SWITCH_SECONDS = 0.0005
# A supervisor may signal every process, and a launcher such as torchrun then passes the same SIGTERM on.
_ECHO_SECONDS = 1.0
_M_ARENA_MAX = -8


class Server(uvicorn.Server):
    """Made on the event loop. SIGTERM lets open requests finish; Ctrl-C and a failed engine end them with errors."""

    def __init__(self, pipeline: FrontEnd, listener: socket.socket, settings: ServerSettings) -> None:
        self._listener = listener
        self.engine = EngineThread(pipeline, self._engine_stopped)
        self._pulse = StatsLogger(pipeline.client)
        self._model_name = settings.model_names[0]
        self._hurried = False
        self._drain_start = 0.0
        config = uvicorn.Config(
            App(pipeline, self.engine, self._pulse, settings, on_loopback=is_loopback(listener)),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            http=Connection,
            # Clients keep idle connections for 5 s or more; closing one first races with their next request.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
        )
        super().__init__(config)

    async def serve_until_stopped(self) -> None:
        pulse = asyncio.create_task(self._pulse.beat())
        try:
            await self.serve([self._listener])
        finally:
            pulse.cancel()
            self.engine.stop()
            await asyncio.to_thread(self.engine.join)
        if (failure := self.engine.failure) is not None:
            cause = failure if isinstance(failure, LongstrideError) else repr(failure)
            raise LongstrideError(f"the engine failed ({cause}); start the server again")

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Announces the server only once signals are handled."""
        await super().startup(sockets)
        log.info("Serving %s, and a chat page, at %s", self._model_name, ", ".join(map(url, sockets or ())))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.engine.draining:
            self.engine.draining = True
            self._drain_start = time.monotonic()
        if sig == signal.SIGINT or time.monotonic() - self._drain_start > _ECHO_SECONDS:
            self._hurried = True

    async def on_tick(self, counter: int) -> bool:
        if self._hurried or (self.engine.draining and not self.engine.places_taken):
            self.engine.stop()
        return await super().on_tick(counter)

    def _engine_stopped(self) -> None:
        self.should_exit = True


def serve(pipeline: FrontEnd, listener: socket.socket, settings: ServerSettings) -> None:
    async def main() -> None:
        server = Server(pipeline, listener, settings)
        gc.freeze()  # the HTTP stack lives until exit, and every full collection would walk it
        await server.serve_until_stopped()

    sys.setswitchinterval(_SWITCH_SECONDS)
    # glibc gives each pool thread a heap of its own, and what is freed in one, such as a grammar, serves no other.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    uvloop.run(main())
