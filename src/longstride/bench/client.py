"""Talks to an OpenAI-compatible server, and notes when each part of an answer arrives."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx2

from longstride.errors import LongstrideError

Json = dict[str, Any]

_CONNECT_SECONDS = 5
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError)  # what reading JSON of another form raises


@dataclass
class Exchange:
    """One request. Times are in seconds on one clock."""

    sent: float
    ended: float = 0
    arrivals: list[float] = field(default_factory=list)  # of the chunks that carry output
    text: str = ""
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
            # Tokens may have no text, as under a model without a tokenizer. An empty opening or closing has no token.
            if text or ids or not (delta.get("role") or choice.get("finish_reason")):
                self.arrivals.append(now)
            self.text += text
            self.tokens += len(ids)
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
        if usage := chunk.get("usage"):
            self.prompt_tokens, self.tokens = usage.get("prompt_tokens"), int(usage["completion_tokens"])


class Client:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            address = httpx2.URL(self.url)
            if not address.host or not 0 <= (address.port or 0) < 2**16:
                raise httpx2.InvalidURL("bad host or port")
        except httpx2.InvalidURL as error:
            raise LongstrideError(f"{url} is not a URL ({error}); give one like http://127.0.0.1:30000") from None
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise LongstrideError("--api-key has a character that a header cannot carry; copy it again")
        self._settings: Json = {
            "base_url": self.url,
            "headers": {"authorization": f"Bearer {api_key}"} if api_key else {},
            "timeout": httpx2.Timeout(timeout, connect=_CONNECT_SECONDS),
            "verify": httpx2.create_ssl_context() if address.scheme == "https" else False,  # made once: it is slow
            "trust_env": address.host not in ("127.0.0.1", "localhost", "::1"),  # no proxy can reach our loopback
        }
        self._idle: list[httpx2.AsyncClient] = []

    async def model(self, given: str | None) -> str:
        """Also finds out whether the server is there."""
        try:
            with self._connection() as http:
                response = await http.get("/v1/models")
        except httpx2.HTTPError as error:
            raise LongstrideError(
                f"cannot reach {self.url} ({_cause(error)}); start the server or check --base-url"
            ) from None
        with suppress(*_MISSHAPEN):
            return given or str(response.json()["data"][0]["id"])
        remedy = "check --api-key" if response.status_code in (401, 403) else "check --base-url or give --model"
        raise LongstrideError(f"{self.url}/v1/models names no model (HTTP {response.status_code}); {remedy}")

    async def states(self) -> list[Json]:
        """The `internal_states` of /server_info, if the server has any."""
        with suppress(httpx2.HTTPError, *_MISSHAPEN), self._connection() as http:
            return [dict(state) for state in (await http.get("/server_info")).json()["internal_states"]]
        return []

    async def ask(self, body: Json) -> Exchange:
        """Whatever goes wrong becomes the exchange's error."""
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        with self._connection() as http:
            exchange = Exchange(time.perf_counter())
            try:
                async with http.stream("POST", route, json=body) as response:
                    await _receive(response, exchange)
            except httpx2.HTTPError as error:
                exchange.error = exchange.error or _cause(error)
            except _MISSHAPEN as error:
                exchange.error = f"not in OpenAI's form ({_cause(error)})"
        exchange.ended = time.perf_counter()
        return exchange

    async def aclose(self) -> None:
        for http in self._idle:
            await http.aclose()

    @contextmanager
    def _connection(self) -> Iterator[httpx2.AsyncClient]:
        """One pool for each request in flight: a shared one looks through all its connections for every request."""
        http = self._idle.pop() if self._idle else httpx2.AsyncClient(**self._settings)
        try:
            yield http
        finally:
            self._idle.append(http)


async def _receive(response: httpx2.Response, exchange: Exchange) -> None:
    if not response.is_success:
        await response.aread()
        exchange.error = f"HTTP {response.status_code}: {response.reason_phrase}"
        with suppress(*_MISSHAPEN):
            exchange.error = f"HTTP {response.status_code}: {_complaint(response.json())}"
        return
    done = False
    async for event in httpx2.EventSource(response):
        if event.data == "[DONE]":
            done = True
        elif event.data:
            exchange.add(json.loads(event.data), time.perf_counter())
    if not (done or exchange.finish_reason):
        exchange.error = exchange.error or "the stream ended before the answer did"
    elif not exchange.tokens and exchange.prompt_tokens is None:
        exchange.error = exchange.error or "the server sent neither usage nor token ids, so tokens cannot be counted"


def _complaint(body: Json) -> str:
    error = body.get("error") or body
    return " ".join(str(error.get("message", error) if isinstance(error, dict) else error).split())[:300]


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
