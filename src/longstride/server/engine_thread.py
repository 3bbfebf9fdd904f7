"""Steps the engine on a thread of its own, and passes requests and pieces between it and the event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from longstride.errors import RequestError
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.output_state import OutputDelta, OutputState, take_deltas
from longstride.platform.cores import allowed_cpus
from longstride.server.output_queue import OutputQueue
from longstride.server.request_metrics import RequestMetrics
from longstride.server.tenant import TenantState

log = logging.getLogger("longstride")

_LULL_SECONDS = 0.05
# Where the event loop has to take a CPU from the step, it is woken only this often: about 2% of the time is then its.
_BURST_SECONDS, _FOR_EACH_STREAM, _LONGEST_BURST = 0.025, 0.007, 0.2

_Order = Callable[[], object] | None  # None: stop


class EngineStopped(Exception):
    """The engine has failed or is shutting down, so a request cannot be finished."""


class QueueFull(Exception):
    """A request found no place, and may be sent again."""


class EngineThread:
    """Made and used on the event loop. The two threads share only a queue of orders and the finished pieces."""

    def __init__(self, pipeline: FrontEnd, on_stopped: Callable[[], None]) -> None:
        self.failure: BaseException | None = None
        self.draining = False
        self.meter = RequestMetrics()
        # One for each answer, from its request's first byte until its reply's last.
        self.places = pipeline.info.max_running_requests + pipeline.options.max_queued_requests
        self.places_taken = 0
        self._pipeline = pipeline
        self._on_stopped = on_stopped
        self._loop = asyncio.get_running_loop()
        self._stopped = self._loop.create_future()
        self._orders: queue.SimpleQueue[_Order] = queue.SimpleQueue()
        self._mailboxes: dict[OutputState, OutputQueue] = {}
        self._crowded = pipeline.info.num_cpu_threads >= allowed_cpus()
        self._held: list[OutputDelta] = []
        self._due = 0.0
        self._thread = threading.Thread(target=self._work, name="longstride-engine", daemon=True)
        pipeline.client.on_failure(partial(self._orders.put, pipeline.client.check_health))
        self._orders.put(pipeline.client.check_health)
        self._thread.start()

    def check(self) -> None:
        """Raises unless new requests are welcome."""
        if self.draining or self._stopped.done():
            raise self._why_stopped()

    def check_size(self, answers: int) -> None:
        if answers > self.places:
            raise RequestError(
                f"the request asks for {answers} answers, and the server holds {self.places}; "
                "split it or raise --max-queued-requests"
            )

    @contextmanager
    def holding(self, places: int) -> Iterator[None]:
        if self.places_taken + places > self.places:
            raise QueueFull("the queue is full; try again shortly or raise --max-queued-requests")
        self.places_taken += places
        try:
            yield
        finally:
            self.places_taken -= places

    @contextmanager
    def running(
        self, answers: Sequence[OutputState], arrived: float, tenant: TenantState, names: Collection[str] = ()
    ) -> Iterator[OutputQueue]:
        """Submits the answers of a request that holds a place. Leaving aborts those that are not finished."""
        if self._stopped.done():
            raise self._why_stopped()
        self.check_size(len(answers))
        with self.holding(len(answers) - 1):
            mailbox = OutputQueue(len(answers), tenant, names, lambda: self._orders.put(partial(self._abort, answers)))
            self._orders.put(partial(self._submit, answers, arrived))
            self._mailboxes.update(dict.fromkeys(answers, mailbox))
            try:
                yield mailbox
            finally:
                mailbox.close()
                for answer in answers:
                    del self._mailboxes[answer]

    def abort(self, tenant: TenantState, name: str | None) -> None:
        """Fails the tenant's requests that have this name, or with None all of them."""
        for mailbox in self._mailboxes.values():
            if mailbox.tenant is tenant and (name is None or name in mailbox.names):
                mailbox.fail(RequestError("the request was aborted through /abort_request"))

    async def between_steps(self, action: Callable[[], object]) -> None:
        """Has the engine's thread do something, and waits for it."""
        done = self._loop.create_future()
        self._orders.put(action)
        self._orders.put(partial(self._loop.call_soon_threadsafe, done.set_result, None))
        await asyncio.wait([done, self._stopped], return_when=asyncio.FIRST_COMPLETED)
        if not done.done():
            raise self._why_stopped()

    def stop(self) -> None:
        """Fails the open requests now, and ends the thread after its current step."""
        if not self._stopped.done():
            self._stopped.set_result(None)
            self._orders.put(None)
            for mailbox in self._mailboxes.values():
                mailbox.fail(self._why_stopped())
            self._on_stopped()

    def join(self) -> None:
        self._thread.join()

    def _why_stopped(self) -> EngineStopped:
        return EngineStopped("the engine has failed" if self.failure else "the server is shutting down")

    def _deliver(self, pieces: list[OutputDelta]) -> None:
        for piece in pieces:
            if mailbox := self._mailboxes.get(piece.state):
                mailbox.put(piece)

    # The rest runs on the engine's thread.

    def _work(self) -> None:
        try:
            while self._follow_orders():
                grown = self._pipeline.advance()
                pieces = take_deltas(grown)
                self.meter.step(grown, pieces)
                self._held += pieces
                ends = any(piece.finish_reason or len(piece.token_ids) == piece.state.token_count for piece in pieces)
                if ends or time.monotonic() >= self._due:  # an answer's first and last tokens never wait
                    self._hand_over()
        except BaseException as error:
            self.failure = error
            log.exception("The engine has failed")
            self._loop.call_soon_threadsafe(self.stop)

    def _hand_over(self) -> None:
        if self._held:
            self._loop.call_soon_threadsafe(self._deliver, self._held)
            if self._crowded:
                streams = len({piece.state for piece in self._held})
                self._due = time.monotonic() + min(_BURST_SECONDS + _FOR_EACH_STREAM * streams, _LONGEST_BURST)
            self._held = []

    def _follow_orders(self) -> bool:
        """Returns once there is a step to take, or False when told to stop."""
        while not (self._orders.empty() and self._pipeline.client.busy):
            self._hand_over()
            order = self._next_order()
            if order is None:
                return False
            order()
        return True

    def _next_order(self) -> _Order:
        """A lull goes to preparing finished answers for the next turn of their chats."""
        try:
            return self._orders.get(timeout=_LULL_SECONDS)
        except queue.Empty:
            while self._orders.empty() and self._pipeline.client.run_idle_step():
                pass
            return self._orders.get()

    def _submit(self, answers: Sequence[OutputState], arrived: float) -> None:
        for answer in answers:
            self.meter.open(answer, arrived)
            self._pipeline.submit(answer)

    def _abort(self, answers: Sequence[OutputState]) -> None:
        for answer in answers:
            self.meter.close(answer, "abort")
            self._pipeline.abort(answer)
