"""Sparse MLA: FlashAttention-2 (Dao, 2023) over a token's sliding window and its compressed KV entries.

One vector is both key and value for all heads, so the rows of a tile are one token's heads.

1. `sparse_mla_kernel` computes a prefill token in one item: its sink, its window and then its entries. A decode token
   is split. Split 0 is the sink and the window, and the others are equal ranges of entries, whose length depends on
   the token's position alone. Each result is rotated back by the token's RoPE angles.
2. `merge_mla_splits_kernel` averages a decode token's splits, weighted by their LSEs.

A tier of few tokens takes fewer heads to a tile, which spreads it over more SMs. Tensor cores sum in the same order
either way, and the softmax's denominator is summed in fixed point, so the tile does not change a bit.

With decode context parallelism (DCP), a token has its sink and window on one rank, and the output is a float32 partial
result with its LSE.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.deepseek_v4 import CompressedKV, SlidingWindow
from longstride.kernels.triton.attention.flash import LN_2, MIN_RUNNING_MAX
from longstride.kernels.triton.deepseek_v4.compressed_kv import (
    CompressedKVArg,
    compressed_kv_arg,
    entry_ptr,
    load_entries,
    num_visible_entries,
)
from longstride.kernels.triton.deepseek_v4.rope import load_cos_sin, rotate_pairs
from longstride.kernels.triton.deepseek_v4.window_cache import recent_token_ptr, recent_tokens_arg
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
    work_lists,
)

MAX_SPLITS = 16
MAX_NARROW_TOKENS = 4  # the items of more tokens would outnumber the SMs
_SPLIT_ALIGNMENT = tl.constexpr(128)  # a split's number of entries is a multiple of this
_LOG2_E = tl.constexpr(math.log2(math.e))
_BITS_OF_ONE = tl.constexpr(0x3F800000)


class _SplitsArg(NamedTuple):
    """The decode tokens' partial results, as one kernel argument."""

    out_ptr: Tensor  # [decode tokens, heads, NUM_SPLITS, head_dim], normalized, in the output's type
    lse_ptr: Tensor  # [decode tokens, heads, NUM_SPLITS], to base 2
    decode_tokens: Tensor
    NUM_SPLITS: tl.constexpr
    TOP_K: tl.constexpr  # 0 if a token attends to all the entries that it sees


class _SoftmaxState(NamedTuple):
    """What the online softmax carries from one block of keys to the next."""

    running_max: tl.tensor
    running_sum: tl.tensor
    acc: tl.tensor


def sparse_mla(
    gpu: Gpu,
    q: Tensor,
    cos_sin: Tensor,
    kv: Tensor,
    window: SlidingWindow,
    sinks: Tensor,
    layout: Layout,
    compressed_kv: CompressedKV | None,
    topk_indices: Tensor | None,
    partial: Tensor | None = None,
    lse: Tensor | None = None,
) -> None:
    """Overwrites `q`, which is dense and already rotated, with the attention's output.

    Given `partial` and `lse`, it instead writes those, for this rank's keys alone.
    """
    out = q if partial is None else partial
    max_tokens, num_heads, head_dim = q.shape
    top_k = 0 if topk_indices is None else topk_indices.shape[1]
    is_float32 = q.dtype == torch.float32

    cache = None
    splits = None
    max_token_splits = max_tokens
    if compressed_kv:
        cache = compressed_kv_arg(gpu, compressed_kv, layout)
        splits = _allocate_splits(out, top_k, layout)
        max_token_splits += layout.max_outputs * (splits.NUM_SPLITS.value - 1)

    is_tuned = gpu.fits_hopper_tiles and not is_float32
    takes_wide_tiles = is_tuned and num_heads > 16 and max_tokens > MAX_NARROW_TOKENS
    block_h = gpu.block_size(64 if takes_wide_tiles else 16, interpreted=triton.next_power_of_2(num_heads))
    block_n = _keys_per_tile(gpu, is_float32)
    block_d = triton.next_power_of_2(head_dim)
    max_tile_elements = max(block_n, block_h) * max(block_n, block_d)
    gpu.launch(
        sparse_mla_kernel,
        gpu.persistent_grid(max_token_splits * triton.cdiv(num_heads, block_h), programs_per_sm=1),
        q,
        cos_sin,
        recent_tokens_arg(kv, window.cache),
        sinks,
        cache,
        topk_indices,
        None if topk_indices is None else topk_indices.stride(0),
        splits,
        partial,
        lse,
        work_lists(layout).tokens,
        WINDOW_SIZE=window.size,
        BIDIRECTIONAL=window.bidirectional,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        NUM_FREQS=cos_sin.shape[2],
        BLOCK_TOP_K=triton.next_power_of_2(max(1, top_k)),
        BLOCK_H=block_h,
        BLOCK_N=block_n,
        BLOCK_D=block_d,
        PREFETCH_DEPTH=0 if is_float32 else 1,
        ITEMS=gpu.items_per_program(2 * max_tokens, max_tile_elements),
        num_warps=8 if is_tuned else 4,
        num_stages=1,
        enable_fp_fusion=False,
    )
    if cache and splits:
        _merge_splits(gpu, cache, splits, out, lse)


def _keys_per_tile(gpu: Gpu, is_float32: bool) -> int:
    if is_float32:
        num_keys = 16
    elif gpu.fits_hopper_tiles:
        num_keys = 64
    else:
        num_keys = 32
    return gpu.block_size(num_keys, interpreted=64)


def _allocate_splits(out: Tensor, top_k: int, layout: Layout) -> _SplitsArg:
    _, num_heads, head_dim = out.shape
    num_splits = MAX_SPLITS
    if top_k:
        num_splits = min(1 + triton.cdiv(top_k, _SPLIT_ALIGNMENT.value), MAX_SPLITS)
    return _SplitsArg(
        out_ptr=out.new_empty(layout.max_outputs, num_heads, num_splits, head_dim),
        lse_ptr=out.new_empty(layout.max_outputs, num_heads, num_splits, dtype=torch.float32),
        decode_tokens=work_lists(layout).decode_tokens,
        NUM_SPLITS=tl.constexpr(num_splits),
        TOP_K=tl.constexpr(top_k),
    )


def _merge_splits(gpu: Gpu, cache: CompressedKVArg, splits: _SplitsArg, out: Tensor, lse: Tensor | None) -> None:
    max_decode_tokens, num_heads, num_splits, head_dim = splits.out_ptr.shape
    max_items = max_decode_tokens * num_heads
    block_splits = triton.next_power_of_2(num_splits)
    block_d = triton.next_power_of_2(head_dim)
    gpu.launch(
        merge_mla_splits_kernel,
        gpu.persistent_grid(max_items, programs_per_sm=16),
        cache,
        splits,
        out,
        lse,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_SPLITS=block_splits,
        BLOCK_D=block_d,
        ITEMS=gpu.items_per_program(max_items, block_splits * block_d),
    )


@device_function
def _max_entries(position, cache, splits):
    """Returns the most entries that the token at a position attends to."""
    num_entries = num_visible_entries(cache, position)
    if splits.TOP_K:
        num_entries = tl.minimum(num_entries, splits.TOP_K)
    return num_entries


@device_function
def _entries_per_split(num_entries, splits):
    return cdiv(num_entries, _SPLIT_ALIGNMENT * (splits.NUM_SPLITS - 1)) * _SPLIT_ALIGNMENT


@triton.jit
def sparse_mla_kernel(
    q_ptr,
    cos_sin_ptr,
    recent,
    sinks_ptr,
    cache,
    topk_indices_ptr,
    topk_indices_stride,
    splits,
    partial_ptr,
    lse_ptr,
    tokens,
    WINDOW_SIZE: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_FREQS: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PREFETCH_DEPTH: tl.constexpr,
    ITEMS: tl.constexpr,
):
    """Computes attention. An item is BLOCK_H heads of one split of one token.

    Every token's split 0 comes first, and then the decode tokens' other splits. Without compressed KV, `cache` and
    `splits` are None and no token is split.
    """
    NUM_HEAD_BLOCKS: tl.constexpr = (NUM_HEADS + BLOCK_H - 1) // BLOCK_H
    # An entry's address takes a load from the page table, and before that one of its index. They share the stages.
    NUM_DEPENDENT_LOADS: tl.constexpr = 2 if topk_indices_ptr is None else 3
    ENTRY_STAGES: tl.constexpr = 1 + PREFETCH_DEPTH * NUM_DEPENDENT_LOADS
    WINDOW_STAGES: tl.constexpr = 1 + PREFETCH_DEPTH
    pdl_launch_dependents()
    offs_n = tl.arange(0, BLOCK_N)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]

    num_tokens = load_num_spans(tokens)
    num_items = num_tokens * NUM_HEAD_BLOCKS
    if splits is not None:
        num_decode_tokens = load_num_spans(splits.decode_tokens)
        step_max_entries = _max_entries(load_max_position(splits.decode_tokens), cache, splits)
        num_entry_splits = tl.minimum(cdiv(step_max_entries, _SPLIT_ALIGNMENT), splits.NUM_SPLITS - 1)
        num_items += num_decode_tokens * num_entry_splits * NUM_HEAD_BLOCKS

    for first_item in range(tl.program_id(0) * ITEMS, num_items, tl.num_programs(0) * ITEMS):
        # Find the item's heads, split and token.
        item = program_items(first_item, num_items, ITEMS)
        span_index = item // NUM_HEAD_BLOCKS
        head = item % NUM_HEAD_BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        split = span_index * 0
        work_list = tokens
        if splits is not None:
            extra_index = span_index - num_tokens  # among the splits after the first
            split_stride = tl.maximum(num_decode_tokens, 1)
            is_first_split = extra_index < 0
            split = tl.where(is_first_split, 0, 1 + extra_index // split_stride)
            work_list = tl.where(is_first_split, tokens, splits.decode_tokens)
            span_index = tl.where(is_first_split, span_index, extra_index % split_stride)
        span = load_span(work_list, span_index)
        offset_in_row = load_offset_in_row(work_list, span_index)
        is_head = head < NUM_HEADS
        q_mask = is_head & (offs_d < HEAD_DIM)
        token_head = span.first_token.to(tl.int64) * NUM_HEADS + head

        # Find its entries, and where its output goes: for a decode token, to a split's buffer.
        has_window = split == 0
        has_work = has_window
        if lse_ptr is not None:
            has_window &= span.position % cache.DCP_SIZE == cache.DCP_RANK
        q_head_ptrs = q_ptr + token_head * HEAD_DIM
        out_head_ptrs = q_head_ptrs if partial_ptr is None else partial_ptr + token_head * HEAD_DIM
        if splits is not None:
            is_decode = span.position >= load_prompt_length(work_list, span_index)
            num_entries = _max_entries(span.position, cache, splits)
            split_size = _entries_per_split(num_entries, splits)
            start_entry = tl.maximum(split - 1, 0) * split_size
            end_entry = tl.where(is_decode, tl.minimum(split * split_size, num_entries), num_entries)
            decode_index = load_decode_index(work_list, span_index)
            split_index = (decode_index.to(tl.int64) * NUM_HEADS + head) * splits.NUM_SPLITS + split
            out_head_ptrs = tl.where(is_decode, splits.out_ptr + split_index * HEAD_DIM, out_head_ptrs)
            has_work |= start_entry < end_entry

        if max_over_items(has_work.to(tl.int32)):
            sinks = tl.load(sinks_ptr + head, is_head & has_window, -float("inf"))  # no kernel writes them
            pdl_wait()
            q = tl.load(q_head_ptrs + offs_d, q_mask, 0.0)
            if topk_indices_ptr is not None:
                indices_ptr = topk_indices_ptr + span.first_token.to(tl.int64) * topk_indices_stride
                end_entry = _count_indices(indices_ptr, end_entry, BLOCK_TOP_K)
            state = _start_softmax(sinks, q)

            window_start, window_length = _window_range(span, offset_in_row, has_window, WINDOW_SIZE, BIDIRECTIONAL)
            for start_n in tl.range(0, max_over_items(window_length), BLOCK_N, num_stages=WINDOW_STAGES):
                row_first_token = span.first_token - offset_in_row
                row_position = span.position - offset_in_row
                kv_positions = window_start + start_n + offs_n
                window_ptrs = recent_token_ptr(recent, span.slot, row_first_token, row_position, kv_positions)
                num_keys = window_length - start_n
                kv = tl.load(window_ptrs + offs_d, (offs_n < num_keys) & (offs_d < HEAD_DIM), 0.0)
                state = _attend_block(state, q, kv, num_keys, HEAD_DIM)

            if splits is not None:
                for start_n in tl.range(0, max_over_items(end_entry - start_entry), BLOCK_N, num_stages=ENTRY_STAGES):
                    entry = start_entry + start_n + offs_n
                    is_entry = entry < end_entry
                    if topk_indices_ptr is not None:
                        entry = tl.load(indices_ptr + entry, is_entry, 0)
                    entry_ptrs = entry_ptr(cache, span.slot, entry, is_entry)
                    num_keys = end_entry - start_entry - start_n
                    kv = load_entries(cache, entry_ptrs + offs_d, (offs_n < num_keys) & (offs_d < HEAD_DIM), q.dtype)
                    state = _attend_block(state, q, kv, num_keys, HEAD_DIM)
                lse = state.running_max + tl.log2(state.running_sum)
                tl.store(splits.lse_ptr + split_index, lse, is_decode & is_head)
                if lse_ptr is not None:
                    tl.store(lse_ptr + token_head, lse * LN_2, ~is_decode & is_head)

            cos, sin = load_cos_sin(cos_sin_ptr, span.first_token, HEAD_DIM, NUM_FREQS, BLOCK_D)
            out_ptrs = out_head_ptrs + offs_d
            out = state.acc * tl.where(state.running_sum > 0, 1 / state.running_sum, 0)
            store_rounded(out_ptrs, rotate_pairs(out, cos, -sin), q_mask)
    pdl_exit()


@device_function
def _count_indices(indices_ptr, limit, BLOCK_TOP_K: tl.constexpr):
    """Counts those of a token's first `limit` top-k indices that are not padding."""
    offsets = tl.arange(0, BLOCK_TOP_K)[None, :]
    indices = tl.load(indices_ptr + offsets, offsets < limit, -1)
    return sum_per_item((indices >= 0).to(tl.int32))


@device_function
def _window_range(span, offset_in_row, has_window, WINDOW_SIZE: tl.constexpr, BIDIRECTIONAL: tl.constexpr):
    """Returns the first position of a token's window, and its length, which is 0 unless `has_window`."""
    if BIDIRECTIONAL:
        start = tl.maximum(span.position - offset_in_row - WINDOW_SIZE, 0)
        end = span.position + span.num_remaining
    else:
        end = span.position + 1
        start = tl.maximum(end - WINDOW_SIZE, 0)
    return start, tl.where(has_window, end - start, 0)


@device_function
def _start_softmax(sinks, q):
    """Returns the state after the sinks, each of which is a score whose value is zero."""
    scores = sinks * _LOG2_E
    running_max = tl.maximum(scores, MIN_RUNNING_MAX)
    running_sum = tl.exp2(scores - running_max)
    return _SoftmaxState(running_max, running_sum, acc=tl.full(q.shape, 0, tl.float32))


@device_function
def _attend_block(state, q, kv, num_keys, HEAD_DIM: tl.constexpr):
    """Returns the state after the first `num_keys` rows of `kv`, whose others are zeros."""
    offs_n = tl.arange(0, kv.shape[-2])
    scores = dot(q, tl.trans(kv)) * (_LOG2_E * HEAD_DIM**-0.5)

    # Only a partial block needs the mask. The branch also hides the second GEMM from Triton's choice of a layout for
    # the first, or all warps would compute all scores.
    if max_over_items(-num_keys) > -offs_n.numel:
        scores = tl.where(offs_n[None, :] < num_keys, scores, -float("inf"))

    running_max = tl.maximum(state.running_max, tl.max(scores, -1, keep_dims=True))
    p = tl.exp2(scores - running_max)
    rescale = tl.exp2(state.running_max - running_max)
    acc = dot(round_to(p, kv.dtype), kv, state.acc * rescale)
    running_sum = tl.fma(state.running_sum, rescale, _sum_in_any_order(p))
    return _SoftmaxState(running_max, running_sum, acc)


@device_function
def _sum_in_any_order(p):
    """Sums rows of under 256 numbers from 0 to 1. Adding 1 leaves each in a float's low bits, in units of 2^-23."""
    units = (p + 1).to(tl.int32, bitcast=True) - _BITS_OF_ONE
    return tl.sum(units, -1, keep_dims=True).to(tl.float32) * 2.0**-23


@triton.jit
def merge_mla_splits_kernel(
    cache,
    splits,
    out_ptr,
    lse_ptr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ITEMS: tl.constexpr,
):
    """Merges the splits. An item is one head of one decode token."""
    pdl_launch_dependents()
    offs_split = tl.arange(0, BLOCK_SPLITS)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    num_items = load_num_spans(splits.decode_tokens) * NUM_HEADS

    for first_item in range(tl.program_id(0) * ITEMS, num_items, tl.num_programs(0) * ITEMS):
        item = program_items(first_item, num_items, ITEMS)
        span = load_span(splits.decode_tokens, item // NUM_HEADS)
        num_entries = _max_entries(span.position, cache, splits)
        split_size = _entries_per_split(num_entries, splits)
        split_index = item.to(tl.int64) * splits.NUM_SPLITS + offs_split
        is_used = (offs_split == 0) | ((offs_split - 1) * split_size < num_entries)

        pdl_wait()
        split_lse = tl.load(splits.lse_ptr + split_index, is_used, -float("inf"))
        split_out = tl.load(splits.out_ptr + split_index * HEAD_DIM + offs_d, is_used & (offs_d < HEAD_DIM), 0.0)
        split_out = to_float32(split_out)
        max_lse = tl.maximum(tl.max(split_lse, -2, keep_dims=True), MIN_RUNNING_MAX)
        weights = tl.exp2(split_lse - max_lse)
        total_weight = tl.sum(weights, -2, keep_dims=True)
        out = tl.sum(split_out * weights, -2, keep_dims=True) / total_weight

        token_head = span.first_token.to(tl.int64) * NUM_HEADS + item % NUM_HEADS
        store_rounded(out_ptr + token_head * HEAD_DIM + offs_d, out, offs_d < HEAD_DIM)
        if lse_ptr is not None:
            tl.store(lse_ptr + token_head + tl.arange(0, 1)[None, :], (max_lse + tl.log2(total_weight)) * LN_2)
    pdl_exit()
