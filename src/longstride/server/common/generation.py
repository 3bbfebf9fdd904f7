"""The response of every route that generates. It runs a request's outputs, and sends them whole or as a stream."""

import asyncio
import time
from collections.abc import Collection

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from longstride.errors import GenerationError, RequestError
from longstride.frontend.output_state import OutputDelta
from longstride.server.async_engine import AsyncEngine
from longstride.server.common.client import ClientConnection
from longstride.server.common.encoding import (
    Encode,
    Json,
    encode_events,
    encode_json,
    encode_large_json,
    json_response,
)
from longstride.server.common.formatter import ResponseFormatter
from longstride.server.errors import EngineStoppedError
from longstride.server.output_queue import OutputQueue
from longstride.server.request_logger import RequestLogger

KEEP_ALIVE_SECONDS = 5.0  # a stream is silent for at most twice this long

# The keep-alive of an API that has no event for it. Some benchmark clients would parse an SSE comment as JSON.
_BLANK_LINE = "\n"

# The tokens and logprobs that take a millisecond or two to format. More would stall other streams, so they are
# formatted on a worker thread.
_MAX_ENTRIES_ON_LOOP = 1024
_FLOAT_BYTES = 4  # each number of an embedding is an entry too

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the start events and the keep-alives back
)


class GenerationResponse(Response):
    """Submits the formatter's outputs to the engine when it is sent, and aborts them if the client leaves.

    /abort_request finds it by any of its `request_ids`.
    """

    def __init__(
        self,
        engine: AsyncEngine,
        formatter: ResponseFormatter,
        *,
        stream: bool,
        request_ids: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._engine = engine
        self._formatter = formatter
        self._is_streamed = stream
        self._request_ids = request_ids
        self._logged_deltas: list[OutputDelta] | None = None  # None unless requests are logged

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["outputs"] = self._formatter.states  # for the request's record
        client = ClientConnection(receive, send)
        logger: RequestLogger | None = scope["app"].state.request_logger
        if logger:
            await self._generate_and_log(scope, client, logger)
        else:
            await self._generate(scope, client)

    async def _generate_and_log(self, scope: Scope, client: ClientConnection, logger: RequestLogger) -> None:
        states = self._formatter.states
        request_number = await run_in_threadpool(logger.log_received, scope["path"], states)
        self._logged_deltas = []
        try:
            await self._generate(scope, client)
        finally:
            await run_in_threadpool(logger.log_ended, request_number, states, self._logged_deltas)

    async def _generate(self, scope: Scope, client: ClientConnection) -> None:
        send_outputs = self._send_stream if self._is_streamed else self._send_whole
        with self._engine.generate(
            self._formatter.states,
            scope["arrival_time"],
            scope["tenant"],
            self._request_ids,
        ) as queue:
            await client.run_while_connected(send_outputs(queue, client))

    async def _send_whole(self, queue: OutputQueue, client: ClientConnection) -> None:
        """Sends one JSON body. Nothing is sent until then, so an error reaches the application's handlers."""
        deltas: list[OutputDelta] = []
        async for new_deltas in queue:
            deltas += new_deltas
        if self._logged_deltas is not None:
            self._logged_deltas += deltas

        if _is_large(deltas):
            response = await run_in_threadpool(self._encode_response, deltas, encode_large_json)
        else:
            response = self._encode_response(deltas, encode_json)

        await client.send_headers(response.raw_headers)
        await client.send_body(bytes(response.body), is_last=True)

    async def _send_stream(self, queue: OutputQueue, client: ClientConnection) -> None:
        """Sends server-sent events. The status is 200 from the start, so an error becomes the last event."""
        formatter = self._formatter
        await client.send_headers(_STREAM_HEADERS)

        waker = asyncio.create_task(_wake_regularly(queue))
        try:
            await self._send_start(queue, client)
            await self._send_deltas(queue, client)
            last_events = formatter.format_end()
        except RequestError as error:
            last_events = formatter.format_error(str(error), status=400)
        except GenerationError as error:
            last_events = formatter.format_error(str(error), status=500)
        except EngineStoppedError as error:
            last_events = formatter.format_error(str(error), status=503)
        finally:
            waker.cancel()

        text = self._encode_events(last_events) + formatter.stream_terminator
        await client.send_body(text.encode(), is_last=True)

    async def _send_start(self, queue: OutputQueue, client: ClientConnection) -> None:
        text = self._encode_events(self._formatter.format_start())
        if text:
            with queue.writing():
                await client.send_body(text.encode())

    async def _send_deltas(self, queue: OutputQueue, client: ClientConnection) -> None:
        """Sends the events of each delta, and a keep-alive whenever they leave the stream silent."""
        last_send_time = time.monotonic()
        async for deltas in queue:
            if self._logged_deltas is not None:
                self._logged_deltas += deltas

            if _is_large(deltas):
                text = await run_in_threadpool(self._encode_deltas, deltas, encode_large_json)
            else:
                text = self._encode_deltas(deltas, encode_json)

            if not text:
                if time.monotonic() - last_send_time < KEEP_ALIVE_SECONDS:
                    continue
                text = self._encode_events(self._formatter.format_keep_alive()) or _BLANK_LINE

            with queue.writing():
                await client.send_body(text.encode())
            last_send_time = time.monotonic()

    def _encode_response(self, deltas: list[OutputDelta], encode: Encode) -> Response:
        return json_response(self._formatter.format_response(deltas), encode=encode)

    def _encode_deltas(self, deltas: list[OutputDelta], encode: Encode) -> str:
        formatter = self._formatter
        text = ""
        for delta in deltas:
            events = formatter.format_delta(delta)
            text += encode_events(events, named=formatter.has_named_events, encode=encode)
        return text

    def _encode_events(self, events: list[Json]) -> str:
        return encode_events(events, named=self._formatter.has_named_events)


async def _wake_regularly(queue: OutputQueue) -> None:
    """Gives a stream its chances to send a keep-alive. A timeout on each wait would slow every token."""
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        queue.wake()


def _is_large(deltas: list[OutputDelta]) -> bool:
    num_entries = 0
    for delta in deltas:
        num_entries += len(delta.token_ids) + len(delta.state.embedding) // _FLOAT_BYTES
        if delta.logprobs or delta.state.prompt_logprobs:
            num_entries += _count_logprobs(delta)
    return num_entries > _MAX_ENTRIES_ON_LOOP


def _count_logprobs(delta: OutputDelta) -> int:
    """Returns an upper bound. With any delta, a formatter may repeat all the logprobs of the output and its prompt."""
    state = delta.state
    num_scored_tokens = len(state.prompt_logprobs)
    if delta.logprobs:
        num_scored_tokens += state.num_output_tokens

    num_top = max(state.params.logprobs or 0, state.params.prompt_logprobs or 0)
    return num_scored_tokens * (1 + num_top)
