"""Steps the engine on a thread of its own, and passes requests and pieces between it and the event loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager

from longstride.text.answer import Answer, Piece
from longstride.text.pipeline import Pipeline

log = logging.getLogger("longstride")

_Mailbox = asyncio.Queue[Piece | None]  # None: the engine has stopped
_Order = tuple[Callable[[Answer], None], Sequence[Answer]]


class EngineStopped(Exception):
    """The engine has failed or is shutting down, so a request cannot be finished."""


class EngineThread:
    """Made and used on the event loop. The two threads share only a queue of orders, and wake the loop once a step."""

    def __init__(self, pipeline: Pipeline, on_stopped: Callable[[], None]) -> None:
        self.failure: BaseException | None = None
        self._pipeline = pipeline
        self._on_stopped = on_stopped
        self._stopped = False
        self._loop = asyncio.get_running_loop()
        self._orders: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()
        self._mailboxes: dict[Answer, _Mailbox] = {}
        self._thread = threading.Thread(target=self._work, name="longstride-engine", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._stopped:
            raise EngineStopped("the engine has failed" if self.failure else "the server is shutting down")

    @contextmanager
    def running(self, answers: Sequence[Answer]) -> Iterator[AsyncIterator[Piece]]:
        """Submits the answers and gives their pieces as they come. Leaving aborts those that are not finished."""
        self.check()
        mailbox = _Mailbox()
        self._mailboxes.update(dict.fromkeys(answers, mailbox))
        self._orders.put((self._pipeline.submit, answers))
        try:
            yield self._pieces(mailbox, len(answers))
        finally:
            self._orders.put((self._pipeline.abort, answers))
            for answer in answers:
                del self._mailboxes[answer]

    def stop(self) -> None:
        """Ends the thread after its current step. Safe in a signal handler."""
        self._orders.put(None)

    def join(self) -> None:
        self._thread.join()

    async def _pieces(self, mailbox: _Mailbox, unfinished: int) -> AsyncIterator[Piece]:
        while unfinished:
            if piece := await mailbox.get():
                unfinished -= piece.finish_reason is not None
                yield piece
            else:
                self.check()

    def _deliver(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if mailbox := self._mailboxes.get(piece.answer):
                mailbox.put_nowait(piece)

    def _announce_stop(self) -> None:
        self._stopped = True
        for mailbox in self._mailboxes.values():
            mailbox.put_nowait(None)
        self._on_stopped()

    def _work(self) -> None:
        try:
            while self._follow_orders():
                if pieces := self._pipeline.step():
                    self._loop.call_soon_threadsafe(self._deliver, pieces)
        except BaseException as error:
            self.failure = error
            log.exception("The engine has failed")
        self._loop.call_soon_threadsafe(self._announce_stop)

    def _follow_orders(self) -> bool:
        """Returns once there is a step to take, or False when told to stop."""
        while not (self._orders.empty() and self._pipeline.engine.busy):
            order = self._orders.get()
            if order is None:
                return False
            action, answers = order
            for answer in answers:
                action(answer)
        return True
