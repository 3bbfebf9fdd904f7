"""Talks to an OpenAI-compatible server, and notes when each part of an answer arrives.

It often shares cores with that server, and http.client reads a chunk in about a third of the CPU time that httpx takes.
"""

import json
import ssl
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from longstride.errors import LongstrideError

Json = dict[str, Any]

_CONNECT_SECONDS = 5
_BROKEN = (OSError, HTTPException, UnicodeError)  # the last is for a host name that cannot be spelt
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError)  # what reading JSON of another form raises


@dataclass
class Exchange:
    """One request. Times are in seconds on one clock."""

    sent: float
    ended: float = 0
    arrivals: list[float] = field(default_factory=list)  # of the chunks that carry output
    text: str = ""
    reasoning_end: int = 0  # where in the text the answer itself starts
    prompt_tokens: int | None = None
    tokens: int = 0
    finish_reason: str | None = None
    error: str | None = None

    def add(self, chunk: Json, now: float) -> None:
        """A chunk may carry any number of tokens, so only token ids and usage are counted."""
        if chunk.get("error"):
            self.error = _complaint(chunk)
        for choice in chunk.get("choices") or ():
            delta, ids = choice.get("delta") or {}, choice.get("token_ids") or ()
            reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
            text = reasoning + (choice.get("text") or delta.get("content") or "")
            # A completion's tokens may have no text, as under a model without a tokenizer. A chat's empty chunk is
            # its opening, its closing or a keep-alive.
            is_textless_token = "delta" not in choice and not choice.get("finish_reason")
            if text or ids or delta.get("tool_calls") or is_textless_token:
                self.arrivals.append(now)
            if reasoning:
                self.reasoning_end = len(self.text) + len(reasoning)
            self.text += text
            self.tokens += len(ids)
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            if self.finish_reason in ("abort", "error"):
                self.error = self.error or f"the server ended the answer with {self.finish_reason}"
        if usage := chunk.get("usage"):
            self.prompt_tokens, self.tokens = usage.get("prompt_tokens"), int(usage["completion_tokens"])


class Client:
    """May be called from any number of threads. Each call has a connection of its own."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            address = urlsplit(self.url)
            if address.scheme not in ("http", "https") or not address.hostname:
                raise ValueError("it needs http or https, and a host")
            self._host, self._port = address.hostname, address.port or (443 if address.scheme == "https" else 80)
        except ValueError as error:
            raise LongstrideError(f"{url} is not a URL ({error}); give one like http://127.0.0.1:30000") from None
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise LongstrideError("--api-key has a character that a header cannot carry; copy it again")
        self._prefix, self._timeout = address.path, timeout
        self._tls = ssl.create_default_context() if address.scheme == "https" else None
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def model(self, given: str | None) -> str:
        """Also finds out whether the server is there."""
        try:
            status, body = self._get("/v1/models")
        except _BROKEN as error:
            raise LongstrideError(
                f"cannot reach {self.url} ({_cause(error)}); start the server or check --base-url"
            ) from None
        with suppress(*_MISSHAPEN):
            return given or str(json.loads(body)["data"][0]["id"])
        remedy = "check --api-key" if status in (401, 403) else "check --base-url or give --model"
        raise LongstrideError(f"{self.url}/v1/models names no model (HTTP {status}); {remedy}")

    def states(self) -> list[Json]:
        """The `internal_states` of /server_info, if the server has any."""
        with suppress(*_BROKEN, *_MISSHAPEN):
            return [dict(state) for state in json.loads(self._get("/server_info")[1])["internal_states"]]
        return []

    def ask(self, body: Json) -> Exchange:
        """Whatever goes wrong becomes the exchange's error. Connecting is not timed."""
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
        exchange = Exchange(time.perf_counter())
        try:
            with closing(self._connect()) as connection:
                exchange.sent = time.perf_counter()
                connection.request("POST", self._prefix + route, data, self._headers)
                with connection.getresponse() as response:
                    _receive(response, exchange)
        except _BROKEN as error:
            exchange.error = exchange.error or _cause(error)
        except _MISSHAPEN as error:
            exchange.error = f"not in OpenAI's form ({_cause(error)})"
        exchange.ended = time.perf_counter()
        return exchange

    def _get(self, route: str) -> tuple[int, bytes]:
        with closing(self._connect()) as connection:
            connection.request("GET", self._prefix + route, headers=self._headers)
            response = connection.getresponse()
            return response.status, response.read()

    def _connect(self) -> HTTPConnection:
        connection = (
            HTTPSConnection(self._host, self._port, timeout=_CONNECT_SECONDS, context=self._tls)
            if self._tls
            else HTTPConnection(self._host, self._port, timeout=_CONNECT_SECONDS)
        )
        connection.connect()
        connection.sock.settimeout(self._timeout)
        return connection


def _receive(response: HTTPResponse, exchange: Exchange) -> None:
    if response.status != 200:
        exchange.error = f"HTTP {response.status}: {response.reason}"
        with suppress(*_MISSHAPEN):
            exchange.error = f"HTTP {response.status}: {_complaint(json.load(response))}"
        return
    if (kind := response.headers.get_content_type()) != "text/event-stream":
        exchange.error = f"the reply is {kind}, not a stream"
        return
    done = False
    for line in response:
        data = line[5:].strip() if line.startswith(b"data:") else b""
        if data == b"[DONE]":
            done = True
        elif data:
            exchange.add(json.loads(data.decode()), time.perf_counter())
    if not (done or exchange.finish_reason):
        exchange.error = exchange.error or "the stream ended before the answer did"


def _complaint(body: Json) -> str:
    error = body.get("error") or body
    return " ".join(str(error.get("message", error) if isinstance(error, dict) else error).split())[:300]


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
