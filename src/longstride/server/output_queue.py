"""Holds one HTTP request's deltas until its client can take them."""

import asyncio
from collections.abc import Callable, Collection
from typing import Self

from longstride.errors import RequestError
from longstride.frontend.output_state import OutputDelta
from longstride.server.tenant import TenantState

# The deltas that may arrive during one write to a client: this many, and more for each further output of the request.
MAX_BACKLOG = 8192
BACKLOG_PER_OUTPUT = 32


class OutputQueue:
    """Gives one reader the deltas of a request's outputs. Only the event loop uses it.

    Each turn of `async for` gives all the deltas that have come since the last. After `wake` there may be none.
    """

    def __init__(
        self, num_outputs: int, tenant: TenantState, request_ids: Collection[str], *, abort: Callable[[], None]
    ) -> None:
        self.tenant = tenant
        self.request_ids = request_ids
        self.num_unfinished = num_outputs
        self._abort = abort

        self._deltas: list[OutputDelta] = []
        self._error: Exception | None = None
        self._is_woken = False
        self._has_news = asyncio.Event()
        self._write = _Write(max_backlog=MAX_BACKLOG + BACKLOG_PER_OUTPUT * (num_outputs - 1))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[OutputDelta]:
        while not (self._deltas or self._is_woken):
            if self._error:
                raise self._error
            if not self.num_unfinished:
                raise StopAsyncIteration
            self._has_news.clear()
            await self._has_news.wait()

        deltas = self._deltas
        self._deltas = []
        self._is_woken = False
        return deltas

    def wake(self) -> None:
        """Gives the reader a turn even if no delta has come."""
        self._is_woken = True
        self._has_news.set()

    def writing(self) -> "_Write":
        """Marks a write to the client. Deltas that pile up at other times are the server's delay, not the client's."""
        return self._write

    def put(self, delta: OutputDelta) -> None:
        if not self.num_unfinished:
            return
        if delta.finish_reason == "error":
            assert delta.state.error
            self.fail(delta.state.error)
            return

        write = self._write
        if write.is_waiting:
            write.backlog += 1
            if write.backlog > write.max_backlog:
                self._deltas.clear()
                message = f"the client fell {write.max_backlog} events behind; read the stream as it comes"
                self.fail(RequestError(message))
                return

        if delta.finish_reason:
            self.num_unfinished -= 1
        self._deltas.append(delta)
        self._has_news.set()

    def fail(self, error: Exception) -> None:
        """Aborts the outputs that are not finished. The reader gets the error after the deltas that wait."""
        if self.num_unfinished:
            self.close()
            self._error = error
            self._has_news.set()

    def close(self) -> None:
        """Aborts the outputs that are not finished."""
        if self.num_unfinished:
            self.num_unfinished = 0
            self._abort()
        # An error's traceback holds its readers, and with them the whole request, until a full collection.
        self._error = None


class _Write:
    """Counts the deltas that arrive during a write. It is a class, since `contextmanager` would slow every token."""

    def __init__(self, max_backlog: int) -> None:
        self.max_backlog = max_backlog
        self.backlog = 0
        self.is_waiting = False

    def __enter__(self) -> None:
        self.backlog = 0
        self.is_waiting = True

    def __exit__(self, *_: object) -> None:
        self.is_waiting = False
