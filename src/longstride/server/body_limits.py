"""Reads, limits, parses and validates JSON bodies without holding up the event loop or the engine."""

import asyncio
import json
from bisect import bisect_left
from collections.abc import Callable, Coroutine
from itertools import accumulate
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from longstride.errors import RequestError
from longstride.server.engine_thread import QueueFull
from longstride.server.listener import PATIENCE_SECONDS

MAX_BODY_BYTES = 16 * 2**20
MAX_OPEN_BYTES = 512 * 2**20  # of all bodies that are being read, or wait to be parsed
MAX_DEPTH = 128
MAX_VALUES = 2**20
MAX_CONTAINERS = 2**17  # each costs the garbage collector time, during which no thread runs

_SLICE_BYTES = 2**14
_SLOWEST = 2**14  # bytes a second, once a body has had its first minute

# For each lane, its largest body and how many it prepares at once. Together they leave half of Starlette's 40 threads.
_LANES = {2**14: 12, 2**16: 4, 2**18: 2, 2**20: 1, MAX_BODY_BYTES: 1}

_open: dict[int, int] = {}  # the size of each such body that is not small

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = [(byte in b"[{") - (byte in b"]}") for byte in range(256)]


class BodyLanes:
    """Limits how many bodies are parsed, rendered and tokenised at once, which takes about 100 times their size.

    Each range of sizes has a lane of its own, so a body never waits behind much larger ones.
    """

    def __init__(self) -> None:
        self._sizes = list(_LANES)
        self._semaphores = [asyncio.Semaphore(width) for width in _LANES.values()]

    def for_size(self, size: int) -> asyncio.Semaphore:
        return self._semaphores[bisect_left(self._sizes, size)]


class JsonRoute(APIRoute):
    """FastAPI would do all of this on the event loop whatever the size, and without limits."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if self.body_field is None:
            return handle
        model: Any = self.body_field.field_info.annotation

        def validate(data: bytes) -> Any:
            return model.model_validate(_parse(data))

        async def handle_json(request: Request) -> Response:
            try:
                data = await _read(request)
                lane: asyncio.Semaphore = request.app.state.body_lanes.for_size(len(data))
                must_wait = lane.locked()
                if must_wait:
                    await _check_connected(request)  # after a large body, uvicorn watches the socket only once asked
                async with lane:
                    if must_wait:
                        await _check_connected(request)
                    body = validate(data) if len(data) <= _SLICE_BYTES else await run_in_threadpool(validate, data)
                    return await handle(_Validated(request, data, body))
            finally:
                _open.pop(id(request), None)

        return handle_json


class _Validated(Request):
    """FastAPI takes a model's instance as it is."""

    def __init__(self, request: Request, data: bytes, body: BaseModel) -> None:
        super().__init__(request.scope, request.receive)
        self._data, self._validated = data, body

    async def body(self) -> bytes:
        return self._data

    async def json(self) -> BaseModel:
        return self._validated


async def _read(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    data, now = bytearray(), asyncio.get_running_loop().time
    began = now()
    try:
        async with asyncio.timeout(PATIENCE_SECONDS) as patience:
            async for part in request.stream():
                data += part
                _check_size(len(data))
                if len(data) > _SLICE_BYTES:
                    _open[id(request)] = len(data)
                    if sum(_open.values()) > MAX_OPEN_BYTES:
                        raise QueueFull("too many large bodies are waiting; try again shortly")
                patience.reschedule(min(now(), began + len(data) / _SLOWEST) + PATIENCE_SECONDS)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "the body stopped coming; send the request again", {"connection": "close"}) from None
    return bytes(data)


async def _check_connected(request: Request) -> None:
    if await request.is_disconnected():
        raise HTTPException(408, "the client left while its body waited")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB; split or shorten it")


def _parse(data: bytes) -> object:
    _check_structure(data)
    try:
        # The parser holds the GIL except in hooks that are written in Python.
        return json.loads(data.decode("utf-8-sig"), parse_int=lambda s: int(s), parse_float=lambda s: float(s))
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


def _check_structure(data: bytes) -> None:
    """Counts the brackets and commas that lie outside strings, a slice at a time so that other threads get turns."""
    backslash, in_string, depth, commas, containers = b"", False, 0, 0, 0
    for start in range(0, len(data), _SLICE_BYTES):
        unescaped = (backslash + data[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        backslash = b"\\" * unescaped.endswith(b"\\")
        stretches = unescaped.translate(None, _NOT_STRUCTURE).split(b'"')
        marks = b"".join(stretches[in_string::2])
        in_string ^= len(stretches) % 2 == 0
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, marks), initial=depth))
        depth = depths[-1]
        containers += marks.count(b"[") + marks.count(b"{")
        commas += marks.count(b",")
        if max(depths) > MAX_DEPTH:
            raise RequestError(f"the body is nested more than {MAX_DEPTH} levels deep; flatten it")
        if containers > MAX_CONTAINERS or containers + commas > MAX_VALUES:
            limits = f"{MAX_VALUES:,} JSON values or {MAX_CONTAINERS:,} arrays and objects"
            raise HTTPException(413, f"the body has more than {limits}; split or shorten it")
