"""Runs a request's answers for as long as its client stays, and sends them whole or as server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from longstride.server.engine_thread import EngineStopped, EngineThread
from longstride.text.answer import Answer, Piece

Json = dict[str, Any]

# ASCII output can carry any Python string, a lone surrogate quoted in an error included.
_dumps = json.JSONEncoder(separators=(",", ":")).encode


class Wording(Protocol):
    """How one API spells the answers to one request. Streamed parts are complete server-sent events."""

    answers: Sequence[Answer]

    def whole(self, pieces: list[Piece]) -> Json: ...
    def opening(self) -> str: ...
    def chunk(self, piece: Piece) -> str: ...
    def closing(self) -> str: ...
    def failure(self, message: str) -> str: ...


def event(data: Json) -> str:
    return f"data: {_dumps(data)}\n\n"


def json_response(data: Json, status: int = 200) -> Response:
    return Response(_dumps(data), status, media_type="application/json")


class Reply(Response):
    def __init__(self, engine: EngineThread, wording: Wording, *, streamed: bool) -> None:
        super().__init__()
        self._engine = engine
        self._wording = wording
        self._streamed = streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._engine.running(self._wording.answers) as pieces:
            work = self._stream(pieces, send) if self._streamed else self._whole(pieces, scope, receive, send)
            tasks = [asyncio.create_task(work), asyncio.create_task(_client_leaves(receive))]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            for task in done:
                task.result()

    async def _whole(self, pieces: AsyncIterator[Piece], scope: Scope, receive: Receive, send: Send) -> None:
        await json_response(self._wording.whole([piece async for piece in pieces]))(scope, receive, send)

    async def _stream(self, pieces: AsyncIterator[Piece], send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        # The opening waits for the first token, since benchmark clients time the first event.
        opening = self._wording.opening()
        try:
            async for piece in pieces:
                await write(opening + self._wording.chunk(piece))
                opening = ""
        except EngineStopped as error:
            await write(self._wording.failure(str(error)), more=False)
        else:
            await write(self._wording.closing(), more=False)


async def _client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
