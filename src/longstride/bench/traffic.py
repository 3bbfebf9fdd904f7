"""Sends a load test's requests: the warm-up, then the measured ones at a set concurrency and rate."""

import asyncio
import itertools
import math
import random
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from longstride.bench.client import Client, Exchange, Json
from longstride.bench.prompts import Prompt
from longstride.bench.report import accept_length, summarise
from longstride.errors import LongstrideError

_WARM_UP_TOKENS = 32


@dataclass(frozen=True)
class Traffic:
    prompts: Sequence[Prompt]
    warm_up: Sequence[Prompt]
    fields: Json  # of every request's body
    concurrency: int | None
    rate: float  # requests a second
    seed: int


def arrival_times(count: int, rate: float, seed: int) -> list[float]:
    """The seconds from the start at which a Poisson process sends each request. The first goes at once."""
    chance = random.Random(seed)
    return list(itertools.accumulate((chance.expovariate(rate) for _ in range(count - 1)), initial=0.0))


async def measure(client: Client, model: str | None, traffic: Traffic) -> Json:
    """The report of one run."""
    async with aclosing(client):
        fields = {"model": await client.model(model)} | traffic.fields
        # Each request has a seed of its own, so that sampled runs can be compared too.
        bodies = [{"seed": traffic.seed + n} | fields | prompt for n, prompt in enumerate(traffic.prompts)]
        short = fields | {"max_tokens": min(fields["max_tokens"], _WARM_UP_TOKENS)}
        with _progress() as bar:
            task = bar.add_task("Warming up", total=len(traffic.warm_up))
            warm_up = [short | prompt for prompt in traffic.warm_up]
            warmed = await _send(client, warm_up, [0] * len(warm_up), traffic.concurrency, lambda: bar.advance(task))
            if warmed and all(exchange.error for exchange in warmed):
                raise LongstrideError(f"the warm-up failed, so nothing was measured: {warmed[0].error}")
            before = await client.states()
            bar.reset(task, description="Measuring", total=len(bodies))
            times = arrival_times(len(bodies), traffic.rate, traffic.seed)
            exchanges = await _send(client, bodies, times, traffic.concurrency, lambda: bar.advance(task))
        accepted = accept_length(before, await client.states())
    settings = {
        "base_url": client.url,
        "request": fields,
        "max_concurrency": traffic.concurrency,
        "request_rate": traffic.rate if math.isfinite(traffic.rate) else None,
        "warmup_requests": len(traffic.warm_up),
        "seed": traffic.seed,
    }
    return settings | accepted | summarise(exchanges)


async def _send(
    client: Client, bodies: Sequence[Json], times: Sequence[float], concurrency: int | None, tick: Callable[[], None]
) -> list[Exchange]:
    places = asyncio.Semaphore(concurrency or len(bodies))
    clock = asyncio.get_running_loop().time

    async def ask(body: Json) -> Exchange:
        async with places:
            exchange = await client.ask(body)
        tick()
        return exchange

    began, tasks = clock(), []
    async with asyncio.TaskGroup() as group:
        for body, due in zip(bodies, times, strict=True):
            await asyncio.sleep(began + due - clock())
            tasks.append(group.create_task(ask(body)))
    return [task.result() for task in tasks]


def _progress() -> Progress:
    """Drawn seldom, since the server may be on the same cores."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, refresh_per_second=2, transient=True, disable=not console.is_terminal)
