"""Attention for decode tokens: split-KV attention, as in Flash-Decoding (Dao et al., 2023).

A token's keys are cut into partitions of PARTITION_SIZE, which go round-robin to a fixed number of splits. That keeps
the splits even and their scratch bounded at any length, and a key's split depends on its position alone.

1. `decode_attention_kernel` writes each split's output and LSE. A few tokens of a verify row share a pass over the
   keys.
2. `merge_attention_splits_kernel` averages a token's splits, weighted by their LSEs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.attention.arguments import AttentionArgs
from longstride.kernels.triton.attention.flash import (
    LN_2,
    MIN_RUNNING_MAX,
    flash_attention,
    load_sink,
    store_gated_output,
    visible_key_range,
)
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_exit, pdl_launch_dependents, pdl_wait
from longstride.kernels.triton.tensors import head_ptr
from longstride.kernels.triton.work_lists import (
    DECODE_BLOCK_SIZE,
    load_decode_index,
    load_max_position,
    load_num_spans,
    load_span,
    work_lists,
)

PARTITION_SIZE = 128
_WIDE_MERGE_DIMS = 128  # all splits of a whole wide head would not fit in registers
_MAX_GROUP_SIZE_FOR_BLOCKS = 8  # with more query heads to a KV head, each token reads the keys for itself


def num_kv_splits(num_kv_heads: int, sliding_window: int = 0) -> int:
    """Returns the number of splits: enough for one request to occupy a large GPU, or as many as its window fills."""
    num_splits = 64 if num_kv_heads <= 2 else 32
    if not sliding_window:
        return num_splits
    num_partitions = triton.cdiv(sliding_window, PARTITION_SIZE)
    return min(num_splits, max(2, int(triton.next_power_of_2(num_partitions))))


class AttentionSplits(NamedTuple):
    """Each split's result for each decode token, in float32."""

    out: Tensor  # [decode tokens, heads, splits, head_dim]
    lse: Tensor  # [decode tokens, heads, splits], in base 2

    @classmethod
    def empty(cls, args: AttentionArgs, layout: Layout) -> "AttentionSplits":
        num_splits = num_kv_splits(args.num_kv_heads, args.mask.SLIDING_WINDOW.value)
        shape = (layout.max_outputs, args.num_heads, num_splits)
        out = args.q.data.new_empty(*shape, args.head_dim, dtype=torch.float32)
        return cls(out, lse=out.new_empty(shape))

    @property
    def num_splits(self) -> int:
        return self.lse.shape[2]


def decode_attention(gpu: Gpu, args: AttentionArgs, layout: Layout, splits: AttentionSplits) -> None:
    """Writes every split that holds a key which its token sees."""
    lists = work_lists(layout)
    num_splits = splits.num_splits
    is_tight_on_memory = args.has_wide_heads and args.is_float32
    if args.group_size <= _MAX_GROUP_SIZE_FOR_BLOCKS and not is_tight_on_memory:
        work_list = lists.decode_blocks
        tokens_per_item = DECODE_BLOCK_SIZE.value
    else:
        work_list = lists.decode_tokens
        tokens_per_item = 1
    block_m = max(16, triton.next_power_of_2(tokens_per_item * args.group_size))

    max_items = layout.max_outputs * args.num_kv_heads * num_splits
    gpu.launch(
        decode_attention_kernel,
        gpu.persistent_grid(max_items, programs_per_sm=4),
        args.q,
        args.kv,
        args.qk_scale,
        splits.out,
        splits.lse,
        work_list,
        args.mask,
        NUM_HEADS=args.num_heads,
        NUM_KV_HEADS=args.num_kv_heads,
        TOKENS_PER_ITEM=tokens_per_item,
        NUM_SPLITS=num_splits,
        PARTITION_SIZE=PARTITION_SIZE,
        BLOCK_M=block_m,
        BLOCK_N=args.block_n(gpu),
        BLOCK_D=args.block_d,
        num_warps=8 if args.has_wide_heads and args.is_fp8_cache else 4,  # converted tiles take registers
        num_stages=_num_stages(gpu, args, max_items, block_m),
    )


def merge_attention_splits(
    gpu: Gpu, args: AttentionArgs, layout: Layout, splits: AttentionSplits, out: Tensor, lse: Tensor | None
) -> None:
    """Writes the decode tokens' part of `out` and, if it is given, of `lse`.

    Both are dense: `out` is [tokens, heads, head_dim] and `lse` [tokens, heads].
    """
    block_d = _WIDE_MERGE_DIMS if args.has_wide_heads else args.block_d
    max_items = layout.max_outputs * args.num_heads * triton.cdiv(args.head_dim, block_d)
    gpu.launch(
        merge_attention_splits_kernel,
        gpu.persistent_grid(max_items, programs_per_sm=8),
        splits.out,
        splits.lse,
        args.gate,
        args.sinks,
        out,
        lse,
        work_lists(layout).decode_tokens,
        args.mask,
        NUM_HEADS=args.num_heads,
        HEAD_DIM=args.head_dim,
        NUM_SPLITS=splits.num_splits,
        PARTITION_SIZE=PARTITION_SIZE,
        BLOCK_D=block_d,
    )


def _num_stages(gpu: Gpu, args: AttentionArgs, max_items: int, block_m: int) -> int:
    """Returns the depth of the pipeline. It changes no bit, so unlike the tiles it may depend on the tier."""
    if args.is_float32:
        return 1
    if args.has_wide_heads:
        return 3 if gpu.fits_hopper_tiles else 1
    # A program that has an SM to itself must keep the SM's loads going alone.
    is_alone_on_sm = args.num_kv_heads <= 2 or max_items <= gpu.num_sms
    if is_alone_on_sm and gpu.fits_hopper_tiles and block_m <= 64:
        return 5
    return 3


@triton.jit
def decode_attention_kernel(
    queries,
    kv,
    qk_scale,
    split_out_ptr,
    split_lse_ptr,
    work_list,
    attention_mask,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    TOKENS_PER_ITEM: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    PARTITION_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Computes the splits. An item is one split of one span's keys, for all the query heads that share a KV head."""
    GROUP_SIZE: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    pdl_launch_dependents()
    num_spans = load_num_spans(work_list)
    max_partitions = load_max_position(work_list) // (attention_mask.DCP_SIZE * PARTITION_SIZE) + 1
    num_used_splits = tl.minimum(max_partitions, NUM_SPLITS)
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]

    for item in range(tl.program_id(0), num_used_splits * num_spans * NUM_KV_HEADS, tl.num_programs(0)):
        split = item // NUM_KV_HEADS // num_spans
        span_index = item // NUM_KV_HEADS % num_spans
        kv_head = item % NUM_KV_HEADS
        span = load_span(work_list, span_index)
        length = tl.minimum(span.num_remaining, TOKENS_PER_ITEM)
        start_key, end_key = visible_key_range(span.position, length, span.num_remaining, attention_mask)
        base_key = split * PARTITION_SIZE

        if base_key < end_key:
            offset = offs_m // GROUP_SIZE
            head = kv_head * GROUP_SIZE + offs_m % GROUP_SIZE
            is_token = offset < length
            q_mask = is_token & (offs_d < kv.HEAD_DIM)

            pdl_wait()
            q = tl.load(head_ptr(queries, span.first_token + offset, head) + offs_d, q_mask, 0.0)
            q_positions = span.position + offset
            start_block = _first_block_from(tl.maximum(start_key - base_key, 0), BLOCK_N, PARTITION_SIZE, NUM_SPLITS)
            end_block = _last_block_within(end_key - 1 - base_key, BLOCK_N, PARTITION_SIZE, NUM_SPLITS) + 1
            out, lse = flash_attention(
                q,
                q_positions,
                kv,
                span.slot,
                kv_head,
                qk_scale,
                attention_mask,
                base_key,
                start_block,
                end_block,
                end_key,
                first_value_dim=0,
                BLOCK_DV=BLOCK_D,
                BLOCK_N=BLOCK_N,
                PARTITION_SIZE=PARTITION_SIZE,
                NUM_SPLITS=NUM_SPLITS,
            )

            decode_index = load_decode_index(work_list, span_index) + offset
            split_index = (decode_index.to(tl.int64) * NUM_HEADS + head) * NUM_SPLITS + split
            tl.store(split_out_ptr + split_index * kv.HEAD_DIM + offs_d, out, q_mask)
            tl.store(split_lse_ptr + split_index, lse[:, None], is_token)
    pdl_exit()


@device_function
def _first_block_from(distance, BLOCK_N: tl.constexpr, PARTITION_SIZE: tl.constexpr, NUM_SPLITS: tl.constexpr):
    """Returns the index of a split's first block with a key that lies at least `distance` after its first key."""
    PARTITION_STRIDE: tl.constexpr = NUM_SPLITS * PARTITION_SIZE
    partition_first_block = distance // PARTITION_STRIDE * (PARTITION_SIZE // BLOCK_N)
    return partition_first_block + tl.minimum(distance % PARTITION_STRIDE, PARTITION_SIZE) // BLOCK_N


@device_function
def _last_block_within(distance, BLOCK_N: tl.constexpr, PARTITION_SIZE: tl.constexpr, NUM_SPLITS: tl.constexpr):
    """Returns the index of a split's last block that starts at most `distance` keys after the split's first key."""
    PARTITION_STRIDE: tl.constexpr = NUM_SPLITS * PARTITION_SIZE
    partition_first_block = distance // PARTITION_STRIDE * (PARTITION_SIZE // BLOCK_N)
    offset_in_partition = tl.minimum(distance % PARTITION_STRIDE, PARTITION_SIZE - 1)
    return partition_first_block + offset_in_partition // BLOCK_N


@triton.jit
def merge_attention_splits_kernel(
    split_out_ptr,
    split_lse_ptr,
    gate,
    sinks_ptr,
    out_ptr,
    lse_ptr,
    decode_tokens,
    attention_mask,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    PARTITION_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Merges the splits. An item is BLOCK_D dimensions of one head of one decode token."""
    ITEMS_PER_HEAD: tl.constexpr = (HEAD_DIM + BLOCK_D - 1) // BLOCK_D
    pdl_launch_dependents()
    offs_split = tl.arange(0, NUM_SPLITS)[:, None]
    num_items = load_num_spans(decode_tokens) * NUM_HEADS * ITEMS_PER_HEAD

    for item in range(tl.program_id(0), num_items, tl.num_programs(0)):
        query = item // ITEMS_PER_HEAD
        offs_d = item % ITEMS_PER_HEAD * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
        span = load_span(decode_tokens, query // NUM_HEADS)
        split_index = tl.cast(query, tl.int64) * NUM_SPLITS + offs_split
        _, end_key = visible_key_range(span.position, 1, span.num_remaining, attention_mask)
        is_used = offs_split * PARTITION_SIZE < end_key

        pdl_wait()
        split_lse = tl.load(split_lse_ptr + split_index, is_used, -float("inf"))
        split_out = tl.load(split_out_ptr + split_index * HEAD_DIM + offs_d, is_used & (offs_d < HEAD_DIM), 0.0)
        max_lse = tl.maximum(tl.max(split_lse), MIN_RUNNING_MAX)
        head = query % NUM_HEADS
        if sinks_ptr is not None:
            sink = load_sink(sinks_ptr, head)
            max_lse = tl.maximum(max_lse, sink)
        weights = tl.exp2(split_lse - max_lse)
        weight_sum = tl.sum(weights)
        if sinks_ptr is not None:
            weight_sum += tl.exp2(sink - max_lse)
        out = tl.sum(split_out * weights, 0, keep_dims=True) / weight_sum

        token = span.first_token
        store_gated_output(out_ptr, out, gate, token, head, offs_d, offs_d < HEAD_DIM, NUM_HEADS, HEAD_DIM)
        if lse_ptr is not None:
            tl.store(lse_ptr + token * NUM_HEADS + head, (max_lse + tl.log2(weight_sum)) * LN_2)
    pdl_exit()
