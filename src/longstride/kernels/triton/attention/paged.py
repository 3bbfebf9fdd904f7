"""Paged attention. A page is [KV heads, tokens, head size].

A chunk of prompt tokens reads its keys from first to last. For a generated token, spans of positions are dealt in turn
to a fixed number of splits, which are then merged in order. That keeps the splits even and their scratch bounded at
any length, and a key's split depends on its position alone. A few tokens of a verify row share a pass over the keys.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import AttentionMask, KVCache
from longstride.kernels.triton.attention.flash import Pages, Sight, attend_blocks, block_at, span_seen
from longstride.kernels.triton.fp8 import view_as_fp8
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.metadata import BUNDLE, count, generated_before, last_position, piece
from longstride.kernels.triton.primitives import (
    device_function,
    pdl_exit,
    pdl_launch_dependents,
    pdl_wait,
    sigmoid,
    store_rounded,
    to_float32,
)
from longstride.kernels.triton.tensors import head_ptr, heads_arg

SPAN = 128
_LN2 = tl.constexpr(math.log(2))


def split_count(kv_heads: int) -> int:
    """Enough that one request occupies a large card."""
    return 64 if kv_heads <= 2 else 32


def attend(
    gpu: Gpu, q: Tensor, cache: KVCache, scale: float, layout: Layout, gate: Tensor | None,
    mask: AttentionMask, chunk: int,
    out: Tensor, lse: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Writes dense [tokens, heads, head size] results, and [tokens, heads] logs of their sums if they are wanted."""
    tokens, heads, size = q.shape
    group, page, dims = heads // cache.heads, cache.keys.shape[2], triton.next_power_of_2(size)
    table = layout.sequences.page_table
    pages = Pages(cache.keys, cache.values, table, table.stride(0), None)
    if cache.scales:
        pages = pages._replace(
            k=view_as_fp8(gpu, pages.k), v=view_as_fp8(gpu, pages.v), value_scale=float(cache.scales[1])
        )
        scale *= cache.scales[0]
    inputs = (heads_arg(q), pages, scale * math.log2(math.e))
    gates = None if gate is None else heads_arg(gate)
    sight = Sight(
        *map(tl.constexpr, (mask.causal, mask.sliding_window, layout.sequences.dcp_rank, layout.sequences.dcp_size))
    )
    shape = (sight, heads, cache.heads, size, page, dims)

    # Tiles depend on the model and the card. Only the depth of a pipeline depends on the tier.
    exact = q.dtype == torch.float32
    keys = gpu.block_size(16 if exact else 64 if gpu.fits_hopper_tiles or dims < 256 else 32, interpreted=page)
    stages = 1 if exact else 3
    together = 2 if group % 2 == 0 and gpu.fits_hopper_tiles and not exact else 1
    gpu.launch(
        _attend_prompts, gpu.persistent_grid(triton.cdiv(tokens, chunk) * heads // together, 8),
        *inputs, gates, out, lse, layout.backend_metadata.prompt_chunks, *shape, keys, chunk, together,
        num_warps=4 * together, num_stages=1 if cache.scales and not gpu.fits_hopper_tiles else stages,
    )  # fmt: skip

    splits = split_count(cache.heads)
    parts = q.new_empty(layout.max_outputs, heads, splits, size, dtype=torch.float32)
    sums = q.new_empty(layout.max_outputs, heads, splits, dtype=torch.float32)
    work = layout.backend_metadata.generated_tokens
    bundle, bundles = (BUNDLE.value, layout.backend_metadata.generated_bundles) if group <= 8 else (1, work)
    lanes = max(16, triton.next_power_of_2(bundle * group))
    lonely = cache.heads <= 2 or layout.max_outputs * cache.heads * splits <= gpu.num_sms
    deep = (
        lonely and gpu.fits_hopper_tiles and not exact and lanes <= 64
    )  # one program must keep a processor's loads going
    gpu.launch(
        _attend_splits, gpu.persistent_grid(layout.max_outputs * cache.heads * splits, 4),
        *inputs, parts, sums, bundles, *shape, keys, lanes, bundle, splits, SPAN,
        num_stages=5 if deep else stages,
    )  # fmt: skip
    gpu.launch(
        _merge_splits, gpu.persistent_grid(layout.max_outputs * heads, 8),
        parts, sums, gates, out, lse, work, sight, heads, size, dims, splits, SPAN,
    )  # fmt: skip
    return out


@triton.jit
def _attend_prompts(
    q, pages, scale, gate, out, lse, work, sight,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, DIMS: tl.constexpr,
    KEYS: tl.constexpr, CHUNK: tl.constexpr, TOGETHER: tl.constexpr,
):  # fmt: skip
    """An item is one chunk's tokens in TOGETHER heads that share a KV head."""
    pdl_launch_dependents()
    chunks = count(work)
    lane = tl.arange(0, TOGETHER * CHUNK)[:, None]
    dim = tl.arange(0, DIMS)[None, :]
    for item in range(tl.program_id(0), chunks * (HEADS // TOGETHER), tl.num_programs(0)):
        start, position, remaining, slot = piece(work, chunks - 1 - item // (HEADS // TOGETHER))  # the longest first
        length = tl.minimum(remaining, CHUNK - position % CHUNK)
        first_head = item % (HEADS // TOGETHER) * TOGETHER
        token, head = start + lane % CHUNK, first_head + lane // CHUNK
        mask = (lane % CHUNK < length) & (dim < SIZE)
        pdl_wait()
        queries = tl.load(head_ptr(q, token, head) + dim, mask, 0.0)
        begins, end = span_seen(position, length, remaining, sight)
        result, log_sum = attend_blocks(
            queries, position + lane % CHUNK, pages, slot, first_head // (HEADS // KV_HEADS), scale,
            0, begins // KEYS, (end + KEYS - 1) // KEYS, end, sight, KV_HEADS, SIZE, PAGE, KEYS, KEYS, 1,
        )  # fmt: skip
        write_heads(result, gate, out, token, head, dim, mask, HEADS, SIZE)
        if lse is not None:
            tl.store(lse + token * HEADS + head, log_sum[:, None] * _LN2, lane % CHUNK < length)
    pdl_exit()


@triton.jit
def _attend_splits(
    q, pages, scale, parts, sums, work, sight,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, DIMS: tl.constexpr,
    KEYS: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """An item is one split of the keys of up to TOKENS tokens, for all the heads that share a KV head."""
    pdl_launch_dependents()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    bundles = count(work)
    splits = tl.minimum(last_position(work) // (sight.SHARDS * SPAN) + 1, SPLITS)
    lane = tl.arange(0, LANES)[:, None]
    dim = tl.arange(0, DIMS)[None, :]
    for item in range(tl.program_id(0), splits * bundles * KV_HEADS, tl.num_programs(0)):
        split, index, kv_head = item // KV_HEADS // bundles, item // KV_HEADS % bundles, item % KV_HEADS
        token, position, remaining, slot = piece(work, index)
        length = tl.minimum(remaining, TOKENS)
        begins, end = span_seen(position, length, remaining, sight)
        first = split * SPAN
        if first < end:
            offset, head = lane // GROUP, kv_head * GROUP + lane % GROUP
            mask = (offset < length) & (dim < SIZE)
            pdl_wait()
            queries = tl.load(head_ptr(q, token + offset, head) + dim, mask, 0.0)
            result, log_sum = attend_blocks(
                queries, position + offset, pages, slot, kv_head, scale, first,
                block_at(tl.maximum(begins - first, 0), KEYS, SPAN, SPLITS),
                block_at(end - 1 - first, KEYS, SPAN, SPLITS) + 1,
                end, sight, KV_HEADS, SIZE, PAGE, KEYS, SPAN, SPLITS,
            )  # fmt: skip
            place = ((generated_before(work, index) + offset).to(tl.int64) * HEADS + head) * SPLITS + split
            tl.store(parts + place * SIZE + dim, result, mask)
            tl.store(sums + place, log_sum[:, None], offset < length)
    pdl_exit()


@triton.jit
def _merge_splits(
    parts, sums, gate, out, lse, work, sight,
    HEADS: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents()
    split = tl.arange(0, SPLITS)[:, None]
    dim = tl.arange(0, DIMS)[None, :]
    for item in range(tl.program_id(0), count(work) * HEADS, tl.num_programs(0)):
        token, position, remaining, _slot = piece(work, item // HEADS)
        place = tl.cast(item, tl.int64) * SPLITS + split
        _begins, end = span_seen(position, 1, remaining, sight)
        used = split * SPAN < end
        pdl_wait()
        log_sum = tl.load(sums + place, used, -float("inf"))
        results = tl.load(parts + place * SIZE + dim, used & (dim < SIZE), 0.0)
        peak = tl.maximum(tl.max(log_sum), -1e30)
        weight = tl.exp2(log_sum - peak)
        mass = tl.sum(weight)
        result = tl.sum(results * weight, 0, keep_dims=True) / mass
        write_heads(result, gate, out, token, item % HEADS, dim, dim < SIZE, HEADS, SIZE)
        if lse is not None:
            tl.store(lse + token * HEADS + item % HEADS, (peak + tl.log2(mass)) * _LN2)
    pdl_exit()


@device_function
def write_heads(result, gate, out, token, head, dim, mask, HEADS: tl.constexpr, SIZE: tl.constexpr):
    if gate is not None:
        result *= sigmoid(to_float32(tl.load(head_ptr(gate, token, head) + dim, mask, 0.0)))
    store_rounded(out + (token.to(tl.int64) * HEADS + head) * SIZE + dim, result, mask)
