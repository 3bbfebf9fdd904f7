"""Times each CPU kernel as a captured run over all of a model's layers, so that its data comes from memory.

Compare GB/s with the machine's memory bandwidth, and GMAC/s with its arithmetic peak (docs/cpu.md has both).
"""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from longstride.kernels.cpu import CpuKernels
from longstride.kernels.interface import DeltaRule, Norm
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.sampling import SAMPLE_WORDS, SETTINGS
from longstride.kernels.weights import GROUP, Format

CONTEXT = 1024


class Work(NamedTuple):
    step: Callable[[], object]
    nbytes: int
    products: int


def located(kernels: CpuKernels, requests: int, length: int) -> Layout:
    """Rows that end at CONTEXT: generated tokens if `length` is 1, and prompts if not."""
    sequences = Sequences(requests, CONTEXT + 1, kernels.page_size, kernels.device)
    sequences.pages.view(-1).copy_(torch.arange(sequences.pages.numel()))
    sequences.tokens.random_(1000)
    layout = Layout(requests * length, requests, sequences)
    rows = [Row(slot, CONTEXT - length, length, 1 if length == 1 else CONTEXT, 1) for slot in range(requests)]
    kernels.upload(layout.rows, layout.encode(rows))
    kernels.locate(layout)
    return layout


def linear(kernels: CpuKernels, shapes: list[tuple[int, int, bool]], layers: int, format: Format, rows: int) -> Work:
    calls, nbytes, live = [], 0, torch.tensor([rows], dtype=torch.int32)
    parts = []
    for outputs, inputs, gated in shapes:
        values = torch.randn(outputs, inputs).to(format.dtype)
        scales = torch.ones(outputs, inputs // GROUP).half() if format.quantized else None
        parts.append((values, scales, gated, torch.randn(rows, inputs)))
    for values, scales, gated, x in parts * layers:
        weight = kernels.new_weight(*values.shape, format, gated)
        kernels.pack(weight, 0, values, scales)
        norm = Norm(torch.ones(weight.inputs), 1e-6) if weight.outputs > weight.inputs else None
        calls.append(partial(kernels.linear, x, weight, live, norm=norm))
        nbytes += weight.nbytes
    return Work(lambda: [call() is None for call in calls], nbytes, rows * layers * sum(o * i for o, i, _ in shapes))


def attention(kernels: CpuKernels, heads: int, kv_heads: int, size: int, requests: int, length: int) -> Work:
    layout = located(kernels, requests, length)
    layer_bytes = requests * CONTEXT * kv_heads * size * 2 * kernels.dtype.itemsize
    layers = (200 << 20) // layer_bytes if length == 1 else 4
    caches = [kernels.new_kv_cache(layout.sequences.pages.numel(), kv_heads, size) for _ in range(layers)]
    noise = torch.randn(caches[0].keys.shape)
    for cache in caches:
        cache.keys.copy_(noise)
        cache.values.copy_(noise)
    q = torch.randn(layout.max_tokens, heads, size)
    products = layers * layout.max_tokens * heads * size * (2 * CONTEXT - length + 1)
    return Work(
        lambda: [kernels.attend(q, c, size**-0.5, layout) is None for c in caches], layers * layer_bytes, products
    )


def delta_rule(kernels: CpuKernels, heads: int, size: int, requests: int, length: int) -> Work:
    layout = located(kernels, requests, length)
    states = torch.zeros(200 // requests if length == 1 else 4, requests, heads, size, size)
    inputs = [*torch.randn(4, layout.max_tokens, heads, size), *torch.randn(2, layout.max_tokens, heads)]
    rule = DeltaRule(torch.rand(heads), torch.rand(heads), Norm(torch.ones(size), 1e-6))
    return Work(
        lambda: [kernels.delta_rule(*inputs, rule, state, layout) is None for state in states],
        states.nbytes,
        3 * length * states.numel(),
    )


def sample(kernels: CpuKernels, vocabulary: int, **changes: float) -> Work:
    layout, logits = located(kernels, 1, 1), 3 * torch.randn(1, vocabulary)
    record = np.zeros(1, SETTINGS)
    for name, value in ({"top_p": 1, "repetition_penalty": 1, "logprobs": -1} | changes).items():
        record[name] = value
    settings = torch.from_numpy(record.view(np.int32))[None]
    samples = torch.empty(1, SAMPLE_WORDS, dtype=torch.int32)
    return Work(lambda: kernels.sample(logits, settings, samples, layout), logits.nbytes, 0)


def cases(kernels: CpuKernels) -> Iterator[tuple[str, Callable[[], Work]]]:
    matrices = {
        "135M": ([(960, 576, False), (576, 576, False), (3072, 576, True), (576, 1536, False)], 30),
        "0.8B": ([(8224, 1024, False), (1024, 2048, False), (7168, 1024, True), (1024, 3584, False)], 12),
    }
    for model, (shapes, layers) in matrices.items():
        for format in (Format.BFLOAT16, Format.INT8, Format.INT6, Format.INT4):
            for rows in (1, 4, 16, 256):
                depth = layers if rows < 256 else layers // 6
                yield f"linear {model} {format.value} x{rows}", partial(linear, kernels, shapes, depth, format, rows)
    for requests, length in ((1, 1), (16, 1), (1, 256)):
        yield f"attend 135M {requests}x{length}", partial(attention, kernels, 9, 3, 64, requests, length)
        yield f"attend 0.8B {requests}x{length}", partial(attention, kernels, 8, 2, 256, requests, length)
        yield f"delta_rule 0.8B {requests}x{length}", partial(delta_rule, kernels, 16, 128, requests, length)
    yield "sample greedy", partial(sample, kernels, 248320)
    yield "sample temperature", partial(sample, kernels, 248320, temperature=0.7)
    yield "sample top-p", partial(sample, kernels, 248320, temperature=0.7, top_p=0.9)
    yield "sample top-k top-p", partial(sample, kernels, 248320, temperature=0.7, top_p=0.9, top_k=20)
    yield "sample 20 logprobs", partial(sample, kernels, 248320, logprobs=20)


def median_seconds(run: Callable[[], None], duration: float = 0.3) -> float:
    times: list[float] = []
    while len(times) < 5 or sum(times) < duration:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that picks cases")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--isa")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    kernels = CpuKernels(torch.bfloat16, arguments.threads, arguments.isa)
    print(f"{kernels.name:32}{'ms':>9}{'GB/s':>9}{'GMAC/s':>9}")
    for name, build in cases(kernels):
        if re.search(arguments.pattern, name):
            work = build()
            seconds = median_seconds(kernels.capture(work.step))
            print(
                f"{name:32}{seconds * 1e3:9.3f}{work.nbytes / seconds / 1e9:9.1f}{work.products / seconds / 1e9:9.1f}"
            )


if __name__ == "__main__":
    main()
