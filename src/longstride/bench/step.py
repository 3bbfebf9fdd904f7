"""The cost of whole engine steps, scheduling and sampling included, beside the limit that memory sets."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import torch
from rich.table import Table

from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.engine.protocol import EngineOutput
from longstride.errors import LongstrideError
from longstride.frontend.request_builder import RequestBuilder
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import WeightFormat
from longstride.models.layers.moe import MoE

STEPS = 32


class StepCost(NamedTuple):
    work: str
    tokens: int
    seconds: float
    floor: float | None  # the seconds that its bytes take at the measured bandwidth


def measure_steps(engine: Engine, batch_sizes: Sequence[int], context: int, prefill: int) -> list[StepCost]:
    for requests in batch_sizes:
        _check_room(engine, requests, context, _decode_tokens(engine, requests, context))
    _check_room(engine, 1, prefill, 1)
    costs, kernels = [], engine.runner.kernels
    for requests in batch_sizes:  # a shared machine's bandwidth drifts, so it is measured on both sides of each timing
        bandwidth, seconds = read_bandwidth(kernels), time_decode(engine, requests, context)
        floor = decode_bytes(engine, requests, context) / max(bandwidth, read_bandwidth(kernels))
        costs.append(StepCost(f"decode, {requests} at {context} tokens", requests, seconds, floor))
    seconds = statistics.median(time_prefill(engine, prefill) for _ in range(3))
    return [*costs, StepCost(f"prefill of {prefill} tokens", prefill, seconds, None)]


def step_table(costs: Sequence[StepCost]) -> Table:
    table = Table("Work", "ms", "Tokens/s", "Memory floor, ms", "Share of bandwidth")
    for work, tokens, seconds, floor in costs:
        limit = (f"{floor * 1e3:.2f}", f"{floor / seconds:.0%}") if floor else ("", "")
        table.add_row(work, f"{seconds * 1e3:.2f}", f"{tokens / seconds:,.0f}", *limit)
    return table


def time_decode(engine: Engine, requests: int, context: int, steps: int = STEPS) -> float:
    """The mean seconds of a step once that many distinct prompts of `context` tokens are all being answered."""
    running = _submit(engine, requests, context, _decode_tokens(engine, requests, context, steps))
    num_last_tokens = 0
    while num_last_tokens < 2:
        num_last_tokens += sum(len(output.token_ids) for output in _step(engine) if output.request_id == running[-1])
    began = time.perf_counter()
    for _ in range(steps):
        _step(engine)
    seconds = (time.perf_counter() - began) / steps
    _drain(engine, running)
    return seconds


def time_prefill(engine: Engine, tokens: int) -> float:
    """The seconds from submitting a prompt to its first token."""
    _submit(engine, 1, tokens, 1)
    began = time.perf_counter()
    while engine.busy:
        _step(engine)
    return time.perf_counter() - began


def decode_bytes(engine: Engine, requests: int, context: int) -> int:
    """Weights once, and what each request needs of its cache.

    Of a layer's experts, it counts as many as the requests take between them on average, if they choose evenly.
    """
    model = engine.model
    unread = 0 if model.lm_head.data is model.embedding.data else model.embedding.nbytes
    for mixture in (layer.mixture for _, layer in model.layers if isinstance(layer, MoE)):
        idle = (1 - mixture.top_k / mixture.up.num_experts) ** requests
        unread += round(idle * (mixture.up.nbytes + mixture.down.nbytes))
    return engine.weight_bytes - unread + requests * model.cache_traffic(context)


def read_bandwidth(kernels: Kernels) -> float:
    """Bytes a second from a matrix far larger than any cache, by the fastest reader: on a CPU that may not be torch."""
    weight = kernels.new_weight(
        2**17 // kernels.dtype.itemsize, 2**12, WeightFormat(str(kernels.dtype).removeprefix("torch."))
    )
    words = weight.data.view(-1).view(torch.float32).fill_(1)
    row = torch.ones(1, weight.in_features, dtype=kernels.activation_dtype, device=kernels.device)
    live = torch.ones(1, dtype=torch.int32, device=kernels.device)
    reads: list[Callable[[], torch.Tensor]] = [words.sum, lambda: kernels.linear(row, weight, live)[0, 0]]
    best = float("inf")
    for read, _ in product(reads, range(2)):
        began = time.perf_counter()
        float(sum(read() for _ in range(4)))
        best = min(best, (time.perf_counter() - began) / 4)
    return words.nbytes / best


def _decode_tokens(engine: Engine, requests: int, context: int, steps: int = STEPS) -> int:
    """Enough that the first request is still being answered when the timing ends."""
    capacity = engine.capacity
    least_chunk = max(1, capacity.max_batch_tokens - requests - capacity.chunk_alignment + 2)
    return steps + 8 + (requests - 1) * context // least_chunk


def _check_room(engine: Engine, requests: int, prompt: int, answer: int) -> None:
    capacity, tokens = engine.capacity, prompt + answer
    if requests < 1 or prompt < 1:
        raise LongstrideError("batch sizes, --context and --prefill must be positive")
    if requests > min(capacity.num_slots, capacity.max_batch_tokens):
        raise LongstrideError(f"{requests} requests cannot run at once; raise --max-running-requests or measure fewer")
    if tokens > capacity.max_model_len or requests * -(-tokens // capacity.page_size) > capacity.num_pages:
        raise LongstrideError(
            f"{requests} requests of {tokens} tokens do not fit a context of {capacity.max_model_len} and a KV cache "
            f"of {capacity.cache_tokens}; lower --context or --prefill"
        )


def _submit(engine: Engine, requests: int, prompt: int, answer: int) -> list[int]:
    params = SamplingParams(max_tokens=answer, temperature=1, top_k=0, top_p=1, ignore_eos=True)
    builder = RequestBuilder(engine.info)
    made = [builder.build(random.choices(range(engine.info.vocab_size), k=prompt), params) for _ in range(requests)]
    for request in made:
        engine.add(request)
    return [request.request_id for request in made]


def _step(engine: Engine) -> list[EngineOutput]:
    """Raises if a request fails, since the steps that are left would time nothing."""
    outputs = engine.step()
    for output in outputs:
        if output.error:
            raise output.error.to_exception()
    return outputs


def _drain(engine: Engine, request_ids: list[int]) -> None:
    for request_id in request_ids:
        engine.abort(request_id)
    while engine.busy:
        engine.step()
