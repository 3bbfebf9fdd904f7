"""The HTTP server, which starts before the model loads. This imports little, so that it answers at once."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import uvicorn
import uvloop
from starlette.types import ASGIApp

from longstride.errors import LongstrideError
from longstride.server.access_log import log_request
from longstride.server.connection import Connection
from longstride.server.listener import is_loopback, url_of
from longstride.server.loading import LoadingGate
from longstride.server.recorder import RecorderMiddleware, Reporter
from longstride.server.root_path import RootPathMiddleware
from longstride.server.settings import ServerSettings

_SHUTDOWN_SECONDS = 2  # for clients to read their errors once the engine has stopped
# Clients keep idle connections for 5 s or more, and closing one first races with their next request.
_KEEP_ALIVE_SECONDS = 75


class HttpServer(uvicorn.Server):
    """Runs uvicorn on one event loop from start to end, so that no connection is lost once the model has loaded.

    A thread of its own runs that loop while the caller loads the model. Then the caller takes the loop over.
    """

    def __init__(self, listener: socket.socket, settings: ServerSettings, reporters: Sequence[Reporter]) -> None:
        self.url = url_of(listener, scheme="https" if settings.ssl_certfile else "http") + settings.root_path
        self.is_on_loopback = is_loopback(listener)
        self.gate = LoadingGate(webui=settings.webui)
        self.recorder = RecorderMiddleware(self.gate, reporters)
        self.should_stop: Callable[[], bool] = lambda: False  # it is asked ten times a second

        app: ASGIApp = self.recorder
        if settings.root_path:
            app = RootPathMiddleware(app, settings.root_path)
        super().__init__(_load_config(app, settings))

        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._loop = self._runner.get_loop()
        self._task = self._loop.create_task(self.serve([listener]))
        self._loading_thread = threading.Thread(target=self._loop.run_forever, name="longstride-http", daemon=True)
        self._loading_thread.start()

    def take_event_loop(self) -> asyncio.Runner:
        """Ends the loading thread. From then on, requests are served only while the caller runs the loop."""
        if self._loading_thread.is_alive():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loading_thread.join()
        return self._runner

    async def wait_until_stopped(self) -> None:
        await self._task

    def close(self) -> None:
        """Stops the server if it still runs, as it does when the model has failed to load."""
        with self.take_event_loop() as runner:
            if not self._task.done():
                self.gate.fail()
                self.should_exit = True
                runner.run(self.wait_until_stopped())

    # uvicorn's hooks.

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals alone, since what they mean depends on whether the model has loaded."""
        yield

    async def on_tick(self, counter: int) -> bool:
        return self.should_stop() or await super().on_tick(counter)


@contextmanager
def open_http_server(listener: socket.socket, settings: ServerSettings) -> Iterator[HttpServer]:
    """Starts to answer on the socket, and reports each request as the settings ask."""
    with ExitStack() as stack:
        reporters: list[Reporter] = []
        if settings.access_log:
            reporters.append(log_request)
        if settings.otlp_traces_endpoint:
            reporters.append(_start_tracing(settings.otlp_traces_endpoint, settings.model_names[0], stack))
        yield stack.enter_context(closing(HttpServer(listener, settings, reporters)))


def _start_tracing(endpoint: str, model_name: str, cleanup: ExitStack) -> Reporter:
    try:
        from longstride.server.tracing import Tracer
    except ModuleNotFoundError:
        raise LongstrideError("--otlp-traces-endpoint needs the otel extra: run pip install '.[otel]'") from None

    tracer = cleanup.enter_context(closing(Tracer(endpoint, model_name)))
    return tracer.trace_request


def _load_config(app: ASGIApp, settings: ServerSettings) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        http=Connection,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_keyfile_password=settings.ssl_keyfile_password,
    )
    try:
        config.load()
    except OSError as error:
        raise LongstrideError(
            f"cannot load the TLS certificate and key ({error}); --ssl-certfile and --ssl-keyfile must be a matching "
            "pair of PEM files, and an encrypted key needs --ssl-keyfile-password"
        ) from None
    return config
