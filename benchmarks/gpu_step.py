"""Whole engine steps on a GPU at the Qwen3.5-9B shape, beside the same model's linears alone in cuBLAS.

Usage: python benchmarks/gpu_step.py [bfloat16] [int8] [int4]

Weights are random. Each format runs in a process of its own. The first starts twice, once with nothing compiled.
"""

import logging
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from rich.console import Console
from rich.table import Table
from shapes import SHAPES, write_shape

from longstride.bench.step import time_decode, time_prefill
from longstride.checkpoint.source import Source
from longstride.engine.engine import Engine
from longstride.engine.options import EngineOptions

SHAPE = "Qwen3.5-9B"
CONTEXT, PREFILL = 1024, 4096
REQUESTS = (1, 16, 64)


def matrices(config):
    """The [outputs, inputs] of every product in a step, with projections of one input fused as the engine does."""
    hidden, width, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    heads = config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    for layer in range(1, config["num_hidden_layers"] + 1):
        if layer % config["full_attention_interval"]:
            yield from [(2 * (keys + values + heads), hidden), (hidden, values)]
        else:
            yield from [(2 * (queries + kv), hidden), (hidden, queries)]
        yield from [(2 * width, hidden), (hidden, width)]
    yield config["vocab_size"], hidden


def time_cublas():
    """Seconds for the linears alone under a graph, by number of rows."""
    weights = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") / 64 for shape in matrices(SHAPES[SHAPE])]
    seconds = {}
    for rows in REQUESTS:
        inputs = {size: weights[0].new_empty(rows, size).normal_() for size in {w.shape[1] for w in weights}}

        def linears(inputs=inputs):
            for weight in weights:
                torch.nn.functional.linear(inputs[weight.shape[1]], weight)

        linears()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            linears()
        seconds[rows] = statistics.median(time_replays(graph.replay) for _ in range(3))
    return torch.cuda.get_device_name(), seconds


def time_replays(replay, replays=32):
    replay()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(replays):
        replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / replays


def time_engine(folder, format, steps):
    """Seconds to start and, with `steps`, for a decode step by number of requests and for a prefill."""
    os.environ["TRITON_CACHE_DIR"] = os.path.join(folder, "compiled")
    logging.basicConfig(level="INFO", format="%(message)s")
    quantization = None if format == "bfloat16" else format
    options = EngineOptions(
        device="cuda",
        load_format="dummy",
        quantization=quantization,
        context_length=2 * PREFILL,
        speculative_algorithm="NONE",
        disable_radix_cache=True,
    )
    began = time.perf_counter()
    engine = Engine(Source(folder), options)
    start = time.perf_counter() - began
    if not steps:
        return start
    decode = {
        count: statistics.median(time_decode(engine, count, CONTEXT) for _ in range(repeats(count)))
        for count in REQUESTS
    }
    return start, decode, statistics.median(time_prefill(engine, PREFILL) for _ in range(3))


def repeats(requests):
    return 3 if requests <= 16 else 1  # each one first computes all the prompts


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def step_table(title, cublas, decode, prefill):
    table = Table("Work", "ms", "Tokens/s", "cuBLAS linears, ms", "Over cuBLAS", "Over 1 request", title=title)
    for count, seconds in decode.items():
        figures = [f"{seconds * 1e3:.2f}", f"{count / seconds:,.0f}", f"{cublas[count] * 1e3:.2f}"]
        ratios = [f"{seconds / base:.2f}" for base in (cublas[count], decode[1])]
        table.add_row(f"decode, {count} at {CONTEXT:,} tokens", *figures, *ratios)
    table.add_row(f"prefill of {PREFILL:,} tokens", f"{prefill * 1e3:.1f}", f"{PREFILL / prefill:,.0f}")
    return table


def main(formats):
    console = Console(width=120)
    card, cublas = in_new_process(time_cublas)
    with tempfile.TemporaryDirectory() as folder:
        write_shape(SHAPE, folder)
        for format in formats:
            cold, decode, prefill = in_new_process(time_engine, folder, format, True)
            console.print(step_table(f"{SHAPE} in {format} on {card} (cuBLAS in bfloat16)", cublas, decode, prefill))
            if format == formats[0]:
                warm = in_new_process(time_engine, folder, format, False)
                console.print(f"Start-up after imports: {cold:.1f} s with nothing compiled, then {warm:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1:] or ["bfloat16", "int8", "int4"])
