"""Sends one response to a client, which may disconnect or stop reading at any time."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable
from contextlib import suppress

from starlette.types import Message, Receive, Send

from longstride.server.listener import CLIENT_TIMEOUT_SECONDS

log = logging.getLogger("longstride")

_SLICE_BYTES = 2**16


class ClientConnection:
    """The ASGI channel of one response."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._pending_message: Message | None = None  # the one whose send is waiting for the client

    async def run_while_connected(self, work: Awaitable[None]) -> None:
        """Awaits the work. If the client disconnects or stalls, it cancels the work and returns."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(self._expire_when_gone(deadline))
                try:
                    await work
                finally:
                    watcher.cancel()

    async def send_headers(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        message = {"type": "http.response.start", "status": 200, "headers": list(headers)}
        await self._send_message(message)

    async def send_body(self, data: bytes, *, is_last: bool = False) -> None:
        """Sends data in slices. Each waits for the client, so the transport never buffers much."""
        start = 0
        while len(data) - start > _SLICE_BYTES:
            end = start + _SLICE_BYTES
            await self._send_message(_body_message(data[start:end], more_body=True))
            start = end
        await self._send_message(_body_message(data[start:], more_body=not is_last))

    async def _send_message(self, message: Message) -> None:
        self._pending_message = message
        await self._send(message)
        self._pending_message = None

    async def _expire_when_gone(self, deadline: asyncio.Timeout) -> None:
        await self._wait_until_gone()
        deadline.reschedule(0)

    async def _wait_until_gone(self) -> None:
        """Returns once the client has disconnected, or one send has waited for a whole `CLIENT_TIMEOUT_SECONDS`.

        It looks for a stalled send only now and then, since a timer on each send would slow every token.
        """
        while True:
            pending_before = self._pending_message
            try:
                async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                    received = await self._receive()
            except TimeoutError:
                if pending_before and pending_before is self._pending_message:
                    log.warning("Dropped a client that read nothing for %d s", CLIENT_TIMEOUT_SECONDS)
                    return
            else:
                if received["type"] == "http.disconnect":
                    return


def _body_message(body: bytes, *, more_body: bool) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": more_body}
