"""Runs a request's answers for as long as its client stays, and sends them whole or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Protocol, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from longstride.errors import GenerationError, RequestError
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.server.async_engine import AsyncEngine
from longstride.server.common.client import Client
from longstride.server.common.encoding import Json, json_response
from longstride.server.errors import EngineStoppedError
from longstride.server.output_queue import OutputQueue
from longstride.server.request_logger import RequestLogger

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 5.0  # a stream is silent for at most twice this long

_QUICK_ENTRIES = 1024  # tokens and log-probabilities that take a millisecond or two to word
_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the opening and the keep-alives back
)


class ResponseFormatter(Protocol):
    """How one API spells the answers to one request. Streamed parts are complete server-sent events."""

    answers: Sequence[OutputState]

    def whole(self, pieces: list[OutputDelta]) -> Json | list[Json]: ...
    def opening(self) -> str: ...
    def chunk(self, piece: OutputDelta) -> str: ...
    def closing(self) -> str: ...
    def keep_alive(self) -> str: ...
    def failure(self, message: str, status: int) -> str: ...


class Reply(Response):
    """`names` are what /abort_request knows it by."""

    def __init__(
        self, engine: AsyncEngine, wording: ResponseFormatter, *, streamed: bool, names: Collection[str] = ()
    ) -> None:
        super().__init__()
        self._engine = engine
        self._wording = wording
        self._streamed = streamed
        self._names = names
        self._logged_pieces: list[OutputDelta] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answers = self._wording.answers
        logger: RequestLogger | None = scope["app"].state.request_logger
        async with self._logging(logger, scope["path"]) if logger else nullcontext():
            with self._engine.generate(answers, scope["arrival_time"], scope["tenant"], self._names) as mailbox:
                client = Client(receive, send)
                await client.attend(self._stream(mailbox, client) if self._streamed else self._whole(mailbox, client))

    @asynccontextmanager
    async def _logging(self, logger: RequestLogger, path: str) -> AsyncIterator[None]:
        answers = self._wording.answers
        number = await run_in_threadpool(logger.log_received, path, answers)
        self._logged_pieces = []
        try:
            yield
        finally:
            await run_in_threadpool(logger.log_ended, number, answers, self._logged_pieces)

    def _keep_for_log(self, pieces: list[OutputDelta]) -> None:
        if self._logged_pieces is not None:
            self._logged_pieces += pieces

    async def _whole(self, mailbox: OutputQueue, client: Client) -> None:
        pieces = [piece async for news in mailbox for piece in news]
        self._keep_for_log(pieces)
        response = await _worded(pieces, lambda pieces: json_response(self._wording.whole(pieces)))
        await client.start(response.raw_headers)
        await client.write(bytes(response.body), last=True)

    async def _stream(self, mailbox: OutputQueue, client: Client) -> None:
        await client.start(list(_EVENT_HEADERS))
        waker = asyncio.create_task(_wake_regularly(mailbox))
        try:
            await self._send_events(mailbox, client)
            ending = self._wording.closing()
        except RequestError as error:
            ending = self._wording.failure(str(error), 400)
        except GenerationError as error:
            ending = self._wording.failure(str(error), 500)
        except EngineStoppedError as error:
            ending = self._wording.failure(str(error), 503)
        finally:
            waker.cancel()
        await client.write(ending.encode(), last=True)

    async def _send_events(self, mailbox: OutputQueue, client: Client) -> None:
        """Sends the opening at once, then the outputs, and a keep-alive whenever they leave the stream silent."""
        with mailbox.writing():
            await client.write(self._wording.opening().encode())
        last_write = time.monotonic()
        async for pieces in mailbox:
            self._keep_for_log(pieces)
            events = await _worded(pieces, lambda pieces: "".join(map(self._wording.chunk, pieces)))
            if not events and time.monotonic() - last_write >= KEEP_ALIVE_SECONDS:
                events = self._wording.keep_alive()
            if events:
                with mailbox.writing():
                    await client.write(events.encode())
                last_write = time.monotonic()


async def _wake_regularly(mailbox: OutputQueue) -> None:
    """One timer for the stream, since a timeout on each wait would slow every token."""
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        mailbox.wake()


async def _worded(pieces: list[OutputDelta], word: Callable[[list[OutputDelta]], T]) -> T:
    quick = sum(map(_entries, pieces)) <= _QUICK_ENTRIES
    return word(pieces) if quick else await run_in_threadpool(word, pieces)


def _entries(piece: OutputDelta) -> int:
    """A wording may repeat all of an answer's log-probabilities, and its prompt's, with any piece."""
    state = piece.state
    counts = (state.params.logprobs, state.params.prompt_logprobs)
    scored = len(state.prompt_logprobs) + (piece.state.num_output_tokens if piece.logprobs else 0)
    return len(piece.token_ids) + (scored and scored * (1 + max(count or 0 for count in counts)))
