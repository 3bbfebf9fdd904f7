"""The engine as the routes see it: they submit outputs on the event loop, and read their deltas from a queue."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from longstride.errors import RequestError
from longstride.frontend.engine_control import EngineControl
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.server.admission import Admission
from longstride.server.engine_drivers import start_driver
from longstride.server.errors import EngineStoppedError
from longstride.server.output_queue import OutputQueue
from longstride.server.request_metrics import RequestMetrics
from longstride.server.tenant import TenantState

log = logging.getLogger("longstride")


class AsyncEngine:
    """Runs the server's requests on an engine, in this process or in its own. It is made and used on the event loop."""

    def __init__(self, front_end: FrontEnd) -> None:
        self.admission = Admission(front_end.info.max_running_requests + front_end.options.max_queued_requests)
        self.metrics = RequestMetrics()
        self.is_draining = False  # whether new requests are refused, while open ones finish
        self.failure: BaseException | None = None
        self.control = EngineControl(front_end, self)
        self._aborts_with_outputs = front_end.options.serves_trainers

        self._stopped: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queues: dict[OutputState, OutputQueue] = {}
        self._driver = start_driver(front_end, self.metrics, on_deltas=self._deliver, on_failure=self._fail)

    @property
    def is_stopped(self) -> bool:
        return self._stopped.done()

    def check_accepting(self) -> None:
        """Raises `EngineStoppedError` unless new requests are welcome."""
        if self.is_draining or self.is_stopped:
            raise self._stopped_error()

    @contextmanager
    def generate(
        self, states: Sequence[OutputState], arrival_time: float, tenant: TenantState, request_ids: Collection[str] = ()
    ) -> Iterator[OutputQueue]:
        """Submits the outputs of one HTTP request. Leaving the block aborts those that are not finished.

        The middleware has admitted the first output already. /abort_request knows the request by its `request_ids`.
        """
        if self.is_stopped:
            raise self._stopped_error()
        self.admission.check_fits(len(states))

        with self.admission.admit(len(states) - 1):
            queue = OutputQueue(len(states), tenant, request_ids, abort=partial(self._driver.abort, states))
            try:
                self._driver.submit(states, arrival_time)
                self._queues.update(dict.fromkeys(states, queue))
                yield queue
            finally:
                queue.close()
                for state in states:
                    self._queues.pop(state, None)

    def abort(self, tenant: TenantState, request_id: str | None) -> None:
        """Ends the tenant's requests that have this id, or with None all of them. Only a trainer gets their outputs."""
        for state, queue in self._queues.items():
            has_id = request_id is None or request_id in queue.request_ids
            if queue.tenant is not tenant or not has_id:
                continue
            if self._aborts_with_outputs:
                self._driver.abort_with_outputs([state])
            else:
                queue.fail(RequestError("the request was aborted through /abort_request"))

    async def abort_with_outputs(self) -> None:
        self._driver.abort_with_outputs(None)
        await self.wait_for_engine()

    async def call(self, action: Callable[[], object]) -> None:
        self._driver.call(action)
        await self.wait_for_engine()

    async def flush_cache(self) -> None:
        self._driver.flush_cache()
        await self.wait_for_engine()

    async def wait_for_engine(self) -> None:
        """Waits until the engine has ended its current step, and has run all that it was asked to do so far."""
        if self.is_stopped:
            raise self._stopped_error()

        pong = self._driver.ping()
        await asyncio.wait([pong, self._stopped], return_when=asyncio.FIRST_COMPLETED)
        if not pong.done():
            raise self._stopped_error()

    def stop(self) -> None:
        """Fails the open requests now. The engine's client is free to close once `wait_until_stopped` has returned."""
        if self.is_stopped:
            return
        self._stopped.set_result(None)
        for queue in self._queues.values():
            queue.fail(self._stopped_error())
        self._driver.stop()

    async def wait_until_stopped(self) -> None:
        await self._driver.wait_until_stopped()

    def _deliver(self, deltas: list[OutputDelta]) -> None:
        for delta in deltas:
            queue = self._queues.get(delta.state)
            if queue is not None:
                queue.put(delta)

    def _fail(self, error: BaseException) -> None:
        self.failure = error
        log.error("The engine has failed", exc_info=error)
        self.stop()

    def _stopped_error(self) -> EngineStoppedError:
        return EngineStoppedError("the engine has failed" if self.failure else "the server is shutting down")
