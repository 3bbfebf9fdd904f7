"""Runs the load test of `bench serve`: a warm-up, and then the measured requests at a set concurrency and rate."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from longstride.bench.client import Json, OpenAIClient, RequestResult
from longstride.bench.report import summarize, summarize_acceptance
from longstride.bench.sender import new_progress_bar, send_requests
from longstride.errors import LongstrideError
from longstride.frontend.datasets.prompt_files import PromptBody


@dataclass(frozen=True)
class LoadTest:
    """Describes a load test."""

    prompts: Sequence[PromptBody]
    warmup_prompts: Sequence[PromptBody]  # the prompts of the warm-up
    warmup_max_tokens: int  # the `max_tokens` of a warm-up request
    common_fields: Json  # what the body of every request holds besides its prompt
    max_concurrency: int | None  # the most requests in flight; None is no limit
    request_rate: float  # requests a second
    seed: int


def run_load_test(client: OpenAIClient, model: str | None, traffic: LoadTest) -> Json:
    """Runs a load test, and returns its report."""
    common_fields = {"model": client.resolve_model(model)} | traffic.common_fields
    warmup_fields = common_fields | {"max_tokens": traffic.warmup_max_tokens}
    warmup_bodies = [warmup_fields | prompt for prompt in traffic.warmup_prompts]

    # Each request has a seed of its own, so that sampled runs can be compared too.
    bodies = []
    for seed, prompt in enumerate(traffic.prompts, start=traffic.seed):
        bodies.append({"seed": seed} | common_fields | prompt)
    send_times = poisson_arrival_times(len(bodies), traffic.request_rate, traffic.seed)

    with new_progress_bar() as progress:
        task = progress.add_task("Warming up", total=len(warmup_bodies))
        advance = partial(progress.advance, task)
        warmup_results = send_requests(client, warmup_bodies, max_concurrency=traffic.max_concurrency, on_done=advance)
        _fail_uncounted(warmup_results)
        if warmup_results and all(result.error for result in warmup_results):
            raise LongstrideError(f"the warm-up failed, so nothing was measured: {warmup_results[0].error}")

        states_before = client.internal_states()
        progress.reset(task, description="Measuring", total=len(bodies))
        results = send_requests(
            client, bodies, max_concurrency=traffic.max_concurrency, on_done=advance, send_times=send_times
        )
    _fail_uncounted(results)
    states_after = client.internal_states()

    settings = {
        "base_url": client.url,
        "request": common_fields,
        "max_concurrency": traffic.max_concurrency,
        "request_rate": traffic.request_rate if math.isfinite(traffic.request_rate) else None,
        "warmup_requests": len(traffic.warmup_prompts),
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


def _fail_uncounted(results: Sequence[RequestResult]) -> None:
    """Gives an error to each result whose tokens the server did not count."""
    for result in results:
        is_counted = result.num_output_tokens or result.num_prompt_tokens is not None
        if not is_counted and not result.error:
            result.error = "the server sent neither usage nor token ids, so tokens cannot be counted"
