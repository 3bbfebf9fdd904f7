"""Whole engine steps at the Qwen3.5-9B shape, beside the card's limits and the model's linears alone in cuBLAS."""

import statistics
import time

import torch
from gpu_tools import datasheet, gpus, header, line, new_engine, time_replays
from shapes import SHAPES

from longstride.bench.step import decode_bytes, time_decode, time_prefill
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.select import select_kernels

SHAPE = "Qwen3.5-9B"
CONTEXT, PREFILL, LONG = 1024, 4096, 131_072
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


def time_library(kernels):
    """Seconds for the linears alone in torch under a graph, by number of rows."""
    shapes = list(matrices(SHAPES[SHAPE]))
    weights = [torch.randn(shape, dtype=torch.bfloat16, device=kernels.device) / 64 for shape in shapes]
    seconds = {}
    for rows in REQUESTS:
        inputs = {size: weights[0].new_empty(rows, size).normal_() for _, size in shapes}
        replay = kernels.capture(lambda x=inputs: [torch.nn.functional.linear(x[w.shape[1]], w) for w in weights])
        seconds[rows] = statistics.median(time_replays(replay) for _ in range(3))
    return seconds


def steps(name, quantization, library):
    began = time.perf_counter()
    engine = new_engine(SHAPE, quantization=quantization, context_length=2 * PREFILL, max_total_tokens=LONG)
    print(f"The engine started in {time.perf_counter() - began:.1f} s")
    (bandwidth, arithmetic), shares = datasheet(), {}
    header("Work", "ms", "Tokens/s", "Share of the limit", *(["cuBLAS products, ms", "Times those"] if library else []))
    for count in REQUESTS:
        seconds = statistics.median(time_decode(engine, count, CONTEXT, 48) for _ in range(3 if count <= 16 else 1))
        work = f"{count} request" + "s" * (count > 1)
        share = shares[f"9B {name}, {work}"] = decode_bytes(engine, count, CONTEXT) / seconds / bandwidth
        beside = [f"{library[count] * 1e3:.2f}", f"{seconds / library[count]:.2f}"] if library else []
        line(work, f"{seconds * 1e3:.3f}", f"{count / seconds:,.0f}", f"{share:.0%}", *beside)
    seconds = statistics.median(time_prefill(engine, PREFILL) for _ in range(3))
    operations = 2 * PREFILL * sum(outputs * inputs for outputs, inputs in [*matrices(SHAPES[SHAPE])][:-1])
    share = shares[f"9B {name}, prefill"] = operations / seconds / arithmetic
    line(f"Prefill of {PREFILL:,} tokens", f"{seconds * 1e3:.1f}", f"{PREFILL / seconds:,.0f}", f"{share:.0%}")
    return shares


def bfloat16():
    return steps("bf16", None, time_library(select_kernels(gpus().kind, torch.bfloat16, None)))


def int4():
    return steps("int4", "int4", None)


def attention():
    """One token's attention over a long context, merge included. Eight layers take turns, so none stays in a cache."""
    kernels, shares = select_kernels(gpus().kind, torch.bfloat16, None), {}
    sequences = Sequences(1, LONG, kernels.page_size, kernels.device)
    sequences.page_table[0] = torch.randperm(sequences.page_table.numel())
    layout = Layout(1, 1, sequences)
    kernels.upload(layout.rows, layout.encode([Row(0, LONG - 1, 1, 1, 1)]))
    kernels.prepare_metadata(layout)
    header("Shape", "KV heads", "MB a layer", "us", "TB/s", "Share of the limit")
    for shape in (SHAPE, "Qwen3.6-35B-A3B"):
        heads, kv_heads, size = (SHAPES[shape][k] for k in ("num_attention_heads", "num_key_value_heads", "head_dim"))
        caches = [kernels.new_kv_cache(sequences.page_table.numel(), kv_heads, size) for _ in range(8)]
        nbytes = [cache.keys.normal_().nbytes + cache.values.normal_().nbytes for cache in caches][-1]
        q = torch.randn(1, heads, size).to(kernels.device, kernels.activation_dtype)
        replay = kernels.capture(
            lambda q=q, each=caches: [kernels.paged_attention(q, c, 1 / 16, layout, q) for c in each]
        )
        seconds = statistics.median(time_replays(replay) for _ in range(3)) / len(caches)
        share = shares[f"{shape.split('-', 1)[1]}, attention at 128k"] = nbytes / seconds / datasheet()[0]
        line(
            shape,
            kv_heads,
            f"{nbytes / 1e6:.0f}",
            f"{seconds * 1e6:.1f}",
            f"{nbytes / seconds / 1e12:.2f}",
            f"{share:.0%}",
        )
    return shares
