"""Times each CPU kernel as a captured run over all of a model's layers, so that its data comes from memory.

The first line has the machine's limits, from plain loops that need a C compiler.
"""

import argparse
import ctypes
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from longstride.kernels.cpu import CpuKernels
from longstride.kernels.cpu.allocation import Arena
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, CompressedKV, SlidingWindow
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.ops.hyper_connections import HyperConnection
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.sampling import SAMPLE_RECORD_WORDS, SAMPLING_RECORD
from longstride.kernels.weights import GROUP, RMSNorm, Weight, WeightFormat

Kind = tuple[WeightFormat, int]  # with its group; 0 is the whole row
Shape = tuple[int, int, bool]  # outputs, inputs, gated

CONTEXT = 1024
TOP = 8
KINDS: dict[str, Kind] = {
    "bf16": (WeightFormat.BFLOAT16, GROUP),
    "int8": (WeightFormat.INT8, GROUP),
    "int6": (WeightFormat.INT6, GROUP),
    "int4": (WeightFormat.INT4, GROUP),
    "int4-128": (WeightFormat.INT4, 128),
    "int4-zeros-128": (WeightFormat.INT4_ZEROS, 128),
    "int8-zeros-128": (WeightFormat.INT8_ZEROS, 128),
    "int4-k": (WeightFormat.INT4_K, 256),
    "int5-k": (WeightFormat.INT5_K, 256),
    "int6-k": (WeightFormat.INT6_K, 256),
    "mxfp4": (WeightFormat.MXFP4, GROUP),
    "fp8": (WeightFormat.FP8, 0),
    "fp8-w8a8": (WeightFormat.FP8_W8A8, 128),
}
POPULARITY: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {  # of each expert, from its rank
    "even": lambda rank: torch.ones(len(rank)),
    "long-tailed": lambda rank: (1.0 + rank) ** -1.2,
    "same": lambda rank: (rank < TOP).float(),
}
HEADS = {"135M": (9, 3, 64), "Granite": (16, 8, 64), "0.8B": (8, 2, 256), "35B": (16, 2, 256)}


class Work(NamedTuple):
    step: Callable[[], object]
    nbytes: int
    products: int


class Limits(NamedTuple):
    """In a second."""

    bytes: float
    products: float  # in float32


class Machine:
    """Runs the loops of cpu_limits.c on some threads."""

    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            source, library = Path(__file__).with_name("cpu_limits.c"), f"{scratch}/limits.so"
            subprocess.run(["cc", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
            self.loops = ctypes.CDLL(library)
        self.loops.read_memory.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long]
        self.loops.multiply_add.argtypes, self.loops.multiply_add.restype = [ctypes.c_long], ctypes.c_long
        self.threads, self.pool = threads, ThreadPoolExecutor(threads)
        self.buffers = Arena().allocate(threads * ((1 << 30) // threads)).reshape(threads, -1)
        self.buffers.fill(1)

    def read(self, streams: int, buffer: np.ndarray) -> int:
        self.loops.read_memory(buffer.ctypes.data, len(buffer), streams)
        return len(buffer)

    def rate(self, work: Callable[[np.ndarray], int]) -> float:
        began = time.perf_counter()
        return sum(self.pool.map(work, self.buffers)) / (time.perf_counter() - began)

    def limits(self) -> Limits:
        """Each is the better of two tries."""
        read = max(self.rate(partial(self.read, streams)) for streams in (4, 8))
        return Limits(read, max(self.rate(lambda _: self.loops.multiply_add(10**7)) for _ in range(2)))


def located(kernels: CpuKernels, requests: int, length: int, context: int = CONTEXT) -> Layout:
    """Rows that end at `context`: generated tokens if `length` is 1, and prompts if not."""
    sequences = Sequences(requests, context + 1, kernels.page_size, kernels.device)
    sequences.page_table.view(-1).copy_(torch.arange(sequences.page_table.numel()))
    sequences.tokens.random_(1000)
    layout = Layout(requests * length, requests, sequences)
    rows = [Row(slot, context - length, length, 1 if length == 1 else context, 1) for slot in range(requests)]
    kernels.upload(layout.rows, layout.encode(rows))
    kernels.prepare_metadata(layout)
    return layout


def copies(kernels: CpuKernels, kind: Kind, shape: Shape, count: int, experts: int = 1) -> list[Weight]:
    """Equal random matrices, each in memory of its own."""
    (format, group), (outputs, inputs, gated) = kind, shape
    values, *others = format.shapes(outputs, inputs, group or inputs)
    parts = [(4 * torch.rand(values)).to(format.dtype)]
    if format.quantized:
        parts.append(torch.full(others[0], 120 if format is WeightFormat.MXFP4 else 0.01, dtype=format.scale_dtype))
    parts += [torch.ones(shape, dtype=format.dtype) for shape in others[1:]]
    one = kernels.new_weight(outputs, inputs, format, gated, group or inputs)
    kernels.pack(one, 0, *parts)
    weights = [kernels.new_weight(outputs, inputs, format, gated, one.group_size, experts) for _ in range(count)]
    for weight in weights:
        weight.data.view(experts, -1).copy_(one.data)
    return weights


def linear(kernels: CpuKernels, shapes: list[Shape], layers: int, kind: Kind, rows: int) -> Work:
    calls, nbytes, live = [], 0, torch.tensor([rows], dtype=torch.int32)
    xs = [torch.randn(rows, inputs) for _, inputs, _ in shapes]
    for layer in zip(*(copies(kernels, kind, shape, layers) for shape in shapes), strict=True):
        for x, weight in zip(xs, layer, strict=True):
            norm = RMSNorm(torch.ones(weight.in_features), 1e-6) if weight.out_features > weight.in_features else None
            calls.append(partial(kernels.linear, x, weight, live, norm=norm))
            nbytes += weight.nbytes
    return Work(lambda: [call() is None for call in calls], nbytes, rows * layers * sum(o * i for o, i, _ in shapes))


def experts(kernels: CpuKernels, count: int, hidden: int, width: int, kind: Kind, rows: int, routing: str) -> Work:
    """The router copies a row's first numbers, which are set to give the routing. Only chosen experts' bytes count."""
    layers = -(-(512 << 20) // (count * kind[0].nbytes(3 * width, hidden)))
    router = kernels.new_weight(count, hidden, WeightFormat.BFLOAT16)
    kernels.pack(router, 0, torch.eye(count, hidden, dtype=torch.bfloat16))
    ups = copies(kernels, kind, (2 * width, hidden, True), layers, count)
    downs = copies(kernels, kind, (hidden, width, False), layers, count)
    live, norm = torch.tensor([rows], dtype=torch.int32), RMSNorm(torch.ones(hidden), 1e-6)
    calls, nbytes, total = [], 0, torch.zeros(rows, hidden)
    for call in range(max(4, 64 // rows, layers * (rows < 256))):
        taken = torch.multinomial(POPULARITY[routing](torch.randperm(count)).expand(rows, -1), TOP)
        x = torch.randn(rows, hidden).scatter(1, taken, 9)
        mixture = MoEWeights(router, ups[call % layers], downs[call % layers], TOP, True)
        calls.append(partial(kernels.fused_moe, x, mixture, live, norm=norm, residual=total))
        nbytes += len(taken.unique()) * (mixture.up.nbytes + mixture.down.nbytes) // count
    return Work(lambda: [call() for call in calls], nbytes, len(calls) * rows * TOP * 3 * hidden * width)


def attention(kernels: CpuKernels, heads: int, kv_heads: int, size: int, requests: int, length: int, fp8: bool) -> Work:
    layout, dtype = located(kernels, requests, length), torch.float8_e4m3fn if fp8 else kernels.dtype
    layer_bytes = requests * CONTEXT * kv_heads * size * 2 * dtype.itemsize
    layers = (400 << 20) // (requests * CONTEXT * kv_heads * size * 4) if length == 1 else 4
    pages, scales = layout.sequences.page_table.numel(), (1.0, 1.0) if fp8 else None
    caches = [kernels.new_kv_cache(pages, kv_heads, size, scales) for _ in range(layers)]
    noise = torch.randn(caches[0].keys.shape).to(dtype).view(caches[0].keys.dtype)
    for cache in caches:
        cache.keys.copy_(noise)
        cache.values.copy_(noise)
    q = torch.randn(layout.max_tokens, heads, size)
    products = layers * layout.max_tokens * heads * size * (2 * CONTEXT - length + 1)
    return Work(
        lambda: [kernels.paged_attention(q, c, size**-0.5, layout) is None for c in caches],
        layers * layer_bytes,
        products,
    )


def delta_rule(kernels: CpuKernels, heads: int, size: int, requests: int, length: int) -> Work:
    layout = located(kernels, requests, length)
    states = torch.zeros(200 // requests if length == 1 else 4, requests, heads, size, size)
    inputs = [*torch.randn(4, layout.max_tokens, heads, size), *torch.randn(2, layout.max_tokens, heads)]
    held = torch.empty(requests, 0, kernels.buffered_update_width(heads, heads, size, size))
    rule = GdnParams(torch.rand(heads), torch.rand(heads), RMSNorm(torch.ones(size), 1e-6))
    return Work(
        lambda: [kernels.gated_delta_rule(*inputs, rule, state, held, layout) is None for state in states],
        states.nbytes,
        3 * length * states.numel(),
    )


def random_entries(kernels: CpuKernels, layout: Layout, ratio: int, size: int) -> CompressedKV:
    entries = kernels.new_compressed_kv(layout.sequences.page_table.numel(), ratio, size)
    entries.data.normal_()
    return entries


def latent(kernels: CpuKernels, heads: int, ratio: int, top: int, context: int, requests: int, length: int) -> Work:
    """DeepSeek-V4's window of 128, and `top` entries or else all. Each call picks others."""
    layout, size, span, seen = located(kernels, requests, length, context), 512, 128, (context - length) // ratio
    tokens, entries = layout.max_tokens, random_entries(kernels, layout, ratio, size)
    q, keys, sinks = torch.randn(tokens, heads, size), torch.randn(tokens, size), torch.randn(heads)
    rotary, window = (
        kernels.rope_cos_sin(torch.rand(32), 1, layout),
        SlidingWindow(torch.randn(requests, span, size), span),
    )
    attend = partial(kernels.sparse_mla, q, 1e-6, rotary, keys, window, sinks, layout, entries)
    picks = torch.randint(seen, (-(-64 // tokens), tokens, top)).sort().values.int()
    calls, count = [partial(attend, each if top else None) for each in picks], len(picks) * tokens
    nbytes, products = (4 * span + 2 * (top or seen)) * size, 2 * heads * size * (span + (top or seen))
    return Work(lambda: [call() is None for call in calls], count * nbytes, count * products)


def indexer(kernels: CpuKernels, heads: int, ratio: int, listing: bool, context: int, length: int) -> Work:
    layout, size, seen = located(kernels, 1, length, context), 128, (context - length // 2) // ratio
    q, weights = torch.randn(length, heads, size), torch.randn(length, heads)
    inputs = q, weights, kernels.rope_cos_sin(torch.rand(32), 1, layout), random_entries(kernels, layout, ratio, size)
    step = partial(kernels.indexer_top_k, *inputs, 512, layout, CandidateBlocks(8, 2048) if listing else None)
    return Work(step, 2 * seen * size, length * seen * heads * size)


def streams(kernels: CpuKernels, rows: int) -> Work:
    """Weighs, reads and writes four streams of 4,096. The weights' bytes count, and the streams' once each way."""
    x, live = torch.randn(rows, 4, 4096), torch.tensor([rows], dtype=torch.int32)
    weights = Arena().tensor([86, 24, 4 * 4096], torch.float32).normal_(std=0.01)
    mixers = [HyperConnection(weight, torch.ones(24), torch.zeros(24), 1e-6, 1e-6, 20) for weight in weights]

    def step() -> None:
        for mixer in mixers:
            kernels.mhc_post(x, *kernels.mhc_pre(x, mixer, live), live)

    return Work(step, weights.nbytes + 2 * len(mixers) * x.nbytes, len(mixers) * x.numel() * (24 + 7))


def sample(kernels: CpuKernels, vocabulary: int, **changes: float) -> Work:
    layout, logits = located(kernels, 1, 1), 3 * torch.randn(1, vocabulary)
    record = np.zeros(1, SAMPLING_RECORD)
    for name, value in ({"top_p": 1, "repetition_penalty": 1, "logprobs": -1} | changes).items():
        record[name] = value
    settings = torch.from_numpy(record.view(np.int32))[None]
    samples = torch.empty(1, SAMPLE_RECORD_WORDS, dtype=torch.int32)
    return Work(lambda: kernels.sample(logits, settings, samples, layout), logits.nbytes, 0)


def cases(kernels: CpuKernels) -> Iterator[tuple[str, Callable[[], Work]]]:
    matrices = {
        "135M": ([(960, 576, False), (576, 576, False), (3072, 576, True), (576, 1536, False)], 30),
        "0.8B": ([(8224, 1024, False), (1024, 2048, False), (7168, 1024, True), (1024, 3584, False)], 12),
    }
    for model, (shapes, layers) in matrices.items():
        for (name, kind), rows in product(KINDS.items(), (1, 4, 16, 256)):
            depth = layers if rows < 256 else layers // 6
            if shapes[0][1] % (kind[1] or GROUP) == 0:
                yield f"linear {model} {name} x{rows}", partial(linear, kernels, shapes, depth, kind, rows)
    for model, shape in {"Granite": (32, 1024, 512), "35B": (256, 2048, 512)}.items():
        for (name, kind), rows, routing in product(KINDS.items(), (1, 4, 16, 256), POPULARITY):
            if routing == "even" or (rows > 1 and name in ("int8", "int4")):
                yield (
                    f"experts {model} {name} x{rows} {routing}",
                    partial(experts, kernels, *shape, kind, rows, routing),
                )
    for requests, length in ((1, 1), (16, 1), (1, 256)):
        for (model, shape), cache in product(HEADS.items(), ("bf16", "fp8")):
            work = partial(attention, kernels, *shape, requests, length, cache == "fp8")
            yield f"attend {model} {cache} {requests}x{length}", work
        yield f"delta_rule 0.8B {requests}x{length}", partial(delta_rule, kernels, 16, 128, requests, length)
        for heads in (64, 8):
            work = partial(latent, kernels, heads, 4, 512, 1 << 15, requests, length)
            yield f"latent {heads} heads 512 picks {requests}x{length}", work
        yield f"streams x{requests * length}", partial(streams, kernels, requests * length)
    yield "latent 64 heads 1M 1x1", partial(latent, kernels, 64, 128, 0, 1 << 20, 1, 1)
    for context, length in ((1 << 13, 1), (1 << 20, 1), (1 << 13, 256)):
        for heads, ratio, listing in ((64, 4, False), (32, 1, True)):
            work = partial(indexer, kernels, heads, ratio, listing, context, length)
            yield f"indexer {heads} heads {context >> 10}K x{length}", work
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
    print(f"{kernels.name:44}{'ms':>9}{'GB/s':>9}{'GMAC/s':>9}")
    limits = Machine(kernels.threads).limits()
    print(f"{'limits, in float32':53}{limits.bytes / 1e9:9.1f}{limits.products / 1e9:9.1f}")
    for name, build in cases(kernels):
        if re.search(arguments.pattern, name):
            work = build()
            seconds = median_seconds(kernels.capture(work.step))
            print(
                f"{name:44}{seconds * 1e3:9.3f}{work.nbytes / seconds / 1e9:9.1f}{work.products / seconds / 1e9:9.1f}"
            )


if __name__ == "__main__":
    main()
