"""Runs a request's answers for as long as its client stays, and sends them whole or as server-sent events."""

import asyncio
import io
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from longstride.errors import RequestError
from longstride.server.client import Client
from longstride.server.engine_thread import EngineStopped, EngineThread
from longstride.server.mailbox import Mailbox
from longstride.text.answer import Answer, Piece

Json = dict[str, Any]
T = TypeVar("T")

_QUICK_ENTRIES = 1024  # tokens and log-probabilities that take a millisecond or two to word
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]

# ASCII output can carry any Python string, a lone surrogate quoted in an error included.
_ENCODER = json.JSONEncoder(separators=(",", ":"))


class Wording(Protocol):
    """How one API spells the answers to one request. Streamed parts are complete server-sent events."""

    answers: Sequence[Answer]

    def whole(self, pieces: list[Piece]) -> Json | list[Json]: ...
    def opening(self) -> str: ...
    def chunk(self, piece: Piece) -> str: ...
    def closing(self) -> str: ...
    def failure(self, message: str) -> str: ...


def event(data: Json) -> str:
    return f"data: {_dumps(data)}\n\n"


def json_response(data: Json | list[Json], status: int = 200) -> Response:
    return Response(_dumps(data), status, media_type="application/json")


def _dumps(data: Json | list[Json]) -> str:
    """What is worded off the event loop may be huge, and the quick encoder would hold the GIL throughout."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        text = io.StringIO()
        text.writelines(_ENCODER.iterencode(data))
        return text.getvalue()
    return _ENCODER.encode(data)


class Reply(Response):
    """`names` are what /abort_request knows it by."""

    def __init__(self, engine: EngineThread, wording: Wording, *, streamed: bool, names: Collection[str] = ()) -> None:
        super().__init__()
        self._engine = engine
        self._wording = wording
        self._streamed = streamed
        self._names = names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._engine.running(self._wording.answers, scope["arrived"], self._names) as mailbox:
            client = Client(receive, send)
            await client.attend(self._stream(mailbox, client) if self._streamed else self._whole(mailbox, client))

    async def _whole(self, mailbox: Mailbox, client: Client) -> None:
        pieces = [piece async for news in mailbox for piece in news]
        response = await _worded(pieces, lambda pieces: json_response(self._wording.whole(pieces)))
        await client.start(response.raw_headers)
        await client.write(bytes(response.body), last=True)

    async def _stream(self, mailbox: Mailbox, client: Client) -> None:
        await client.start(_EVENT_HEADERS)
        # The opening waits for the first token, since benchmark clients time the first event.
        opening = self._wording.opening()
        try:
            async for pieces in mailbox:
                chunks = await _worded(pieces, lambda pieces: "".join(map(self._wording.chunk, pieces)))
                await client.write((opening + chunks).encode())
                opening = ""
            ending = self._wording.closing()
        except (EngineStopped, RequestError) as error:
            ending = self._wording.failure(str(error))
        await client.write(ending.encode(), last=True)


async def _worded(pieces: list[Piece], word: Callable[[list[Piece]], T]) -> T:
    quick = sum(map(_entries, pieces)) <= _QUICK_ENTRIES
    return word(pieces) if quick else await run_in_threadpool(word, pieces)


def _entries(piece: Piece) -> int:
    """A wording may repeat all of an answer's log-probabilities, and its prompt's, with any piece."""
    request = piece.answer.request
    counts = (request.params.logprobs, request.params.prompt_logprobs)
    scored = len(request.prompt_logprobs) + (piece.answer.token_count if piece.logprobs else 0)
    return len(piece.token_ids) + (scored and scored * (1 + max(count or 0 for count in counts)))
