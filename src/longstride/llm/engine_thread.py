"""Steps an engine on a thread of its own, for the streams of an event loop."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from longstride.frontend.front_end import FrontEnd
from longstride.frontend.output_state import OutputDelta, OutputState, take_deltas

Inbox = asyncio.Queue[OutputDelta | Exception]


class EngineThread:
    """Implements `EngineAccess`. The thread runs steps and other actions one at a time, in the order of their calls."""

    def __init__(self, front_end: FrontEnd) -> None:
        self.inboxes: dict[OutputState, Inbox] = {}  # the streams add and remove their own
        self._client = front_end.client
        self._outputs = front_end.outputs
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="longstride-engine")
        self._stepper: asyncio.Task[None] | None = None
        self._may_be_busy = False

    def start(self, action: Callable[[], object]) -> asyncio.Future[object]:
        """Queues an action, and steps the engine afterwards for as long as it is busy."""
        future = asyncio.wrap_future(self._executor.submit(action))
        self._may_be_busy = True
        if self._stepper is None or self._stepper.done():
            self._stepper = asyncio.create_task(self._step_while_busy())
        return future

    async def call(self, action: Callable[[], object]) -> None:
        await self.start(action)

    async def abort_with_outputs(self, states: Sequence[OutputState] | None = None) -> None:
        loop = asyncio.get_running_loop()
        await self.call(lambda: self._send(loop, self._outputs.abort_with_outputs(states)))

    def stop(self, last_action: Callable[[], object], error: Exception) -> Future[object]:
        """Fails the open streams with `error`. No action may be queued afterwards."""
        if self._stepper:
            self._stepper.cancel()
        self._fail_streams(error)
        last = self._executor.submit(last_action)
        self._executor.shutdown(wait=False)
        return last

    async def _step_while_busy(self) -> None:
        loop = asyncio.get_running_loop()
        while self._may_be_busy:
            self._may_be_busy = False
            try:
                is_busy = await loop.run_in_executor(self._executor, self._step, loop)
            except Exception as error:
                self._fail_streams(error)
            else:
                self._may_be_busy |= is_busy

    def _fail_streams(self, error: Exception) -> None:
        for inbox in self.inboxes.values():
            inbox.put_nowait(error)

    def _deliver(self, deltas: list[OutputDelta]) -> None:
        for delta in deltas:
            if delta.state in self.inboxes:
                self.inboxes[delta.state].put_nowait(delta)

    # The rest runs on the thread.

    def _step(self, loop: asyncio.AbstractEventLoop) -> bool:
        if self._client.busy:
            self._send(loop, self._outputs.process(self._client.outputs()))
        return self._client.busy

    def _send(self, loop: asyncio.AbstractEventLoop, changed_states: list[OutputState]) -> None:
        loop.call_soon_threadsafe(self._deliver, take_deltas(changed_states))
