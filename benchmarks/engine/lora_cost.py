"""Times decode steps and a prefill with eight LoRA adapters of rank 16, beside those of the base model.

    python -m benchmarks.engine.lora_cost [--batch-sizes 8 64]
    python -m benchmarks.engine.lora_cost --cpu

A GPU runs Qwen3.5-9B's shape in bf16 with random weights, and the CPU runs SmolLM2-135M. Requests take the adapters in
turn. The adapters are random, and cover either every projection or q_proj and v_proj, which is PEFT's default.
"""

import gc
import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Testbed, new_gpu_parser
from longstride.bench.step import time_decode, time_prefill
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.engine import Engine
from longstride.engine.protocol import LoraAdapter, LoraMatrix, LoraModule
from longstride.startup.build import build_engine

NUM_ADAPTERS = 8
RANK = 16
GPU_SHAPE = "Qwen3.5-9B"
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULE_SUFFIXES = {"every projection": ("",), "q_proj and v_proj": (".q_proj", ".v_proj")}


class Sizes(NamedTuple):
    context_length: int
    prefill_length: int
    num_steps: int
    num_rounds: int


GPU_SIZES = Sizes(context_length=256, prefill_length=2048, num_steps=32, num_rounds=3)
CPU_SIZES = Sizes(context_length=64, prefill_length=256, num_steps=16, num_rounds=7)
TRIAL_SIZES = Sizes(context_length=4, prefill_length=32, num_steps=1, num_rounds=1)


def random_matrix(num_elements: int) -> LoraMatrix:
    values = (torch.randn(num_elements) / 64).bfloat16()
    return LoraMatrix("BF16", bytearray(values.view(torch.uint8).numpy()))


def random_adapters(engine: Engine, suffixes: tuple[str, ...]) -> list[LoraAdapter]:
    """The adapters have the same values and different digests, so the device holds and reads a copy of each."""
    assert engine.info.lora
    modules = {}
    for name, shape in engine.info.lora.modules.items():
        if name.endswith(suffixes):
            a = random_matrix(RANK * shape.in_features)
            b = random_matrix(RANK * shape.out_features)
            modules[name] = LoraModule(rank=RANK, scale=1.0, a=a, b=b)
    return [LoraAdapter(digest=os.urandom(32), modules=modules) for _ in range(NUM_ADAPTERS)]


def engine_options(sizes: Sizes, max_batch_size: int) -> dict[str, Any]:
    context_length = 2 * sizes.prefill_length
    return {
        "enable_lora": True,
        "max_loras": NUM_ADAPTERS,
        "max_lora_rank": RANK,
        "context_length": context_length,
        "chunked_prefill_size": sizes.prefill_length,
        "max_running_requests": max_batch_size,
        "max_total_tokens": context_length + 4 * max_batch_size * max(sizes.context_length, 64),
    }


def print_comparison(
    work: str, measure: Callable[..., float], adapter_sets: Sequence[list[LoraAdapter]], num_rounds: int
) -> None:
    """Rounds alternate between the base model and the adapters, so that a drift in speed reaches all alike."""
    rounds = [[measure(adapters=adapters) for adapters in ([], *adapter_sets)] for _ in range(num_rounds)]
    base_seconds, *adapted = (statistics.median(times) for times in zip(*rounds, strict=True))
    cells = [f"{seconds * 1e3:.3f} ({seconds / base_seconds - 1:+.1%})" for seconds in adapted]
    print_row(work, f"{base_seconds * 1e3:.3f}", *cells)


def run(engine: Engine, sizes: Sizes, batch_sizes: Sequence[int]) -> None:
    adapter_sets = [random_adapters(engine, suffixes) for suffixes in MODULE_SUFFIXES.values()]
    gc.freeze()  # as a server does; a full collection takes as long as a round of decode on the CPU
    print_header("Work", "Base model, ms", *MODULE_SUFFIXES)
    for batch_size in batch_sizes:
        decode = partial(time_decode, engine, batch_size, sizes.context_length, sizes.num_steps)
        print_comparison(f"Decode, batch of {batch_size}", decode, adapter_sets, sizes.num_rounds)

    def prefill(adapters: list[LoraAdapter]) -> float:
        time_prefill(engine, sizes.prefill_length, adapters)  # this one also copies the adapter to the device
        return time_prefill(engine, sizes.prefill_length, adapters)

    print_comparison(f"Prefill of {sizes.prefill_length:,} tokens", prefill, adapter_sets, sizes.num_rounds)


def main() -> None:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("--cpu", action="store_true", help=f"run {CPU_MODEL} on the CPU")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 64])
    args = parser.parse_args()
    torch.set_num_threads(1)  # after each copy, torch's own threads would spin beside the engine's

    if args.cpu:
        sizes = CPU_SIZES
        options = engine_options(sizes, max(args.batch_sizes))
        cpu_options = EngineOptions(device="cpu", speculative_algorithm="NONE", disable_radix_cache=True, **options)
        engine = build_engine(ModelSource(CPU_MODEL), cpu_options)
        print(f"## {CPU_MODEL}, on {engine.runner.kernels.name}")
    else:
        testbed = Testbed(is_trial=args.trial)
        testbed.announce(GPU_SHAPE)
        sizes = TRIAL_SIZES if testbed.is_trial else GPU_SIZES
        options = engine_options(sizes, max(args.batch_sizes))
        engine = testbed.new_engine(testbed.config(GPU_SHAPE), cudagraph_capture_sizes=args.batch_sizes, **options)
    run(engine, sizes, args.batch_sizes)


if __name__ == "__main__":
    main()
