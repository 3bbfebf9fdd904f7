"""Sends a load test's requests: the warm-up, then the measured ones at a set concurrency and rate."""

import itertools
import math
import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from longstride.bench.client import Client, Exchange, Json
from longstride.bench.report import accept_length, summarise
from longstride.errors import LongstrideError
from longstride.frontend.prompt_files import Prompt


@dataclass(frozen=True)
class Traffic:
    prompts: Sequence[Prompt]
    warm_up: Sequence[Prompt]
    warm_up_tokens: int
    fields: Json  # of every request's body
    concurrency: int | None
    rate: float  # requests a second
    seed: int


def arrival_times(count: int, rate: float, seed: int) -> list[float]:
    """The seconds from the start at which a Poisson process sends each request. The first goes at once."""
    chance = random.Random(seed)
    return list(itertools.accumulate((chance.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def measure(client: Client, model: str | None, traffic: Traffic) -> Json:
    """The report of one run."""
    fields = {"model": client.model(model)} | traffic.fields
    # Each request has a seed of its own, so that sampled runs can be compared too.
    bodies = [{"seed": traffic.seed + n} | fields | prompt for n, prompt in enumerate(traffic.prompts)]
    warm_up = [fields | {"max_tokens": traffic.warm_up_tokens} | prompt for prompt in traffic.warm_up]
    with progress() as bar:
        task = bar.add_task("Warming up", total=len(warm_up))
        warmed = send(client, warm_up, [0] * len(warm_up), traffic.concurrency, lambda: bar.advance(task))
        _require_counts(warmed)
        if warmed and all(exchange.error for exchange in warmed):
            raise LongstrideError(f"the warm-up failed, so nothing was measured: {warmed[0].error}")
        before = client.states()
        bar.reset(task, description="Measuring", total=len(bodies))
        times = arrival_times(len(bodies), traffic.rate, traffic.seed)
        exchanges = send(client, bodies, times, traffic.concurrency, lambda: bar.advance(task))
    _require_counts(exchanges)
    settings = {
        "base_url": client.url,
        "request": fields,
        "max_concurrency": traffic.concurrency,
        "request_rate": traffic.rate if math.isfinite(traffic.rate) else None,
        "warmup_requests": len(traffic.warm_up),
        "seed": traffic.seed,
    }
    return settings | accept_length(before, client.states()) | summarise(exchanges)


def _require_counts(exchanges: Sequence[Exchange]) -> None:
    for each in exchanges:
        if not (each.error or each.tokens) and each.prompt_tokens is None:
            each.error = "the server sent neither usage nor token ids, so tokens cannot be counted"


def send(
    client: Client, bodies: Sequence[Json], times: Sequence[float], concurrency: int | None, tick: Callable[[], None]
) -> list[Exchange]:
    """A thread for each request in flight. They are daemons, since an executor's would keep Ctrl-C waiting."""
    places = threading.Semaphore(concurrency or len(bodies))
    results = [Future[Exchange]() for _ in bodies]

    def ask(body: Json, result: Future[Exchange]) -> None:
        try:
            result.set_result(client.ask(body))
        except Exception as error:
            result.set_exception(error)
        places.release()
        tick()

    began = time.perf_counter()
    for body, due, result in zip(bodies, times, results, strict=True):
        time.sleep(max(0, began + due - time.perf_counter()))
        places.acquire()
        try:
            threading.Thread(target=ask, args=(body, result), daemon=True).start()
        except RuntimeError:
            raise LongstrideError("too many requests are in flight for this machine; lower --max-concurrency") from None
    return [result.result() for result in results]


def progress() -> Progress:
    """Drawn seldom, since the server may be on the same cores."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, refresh_per_second=2, transient=True, disable=not console.is_terminal)
