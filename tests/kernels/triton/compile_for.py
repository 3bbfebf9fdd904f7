"""Compiles the kernels for cards that need not be present, at the shapes of real models, and checks what they use.

Usage: python -m tests.kernels.triton.compile_for [--quick] [TARGET ...]

It fails if a kernel does not compile, needs more shared memory than the card has, or was never launched. Nothing runs.
"""

import argparse
import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.shapes import SHAPES
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.kernels import triton as package
from longstride.kernels.layout import Layout, Sequences
from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.attention import AttentionMask
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, SlidingWindow
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.ops.hyper_connections import HostTable, HyperConnection, NgramHash
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.gemm import packing
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.weights import RMSNorm, WeightFormat
from longstride.platform.memory import Memory
from longstride.startup.build import build_engine
from tests.kernels.harness import dtype_name

# The kilobytes of shared memory that one program may use.
TARGETS = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}
SMOLLM2 = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 49_152,
    "max_position_embeddings": 8192,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
# Small groups have the most scales to hold. With 8-bit activations a group is a tile's depth, and 0 is the whole row.
KINDS = [(format, 32) for format in WeightFormat if format.quantized or format is WeightFormat.BFLOAT16]
KINDS += [(format, 256) for format in WeightFormat if format.has_factors]
KINDS += [
    (WeightFormat.INT4_ZEROS, 128),
    (WeightFormat.FP8, 0),
    (WeightFormat.FP8_W8A8, 128),
    (WeightFormat.FP8_W8A8, 0),
]
TIERS = [2**power for power in range(12)]


class AbsentCard(Gpu):
    """Compiles what is launched. A `quick` one skips variants that differ only in their arguments."""

    def __init__(self, name, quick=False):
        super().__init__(name, 84, TARGETS[name] * 1024, int(name[3:]) / 10)
        self.target, self.quick = GPUTarget("cuda", int(name[3:]), 32), quick
        self.doing, self.launched, self.compiled, self._seen = "", set(), {}, set()

    def launch(self, kernel, grid, *arguments, **options):
        def run(*arguments, warmup, **options):
            compiled = kernel.run(*arguments, warmup=True, **options)
            self.compiled.setdefault(compiled.hash, (self.doing, compiled))

        self.launched.add(kernel)
        likeness = (kernel, self.doing, str({k: v for k, v in options.items() if k not in kernel.arg_names}))
        if not self.quick or likeness not in self._seen:
            self._seen.add(likeness)
            super().launch(SimpleNamespace(run=run), grid, *arguments, **options)


class AbsentKernels(package.TritonKernels):
    """Its weights are never written, and so take no memory."""

    def __init__(self, dtype, gpu):
        super().__init__(dtype, torch.device("cpu"), gpu)

    def memory(self, ranks=1):
        return Memory(2**36, 2**36)

    def new_weight(self, outputs, inputs, format, gated=False, group=32, experts=1):
        weight = packing.new_weight(outputs, inputs, format, gated, group or inputs, experts, torch.device("meta"))
        parts = {name: torch.empty_like(x, device="cpu") for name, x in vars(weight).items() if torch.is_tensor(x)}
        return replace(weight, **parts)


def start_model(gpu, name, drafter=None, **options):
    """Starts an engine with two layers of a model, which launches every tier of it."""
    gpu.doing = " ".join([name, *options.values()])
    options |= {"load_format": "dummy", "context_length": 4096, "max_total_tokens": 4096, "disable_radix_cache": True}
    config = SHAPES.get(name, SMOLLM2) | {"num_hidden_layers": 2, "full_attention_interval": 2}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        Path(folder, "config.json").write_text(json.dumps(config))
        if drafter:
            small = {"num_hidden_layers": 1, "dflash_config": {"mask_token_id": 0, "target_layer_ids": [0]}}
            Path(other, "config.json").write_text(json.dumps(SHAPES[drafter] | small))
            options["speculative_draft_model_path"] = other
        with mock.patch("longstride.checkpoint.dummy.DummyMatrixReader.read_blocks", return_value=[]):
            build_engine(ModelSource(folder), EngineOptions(**options), backend=lambda dtype: AbsentKernels(dtype, gpu))


def launch_products(gpu, format, group, dtype=torch.bfloat16, experts=False, tiers=TIERS):
    """The 9B's feed-forward matrices, and the 35B-A3B's experts with a shared one in the same format."""
    gpu.doing = f"{format.value}/{group or 'row'} weights, {dtype_name(dtype)} inputs"
    kernels, live = AbsentKernels(dtype, gpu), torch.zeros(1, dtype=torch.int32)

    def pair(hidden, width, count=1):
        shapes = ((2 * width, hidden, True), (hidden, width, False))
        return tuple(kernels.new_weight(*shape, format, gated, group, count) for *shape, gated in shapes)

    (up, down), router = pair(4096, 12288), kernels.new_weight(257, 2048, WeightFormat(dtype_name(dtype)))
    mixture = MoEWeights(router, *pair(2048, 512, 256), 8, True, pair(2048, 512))
    kernels.embed(down, torch.empty(16, dtype=torch.int32), live)
    for rows in tiers:
        stream, x = torch.empty(rows, 4096), torch.empty(rows, 4096, dtype=dtype)
        kernels.linear(kernels.linear(x, up, live), down, live, residual=stream)
        if experts:
            kernels.fused_moe(x[:, :2048], mixture, live, residual=stream[:, :2048])


def launch_the_rest(gpu):
    """What only several ranks and the other drafters need."""
    gpu.doing, kernels = "ranks and drafters", AbsentKernels(torch.bfloat16, gpu)
    layout = Layout(16, 16, Sequences(64, 4096, kernels.page_size, kernels.device, 1, 2))
    live, q, out = layout.num_tokens, torch.empty(16, 16, 256, dtype=kernels.dtype), torch.empty(16, 4096)
    kernels.prepare_metadata(layout)
    parts, sums = kernels.partial_attention(
        q, kernels.new_kv_cache(4, 2, 256), 1, layout, AttentionMask(causal=False, sliding_window=2048)
    )
    kernels.merge_attention_states(parts.view(16, 2, 8, 256), sums.view(16, 2, 8), live, q[:, :8])
    kernels.sum_ranks(torch.empty(16, 2, 4096), live, out)
    for formula in ElementwiseOp:
        kernels.elementwise(formula, (q[:, 0],) * 3, live, q[:, 1])
    kernels.dynamic_conv1d(q.flatten(1), torch.empty(2, 4096), q.flatten(1)[:, :512], layout, out, add=True)
    kernels.scatter_logits(torch.empty(16, 64), torch.empty(16, 64, dtype=torch.int32), live, 248_320)


def launch_wide_heads(gpu, keys, values):
    """The delta rule with larger heads than any of the models has."""
    gpu.doing, kernels = f"delta rule heads of {keys} by {values}", AbsentKernels(torch.bfloat16, gpu)
    layout = Layout(16, 16, Sequences(64, 4096, kernels.page_size, kernels.device))
    k, v, gate = (torch.empty(16, 16, *size, dtype=kernels.dtype) for size in ([keys], [values], []))
    rule = GdnParams(torch.empty(16), torch.empty(16), RMSNorm(torch.empty(values), 1e-6))
    state, held = (
        torch.empty(4, 16, keys, values),
        torch.empty(4, 15, kernels.buffered_update_width(16, 16, keys, values)),
    )
    kernels.prepare_metadata(layout)
    kernels.gated_delta_rule(k, k, v, v, gate, gate, rule, state, held, layout)


def launch_streams(gpu, dtype=torch.bfloat16, width=4096):
    gpu.doing, kernels = f"streams of {width} in {dtype_name(dtype)}", AbsentKernels(dtype, gpu)
    layout = Layout(16, 16, Sequences(64, 4096, kernels.page_size, kernels.device))
    streams, live, whole = torch.empty(16, 4, width), layout.num_tokens, torch.empty(24, dtype=torch.int32)
    mixer = HyperConnection(torch.empty(24, 4 * width), *torch.empty(2, 24), 1e-6, 1e-6, 20)
    kernels.prepare_metadata(layout)
    y, gates = kernels.mhc_pre(streams, mixer, live)
    kernels.mhc_pre(streams, mixer, live, gates[:, :4])
    kernels.mhc_reduce(kernels.mhc_post(streams, y, gates, live), gates[:, :4], live)
    kernels.hash_ngrams(NgramHash(whole, 0, whole[:4].long(), whole, whole), layout)
    kernels.engram_gate(streams, torch.empty(16, 5, width, dtype=dtype), streams[0], 1e-6, live)


def launch_latent(gpu, ratio, heads=64, scorers=64, blocks=None, dtype=torch.bfloat16):
    """One of DeepSeek-V4's attention layers. Ratio 0 has only the window, and with no `scorers` there are no picks."""
    gpu.doing, kernels = f"{heads} latent heads at ratio {ratio} in {dtype_name(dtype)}", AbsentKernels(dtype, gpu)
    layout = Layout(16, 16, Sequences(64, 2**17, kernels.page_size, kernels.device))
    x, norm, frequencies = torch.empty(16, 512), RMSNorm(torch.empty(512), 1e-6), torch.empty(32)
    q, window = (
        torch.empty(16, heads, 512, dtype=dtype),
        SlidingWindow(torch.empty(4, 133, 512, dtype=dtype), 128, not ratio),
    )
    kernels.prepare_metadata(layout)
    rotary, entries, picks = kernels.rope_cos_sin(frequencies, 1, layout), None, None
    keys = kernels.rms_norm_rope(x, norm, rotary, layout.num_tokens)
    if ratio:
        width, entries = 1024 if ratio == 4 else 512, kernels.new_compressed_kv(4, ratio, 512)
        inputs = (torch.empty(16, 2 * width), torch.empty(4, 2 * ratio + 5, 2 * width), torch.empty(ratio, width))
        kernels.store_compressed_kv(kernels.compress_kv(*inputs, 512, layout), norm, frequencies, entries, layout)
    if ratio and scorers:
        inputs = (
            torch.empty(16, scorers, 128, dtype=dtype),
            x[:, :scorers],
            rotary,
            kernels.new_compressed_kv(4, ratio, 128),
        )
        for _ in range(2):  # the second takes the blocks that the first has listed
            picks, blocks = kernels.indexer_top_k(*inputs, 512, layout, blocks)
    kernels.sparse_mla(q, 1e-6, rotary, keys, window, torch.empty(heads), layout, entries, picks)
    kernels.write_window_cache(keys, window.cache, layout)


def launch_deepseek_products(gpu, group, tiers=TIERS):
    """DeepSeek-V4-Flash's grouped product, and its experts by favour and by a table."""
    gpu.doing, kernels = f"DeepSeek-V4's products in groups of {group}", AbsentKernels(torch.bfloat16, gpu)

    def pair(*kind):
        up = replace(kernels.new_weight(4096, 4096, kind[0], True, *kind[1:]), swiglu_limit=10.0)
        return up, kernels.new_weight(4096, 2048, kind[0], False, *kind[1:])

    router, live = kernels.new_weight(256, 4096, WeightFormat.BFLOAT16), torch.zeros(1, dtype=torch.int32)
    mixture = MoEWeights(
        router, *pair(WeightFormat.MXFP4, 32, 256), 6, True, pair(WeightFormat.FP8_W8A8, group), softplus=True
    )
    grouped = kernels.new_weight(1024, 4096, WeightFormat.FP8_W8A8, False, group, 8)
    for rows in tiers:
        x, ids = torch.empty(rows, 8 * 4096, dtype=torch.bfloat16), live.repeat(rows)
        kernels.linear(x, grouped, live)
        kernels.fused_moe(x[:, :4096], replace(mixture, correction_bias=torch.empty(256)), live)
        kernels.fused_moe(x[:, :4096], replace(mixture, hash_table=live.repeat(9, 6)), live, ids=ids)


def launch_host_work(gpu):
    """Tables and experts that stay on the host, whose own part is left out."""
    gpu.doing, kernels = "the host's work", AbsentKernels(torch.bfloat16, gpu)
    kernels._crossings._card_waits = True
    live, ids = torch.zeros(1, dtype=torch.int32), torch.zeros(16, 24, dtype=torch.int32)
    codes, powers = torch.empty(4, 256, dtype=torch.float8_e4m3fn), torch.empty(4, 8, dtype=torch.uint8)
    for table in (HostTable(codes, powers), HostTable(codes.bfloat16())):
        kernels.host_embedding(table, ids, live)
    routed = HostWeight(0, 0, WeightFormat.INT4, False, codes, num_experts=256, kernels=mock.Mock())
    shared = (
        kernels.new_weight(1024, 2048, WeightFormat.BFLOAT16, True),
        kernels.new_weight(2048, 512, WeightFormat.BFLOAT16),
    )
    for scores, own, table in ((257, shared, None), (256, shared, ids), (256, None, None)):
        mixture = MoEWeights(
            kernels.new_weight(scores, 2048, WeightFormat.BFLOAT16), routed, routed, 8, True, own, hash_table=table
        )
        x, stream = torch.empty(16, 2048, dtype=kernels.dtype), torch.empty(16, 2048) if own else None
        for layer in (mixture, replace(mixture), mixture):  # once the next is known, it also sends a guess
            kernels.fused_moe(x, layer, live, residual=stream, ids=ids.flatten()[:16])


def launch_all(gpu):
    start_model(gpu, "Qwen3.6-35B-A3B-GPTQ-Int4", speculative_algorithm="NEXTN", kv_cache_dtype="fp8_e4m3")
    launch_the_rest(gpu)
    launch_host_work(gpu)
    launch_streams(gpu)
    launch_latent(gpu, 2, scorers=32, blocks=CandidateBlocks(8, 2048))
    if gpu.quick:
        launch_products(gpu, WeightFormat.INT4, 32, tiers=[1, 2048])
        kinds = [
            (WeightFormat.INT8_ZEROS, 64),
            (WeightFormat.FP8, 0),
            (WeightFormat.FP8_W8A8, 128),
            (WeightFormat.MXFP4, 32),
        ]
        for format, group in [*kinds, (WeightFormat.INT5_K, 256)]:
            launch_products(gpu, format, group, tiers=[64])
    else:
        for format, group in KINDS:
            launch_products(gpu, format, group, experts=True)
        for format in (
            WeightFormat.INT4_ZEROS,
            WeightFormat.FP8,
            WeightFormat.MXFP4,
            WeightFormat.INT4_K,
        ):  # each has its own way to float16
            launch_products(gpu, format, 32, torch.float16)
        launch_wide_heads(gpu, 128, 256)
        launch_streams(gpu, torch.float32, 5120)
        for ratio, heads, scorers in [(0, 64, 0), (4, 64, 64), (128, 64, 0), (4, 8, 64)]:
            launch_latent(gpu, ratio, heads, scorers)
        launch_latent(gpu, 4, dtype=torch.float32)
        for group in (128, 32):
            launch_deepseek_products(gpu, group)
        start_model(gpu, "Qwen3.5-9B", "Qwen3.5-9B-DFlash")
        start_model(gpu, "SmolLM2-135M", quantization="int4")
        start_model(gpu, "Qwen3.6-35B-A3B", dtype="float32")


def every_kernel():
    """The jit functions that no other one calls."""
    modules = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    values = [value for module in modules for value in vars(importlib.import_module(module.name)).values()]
    functions = {f for f in values if isinstance(f, triton.JITFunction) and f.__module__.startswith(package.__name__)}
    called = {id(f.__globals__.get(name)) for f in functions for name in f.fn.__code__.co_names}
    return {f for f in functions if id(f) not in called}


def spilled_bytes(compiled):
    """Of each thread."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def find_faults(gpu):
    for kernel in every_kernel() - gpu.launched:
        yield f"{kernel.__name__} was never launched; add it to {__file__}"
    for doing, compiled in gpu.compiled.values():
        code, where = compiled.asm["ttgir"], f"{compiled.name} of {doing}"
        if compiled.metadata.shared > gpu.shared_memory_bytes:
            yield f"{where} needs {compiled.metadata.shared} bytes of shared memory"
        if gpu.capability != 10 and "local_alloc %weights" in code:  # sm_100 takes no operand from registers
            yield f"{where} passes dequantised weights through shared memory"
        if re.search(r"warp_group_dot .*dot_op.*\n.*pendings = [1-9]", code):
            yield f"{where} does not wait for a product; see `primitives.wgmma_wait`"
        if not gpu.has_fp8 and "e4m3" in re.sub(r"(\.file|//).*", "", compiled.asm["ptx"]):
            yield f"{where} has FP8 instructions"


def report(gpu):
    print(f"\n{gpu.name}: {len(gpu.compiled)} kernels\n\n| Kernel | Variants | Most shared memory | Worst spill |")
    print("|---|---|---|---|")
    by_name = defaultdict(list)
    for doing, compiled in gpu.compiled.values():
        by_name[compiled.name].append((spilled_bytes(compiled), compiled.metadata.shared, doing))
    for name, variants in sorted(by_name.items()):
        (spill, _, doing), shared = max(variants), max(shared for _, shared, _ in variants)
        print(f"| {name} | {len(variants)} | {shared / 1024:.0f} KB | {f'{spill} bytes: {doing}' if spill else ''} |")


@contextmanager
def absent(gpu):
    driver = SimpleNamespace(
        get_current_target=lambda: gpu.target,
        get_current_device=lambda: gpu.name,  # Triton keeps kernels by device
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    with tempfile.TemporaryDirectory() as costs, mock.patch.dict(os.environ, LONGSTRIDE_CACHE=costs):
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("targets", nargs="*", default=["sm_86", "sm_89", "sm_120"], help=", ".join(TARGETS))
    parser.add_argument("--quick", action="store_true", help="every kernel, but in few formats and variants")
    arguments, faults = parser.parse_args(), []
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(TARGETS)}")
    for name in arguments.targets:
        with absent(gpu := AbsentCard(name, arguments.quick)):
            launch_all(gpu)
        report(gpu)
        faults += [f"{name}: {fault}" for fault in find_faults(gpu)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
