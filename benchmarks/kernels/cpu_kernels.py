"""Times each CPU kernel, as a captured run over a model's worth of layers.

    python -m benchmarks.kernels.cpu_kernels [PATTERN] [--threads 1]

PATTERN is a regular expression that chooses cases by name, such as "linear 135M int4 x". In a name, x16 is a number of
tokens, and 16x1 is a number of requests and the tokens of each. The first row has the machine's limits, from plain
loops that need a C compiler.
"""

import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product
from typing import NamedTuple

import torch

from benchmarks.common.arguments import new_parser
from benchmarks.common.cpu_limits import CpuProbe
from benchmarks.common.tables import print_header, print_row
from benchmarks.kernels import cpu_workloads as workloads
from benchmarks.kernels.cpu_workloads import AttentionShape, Batch, Format, GemmShape, MoeShape, Workload
from longstride.kernels.cpu import CpuKernels
from longstride.kernels.weights import WeightFormat

MIN_RUNS = 5
MIN_SECONDS = 0.3
PREFILL_LENGTH = 256
TOKEN_COUNTS = (1, 4, 16, PREFILL_LENGTH)
BATCHES = (Batch(1, row_length=1), Batch(16, row_length=1), Batch(1, row_length=PREFILL_LENGTH))
VOCAB_SIZE = 248_320

FORMATS = {
    "bf16": Format(WeightFormat.BFLOAT16),
    "int8": Format(WeightFormat.INT8),
    "int6": Format(WeightFormat.INT6),
    "int4": Format(WeightFormat.INT4),
    "int4-128": Format(WeightFormat.INT4, group_size=128),
    "int4-zeros-128": Format(WeightFormat.INT4_ZEROS, group_size=128),
    "int8-zeros-128": Format(WeightFormat.INT8_ZEROS, group_size=128),
    "int4-k": Format(WeightFormat.INT4_K, group_size=256),
    "int5-k": Format(WeightFormat.INT5_K, group_size=256),
    "int6-k": Format(WeightFormat.INT6_K, group_size=256),
    "int3-k": Format(WeightFormat.INT3_K, group_size=256),
    "int2-k": Format(WeightFormat.INT2_K, group_size=256),
    "iq4": Format(WeightFormat.IQ4, group_size=256),
    "nvfp4": Format(WeightFormat.NVFP4, group_size=None),
    "mxfp4": Format(WeightFormat.MXFP4),
    "fp8": Format(WeightFormat.FP8, group_size=None),
    "fp8-w8a8": Format(WeightFormat.FP8_W8A8, group_size=128),
}
LAYER_GEMMS = {
    "135M": [GemmShape(960, 576), GemmShape(576, 576), GemmShape(3072, 576, gated=True), GemmShape(576, 1536)],
    "0.8B": [GemmShape(8224, 1024), GemmShape(1024, 2048), GemmShape(7168, 1024, gated=True), GemmShape(1024, 3584)],
}
NUM_LAYERS = {"135M": 30, "0.8B": 12}
MOE_SHAPES = {
    "Granite": MoeShape(num_experts=32, hidden_size=1024, intermediate_size=512),
    "35B": MoeShape(num_experts=256, hidden_size=2048, intermediate_size=512),
}
ATTENTION_SHAPES = {
    "135M": AttentionShape(num_heads=9, num_kv_heads=3, head_dim=64),
    "Granite": AttentionShape(num_heads=16, num_kv_heads=8, head_dim=64),
    "0.8B": AttentionShape(num_heads=8, num_kv_heads=2, head_dim=256),
    "35B": AttentionShape(num_heads=16, num_kv_heads=2, head_dim=256),
}
SAMPLING_SETTINGS: dict[str, dict[str, float]] = {
    "greedy": {},
    "temperature": {"temperature": 0.7},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-k top-p": {"temperature": 0.7, "top_p": 0.9, "top_k": 20},
    "20 logprobs": {"logprobs": 20},
}


class Case(NamedTuple):
    name: str
    build: Callable[[], Workload]


def linear_cases(kernels: CpuKernels) -> Iterator[Case]:
    for model, format_name, num_tokens in product(LAYER_GEMMS, FORMATS, TOKEN_COUNTS):
        shapes = LAYER_GEMMS[model]
        format = FORMATS[format_name]
        if format.group_size and shapes[0].in_features % format.group_size:
            continue

        num_layers = NUM_LAYERS[model]
        if num_tokens == PREFILL_LENGTH:
            num_layers //= 6
        build = partial(workloads.linear, kernels, shapes, num_layers, format, num_tokens)
        yield Case(f"linear {model} {format_name} x{num_tokens}", build)


def moe_cases(kernels: CpuKernels) -> Iterator[Case]:
    for model, format_name, num_tokens in product(MOE_SHAPES, FORMATS, TOKEN_COUNTS):
        routings = ["uniform"]
        if num_tokens > 1 and format_name in ("int8", "int4"):
            routings += ["long-tailed", "same"]

        for routing in routings:
            build = partial(workloads.fused_moe, kernels, MOE_SHAPES[model], FORMATS[format_name], num_tokens, routing)
            yield Case(f"fused_moe {model} {format_name} x{num_tokens} {routing}", build)


def attention_cases(kernels: CpuKernels) -> Iterator[Case]:
    for batch in BATCHES:
        size = f"{batch.num_requests}x{batch.row_length}"
        for model, cache_dtype in product(ATTENTION_SHAPES, ("bf16", "fp8")):
            shape = ATTENTION_SHAPES[model]
            build = partial(workloads.paged_attention, kernels, shape, batch, fp8_cache=cache_dtype == "fp8")
            yield Case(f"paged_attention {model} {cache_dtype} {size}", build)

        build = partial(workloads.gated_delta_rule, kernels, num_heads=16, head_dim=128, batch=batch)
        yield Case(f"gated_delta_rule 0.8B {size}", build)


def deepseek_cases(kernels: CpuKernels) -> Iterator[Case]:
    for batch in BATCHES:
        long_batch = Batch(batch.num_requests, batch.row_length, context_length=2**15)
        for num_heads in (64, 8):
            build = partial(workloads.sparse_mla, kernels, long_batch, num_heads=num_heads, ratio=4, top_k=512)
            yield Case(f"sparse_mla {num_heads} heads top-512 {batch.num_requests}x{batch.row_length}", build)
        yield Case(f"mhc x{batch.num_tokens}", partial(workloads.hyper_connections, kernels, batch.num_tokens))

    decode_at_1m = Batch(1, row_length=1, context_length=2**20)
    build = partial(workloads.sparse_mla, kernels, decode_at_1m, num_heads=64, ratio=128, top_k=None)
    yield Case("sparse_mla 64 heads 1M 1x1", build)

    decode_at_8k = Batch(1, row_length=1, context_length=2**13)
    prefill_at_8k = Batch(1, row_length=PREFILL_LENGTH, context_length=2**13)
    for batch in (decode_at_8k, decode_at_1m, prefill_at_8k):
        size = f"{batch.context_length // 1024}K x{batch.row_length}"
        build = partial(workloads.indexer_top_k, kernels, batch, num_heads=64, ratio=4, has_candidates=False)
        yield Case(f"indexer_top_k 64 heads {size}", build)
        build = partial(workloads.indexer_top_k, kernels, batch, num_heads=32, ratio=1, has_candidates=True)
        yield Case(f"indexer_top_k 32 heads {size}", build)


def sampling_cases(kernels: CpuKernels) -> Iterator[Case]:
    for name, settings in SAMPLING_SETTINGS.items():
        yield Case(f"sample {name}", partial(workloads.sample, kernels, VOCAB_SIZE, settings))


def median_seconds(run: Callable[[], None]) -> float:
    times: list[float] = []
    while len(times) < MIN_RUNS or sum(times) < MIN_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--isa")
    args = parser.parse_args()

    torch.set_num_threads(1)
    kernels = CpuKernels(torch.bfloat16, args.threads, args.isa)
    limits = CpuProbe(kernels.num_threads).measure()
    print_header(kernels.name, "ms", "GB/s", "GMAC/s")
    print_row("limits, in float32", "", f"{limits.bytes_per_second / 1e9:.1f}", f"{limits.macs_per_second / 1e9:.1f}")

    groups = (linear_cases, moe_cases, attention_cases, deepseek_cases, sampling_cases)
    for case in chain.from_iterable(group(kernels) for group in groups):
        if not re.search(args.pattern, case.name):
            continue
        workload = case.build()
        seconds = median_seconds(kernels.capture(workload.run))
        print_row(
            case.name,
            f"{seconds * 1e3:.3f}",
            f"{workload.num_bytes / seconds / 1e9:.1f}",
            f"{workload.num_macs / seconds / 1e9:.1f}",
        )


if __name__ == "__main__":
    main()
