"""Reads, limits, parses and validates request bodies, without holding up the event loop."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from longstride.server.errors import QueueFullError
from longstride.server.json_parser import parse_json_body
from longstride.server.listener import CLIENT_TIMEOUT_SECONDS

MAX_BODY_BYTES = 16 * 2**20
MAX_IMAGE_BODY_BYTES = 64 * 2**20  # for a model that takes images, since a conversation repeats them all in base64
MAX_BUFFERED_BYTES = 512 * 2**20  # of all the bodies that are being read or prepared, but for small ones

_SMALL_BODY_BYTES = 2**14  # such a body is quicker to parse on the event loop than to hand to a thread
_MIN_BYTES_PER_SECOND = 2**14  # once a body has had its first minute


class _SizeClass(NamedTuple):
    max_bytes: int
    max_concurrency: int


# Together they leave half of Starlette's 40 threads free.
_SIZE_CLASSES = (
    _SizeClass(max_bytes=2**14, max_concurrency=12),
    _SizeClass(max_bytes=2**16, max_concurrency=4),
    _SizeClass(max_bytes=2**18, max_concurrency=2),
    _SizeClass(max_bytes=2**20, max_concurrency=1),
    _SizeClass(max_bytes=MAX_IMAGE_BODY_BYTES, max_concurrency=1),
)


class BodyLimiter:
    """Limits the memory that all bodies take together. Only the event loop uses it.

    Parsing, rendering and tokenizing a body takes about 100 times its size, so few are prepared at once. Each size
    class has a limit of its own, so a body never waits behind much larger ones.
    """

    def __init__(self, max_body_bytes: int = MAX_BODY_BYTES) -> None:
        self.max_body_bytes = max_body_bytes
        self.buffered_sizes: dict[Request, int] = {}
        self._semaphores = {each.max_bytes: asyncio.Semaphore(each.max_concurrency) for each in _SIZE_CLASSES}

    def semaphore_for(self, size: int) -> asyncio.Semaphore:
        size_class = min(max_bytes for max_bytes in self._semaphores if size <= max_bytes)
        return self._semaphores[size_class]

    @contextmanager
    def buffering(self, request: Request) -> Iterator[Callable[[int], None]]:
        """Counts a body during the block. The yielded function takes its size so far, and may refuse it."""

        def set_size(size: int) -> None:
            if size <= _SMALL_BODY_BYTES:
                return
            self.buffered_sizes[request] = size
            if sum(self.buffered_sizes.values()) > MAX_BUFFERED_BYTES:
                raise QueueFullError("too many large bodies are waiting; try again shortly")

        try:
            yield set_size
        finally:
            self.buffered_sizes.pop(request, None)


class JsonRoute(APIRoute):
    """A route whose body is read under limits. FastAPI would parse any size of body, and on the event loop."""

    @property
    def body_model(self) -> type[BaseModel] | None:
        if self.body_field is None:
            return None
        return cast(type[BaseModel], self.body_field.field_info.annotation)

    @property
    def can_stream(self) -> bool:
        return self.body_model is not None and "stream" in self.body_model.model_fields

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        model = self.body_model
        if model is None:
            return handle

        async def handle_with_limits(request: Request) -> Response:
            limiter: BodyLimiter = request.app.state.body_limiter
            with limiter.buffering(request) as set_size:
                data = await _read_body(request, limiter.max_body_bytes, set_size)

                semaphore = limiter.semaphore_for(len(data))
                must_wait = semaphore.locked()
                if must_wait:
                    await _check_connected(request)  # after a large body, uvicorn watches the socket only once asked

                async with semaphore:
                    if must_wait:
                        await _check_connected(request)
                    body = await _validate(model, data)
                    return await handle(_ValidatedRequest(request, data, body))

        return handle_with_limits


class _ValidatedRequest(Request):
    """A request whose JSON is already a model's instance, which FastAPI takes as it is."""

    def __init__(self, request: Request, data: bytes, validated_body: BaseModel) -> None:
        super().__init__(request.scope, request.receive)
        self._data = data
        self._validated_body = validated_body

    async def body(self) -> bytes:
        return self._data

    async def json(self) -> BaseModel:
        return self._validated_body


async def _read_body(request: Request, max_bytes: int, on_growth: Callable[[int], None]) -> bytes:
    """Reads a body that keeps coming, and that is not too slow on the whole."""
    declared_size = int(request.headers.get("content-length", 0))
    _check_size(declared_size, max_bytes)

    loop = asyncio.get_running_loop()
    start_time = loop.time()
    data = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS) as timeout:
            async for chunk in request.stream():
                data += chunk
                _check_size(len(data), max_bytes)
                on_growth(len(data))

                time_at_slowest_rate = start_time + len(data) / _MIN_BYTES_PER_SECOND
                timeout.reschedule(min(loop.time(), time_at_slowest_rate) + CLIENT_TIMEOUT_SECONDS)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "the body stopped coming; send the request again", {"connection": "close"}) from None
    return bytes(data)


async def _validate(model: type[BaseModel], data: bytes) -> BaseModel:
    def parse_and_validate() -> BaseModel:
        return model.model_validate(parse_json_body(data))

    if len(data) <= _SMALL_BODY_BYTES:
        return parse_and_validate()
    return await run_in_threadpool(parse_and_validate)


async def _check_connected(request: Request) -> None:
    if await request.is_disconnected():
        raise HTTPException(408, "the client left while its body waited")


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise HTTPException(413, f"the body is larger than {max_bytes // 2**20} MiB; split or shorten it")
