"""Where one request's pieces wait until its client can take them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import contextmanager

from longstride.errors import RequestError
from longstride.frontend.output_state import OutputDelta
from longstride.server.tenant import TenantState

# The pieces that may arrive during one write to a client: this many, and more for each output of the request.
MAX_BACKLOG = 8192
BACKLOG_PER_OUTPUT = 32


class OutputQueue:
    """Used on the event loop alone."""

    def __init__(self, answers: int, tenant: TenantState, names: Collection[str], abort: Callable[[], None]) -> None:
        self.tenant = tenant
        self.names = names
        self._unfinished = answers
        self._abort = abort
        self._pieces: list[OutputDelta] = []
        self._error: Exception | None = None
        self._news = asyncio.Event()
        self._woken = False
        self._max_backlog = MAX_BACKLOG + BACKLOG_PER_OUTPUT * (answers - 1)
        self._backlog: int | None = None  # None unless a write is waiting for the client

    async def __aiter__(self) -> AsyncIterator[list[OutputDelta]]:
        """Each time, all the pieces that have come since the last. After `wake` there may be none."""
        while self._unfinished or self._pieces or self._error:
            if self._pieces or self._woken:
                pieces = self._pieces
                self._pieces = []
                self._woken = False
                yield pieces
            elif self._error:
                raise self._error
            else:
                self._news.clear()
                await self._news.wait()

    def wake(self) -> None:
        """Gives the reader a turn even if no piece has come."""
        self._woken = True
        self._news.set()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Marks a write to the client. Pieces that pile up at other times are the server's delay, not the client's."""
        self._backlog = 0
        try:
            yield
        finally:
            self._backlog = None

    def put(self, piece: OutputDelta) -> None:
        if self._error:
            return
        if self._backlog is not None:
            self._backlog += 1
        if piece.finish_reason == "error":
            assert piece.state.failure
            self.fail(piece.state.failure)
        elif self._backlog and self._backlog > self._max_backlog:
            self._pieces.clear()
            self.fail(RequestError(f"the client fell {self._max_backlog} events behind; read the stream as it comes"))
        else:
            self._unfinished -= piece.finish_reason is not None
            self._pieces.append(piece)
            self._news.set()

    def fail(self, error: Exception) -> None:
        """Ends the answers that are not finished. Their reader gets the error after the pieces that wait."""
        if self._unfinished:
            self.close()
            self._error = error
            self._news.set()

    def close(self) -> None:
        if self._unfinished:
            self._unfinished = 0
            self._abort()
        # An error's traceback holds its readers, and with them the whole request, until a full collection.
        self._error = None
