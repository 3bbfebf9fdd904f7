"""Times whole engine steps, with their scheduling and sampling, beside the limit that memory bandwidth sets."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from msgspec import structs
from rich.table import Table

from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.engine.protocol import EngineOutput, LoraAdapter
from longstride.errors import LongstrideError
from longstride.frontend.request_builder import RequestBuilder
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.weights import WeightFormat
from longstride.models.decoder import Decoder
from longstride.models.layers.moe import MoE
from longstride.models.layers.sandwich_norm import SandwichNorm

DEFAULT_NUM_STEPS = 32

_NUM_PREFILL_ROUNDS = 3
_NUM_WARMUP_TOKENS = 2  # that the last request gets before the clock starts
_NUM_SPARE_TOKENS = 8

# The matrix whose reading measures the bandwidth. It is far larger than any cache.
_PROBE_BYTES = 512 * 2**20
_PROBE_IN_FEATURES = 4096
_NUM_PROBE_ROUNDS = 2
_NUM_PROBE_READS = 4  # in a round


class StepTime(NamedTuple):
    """One row of the table of `bench step`."""

    description: str
    num_tokens: int
    seconds: float
    floor_seconds: float | None = None  # what its bytes take at the measured bandwidth


def measure_steps(
    engine: Engine, batch_sizes: Sequence[int], context_length: int, prefill_length: int
) -> list[StepTime]:
    """Times a decode step at each batch size, and then a prefill."""
    for batch_size in batch_sizes:
        output_length = _output_length(engine, batch_size, context_length, DEFAULT_NUM_STEPS)
        _check_capacity(engine, batch_size, context_length, output_length)
    _check_capacity(engine, num_requests=1, prompt_length=prefill_length, output_length=1)

    step_times = [_measure_decode(engine, batch_size, context_length) for batch_size in batch_sizes]
    prefill_seconds = statistics.median(time_prefill(engine, prefill_length) for _ in range(_NUM_PREFILL_ROUNDS))
    step_times.append(StepTime(f"prefill of {prefill_length} tokens", prefill_length, prefill_seconds))
    return step_times


def format_step_table(step_times: Sequence[StepTime]) -> Table:
    """Formats the result of `measure_steps`."""
    table = Table("Work", "ms", "Tokens/s", "Memory floor, ms", "Share of bandwidth")
    for description, num_tokens, seconds, floor_seconds in step_times:
        cells = [description, f"{seconds * 1e3:.2f}", f"{num_tokens / seconds:,.0f}"]
        if floor_seconds:
            cells += [f"{floor_seconds * 1e3:.2f}", f"{floor_seconds / seconds:.0%}"]
        table.add_row(*cells)
    return table


def time_decode(
    engine: Engine,
    num_requests: int,
    context_length: int,
    num_steps: int = DEFAULT_NUM_STEPS,
    adapters: Sequence[LoraAdapter] = (),
) -> float:
    """Returns the mean seconds of a step in which all of these requests decode. Their prompts are distinct."""
    output_length = _output_length(engine, num_requests, context_length, num_steps)
    request_ids = add_random_requests(engine, num_requests, context_length, output_length, adapters)

    num_warmup_tokens = 0
    while num_warmup_tokens < _NUM_WARMUP_TOKENS:
        for output in checked_step(engine):
            if output.request_id == request_ids[-1]:
                num_warmup_tokens += len(output.token_ids)

    start = time.perf_counter()
    for _ in range(num_steps):
        checked_step(engine)
    seconds = time.perf_counter() - start

    for request_id in request_ids:
        engine.abort(request_id)
    while engine.busy:
        engine.step()
    return seconds / num_steps


def time_prefill(engine: Engine, num_tokens: int, adapters: Sequence[LoraAdapter] = ()) -> float:
    """Returns the seconds from adding a prompt to its first output token."""
    add_random_requests(engine, num_requests=1, prompt_length=num_tokens, output_length=1, adapters=adapters)

    start = time.perf_counter()
    while engine.busy:
        checked_step(engine)
    return time.perf_counter() - start


def checked_step(engine: Engine) -> list[EngineOutput]:
    """Steps the engine, and raises if a request fails, since the steps that are left would measure nothing."""
    outputs = engine.step()
    for output in outputs:
        if output.error:
            raise output.error.to_exception()
    return outputs


def decode_bytes(engine: Engine, num_requests: int, context_length: int) -> int:
    """Returns the bytes that a decode step must move: the weights once, and what each request needs of its cache.

    Of a layer's experts, it counts as many as the requests use between them on average, if routing is uniform.
    """
    model = engine.model
    weight_bytes = engine.weight_bytes
    for table in model.embedding_tables():
        if table.data is not model.lm_head.data:
            weight_bytes -= table.nbytes

    for moe in moe_layers(model):
        unused_fraction = (1 - moe.router.top_k / moe.num_experts) ** num_requests
        expert_bytes = moe.gate_up.nbytes + moe.down.nbytes
        weight_bytes -= round(unused_fraction * expert_bytes)
    return weight_bytes + num_requests * model.cache_traffic(context_length)


def moe_layers(model: Decoder) -> list[MoEWeights]:
    """Returns the weights of each of a model's MoE layers."""
    sublayers = [layer.layer if isinstance(layer, SandwichNorm) else layer for layer in model.sublayers]
    return [layer.weights for layer in sublayers if isinstance(layer, MoE)]


def measure_bandwidth(kernels: Kernels) -> float:
    """Returns the bytes a second of the faster of two readers: torch, and our GEMM, which may win on a CPU."""
    out_features = _PROBE_BYTES // (_PROBE_IN_FEATURES * kernels.dtype.itemsize)
    format = WeightFormat(str(kernels.dtype).removeprefix("torch."))
    weight = kernels.new_weight(out_features, _PROBE_IN_FEATURES, format)
    words = weight.data.view(-1).view(torch.float32).fill_(1)

    x = torch.ones(1, _PROBE_IN_FEATURES, dtype=kernels.activation_dtype, device=kernels.device)
    num_tokens = torch.ones(1, dtype=torch.int32, device=kernels.device)

    def read_with_gemm() -> torch.Tensor:
        return kernels.linear(x, weight, num_tokens)[0, 0]

    seconds = min(_time_reads(words.sum), _time_reads(read_with_gemm))
    return words.nbytes / seconds


def _time_reads(read: Callable[[], torch.Tensor]) -> float:
    """Returns the seconds of one read in the best round."""
    best_seconds = math.inf
    for _ in range(_NUM_PROBE_ROUNDS):
        start = time.perf_counter()
        total = sum(read() for _ in range(_NUM_PROBE_READS))
        float(total)  # waits for a GPU
        best_seconds = min(best_seconds, time.perf_counter() - start)
    return best_seconds / _NUM_PROBE_READS


def _measure_decode(engine: Engine, batch_size: int, context_length: int) -> StepTime:
    # A shared machine's bandwidth drifts, so it is measured on both sides of the timing.
    bandwidth_before = measure_bandwidth(engine.runner.kernels)
    seconds = time_decode(engine, batch_size, context_length)
    bandwidth_after = measure_bandwidth(engine.runner.kernels)

    floor_seconds = decode_bytes(engine, batch_size, context_length) / max(bandwidth_before, bandwidth_after)
    return StepTime(f"decode, {batch_size} at {context_length} tokens", batch_size, seconds, floor_seconds)


def _output_length(engine: Engine, num_requests: int, context_length: int, num_steps: int) -> int:
    """Returns enough tokens for the first request to decode through the others' prefills and the timed steps."""
    capacity = engine.capacity
    min_chunk_length = max(1, capacity.max_batch_tokens - num_requests - capacity.chunk_alignment + 2)
    num_prefill_steps = (num_requests - 1) * context_length // min_chunk_length
    return num_prefill_steps + num_steps + _NUM_SPARE_TOKENS


def _check_capacity(engine: Engine, num_requests: int, prompt_length: int, output_length: int) -> None:
    capacity = engine.capacity
    if num_requests < 1 or prompt_length < 1:
        raise LongstrideError("batch sizes, --context and --prefill must be positive")
    if num_requests > min(capacity.max_running_requests, capacity.max_batch_tokens):
        raise LongstrideError(
            f"{num_requests} requests cannot run at once; raise --max-running-requests or measure fewer"
        )

    length = prompt_length + output_length
    num_pages = num_requests * math.ceil(length / capacity.page_size)
    if length > capacity.max_model_len or num_pages > capacity.num_pages:
        raise LongstrideError(
            f"{num_requests} requests of {length} tokens do not fit a context of {capacity.max_model_len} "
            f"and a KV cache of {capacity.kv_cache_tokens}; lower --context or --prefill"
        )
    if min(num_pages, num_requests * capacity.window_pages) > capacity.num_windows * capacity.window_pages:
        raise LongstrideError(
            f"{num_requests} requests of {length} tokens do not fit {capacity.num_windows} sliding windows; "
            "measure fewer, lower --max-total-tokens or raise --mem-fraction-static"
        )


def add_random_requests(
    engine: Engine, num_requests: int, prompt_length: int, output_length: int, adapters: Sequence[LoraAdapter] = ()
) -> list[int]:
    """Adds requests that sample from the whole vocabulary and take any adapters in turn. Returns their ids."""
    params = SamplingParams(max_tokens=output_length, temperature=1, top_k=0, top_p=1, ignore_eos=True)
    builder = RequestBuilder(engine.info)
    vocabulary = range(engine.info.vocab_size)

    request_ids = []
    for index in range(num_requests):
        prompt = random.choices(vocabulary, k=prompt_length)
        request = builder.build(prompt, params)
        if adapters:
            request = structs.replace(request, lora=adapters[index % len(adapters)])
        engine.add(request)
        request_ids.append(request.request_id)
    return request_ids
