"""A streaming client for OpenAI-compatible servers, which records when each part of a completion arrives.

It often shares cores with the server. So it uses http.client, which reads a chunk in a third of httpx's CPU time.
"""

import json
import ssl
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTP_PORT, HTTPS_PORT, HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from longstride.errors import LongstrideError

Json = dict[str, Any]

_CONNECT_TIMEOUT_SECONDS = 5
_MAX_ERROR_LENGTH = 300
_CONNECTION_ERRORS = (OSError, HTTPException, UnicodeError)  # a host name that cannot be encoded raises the last
_FORMAT_ERRORS = (ValueError, LookupError, TypeError, AttributeError)  # JSON of an unexpected form raises these


@dataclass
class RequestResult:
    """The result of one streamed request. Its times are seconds on one clock."""

    start_time: float
    end_time: float = 0
    chunk_times: list[float] = field(default_factory=list)  # the times of the chunks that carry output
    text: str = ""
    content_start: int = 0  # the index in `text` at which the reasoning ends
    num_prompt_tokens: int | None = None
    num_output_tokens: int = 0  # the number of output tokens
    finish_reason: str | None = None
    error: str | None = None

    @property
    def first_token_time(self) -> float:
        return self.chunk_times[0] if self.chunk_times else self.end_time

    def add(self, chunk: Json, now: float) -> None:
        """Records a chunk. It may carry any number of tokens, so only its token ids and its usage are counted."""
        if chunk.get("error"):
            self.error = _error_message(chunk)

        for choice in chunk.get("choices") or ():
            self._add_choice(choice, now)

        usage = chunk.get("usage")
        if usage:
            self.num_prompt_tokens = usage.get("prompt_tokens")
            self.num_output_tokens = int(usage["completion_tokens"])

    def _add_choice(self, choice: Json, now: float) -> None:
        delta = choice.get("delta") or {}
        token_ids = choice.get("token_ids") or ()
        finish_reason = choice.get("finish_reason")
        reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
        content = choice.get("text") or delta.get("content") or ""

        # A completion's tokens may have no text, as under a model without a tokenizer. A chat's empty chunk is its
        # opening, its closing or a keep-alive.
        is_textless_token = "delta" not in choice and not finish_reason
        if reasoning or content or token_ids or delta.get("tool_calls") or is_textless_token:
            self.chunk_times.append(now)

        if reasoning:
            self.text += reasoning
            self.content_start = len(self.text)
        self.text += content
        self.num_output_tokens += len(token_ids)

        if finish_reason:
            self.finish_reason = finish_reason
        if finish_reason in ("abort", "error") and not self.error:
            self.error = f"the server ended the completion with {finish_reason}"


class _Address(NamedTuple):
    host: str
    port: int
    path_prefix: str
    is_https: bool


class _Reply(NamedTuple):
    status: int
    body: bytes


class OpenAIClient:
    """Sends requests to one server. Any number of threads may use it, since each call opens its own connection."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        full_url = url if "://" in url else f"http://{url}"
        self.url = full_url.rstrip("/").removesuffix("/v1")
        try:
            self._address = _parse_address(self.url)
        except ValueError as error:
            raise LongstrideError(f"{url} is not a URL ({error}); give one like http://127.0.0.1:30000") from None

        self._timeout = timeout
        self._ssl_context = ssl.create_default_context() if self._address.is_https else None
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not api_key.isascii() or not api_key.isprintable():
                raise LongstrideError("--api-key has a character that a header cannot carry; copy it again")
            self._headers["Authorization"] = f"Bearer {api_key}"

    def resolve_model(self, name: str | None) -> str:
        """Returns `name`, or else the server's first model. Either way, it raises if the server cannot be reached."""
        try:
            reply = self._get("/v1/models")
        except _CONNECTION_ERRORS as error:
            cause = _describe(error)
            raise LongstrideError(f"cannot reach {self.url} ({cause}); start the server or check --base-url") from None

        if name:
            return name
        with suppress(*_FORMAT_ERRORS):
            models = json.loads(reply.body)["data"]
            return str(models[0]["id"])

        is_unauthorized = reply.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        advice = "check --api-key" if is_unauthorized else "check --base-url or give --model"
        raise LongstrideError(f"{self.url}/v1/models names no model (HTTP {reply.status}); {advice}")

    def internal_states(self) -> list[Json]:
        """Returns the `internal_states` of /server_info, or none if the server has no such route."""
        try:
            server_info = json.loads(self._get("/server_info").body)
            return [dict(state) for state in server_info["internal_states"]]
        except _CONNECTION_ERRORS + _FORMAT_ERRORS:
            return []

    def complete(self, body: Json) -> RequestResult:
        """Streams one completion or chat. A failure becomes the result's `error`. Connecting is not timed."""
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        streamed_body = body | {"stream": True, "stream_options": {"include_usage": True}}
        data = json.dumps(streamed_body).encode()

        result = RequestResult(start_time=time.perf_counter())
        try:
            with closing(self._connect()) as connection:
                result.start_time = time.perf_counter()
                connection.request("POST", self._address.path_prefix + route, data, self._headers)
                with connection.getresponse() as response:
                    _read_response(response, result)
        except _CONNECTION_ERRORS as error:
            result.error = result.error or _describe(error)
        except _FORMAT_ERRORS as error:
            result.error = f"not in OpenAI's form ({_describe(error)})"

        result.end_time = time.perf_counter()
        return result

    def _get(self, route: str) -> _Reply:
        with closing(self._connect()) as connection:
            connection.request("GET", self._address.path_prefix + route, headers=self._headers)
            response = connection.getresponse()
            return _Reply(response.status, response.read())

    def _connect(self) -> HTTPConnection:
        host = self._address.host
        port = self._address.port
        connection: HTTPConnection
        if self._ssl_context:
            connection = HTTPSConnection(host, port, timeout=_CONNECT_TIMEOUT_SECONDS, context=self._ssl_context)
        else:
            connection = HTTPConnection(host, port, timeout=_CONNECT_TIMEOUT_SECONDS)

        connection.connect()
        connection.sock.settimeout(self._timeout)
        return connection


def _parse_address(url: str) -> _Address:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("it needs http or https, and a host")

    is_https = parts.scheme == "https"
    default_port = HTTPS_PORT if is_https else HTTP_PORT
    return _Address(parts.hostname, parts.port or default_port, parts.path, is_https)


def _read_response(response: HTTPResponse, result: RequestResult) -> None:
    if response.status != HTTPStatus.OK:
        result.error = f"HTTP {response.status}: {response.reason}"
        with suppress(*_FORMAT_ERRORS):
            message = _error_message(json.load(response))
            result.error = f"HTTP {response.status}: {message}"
        return

    content_type = response.headers.get_content_type()
    if content_type != "text/event-stream":
        result.error = f"the reply is {content_type}, not a stream"
        return

    is_done = False
    for line in response:
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            is_done = True
        elif data:
            chunk = json.loads(data.decode())
            result.add(chunk, time.perf_counter())

    if not is_done and not result.finish_reason and not result.error:
        result.error = "the stream ended before the completion did"


def _error_message(body: Json) -> str:
    """Returns the message of an error body as one short line."""
    error = body.get("error") or body
    if isinstance(error, dict):
        error = error.get("message", error)

    one_line = " ".join(str(error).split())
    return one_line[:_MAX_ERROR_LENGTH]


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
