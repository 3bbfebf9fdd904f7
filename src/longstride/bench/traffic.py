"""Runs the load test of `bench serve`: a warm-up, and then the measured requests at a set concurrency and rate."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from longstride.bench.client import Client, Exchange, Json
from longstride.bench.report import summarize, summarize_acceptance
from longstride.bench.sender import new_progress_bar, send_requests
from longstride.errors import LongstrideError
from longstride.frontend.prompt_files import Prompt


@dataclass(frozen=True)
class Traffic:
    """Describes a load test."""

    prompts: Sequence[Prompt]
    warm_up: Sequence[Prompt]  # the prompts of the warm-up
    warm_up_tokens: int  # the `max_tokens` of a warm-up request
    fields: Json  # what the body of every request holds besides its prompt
    concurrency: int | None  # the most requests in flight; None is no limit
    rate: float  # requests a second
    seed: int


def measure(client: Client, model: str | None, traffic: Traffic) -> Json:
    """Runs a load test, and returns its report."""
    common_fields = {"model": client.model(model)} | traffic.fields
    warmup_fields = common_fields | {"max_tokens": traffic.warm_up_tokens}
    warmup_bodies = [warmup_fields | prompt for prompt in traffic.warm_up]

    # Each request has a seed of its own, so that sampled runs can be compared too.
    bodies = []
    for seed, prompt in enumerate(traffic.prompts, start=traffic.seed):
        bodies.append({"seed": seed} | common_fields | prompt)
    send_times = poisson_arrival_times(len(bodies), traffic.rate, traffic.seed)

    with new_progress_bar() as progress:
        task = progress.add_task("Warming up", total=len(warmup_bodies))
        advance = partial(progress.advance, task)
        warmup_results = send_requests(client, warmup_bodies, max_concurrency=traffic.concurrency, on_done=advance)
        _fail_uncounted(warmup_results)
        if warmup_results and all(result.error for result in warmup_results):
            raise LongstrideError(f"the warm-up failed, so nothing was measured: {warmup_results[0].error}")

        states_before = client.internal_states()
        progress.reset(task, description="Measuring", total=len(bodies))
        results = send_requests(
            client, bodies, max_concurrency=traffic.concurrency, on_done=advance, send_times=send_times
        )
    _fail_uncounted(results)
    states_after = client.internal_states()

    settings = {
        "base_url": client.url,
        "request": common_fields,
        "max_concurrency": traffic.concurrency,
        "request_rate": traffic.rate if math.isfinite(traffic.rate) else None,
        "warmup_requests": len(traffic.warm_up),
        "seed": traffic.seed,
    }
    return settings | summarize_acceptance(states_before, states_after) | summarize(results)


def poisson_arrival_times(num_requests: int, rate: float, seed: int) -> list[float]:
    """Returns the seconds from the start at which each request is sent. The first goes at once."""
    rng = random.Random(seed)
    times = [0.0]
    while len(times) < num_requests:
        times.append(times[-1] + rng.expovariate(rate))
    return times


def _fail_uncounted(results: Sequence[Exchange]) -> None:
    """Gives an error to each result whose tokens the server did not count."""
    for result in results:
        is_counted = result.tokens or result.num_prompt_tokens is not None
        if not is_counted and not result.error:
            result.error = "the server sent neither usage nor token ids, so tokens cannot be counted"
