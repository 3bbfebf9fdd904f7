"""Middleware for --root-path.

ASGI's own `root_path` leaves the prefix in the path, where every check of a path would have to allow for it.
"""

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RootPathMiddleware:
    """Removes the prefix from a path that has it, so the server works whether or not a proxy has done that."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        prefix = f"{self._root_path}/"
        if scope["path"] == self._root_path:  # the chat page's addresses are relative, so it needs the slash
            await RedirectResponse(prefix)(scope, receive, send)
            return

        if scope["path"].startswith(prefix):
            scope["path"] = scope["path"].removeprefix(self._root_path)
        await self._app(scope, receive, send)
