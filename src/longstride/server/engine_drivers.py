"""Connects the event loop to an engine: by a socket if it has its own process, and otherwise by a thread."""

import asyncio
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from longstride.engine.protocol import EngineOutput
from longstride.engine_process.busy_loop import COMMAND_SECONDS, IDLE_DELAY_SECONDS
from longstride.engine_process.client import EngineProcessClient
from longstride.engine_process.replicas import ReplicaClient
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.output_state import OutputDelta, OutputState, take_deltas
from longstride.platform.cores import count_allowed_cpus
from longstride.server.bursts import BurstBuffer
from longstride.server.request_metrics import RequestMetrics

OnDeltas = Callable[[list[OutputDelta]], object]
OnFailure = Callable[[BaseException], object]
_Action = Callable[[], object]

MIN_PAUSE_SECONDS = 0.001  # the event loop's timers are no finer
MAX_PAUSE_SECONDS = 0.05
COMMAND_SHARE = 0.05  # of a slow step's time, which commands may take after it if that is more than COMMAND_SECONDS


class EngineDriver(ABC):
    """Passes commands to an engine, and turns its outputs into deltas.

    Its public methods and both of its callbacks run on the event loop, and none of them waits for the engine.
    """

    def __init__(
        self, front_end: FrontEnd, metrics: RequestMetrics, on_deltas: OnDeltas, on_failure: OnFailure
    ) -> None:
        self._client = front_end.client
        self._output_processor = front_end.outputs
        self._metrics = metrics
        self._on_deltas = on_deltas
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._bursts = BurstBuffer(is_enabled=front_end.info.num_cpu_threads >= count_allowed_cpus())

    def submit(self, states: Sequence[OutputState], arrival_time: float) -> None:
        for state in states:  # one by one, so that steps go on while a large batch is added
            self._run(partial(self._submit, state, states[0], arrival_time))

    def abort(self, states: Sequence[OutputState]) -> None:
        self._run(partial(self._abort, states))

    def abort_with_outputs(self, states: Sequence[OutputState] | None) -> None:
        """Finishes these requests, or all that the engine has, with their outputs so far."""
        self._run(partial(self._abort_with_outputs, states))

    def call(self, action: _Action) -> None:
        """Has an action run on the thread that may use the engine's client."""
        self._run(action)

    def flush_cache(self) -> None:
        self._run(self._client.flush_cache)

    @abstractmethod
    def ping(self) -> asyncio.Future[None]:
        """Returns a future that is done once the engine, between two steps, has run all the commands so far."""

    @abstractmethod
    def stop(self) -> None:
        """Takes no more outputs."""

    @abstractmethod
    async def wait_until_stopped(self) -> None:
        """Waits until the engine's client is no longer in use."""

    @abstractmethod
    def _run(self, action: _Action) -> None:
        """Runs an action, now or later, on the one thread that may use the engine's client."""

    # The rest runs on that thread.

    def _submit(self, state: OutputState, first_of_group: OutputState, arrival_time: float) -> None:
        self._metrics.record_submitted(state, arrival_time)
        self._output_processor.submit(state, first_of_group)

    def _abort(self, states: Sequence[OutputState]) -> None:
        for state in states:
            self._metrics.record_ended(state, "abort")
            self._output_processor.abort(state)

    def _abort_with_outputs(self, states: Sequence[OutputState] | None) -> None:
        aborted = self._output_processor.abort_with_outputs(states)
        self._metrics.record_progress(aborted)
        self._deliver(self._bursts.add(take_deltas(aborted)))

    def _deliver(self, deltas: list[OutputDelta]) -> None:
        if deltas:
            self._loop.call_soon_threadsafe(self._on_deltas, deltas)

    def _process(self, outputs: list[EngineOutput]) -> list[OutputDelta]:
        """Returns the deltas that are due to be delivered."""
        changed_states = self._output_processor.process(outputs)
        self._metrics.record_progress(changed_states)
        return self._bursts.add(take_deltas(changed_states))


class _PendingPing(NamedTuple):
    number: int
    pong: asyncio.Future[None]


class SocketDriver(EngineDriver):
    """Drives engines in their own processes. The event loop itself sends the commands and reads the outputs.

    Streams get about half of the loop's time at most, so that new requests are not starved: after each round of reading
    and writing, it pauses for as long as the round took. Steps that end meanwhile become one delta for each output. A
    stream's cost is mostly that of its events, so the loop keeps up with any rate of steps.
    """

    _client: EngineProcessClient | ReplicaClient

    def __init__(
        self, front_end: FrontEnd, metrics: RequestMetrics, on_deltas: OnDeltas, on_failure: OnFailure
    ) -> None:
        super().__init__(front_end, metrics, on_deltas, on_failure)
        self._pending_pings: deque[_PendingPing] = deque()
        self._is_stopped = False
        self._resume()
        self._loop.call_soon(self._read_outputs)  # the client may hold messages that the socket no longer shows

    def ping(self) -> asyncio.Future[None]:
        pong = self._loop.create_future()
        self._pending_pings.append(_PendingPing(self._client.ping(), pong))
        return pong

    def stop(self) -> None:
        self._is_stopped = True
        self._loop.remove_reader(self._client.fileno())

    async def wait_until_stopped(self) -> None:
        pass

    def _run(self, action: _Action) -> None:
        action()

    def _read_outputs(self) -> None:
        start_cpu_time = time.thread_time()  # waiting for the GIL is no reason to pause
        try:
            deltas = self._process(self._client.poll_outputs())
        except Exception as error:
            self._on_failure(error)
            return
        self._on_deltas(deltas)

        pings = self._pending_pings
        while pings and pings[0].number <= self._client.last_answered_ping:
            pings.popleft().pong.set_result(None)

        if deltas:  # the streams that they woke are ahead of this in the loop's queue
            self._loop.call_soon(self._pause, start_cpu_time)

    def _pause(self, start_cpu_time: float) -> None:
        round_seconds = time.thread_time() - start_cpu_time
        if round_seconds >= MIN_PAUSE_SECONDS:
            self._loop.remove_reader(self._client.fileno())
            self._loop.call_later(min(round_seconds, MAX_PAUSE_SECONDS), self._resume)

    def _resume(self) -> None:
        if not self._is_stopped:
            self._loop.add_reader(self._client.fileno(), self._read_outputs)


class ThreadDriver(EngineDriver):
    """Steps an engine in this process on a thread of its own, which also processes the outputs.

    The event loop is then woken only for deltas, and a stop string ends its request before the next step.
    """

    def __init__(
        self, front_end: FrontEnd, metrics: RequestMetrics, on_deltas: OnDeltas, on_failure: OnFailure
    ) -> None:
        super().__init__(front_end, metrics, on_deltas, on_failure)
        self._actions: queue.SimpleQueue[_Action | None] = queue.SimpleQueue()  # None ends the thread

        self._client.on_failure(partial(self._run, self._client.check_health))
        self._run(self._client.check_health)  # it may have failed before there was a callback
        self._thread = threading.Thread(target=self._step_until_stopped, name="longstride-engine", daemon=True)
        self._thread.start()

    def ping(self) -> asyncio.Future[None]:
        pong = self._loop.create_future()
        self._run(partial(self._loop.call_soon_threadsafe, pong.set_result, None))
        return pong

    def stop(self) -> None:
        self._actions.put(None)

    async def wait_until_stopped(self) -> None:
        await asyncio.to_thread(self._thread.join)

    def _run(self, action: _Action) -> None:
        self._actions.put(action)

    # The rest runs on the engine's thread.

    def _step_until_stopped(self) -> None:
        try:
            next_step_time = 0.0  # until then, actions come first
            while True:
                if self._client.busy and (self._actions.empty() or time.monotonic() > next_step_time):
                    next_step_time = self._step()
                    continue

                self._deliver(self._bursts.flush())
                action = self._wait_for_action()
                if action is None:
                    return
                if not self._client.busy:
                    next_step_time = time.monotonic() + COMMAND_SECONDS
                action()
        except BaseException as error:
            self._loop.call_soon_threadsafe(self._on_failure, error)

    def _step(self) -> float:
        """Takes a step, and returns the time at which the next one is due."""
        start = time.monotonic()
        self._deliver(self._process(self._client.outputs()))
        end = time.monotonic()
        return end + max(COMMAND_SECONDS, COMMAND_SHARE * (end - start))

    def _wait_for_action(self) -> _Action | None:
        """Spends a long wait on idle prefill, which prepares finished outputs for the next turn of their chats."""
        try:
            return self._actions.get(timeout=IDLE_DELAY_SECONDS)
        except queue.Empty:
            has_idle_work = True
            while has_idle_work and self._actions.empty():
                has_idle_work = self._client.run_idle_step()
            return self._actions.get()


def start_driver(
    front_end: FrontEnd, metrics: RequestMetrics, *, on_deltas: OnDeltas, on_failure: OnFailure
) -> EngineDriver:
    """Starts the driver that suits the front end's client."""
    if isinstance(front_end.client, EngineProcessClient | ReplicaClient):
        return SocketDriver(front_end, metrics, on_deltas, on_failure)
    return ThreadDriver(front_end, metrics, on_deltas, on_failure)
