"""One HTTP/1.1 connection, on h11. httptools, which uvicorn prefers if it is installed, sets no limit on headers."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from longstride.server.listener import CLIENT_TIMEOUT_SECONDS


class Connection(H11Protocol):
    """Closes a connection whose headers take too long.

    uvicorn itself waits without end for a first request, and for the rest of any request's headers.
    """

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if not self._has_open_request():
            self._start_header_timer()

    def handle_events(self) -> None:
        super().handle_events()
        if self._has_open_request():
            self._cancel_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def _has_open_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _start_header_timer(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(CLIENT_TIMEOUT_SECONDS, self.transport.close)

    def _cancel_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None
