"""What the server answers while its model loads. This imports little, so that it is in place at once."""

import asyncio

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from longstride.server.common.encoding import json_response
from longstride.server.common.errors import format_openai_error
from longstride.server.page_files import PAGE_FILES, read_page_file
from longstride.server.paths import LIVENESS_PATH, READINESS_PATHS

MAX_WAITING_REQUESTS = 2048


class LoadingGate:
    """Answers probes and serves the chat page until the application exists. Other requests wait for it, unread."""

    def __init__(self, *, webui: bool) -> None:
        self.num_waiting = 0
        self._app: ASGIApp | None = None
        self._has_loading_ended = asyncio.Event()

        self._responses = {LIVENESS_PATH: json_response({"status": "ok"})}
        for path in READINESS_PATHS:
            self._responses[path] = _unavailable("the model is loading", code="model_loading")
        if webui:
            for path in PAGE_FILES:
                self._responses[path] = read_page_file(path)

    def open(self, app: ASGIApp) -> None:
        """Passes the waiting requests, and all later ones, to the application."""
        self._app = app
        self._has_loading_ended.set()

    def fail(self) -> None:
        """Ends the waiting requests with errors, unless it has been opened."""
        self._has_loading_ended.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app or self._responses.get(scope["path"]) or await self._wait_for_app()
        await app(scope, receive, send)

    async def _wait_for_app(self) -> ASGIApp:
        if self.num_waiting >= MAX_WAITING_REQUESTS:
            return _unavailable("the model is loading, and too many requests wait for it", code="model_loading")

        self.num_waiting += 1
        await self._has_loading_ended.wait()
        return self._app or _unavailable("the server stopped before its model had loaded; its log has the cause")


def _unavailable(message: str, code: str | None = None) -> Response:
    response = json_response(format_openai_error(message, 503, code=code), 503)
    response.headers["retry-after"] = "1"
    return response
