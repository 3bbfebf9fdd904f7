"""Times decode steps and a prefill of dense models on a GPU, beside the GPU's limits.

    python -m benchmarks.engine.gpu_step [MODEL ...] [--batch-sizes 1 16 64]

The models have published shapes and random weights. The default is Qwen3.5-27B in block FP8 and in int4, and then
Qwen3.5-9B in bf16 and in int4. A decode step's limit is the time in which the GPU reads its bytes, and a prefill's the
time of its GEMMs' FLOPs. A bf16 model is also compared with its GEMMs alone, in cuBLAS under a CUDA graph.
"""

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from benchmarks.common.processes import run_in_new_process
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Shares, Testbed, new_gpu_parser
from benchmarks.shapes import Config
from longstride.bench.step import decode_bytes, time_decode, time_prefill
from longstride.engine.engine import Engine


class Model(NamedTuple):
    shape: str
    quantization: str | None = None  # applied at start-up, if the shape declares none
    has_fp8_gemms: bool = False


MODELS = {
    "27b-fp8": Model("Qwen3.5-27B-FP8", has_fp8_gemms=True),
    "27b-int4": Model("Qwen3.5-27B-Int4"),
    "27b-bf16": Model("Qwen3.5-27B"),
    "9b-bf16": Model("Qwen3.5-9B"),
    "9b-int4": Model("Qwen3.5-9B", quantization="int4"),
}
DEFAULT_MODELS = ("27b-fp8", "27b-int4", "9b-bf16", "9b-int4")


class Sizes(NamedTuple):
    batch_sizes: Sequence[int]
    context_length: int
    num_steps: int
    prefill_length: int
    num_rounds: int


FULL_SIZES = Sizes(batch_sizes=(1, 16, 64), context_length=1024, num_steps=48, prefill_length=4096, num_rounds=3)
TRIAL_SIZES = Sizes(batch_sizes=(2,), context_length=4, num_steps=1, prefill_length=32, num_rounds=1)
MAX_REPEATED_BATCH = 16  # a larger batch is timed once, since its prompts take long


class GemmShape(NamedTuple):
    out_features: int
    in_features: int


def layer_gemms(config: Config) -> list[GemmShape]:
    """Lists the GEMMs of all layers. Projections of the same input are merged, as they are in the engine."""
    hidden_size = config["hidden_size"]

    q_size = config["num_attention_heads"] * config["head_dim"]
    kv_size = config["num_key_value_heads"] * config["head_dim"]
    attention = [GemmShape(2 * (q_size + kv_size), hidden_size), GemmShape(hidden_size, q_size)]

    num_v_heads = config["linear_num_value_heads"]
    k_size = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    v_size = num_v_heads * config["linear_value_head_dim"]
    gdn = [GemmShape(2 * (k_size + v_size + num_v_heads), hidden_size), GemmShape(hidden_size, v_size)]

    intermediate_size = config["intermediate_size"]
    mlp = [GemmShape(2 * intermediate_size, hidden_size), GemmShape(hidden_size, intermediate_size)]

    gemms = []
    for layer in range(config["num_hidden_layers"]):
        is_full_attention = (layer + 1) % config["full_attention_interval"] == 0
        gemms += attention if is_full_attention else gdn
        gemms += mlp
    return gemms


def time_cublas(testbed: Testbed, config: Config, batch_sizes: Sequence[int]) -> dict[int, float]:
    """Returns the seconds of a decode step's GEMMs in torch, for each batch size."""
    kernels = testbed.new_kernels()
    lm_head = GemmShape(config["vocab_size"], config["hidden_size"])
    shapes = [*layer_gemms(config), lm_head]
    weights = [torch.randn(shape, dtype=torch.bfloat16, device=kernels.device) / 64 for shape in shapes]
    input_widths = {shape.in_features for shape in shapes}

    def time_batch(batch_size: int) -> float:
        inputs = {width: weights[0].new_empty(batch_size, width).normal_() for width in input_widths}

        def run_gemms() -> None:
            for weight in weights:
                torch.nn.functional.linear(inputs[weight.shape[1]], weight)

        replay = run_gemms if testbed.is_trial else kernels.capture(run_gemms)  # the CPU records only its own kernels
        return testbed.time_replays(replay)

    return {batch_size: time_batch(batch_size) for batch_size in batch_sizes}


def start_engine(testbed: Testbed, model: Model, sizes: Sizes) -> Engine:
    max_batch_size = max(sizes.batch_sizes)
    context_length = 2 * sizes.prefill_length

    start = time.perf_counter()
    engine = testbed.new_engine(
        testbed.config(model.shape),
        quantization=model.quantization,
        context_length=context_length,
        max_running_requests=max_batch_size,
        max_total_tokens=context_length + 2 * max_batch_size * sizes.context_length,
        mem_fraction_static=0.97,  # a large model needs it for a sliding window in every request
        chunked_prefill_size=sizes.prefill_length if testbed.is_trial else None,
    )
    print(f"The engine started in {time.perf_counter() - start:.1f} s")
    return engine


def run(testbed: Testbed, name: str, batch_sizes: Sequence[int] | None = None) -> Shares:
    testbed.announce(name)
    model = MODELS[name]
    config = testbed.config(model.shape)
    datasheet = testbed.datasheet
    sizes = TRIAL_SIZES if testbed.is_trial else FULL_SIZES
    if batch_sizes:
        sizes = sizes._replace(batch_sizes=batch_sizes)

    columns = ["Work", "ms", "Tokens/s", "Share of the limit"]
    cublas_seconds = {}
    if model.quantization is None and "quantization_config" not in config:
        cublas_seconds = time_cublas(testbed, config, sizes.batch_sizes)
        columns += ["cuBLAS GEMMs, ms", "Times those"]
    engine = start_engine(testbed, model, sizes)
    print_header(*columns)

    shares = {}
    for batch_size in sizes.batch_sizes:
        num_rounds = sizes.num_rounds if batch_size <= MAX_REPEATED_BATCH else 1
        rounds = [time_decode(engine, batch_size, sizes.context_length, sizes.num_steps) for _ in range(num_rounds)]
        seconds = statistics.median(rounds)
        share = decode_bytes(engine, batch_size, sizes.context_length) / seconds / datasheet.bandwidth
        shares[f"{name}, batch of {batch_size}"] = share

        cells = [f"{seconds * 1e3:.3f}", f"{batch_size / seconds:,.0f}", f"{share:.0%}"]
        if cublas_seconds:
            baseline = cublas_seconds[batch_size]
            cells += [f"{baseline * 1e3:.2f}", f"{seconds / baseline:.2f}"]
        print_row(f"Decode, batch of {batch_size}", *cells)

    num_tokens = sizes.prefill_length
    seconds = statistics.median(time_prefill(engine, num_tokens) for _ in range(sizes.num_rounds))
    num_weights = sum(shape.out_features * shape.in_features for shape in layer_gemms(config))
    peak_flops = datasheet.fp8_flops if model.has_fp8_gemms else datasheet.bf16_flops
    share = 2 * num_tokens * num_weights / seconds / peak_flops
    shares[f"{name}, prefill"] = share
    print_row(
        f"Prefill of {num_tokens:,} tokens", f"{seconds * 1e3:.1f}", f"{num_tokens / seconds:,.0f}", f"{share:.0%}"
    )
    return shares


def main() -> None:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("models", nargs="*", default=DEFAULT_MODELS, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--batch-sizes", type=int, nargs="+")
    args = parser.parse_args()
    for name in args.models:
        if name not in MODELS:
            parser.error(f"{name} is not one of {', '.join(MODELS)}")

    for name in args.models:
        run_in_new_process(run, Testbed(is_trial=args.trial), name, args.batch_sizes)


if __name__ == "__main__":
    main()
