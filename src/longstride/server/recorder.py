"""Middleware that gives each request an id, and reports a `RequestRecord` when it has ended."""

import os
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longstride.server.request_record import CLIENT_LEFT_STATUS, OTHER, RequestRecord, sum_usage

Reporter = Callable[[RequestRecord], None]

_ID_HEADER = b"x-request-id"
_VALID_ID = re.compile(rb"[ -~]{1,200}")


class ResponseKind(NamedTuple):
    """The labels of the counter of responses. A client cannot add values to them."""

    route: str
    method: str
    status: int


class RecorderMiddleware:
    """Records every request. A route that generates puts its output states in the scope, as "outputs"."""

    def __init__(self, app: ASGIApp, reporters: Sequence[Reporter]) -> None:
        self.response_counts: Counter[ResponseKind] = Counter()
        self.known_paths: Collection[str] = ()  # these name a request's route even if it is refused before routing
        self._app = app
        self._reporters = reporters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival_time = time.monotonic()
        request_id = _choose_request_id(scope)
        status = CLIENT_LEFT_STATUS

        # Every token passes through here, so it is a plain function, which adds no coroutine.
        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_ID_HEADER, request_id)]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._report(scope, request_id.decode(), status, arrival_time)

    def _report(self, scope: Scope, request_id: str, status: int, arrival_time: float) -> None:
        seconds = time.monotonic() - arrival_time
        outputs = scope.pop("outputs", None)  # an idle connection keeps its last scope
        record = RequestRecord(
            request_id=request_id,
            method=scope["method"],
            path=scope["path"],
            route=self._find_route(scope),
            status=status,
            start_time=time.time() - seconds,
            seconds=seconds,
            usage=sum_usage(outputs, arrival_time) if outputs else None,
            headers=scope["headers"],
        )

        self.response_counts[ResponseKind(record.route, record.method_label, status)] += 1
        for report in self._reporters:
            report(record)

    def _find_route(self, scope: Scope) -> str:
        path: str = scope["path"]
        if path in self.known_paths:
            return path
        return getattr(scope.get("route"), "path", OTHER)


def _choose_request_id(scope: Scope) -> bytes:
    """Returns the client's id if it is short and printable, and otherwise a new one."""
    headers: list[tuple[bytes, bytes]] = scope["headers"]
    for name, value in headers:
        if name == _ID_HEADER and _VALID_ID.fullmatch(value):
            return value
    return os.urandom(16).hex().encode()
