"""Where one request's pieces wait until its client can take them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection

from longstride.errors import RequestError
from longstride.text.answer import Piece

MAX_BACKLOG = 8192  # pieces


class Mailbox:
    """Used on the event loop alone."""

    def __init__(self, answers: int, names: Collection[str], abort: Callable[[], None]) -> None:
        self.names = names
        self._unfinished = answers
        self._abort = abort
        self._pieces: list[Piece] = []
        self._error: Exception | None = None
        self._news = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[list[Piece]]:
        """Each time, all the pieces that have come since the last."""
        while self._unfinished or self._pieces or self._error:
            if self._pieces:
                pieces, self._pieces = self._pieces, []
                yield pieces
            elif self._error:
                raise self._error
            else:
                self._news.clear()
                await self._news.wait()

    def put(self, piece: Piece) -> None:
        if self._error:
            return
        if piece.finish_reason == "error":
            self.fail(RequestError(piece.answer.request.failure))
        elif piece.answer.streamed and len(self._pieces) >= MAX_BACKLOG:
            self._pieces.clear()
            self.fail(RequestError(f"the client fell {MAX_BACKLOG} events behind; read the stream as it comes"))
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
