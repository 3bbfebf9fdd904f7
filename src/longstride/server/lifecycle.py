"""Runs the HTTP server on an engine, and ends each when the other ends."""

import asyncio
import gc
import logging
import signal
import socket
import time
from types import FrameType

import uvicorn
import uvloop

from longstride.errors import LongstrideError
from longstride.frontend.front_end import FrontEnd
from longstride.platform.processes import tune_for_worker_threads
from longstride.server.app import App
from longstride.server.async_engine import AsyncEngine
from longstride.server.connection import Connection
from longstride.server.listener import is_loopback, url_of
from longstride.server.settings import ServerSettings
from longstride.server.stats_logger import StatsLogger

log = logging.getLogger("longstride")

# A supervisor may signal every process, and a launcher such as torchrun then passes the same SIGTERM on. One that comes
# this soon after the first is taken for such a duplicate.
DUPLICATE_SIGNAL_SECONDS = 1.0

_SHUTDOWN_SECONDS = 2  # for clients to read their errors once the engine has stopped
# Clients keep idle connections for 5 s or more, and closing one first races with their next request.
_KEEP_ALIVE_SECONDS = 75


class Server(uvicorn.Server):
    """The HTTP server. It is made on the event loop.

    SIGTERM lets open requests finish. Ctrl-C, a second SIGTERM and a failed engine end them with errors.
    """

    def __init__(self, front_end: FrontEnd, listener: socket.socket, settings: ServerSettings) -> None:
        self.engine = AsyncEngine(front_end)
        self.stats_logger = StatsLogger(front_end.client)
        self._listener = listener
        self._model_name = settings.model_names[0]
        self._drain_start_time = 0.0
        self._must_stop_now = False

        app = App(front_end, self.engine, self.stats_logger, settings, on_loopback=is_loopback(listener))
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            http=Connection,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    async def serve_until_stopped(self) -> None:
        """Raises `LongstrideError` if the engine's failure was the cause."""
        stats_task = asyncio.create_task(self.stats_logger.run())
        try:
            await self.serve([self._listener])
        finally:
            stats_task.cancel()
            self.engine.stop()
            await self.engine.wait_until_stopped()

        failure = self.engine.failure
        if failure is not None:
            cause = failure if isinstance(failure, LongstrideError) else repr(failure)
            raise LongstrideError(f"the engine failed ({cause}); start the server again")

    # uvicorn's hooks.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Announces the server only once signals are handled."""
        await super().startup(sockets)
        log.info("Serving %s, and a chat page, at %s", self._model_name, url_of(self._listener))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Only sets flags for the next tick, since a signal handler may interrupt the event loop anywhere."""
        now = time.monotonic()
        if not self.engine.is_draining:
            self.engine.is_draining = True
            self._drain_start_time = now

        is_second_signal = now - self._drain_start_time > DUPLICATE_SIGNAL_SECONDS
        if sig == signal.SIGINT or is_second_signal:
            self._must_stop_now = True

    async def on_tick(self, counter: int) -> bool:
        """Runs ten times a second, and returns whether to shut down."""
        is_drained = self.engine.is_draining and self.engine.admission.num_admitted == 0
        if is_drained or self._must_stop_now:
            self.engine.stop()
        return self.engine.is_stopped or await super().on_tick(counter)


def serve(front_end: FrontEnd, listener: socket.socket, settings: ServerSettings) -> None:
    """Serves until a signal or the engine's failure."""

    async def main() -> None:
        server = Server(front_end, listener, settings)
        gc.freeze()  # the HTTP stack lives until exit, and every full collection would walk it
        await server.serve_until_stopped()

    # Wherever the engine is, the event loop shares the GIL with the threads that prepare requests.
    tune_for_worker_threads()
    uvloop.run(main())
