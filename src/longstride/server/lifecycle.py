"""Puts an engine behind the HTTP server, and ends each when the other ends."""

import asyncio
import gc
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from longstride.errors import LongstrideError
from longstride.frontend.front_end import FrontEnd
from longstride.platform.processes import tune_for_worker_threads
from longstride.server.app import App
from longstride.server.async_engine import AsyncEngine
from longstride.server.http_server import HttpServer
from longstride.server.settings import ServerSettings
from longstride.server.stats_logger import StatsLogger

log = logging.getLogger("longstride")

# A supervisor may signal every process, and a launcher such as torchrun then passes the same SIGTERM on. One that comes
# this soon after the first is taken for such a duplicate.
DUPLICATE_SIGNAL_SECONDS = 1.0


class Server:
    """Serves a loaded model. It is made on the HTTP server's event loop.

    SIGTERM lets open requests finish. Ctrl-C, a second SIGTERM and a failed engine end them with errors.
    """

    def __init__(self, front_end: FrontEnd, http_server: HttpServer, settings: ServerSettings) -> None:
        self.engine = AsyncEngine(front_end)
        self.stats_logger = StatsLogger(front_end.client)
        self.http_server = http_server
        self._model_name = settings.model_names[0]
        self._drain_start_time = 0.0
        self._must_stop_now = False

        self.app = App(
            front_end,
            self.engine,
            self.stats_logger,
            settings,
            on_loopback=http_server.is_on_loopback,
            response_counts=http_server.recorder.response_counts,
        )

    async def serve_until_stopped(self) -> None:
        """Raises `LongstrideError` if the engine's failure was the cause."""
        http_server = self.http_server
        http_server.should_stop = self._stop_if_due
        http_server.recorder.known_paths = self.app.paths
        http_server.gate.open(self.app)
        log.info("Serving %s, and a chat page, at %s", self._model_name, http_server.url)

        stats_task = asyncio.create_task(self.stats_logger.run())
        try:
            await http_server.wait_until_stopped()
        finally:
            stats_task.cancel()
            self.engine.stop()
            await self.engine.wait_until_stopped()

        failure = self.engine.failure
        if failure is not None:
            cause = failure if isinstance(failure, LongstrideError) else repr(failure)
            raise LongstrideError(f"the engine failed ({cause}); start the server again")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Only sets flags for the next tick, since a signal handler may interrupt the event loop anywhere."""
        now = time.monotonic()
        if not self.engine.is_draining:
            self.engine.is_draining = True
            self._drain_start_time = now

        is_second_signal = now - self._drain_start_time > DUPLICATE_SIGNAL_SECONDS
        if sig == signal.SIGINT or is_second_signal:
            self._must_stop_now = True

    def _stop_if_due(self) -> bool:
        """Stops the engine if a signal has asked for that by now, and returns whether it has stopped."""
        is_drained = self.engine.is_draining and self.engine.admission.num_admitted == 0
        if is_drained or self._must_stop_now:
            self.engine.stop()
        return self.engine.is_stopped


def serve(front_end: FrontEnd, http_server: HttpServer, settings: ServerSettings) -> None:
    """Serves until a signal or the engine's failure."""

    async def main() -> None:
        server = Server(front_end, http_server, settings)
        gc.freeze()  # the HTTP stack lives until exit, and every full collection would walk it
        with _signals_sent_to(server):
            await server.serve_until_stopped()

    # Wherever the engine is, the event loop shares the GIL with the threads that prepare requests.
    tune_for_worker_threads()
    http_server.take_event_loop().run(main())


@contextmanager
def _signals_sent_to(server: Server) -> Iterator[None]:
    previous_handlers = {}
    for signum in (signal.SIGINT, signal.SIGTERM):
        previous_handlers[signum] = signal.signal(signum, server.handle_exit)
    try:
        yield
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
