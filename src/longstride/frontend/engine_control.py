"""Pauses an engine, updates its weights and puts it to sleep, for callers on an event loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Literal, Protocol, get_args

from longstride.engine.protocol import Control, Pause, Resume, Sleep, UpdateWeights, WakeUp
from longstride.errors import RequestError
from longstride.frontend.front_end import FrontEnd

# What becomes of open requests: they end with what they have, they finish first, or they go on after the pause.
PauseMode = Literal["abort", "wait", "keep"]

_POLL_SECONDS = 0.01
_MEMORY_TAGS = {"weights", "kv_cache", "cuda_graph"}  # as vLLM and SGLang name them


class EngineAccess(Protocol):
    """How an event loop reaches its engine."""

    async def call(self, action: Callable[[], object]) -> None:
        """Runs an action on the thread that drives the engine, and waits until the engine has done what that asked."""

    async def abort_with_outputs(self) -> None:
        """Ends every open request, each of which returns its output so far."""


def wake_up_command(tags: Sequence[str] | None) -> WakeUp:
    if isinstance(tags, str) or not _MEMORY_TAGS.issuperset(tags or ()):
        raise RequestError(f"tags must be a list of some of {', '.join(sorted(_MEMORY_TAGS))}")
    return WakeUp(weights_only=bool(tags) and "kv_cache" not in (tags or ()))


class EngineControl:
    """Runs one operation at a time, to its end even if its caller is cancelled. Requests that arrive meanwhile wait."""

    def __init__(self, front_end: FrontEnd, engine: EngineAccess) -> None:
        self.is_paused = False
        self.is_sleeping = False
        self.weight_version = "default"
        self._front_end = front_end
        self._engine = engine
        self._lock = asyncio.Lock()

    async def pause(self, mode: PauseMode) -> None:
        async def pause() -> None:
            await self._stop_steps(mode)
            self.is_paused = True

        if mode not in get_args(PauseMode):
            raise RequestError(f"mode must be {' or '.join(get_args(PauseMode))}")
        await self._run(pause)

    async def resume(self) -> None:
        async def resume() -> None:
            await self._send(Resume())
            self.is_paused = False

        await self._run(resume)

    async def update_weights(self, command: UpdateWeights, version: str | None, mode: PauseMode = "wait") -> None:
        """Only a request that a pause has kept open gets tokens from both the old weights and the new."""

        async def update() -> None:
            async with self._between_steps(mode):
                await self._send(command)
                self.weight_version = version or self.weight_version

        await self._run(update)

    async def sleep(self) -> None:
        async def sleep() -> None:
            async with self._between_steps("wait"):
                await self._send(Sleep())
                self.is_sleeping = True

        await self._run(sleep)

    async def wake_up(self, tags: Sequence[str] | None) -> None:
        async def wake_up() -> None:
            command = wake_up_command(tags)
            await self._send(command)
            self.is_sleeping = self.is_sleeping and command.weights_only

        await self._run(wake_up)

    async def _run(self, operation: Callable[[], Awaitable[None]]) -> None:
        async def run_alone() -> None:
            async with self._lock:
                await operation()

        await asyncio.shield(run_alone())

    @asynccontextmanager
    async def _between_steps(self, mode: PauseMode) -> AsyncIterator[None]:
        await self._stop_steps(mode)
        try:
            yield
        finally:
            if not self.is_paused:
                await self._send(Resume())

    async def _stop_steps(self, mode: PauseMode) -> None:
        outputs = self._front_end.outputs
        await self._engine.call(outputs.hold_new_requests)
        try:
            if mode == "wait" and not (self.is_paused or self.is_sleeping):
                while outputs.has_open_requests:
                    await asyncio.sleep(_POLL_SECONDS)
                    await self._engine.call(lambda: None)  # it raises if the engine has stopped
            await self._send(Pause())
            if mode == "abort":
                await self._engine.abort_with_outputs()
        finally:
            await self._engine.call(outputs.release_new_requests)

    async def _send(self, command: Control) -> None:
        client = self._front_end.client
        await self._engine.call(lambda: client.control(command))
        error = client.stats().control_error
        if error:
            raise RequestError(error)
