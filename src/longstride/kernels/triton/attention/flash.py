"""Flash attention over some blocks of one slot's keys, for the kernels in `attention`.

Keys are counted as this rank holds them: key j has the position j * SHARDS + SHARD.
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.fp8 import from_fp8
from longstride.kernels.triton.primitives import device_function, dot, on_nvidia, round_to, to_float32


class Pages(NamedTuple):
    """A layer's cache and every slot's pages, as one argument."""

    k: Tensor
    v: Tensor
    table: Tensor
    table_stride: int
    value_scale: float | None  # of an FP8 cache


class Sight(NamedTuple):
    """Which keys a token sees, as one argument. Its fields are constants of the compiled kernel."""

    CAUSAL: Any
    WINDOW: Any
    SHARD: Any
    SHARDS: Any


@device_function
def span_seen(position, length, remaining, sight):
    """The first key that any of some consecutive tokens sees, and one past the last."""
    begins, end = position * 0, position + (length if sight.CAUSAL else remaining)
    if sight.WINDOW:
        begins, end = tl.maximum(position + 1 - sight.WINDOW, 0), tl.minimum(end, position + length - 1 + sight.WINDOW)
    rounding = sight.SHARDS - 1 - sight.SHARD
    return (begins + rounding) // sight.SHARDS, (end + rounding) // sight.SHARDS


@device_function
def block_at(distance, KEYS: tl.constexpr, SPAN: tl.constexpr, SPLITS: tl.constexpr):
    """A split's last block that starts no further than that from its first key."""
    return distance // (SPLITS * SPAN) * (SPAN // KEYS) + tl.minimum(distance % (SPLITS * SPAN), SPAN - 1) // KEYS


@device_function
def attend_blocks(
    queries, positions, pages, slot, kv_head, scale, first, skipped, blocks, end, sight,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    SPAN: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Attention, and the log2 of its sum, over blocks of keys below `end`: one span in every SPLITS from `first` on.

    A block of which a query sees nothing leaves its sums exactly as they were.
    """
    if pages.value_scale is not None and queries.dtype == tl.bfloat16:
        queries = to_float32(queries).to(tl.float16)  # to which FP8 converts in one instruction
    key = tl.arange(0, KEYS)
    dim = tl.arange(0, queries.shape[1])[None, :]
    table = pages.table + slot.to(tl.int64) * pages.table_stride
    peak = tl.full((queries.shape[0],), -1e30, tl.float32)
    mass = tl.full((queries.shape[0],), 0, tl.float32)
    total = tl.full(queries.shape, 0, tl.float32)
    for block in range(skipped, blocks):
        start = first + block // (SPAN // KEYS) * (SPAN * SPLITS) + block % (SPAN // KEYS) * KEYS
        page = tl.load(table + start // PAGE).to(tl.int64)
        base = ((page * KV_HEADS + kv_head) * PAGE + start % PAGE) * SIZE
        place = key[:, None] * SIZE + dim
        written = (key[:, None] < end - start) & (dim < SIZE)
        scores = dot(queries, tl.trans(_load(pages.k + base + place, written, queries.dtype)))
        behind = positions - ((start + key[None, :]) * sight.SHARDS + sight.SHARD)
        seen = behind >= 0 if sight.CAUSAL else key[None, :] < end - start
        if sight.WINDOW:
            seen = seen & (tl.abs(behind) < sight.WINDOW)
        scores = tl.where(seen, scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = _load(pages.v + base + place, written, queries.dtype)
        total = dot(round_to(weights, values.dtype), values, total * shrink[:, None])
        mass = mass * shrink + tl.sum(weights, 1)
        peak = new_peak
    factor = (1.0 if pages.value_scale is None else pages.value_scale) / mass
    return total * tl.where(mass > 0, factor, 0)[:, None], peak + tl.log2(mass)


@device_function
def _load(pointer, mask, dtype: tl.constexpr):
    stored = tl.load(pointer, mask, 0.0)
    if stored.dtype != dtype:
        stored = from_fp8(stored, dtype)
        if dtype == tl.float16 and on_nvidia(8):  # or Triton converts after reading shared memory, a byte at a time
            stored = tl.inline_asm_elementwise("", "=r,0", [stored], tl.float16, False, 2)
    return stored
