"""HTTP/1.1 on h11. httptools, which uvicorn prefers if it is installed, sets no limit on headers."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from longstride.server.listener import PATIENCE_SECONDS


class Connection(H11Protocol):
    """uvicorn waits without end for a first request, and for the rest of any request's headers."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._expect_headers(self.cycle is None or self.cycle.response_complete)

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle is not None and not self.cycle.response_complete:
            self._expect_headers(False)

    def connection_lost(self, exc: Exception | None) -> None:
        self._expect_headers(False)
        super().connection_lost(exc)

    def _expect_headers(self, expected: bool) -> None:
        if expected:
            self._deadline = self._deadline or self.loop.call_later(PATIENCE_SECONDS, self.transport.close)
        elif self._deadline:
            self._deadline.cancel()
            self._deadline = None
