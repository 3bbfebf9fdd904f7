"""Attention to a window and to entries, with a token's heads as the rows of a tile.

A prompt token reads its window and then its entries. For a generated token, split 0 is the window and the sink, and the
others are equal runs of entries, whose length depends on the position alone. A second kernel merges them.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.deepseek_v4 import CompressedKV, SlidingWindow
from longstride.kernels.triton.deepseek_v4.compressed_kv import as_paged, entry_at
from longstride.kernels.triton.deepseek_v4.rope import load_angles, turned
from longstride.kernels.triton.deepseek_v4.window_cache import as_history, recall
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import (
    cdiv,
    device_function,
    dot,
    max_over_items,
    pdl_exit,
    pdl_launch_dependents,
    pdl_wait,
    program_items,
    round_to,
    store_rounded,
    sum_per_item,
    to_float32,
)
from longstride.kernels.triton.work_lists import (
    load_decode_index,
    load_max_position,
    load_num_spans,
    load_offset_in_row,
    load_prompt_length,
    load_span,
)

_RUN = tl.constexpr(128)  # a split's entries are a multiple of this
MOST_SPLITS = 16
_LOG2_E = tl.constexpr(math.log2(math.e))


class _Splits(NamedTuple):
    """The generated tokens' partial results, as one argument."""

    parts: Tensor  # [tokens, heads, COUNT, size], normalised, and of the activations' type
    lse: Tensor  # [tokens, heads, COUNT], to base 2
    work: Tensor
    COUNT: Any
    RATIO: Any
    TOP: Any  # 0 without picks


def sparse_mla(
    gpu: Gpu, q: Tensor, rotary: Tensor, keys: Tensor, window: SlidingWindow, sinks: Tensor, layout: Layout,
    entries: CompressedKV | None, picks: Tensor | None,
) -> Tensor:  # fmt: skip
    """`q` is turned and dense, and is overwritten with the result."""
    (tokens, heads, size), exact = q.shape, q.dtype == torch.float32
    dims, top = triton.next_power_of_2(size), 0 if picks is None else picks.shape[1]
    splits, most_items = None, tokens
    if entries:
        many = min(1 + triton.cdiv(top, _RUN.value), MOST_SPLITS) if top else MOST_SPLITS
        parts = q.new_empty(layout.max_outputs, heads, many, size)
        constants = map(tl.constexpr, (many, entries.ratio, top))
        splits = _Splits(parts, sinks.new_empty(parts.shape[:3]), layout.backend_metadata.decode_tokens, *constants)
        most_items += layout.max_outputs * (many - 1)

    wide = gpu.fits_hopper_tiles and not exact and heads > 16
    lanes = gpu.block_size(64 if wide else 16, interpreted=triton.next_power_of_2(heads))
    block, ahead = (16, 0) if exact else (64, 1) if gpu.fits_hopper_tiles else (32, 1)
    block = gpu.block_size(block, interpreted=64)
    gpu.launch(
        _attend_latent, gpu.persistent_grid(most_items * triton.cdiv(heads, lanes), 1),
        q, rotary, as_history(keys, window.cache), sinks,
        entries and as_paged(entries, layout), None if picks is None else (picks, picks.stride(0)), splits,
        layout.backend_metadata.tokens, window.span, window.block, heads, size, rotary.shape[2],
        triton.next_power_of_2(top or 1),
        lanes, dims, block, ahead, gpu.items_per_program(2 * tokens, max(block, lanes) * max(block, dims)),
        num_warps=8 if wide else 4, num_stages=1,
    )  # fmt: skip
    if splits:
        most_items, lanes = layout.max_outputs * heads, triton.next_power_of_2(many)
        gpu.launch(
            _merge_latent, gpu.persistent_grid(most_items, 16),
            splits, q, heads, size, lanes, dims, gpu.items_per_program(most_items, lanes * dims),
        )  # fmt: skip
    return q


@device_function
def _runs(position, splits):
    """The most entries that a token attends to, and how many of them a generated token puts in one split."""
    seen = (position + 1) // splits.RATIO
    if splits.TOP:
        seen = tl.minimum(seen, splits.TOP)
    return seen, cdiv(seen, _RUN * (splits.COUNT - 1)) * _RUN


@triton.jit
def _attend_latent(
    q, rotary, history, sinks, entries, picks, splits, work,
    SPAN: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    PICKS: tl.constexpr, LANES: tl.constexpr, DIMS: tl.constexpr, KEYS: tl.constexpr, AHEAD: tl.constexpr,
    ITEMS: tl.constexpr,
):  # fmt: skip
    """An item is LANES heads of one split. Every token's split 0 comes first, and then the generated tokens' others."""
    pdl_launch_dependents()
    GROUPS: tl.constexpr = (HEADS + LANES - 1) // LANES
    key, dim = tl.arange(0, KEYS)[:, None], tl.arange(0, DIMS)[None, :]
    tokens = load_num_spans(work)
    items = tokens * GROUPS
    if splits is not None:
        generated, longest = load_num_spans(splits.work), _runs(load_max_position(splits.work), splits)[0]
        items += generated * tl.minimum(cdiv(longest, _RUN), splits.COUNT - 1) * GROUPS
    for first in range(tl.program_id(0) * ITEMS, items, tl.num_programs(0) * ITEMS):
        item = program_items(first, items, ITEMS)
        index, head = item // GROUPS, item % GROUPS * LANES + tl.arange(0, LANES)[:, None]
        split, source = index * 0, work
        if splits is not None:
            later, among = index - tokens, tl.maximum(generated, 1)
            split, source = tl.where(later < 0, 0, 1 + later // among), tl.where(later < 0, work, splits.work)
            index = tl.where(later < 0, index, later % among)
        token, position, remaining, slot = load_span(source, index)
        offset, mask = load_offset_in_row(source, index), (head < HEADS) & (dim < SIZE)
        own, needed = q + (token.to(tl.int64) * HEADS + head) * SIZE, split == 0
        place = own
        if splits is not None:
            apart = position >= load_prompt_length(source, index)
            seen, run = _runs(position, splits)
            begins = tl.maximum(split - 1, 0) * run
            end = tl.where(apart, tl.minimum(split * run, seen), seen)
            part = (load_decode_index(source, index).to(tl.int64) * HEADS + head) * splits.COUNT + split
            place, needed = tl.where(apart, splits.parts + part * SIZE, place), needed | (begins < end)
        if max_over_items(needed.to(tl.int32)):
            pdl_wait()
            if picks is not None:
                picked, rank = picks[0] + token.to(tl.int64) * picks[1], tl.arange(0, PICKS)[None, :]
                end = sum_per_item((tl.load(picked + rank, rank < end, -1) >= 0).to(tl.int32))
            queries = tl.load(own + dim, mask, 0.0)
            sink = tl.load(sinks + head, (head < HEADS) & (split == 0), -float("inf")) * _LOG2_E
            peak = tl.maximum(sink, -1e30)
            mass, total = tl.exp2(sink - peak), tl.full(queries.shape, 0, tl.float32)

            oldest = tl.maximum((position - offset if BLOCK else position + 1) - SPAN, 0)
            length = tl.where(split == 0, position + (remaining if BLOCK else 1) - oldest, 0)
            for done in tl.range(0, max_over_items(length), KEYS, num_stages=1 + AHEAD):
                rows = recall(history, slot, token - offset, position - offset, oldest + done + key)
                peak, mass, total = _absorb(queries, rows, length - done, peak, mass, total, SIZE)
            if splits is not None:
                STEPS: tl.constexpr = 2 if picks is None else 3  # loads that depend on each other share the stages
                for done in tl.range(0, max_over_items(end - begins), KEYS, num_stages=1 + AHEAD * STEPS):
                    entry = begins + done + key
                    inside = entry < end
                    if picks is not None:
                        entry = tl.load(picked + entry, inside, 0)
                    rows = entry_at(entries, slot, entry, inside)
                    peak, mass, total = _absorb(queries, rows, end - begins - done, peak, mass, total, SIZE)
                tl.store(splits.lse + part, peak + tl.log2(mass), apart & (head < HEADS))
            cos, sin = load_angles(rotary, token, SIZE, PAIRS, DIMS)
            store_rounded(place + dim, turned(total * tl.where(mass > 0, 1 / mass, 0), cos, -sin), mask)
    pdl_exit()


@device_function
def _absorb(queries, rows, left, peak, mass, total, SIZE: tl.constexpr):
    """One step of flash attention, over the first `left` of the keys at `rows`. With none it changes nothing."""
    key, dim = tl.arange(0, rows.shape[-2]), tl.arange(0, queries.shape[-1])[None, :]
    keys = tl.load(rows + dim, (key[:, None] < left) & (dim < SIZE), 0.0)
    scores = dot(queries, tl.trans(keys)) * (_LOG2_E * SIZE**-0.5)
    if (
        max_over_items(-left) > -key.numel
    ):  # the branch also hides the second product, or all warps would compute all scores
        scores = tl.where(key[None, :] < left, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, -1, keep_dims=True))
    weights, shrink = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
    total = dot(round_to(weights, keys.dtype), keys, total * shrink)
    return new_peak, mass * shrink + tl.sum(weights, -1, keep_dims=True), total


@triton.jit
def _merge_latent(
    splits, out, HEADS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, DIMS: tl.constexpr, ITEMS: tl.constexpr
):
    """An item is one head of a generated token."""
    pdl_launch_dependents()
    split, dim = tl.arange(0, LANES)[:, None], tl.arange(0, DIMS)[None, :]
    items = load_num_spans(splits.work) * HEADS
    for first in range(tl.program_id(0) * ITEMS, items, tl.num_programs(0) * ITEMS):
        item = program_items(first, items, ITEMS)
        token, position, _remaining, _slot = load_span(splits.work, item // HEADS)
        seen, run = _runs(position, splits)
        part, used = item.to(tl.int64) * splits.COUNT + split, (split == 0) | ((split - 1) * run < seen)
        pdl_wait()
        log_sum = tl.load(splits.lse + part, used, -float("inf"))
        results = to_float32(tl.load(splits.parts + part * SIZE + dim, used & (dim < SIZE), 0.0))
        weight = tl.exp2(log_sum - tl.max(log_sum, -2, keep_dims=True))
        result = tl.sum(results * weight, -2, keep_dims=True) / tl.sum(weight, -2, keep_dims=True)
        store_rounded(out + (token.to(tl.int64) * HEADS + item % HEADS) * SIZE + dim, result, dim < SIZE)
    pdl_exit()
