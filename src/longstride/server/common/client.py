"""The far end of one reply, which may leave or stop reading."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress

from starlette.types import Message, Receive, Send

from longstride.server.listener import CLIENT_TIMEOUT_SECONDS

log = logging.getLogger("longstride")

_SLICE_BYTES = 2**16


class Client:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._unsent: Message | None = None

    async def attend(self, work: Awaitable[None]) -> None:
        """Does the work for as long as the client is there."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as stay:
                watch = asyncio.create_task(self._watch(stay))
                try:
                    await work
                finally:
                    watch.cancel()

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._unsent = {"type": "http.response.start", "status": 200, "headers": headers}
        await self._send(self._unsent)
        self._unsent = None

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """In slices, each of which waits for the client, so that the transport never buffers much."""
        for start in range(0, len(data) or last, _SLICE_BYTES):
            end = start + _SLICE_BYTES
            more = end < len(data) or not last
            self._unsent = {"type": "http.response.body", "body": data[start:end], "more_body": more}
            await self._send(self._unsent)
        self._unsent = None

    async def _watch(self, stay: asyncio.Timeout) -> None:
        """It looks now and then for a slice that is stuck, since a timer on each would slow every token."""
        while True:
            before = self._unsent
            try:
                async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                    if (await self._receive())["type"] == "http.disconnect":
                        break
            except TimeoutError:
                if before and before is self._unsent:
                    log.warning("Dropped a client that read nothing for %d s", CLIENT_TIMEOUT_SECONDS)
                    break
        stay.reschedule(0)
