"""Puts one kind of load on an OpenAI-compatible server, and measures its tokens a second.

One event loop reads all streams. It parses only a stream's usage, so that it keeps up with hundreds of them.
"""

import asyncio
import json
import random
import re
import statistics
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import aiohttp

_EVENT_START = b"data: {"
_SINGLE_STREAM_KINDS = ("decode", "round")
_FIRST_PROMPT_TOKEN = 256  # lower ids are single bytes in most vocabularies
_MIN_REQUESTS = 128  # with fewer clients than this, each sends a second request
_MIN_ROUND_SECONDS = 2e-4  # events that are closer together come from one step of the server


class LoadError(Exception):
    """The server failed a request, or did other work than it was asked for."""


class Completion(NamedTuple):
    """The times of one streamed request."""

    sent: float
    first_token: float
    last_token: float
    round_seconds: list[float]  # from each of the server's steps to the next

    @property
    def ttft(self) -> float:
        return self.first_token - self.sent


@dataclass(frozen=True)
class Cell:
    """One kind of load: `decode`, `round`, `prefill-TOKENS` or `clients-COUNT`."""

    kind: str
    size: int

    @classmethod
    def parse(cls, name: str) -> Self:
        if name in _SINGLE_STREAM_KINDS:
            return cls(name, size=1)
        match = re.fullmatch(r"(prefill|clients)-([1-9]\d*)", name)
        if not match:
            raise ValueError(f"{name} is not decode, round, prefill-TOKENS or clients-COUNT")
        return cls(match[1], size=int(match[2]))

    def __str__(self) -> str:
        return self.kind if self.kind in _SINGLE_STREAM_KINDS else f"{self.kind}-{self.size}"


@dataclass(frozen=True)
class Workload:
    """What the cells have in common."""

    input_len: int
    output_len: int
    max_token_id: int


@dataclass(frozen=True)
class Measurement:
    """One run of a cell. Its tokens are the prompt's for a prefill, and otherwise the output's."""

    tokens_per_second: float
    median_ttft_ms: float
    client_cpu_share: float  # of one core; near 1, this process was the bottleneck
    median_round_ms: float | None = None  # these two are only in the `round` cell
    tokens_per_round: float | None = None  # too high if the server holds back text, or merges rounds


class LoadClient:
    """Loads one server. Two clients with the same seed send the same prompts, and neither repeats one."""

    def __init__(self, session: aiohttp.ClientSession, url: str, model: str, workload: Workload, seed: int) -> None:
        self._session = session
        self._url = url
        self._model = model
        self._workload = workload
        self._rng = random.Random(seed)

    async def run(self, cell: Cell) -> Measurement:
        input_len = cell.size if cell.kind == "prefill" else self._workload.input_len
        output_len = 1 if cell.kind == "prefill" else self._workload.output_len
        num_clients = cell.size if cell.kind == "clients" else 1
        num_turns = 2 if cell.kind == "clients" and num_clients < _MIN_REQUESTS else 1

        # The bodies are made before the clock starts.
        bodies_by_client = []
        for _ in range(num_clients):
            bodies_by_client.append([self._new_body(input_len, output_len) for _ in range(num_turns)])
        completions = []

        async def send_in_turn(bodies: list[bytes]) -> None:
            for body in bodies:
                completions.append(await self._complete(body, input_len, output_len))

        start = time.perf_counter()
        cpu_start = time.process_time()
        await asyncio.gather(*(send_in_turn(bodies) for bodies in bodies_by_client))
        seconds = time.perf_counter() - start
        cpu_seconds = time.process_time() - cpu_start

        first = completions[0]
        if cell.kind == "prefill":
            tokens_per_second = input_len / first.ttft
        elif cell.kind in _SINGLE_STREAM_KINDS:
            if first.last_token == first.first_token:
                raise LoadError(f"{self._url} sent a whole output in one event; raise --output-len")
            tokens_per_second = (output_len - 1) / (first.last_token - first.first_token)
        else:
            tokens_per_second = len(completions) * output_len / seconds

        median_ttft = statistics.median(completion.ttft for completion in completions)
        measurement = Measurement(tokens_per_second, median_ttft * 1e3, client_cpu_share=cpu_seconds / seconds)
        return self._with_rounds(measurement, first) if cell.kind == "round" else measurement

    def _with_rounds(self, measurement: Measurement, completion: Completion) -> Measurement:
        """The median is not moved by the odd step that sends no text, or that the server merges with the next."""
        if not completion.round_seconds:
            raise LoadError(f"{self._url} sent a whole output at once; raise --output-len")
        return replace(
            measurement,
            median_round_ms=statistics.median(completion.round_seconds) * 1e3,
            tokens_per_round=(self._workload.output_len - 1) / len(completion.round_seconds),
        )

    def _new_body(self, input_len: int, output_len: int) -> bytes:
        token_ids = range(_FIRST_PROMPT_TOKEN, self._workload.max_token_id + 1)
        body = {
            "model": self._model,
            "prompt": self._rng.choices(token_ids, k=input_len),
            "max_tokens": output_len,
            "temperature": 1,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return json.dumps(body).encode()

    async def _complete(self, body: bytes, input_len: int, output_len: int) -> Completion:
        token_times = []
        last_event = b"data: {}"
        headers = {"Content-Type": "application/json"}

        sent = time.perf_counter()
        async with self._session.post(f"{self._url}/v1/completions", data=body, headers=headers) as response:
            if response.status != 200:
                raise LoadError(f"{self._url} gave HTTP {response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(_EVENT_START):
                    token_times.append(time.perf_counter())
                    last_event = line

        summary = json.loads(last_event.removeprefix(b"data: "))
        usage = summary.get("usage") or {}
        if usage.get("prompt_tokens") != input_len or usage.get("completion_tokens") != output_len:
            raise LoadError(
                f"{self._url} was asked for {output_len} tokens after {input_len}, and ended with {summary}"
            )
        if not summary.get("choices"):
            token_times.pop()  # that event held only the usage
        gaps = [later - earlier for earlier, later in pairwise(token_times)]
        round_seconds = [gap for gap in gaps if gap >= _MIN_ROUND_SECONDS]
        return Completion(sent, first_token=token_times[0], last_token=token_times[-1], round_seconds=round_seconds)


def new_session(timeout_seconds: float) -> aiohttp.ClientSession:
    """Returns a session with a new connection for each request, since a server may close one that has been idle."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=timeout_seconds))


async def served_model(session: aiohttp.ClientSession, url: str) -> str:
    async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
        listing = await response.json()
    return str(listing["data"][0]["id"])
