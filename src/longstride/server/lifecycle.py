"""Starts the engine's thread and the HTTP server, and ends each when the other ends."""

import asyncio
import logging
import signal
import socket
from types import FrameType

import uvicorn

from longstride.errors import LongstrideError
from longstride.server.app import create_app
from longstride.server.engine_thread import EngineThread
from longstride.server.listener import url
from longstride.text.pipeline import Pipeline

log = logging.getLogger("longstride")

_LAST_WORDS_SECONDS = 2  # for clients to read their errors once the engine has stopped


class Server(uvicorn.Server):
    """Made on the event loop. SIGTERM lets open requests finish; Ctrl-C and a failed engine end them with errors."""

    def __init__(self, pipeline: Pipeline, model_name: str) -> None:
        self.engine = EngineThread(pipeline, self._engine_stopped)
        self._model_name = model_name
        app = create_app(pipeline, self.engine, model_name)
        # Clients keep idle connections for 5 s or more; closing one first races with their next request.
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_keep_alive=75
        )
        super().__init__(config)

    async def serve_until_stopped(self, listener: socket.socket) -> None:
        log.info("Serving %s at %s", self._model_name, url(listener))
        try:
            await self.serve([listener])
        finally:
            self.engine.stop()
            await asyncio.to_thread(self.engine.join)
        if self.engine.failure is not None:
            raise LongstrideError(f"the engine failed ({self.engine.failure!r}); start the server again")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self.engine.stop()
        else:
            self.should_exit = True

    def _engine_stopped(self) -> None:
        self.config.timeout_graceful_shutdown = _LAST_WORDS_SECONDS
        self.should_exit = True


def serve(pipeline: Pipeline, model_name: str, listener: socket.socket, api_key: str | None = None) -> None:
    async def main() -> None:
        await Server(pipeline, model_name).serve_until_stopped(listener)

    asyncio.run(main())
