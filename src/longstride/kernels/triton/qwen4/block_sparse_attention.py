"""Grouped-query attention over chosen blocks of the paged KV cache, as in Qwen Sparse Attention (QSA).

Tokens share no keys, so a program takes one KV head of one token, and runs the loop of FlashAttention-2 (Dao, 2023)
over that token's list of keys: its chosen blocks, and then its unfinished one. A prefill token's list is taken whole. A
decode token's is cut into splits of a fixed length, which a second kernel merges.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.attention.arguments import AttentionArgs
from longstride.kernels.triton.attention.flash import LN_2, MIN_RUNNING_MAX, load_kv, store_gated_output
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import dot, pdl_begin, round_to, to_float32
from longstride.kernels.triton.tensors import head_ptr
from longstride.kernels.triton.work_lists import load_num_spans, load_prompt_length, load_span, work_lists


class ChosenBlocks(NamedTuple):
    """The `blocks` and `block_size` of `Qwen4Ops.block_sparse_attention`."""

    indices: Tensor
    size: int

    @property
    def top_k(self) -> int:
        return self.indices.shape[1]

    @property
    def max_keys(self) -> int:
        """The most keys that a token sees."""
        return (self.top_k + 1) * self.size - 1


class Tile(NamedTuple):
    """It shapes the sums, so it must not depend on the tier."""

    num_keys: int
    num_stages: int
    num_warps: int = 4


_DECODE_SPLIT_SIZE = 64
_PREFILL_TILE = Tile(num_keys=32, num_stages=2)
_DECODE_TILE = Tile(num_keys=64, num_stages=1)
_FLOAT32_TILE = Tile(num_keys=16, num_stages=1)


def block_sparse_prefill(
    gpu: Gpu,
    args: AttentionArgs,
    blocks: ChosenBlocks,
    layout: Layout,
    out: Tensor,
    lse: Tensor | None = None,
    first_position: int = 0,
) -> None:
    """Writes the output of the prefill tokens from `first_position` on, and their log-sum-exp (LSE) if asked."""
    _attend(gpu, args, blocks, layout, out[:, None], lse, is_prefill=True, first_position=first_position)


def block_sparse_decode(
    gpu: Gpu, args: AttentionArgs, blocks: ChosenBlocks, layout: Layout, out: Tensor, lse: Tensor | None = None
) -> None:
    """Writes the output of the decode tokens, and their LSE if asked."""
    num_splits = triton.cdiv(blocks.max_keys, _DECODE_SPLIT_SIZE)
    split_lse = out.new_empty(layout.max_outputs, num_splits, args.num_heads, dtype=torch.float32)
    partials = split_lse.new_empty(*split_lse.shape, args.head_dim)
    _attend(gpu, args, blocks, layout, partials, split_lse, is_prefill=False)

    block_h = gpu.block_size(1, interpreted=16)
    gpu.launch(
        merge_block_splits_kernel,
        (layout.max_outputs, triton.cdiv(args.num_heads, block_h)),
        partials,
        split_lse,
        args.gate,
        out,
        lse,
        work_lists(layout).decode_tokens,
        NUM_SPLITS=num_splits,
        NUM_HEADS=args.num_heads,
        HEAD_DIM=args.head_dim,
        BLOCK_H=block_h,
        BLOCK_D=args.block_d,
    )


def _attend(
    gpu: Gpu,
    args: AttentionArgs,
    blocks: ChosenBlocks,
    layout: Layout,
    out: Tensor,
    lse: Tensor | None,
    *,
    is_prefill: bool,
    first_position: int = 0,
) -> None:
    """`out` is [tokens, splits, heads, head_dim]."""
    max_tokens, num_splits = out.shape[:2]
    lists = work_lists(layout)
    tile = _PREFILL_TILE if is_prefill else _DECODE_TILE
    if args.is_float32:
        tile = _FLOAT32_TILE
    gpu.launch(
        block_sparse_attention_kernel,
        (max_tokens, args.num_kv_heads, num_splits),
        args.q,
        args.kv,
        args.qk_scale,
        args.gate,
        blocks.indices,
        blocks.indices.stride(0),
        out,
        lse,
        lists.tokens if is_prefill else lists.decode_tokens,
        IS_PREFILL=is_prefill,
        FIRST_POSITION=first_position,
        TOP_K=blocks.top_k,
        BLOCK_SIZE=blocks.size,
        KEYS_PER_SPLIT=blocks.max_keys if is_prefill else _DECODE_SPLIT_SIZE,
        NUM_HEADS=args.num_heads,
        GROUP_SIZE=args.group_size,
        BLOCK_H=max(16, triton.next_power_of_2(args.group_size)),
        BLOCK_N=gpu.block_size(tile.num_keys, interpreted=128),
        BLOCK_D=args.block_d,
        num_stages=tile.num_stages,
        num_warps=tile.num_warps,
    )


@triton.jit
def block_sparse_attention_kernel(
    queries,
    kv,
    qk_scale,
    gate,
    blocks_ptr,
    blocks_stride,
    out_ptr,
    lse_ptr,
    tokens,
    IS_PREFILL: tl.constexpr,
    FIRST_POSITION: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS_PER_SPLIT: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Attends to one split of a token's keys. A decode token's results are partial, with an LSE in base 2."""
    PAGE_SIZE: tl.constexpr = kv.PAGE_SIZE.value
    HEAD_DIM: tl.constexpr = kv.HEAD_DIM.value
    item = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    is_item = item < load_num_spans(tokens)
    span = load_span(tokens, tl.where(is_item, item, 0))
    pdl_begin()
    if not is_item:
        return
    if IS_PREFILL:  # noqa: SIM102
        if (span.position < FIRST_POSITION) | (span.position >= load_prompt_length(tokens, item)):
            return

    token = span.first_token
    offs_h = tl.arange(0, BLOCK_H)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    head = kv_head * GROUP_SIZE + offs_h
    head_mask = (offs_h < GROUP_SIZE) & (offs_d < HEAD_DIM)
    q = tl.load(head_ptr(queries, token, head) + offs_d, head_mask, 0.0)
    if kv.v_scale is not None and q.dtype == tl.bfloat16:
        q = to_float32(q).to(tl.float16)  # FP8 converts to float16 in one instruction

    num_ended_blocks = (span.position + 1) // BLOCK_SIZE
    num_listed_blocks = tl.minimum(num_ended_blocks, TOP_K)
    num_keys = num_listed_blocks * BLOCK_SIZE + (span.position + 1) % BLOCK_SIZE
    end_key = tl.minimum(num_keys, (split + 1) * KEYS_PER_SPLIT)
    token_blocks_ptr = blocks_ptr + token.to(tl.int64) * blocks_stride
    slot_pages_ptr = kv.page_table_ptr + span.slot.to(tl.int64) * kv.page_table_stride

    running_max = tl.full((BLOCK_H,), MIN_RUNNING_MAX, tl.float32)
    running_sum = tl.full((BLOCK_H,), 0, tl.float32)
    acc = tl.full((BLOCK_H, BLOCK_D), 0, tl.float32)
    for start_key in range(split * KEYS_PER_SPLIT, end_key, BLOCK_N):
        # Find a tile of keys in the cache.
        key = start_key + tl.arange(0, BLOCK_N)
        is_listed = key // BLOCK_SIZE < num_listed_blocks
        block = tl.where(is_listed, tl.load(token_blocks_ptr + key // BLOCK_SIZE, is_listed, 0), num_ended_blocks)
        is_key = (key < end_key) & (block >= 0)
        position = block * BLOCK_SIZE + key % BLOCK_SIZE
        page = tl.load(slot_pages_ptr + position // PAGE_SIZE, is_key, 0).to(tl.int64)
        cache_row = (page * kv.NUM_HEADS + kv_head) * PAGE_SIZE + position % PAGE_SIZE
        offs_kv = cache_row[:, None] * HEAD_DIM + offs_d
        kv_mask = is_key[:, None] & (offs_d < HEAD_DIM)

        k = load_kv(kv.k_ptr + offs_kv, kv_mask, q.dtype)
        v = load_kv(kv.v_ptr + offs_kv, kv_mask, q.dtype)
        scores = tl.where(is_key[None, :], dot(q, tl.trans(k)) * qk_scale, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        running_max = new_max
        running_sum = running_sum * rescale + tl.sum(probs, 1)
        acc = dot(round_to(probs, v.dtype), v, acc * rescale[:, None])

    out = acc * tl.where(running_sum > 0, 1 / running_sum, 0)[:, None]
    if kv.v_scale is not None:
        out *= kv.v_scale
    lse = (running_max + tl.log2(running_sum))[:, None]
    index = (item.to(tl.int64) * tl.num_programs(2) + split) * NUM_HEADS + head
    if IS_PREFILL:
        store_gated_output(out_ptr, out, gate, token, head, offs_d, head_mask, NUM_HEADS, HEAD_DIM)
        lse *= LN_2
    else:
        tl.store(out_ptr + index * HEAD_DIM + offs_d, out, head_mask)
    if lse_ptr is not None:
        tl.store(lse_ptr + index, lse, offs_h < GROUP_SIZE)


@triton.jit
def merge_block_splits_kernel(
    partials_ptr,
    split_lse_ptr,
    gate,
    out_ptr,
    lse_ptr,
    decode_tokens,
    NUM_SPLITS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Merges the splits of a block of one decode token's heads, in order. No keys give zeros and an LSE of -inf."""
    pdl_begin()
    item = tl.program_id(0)
    if item >= load_num_spans(decode_tokens):
        return
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    is_head = head < NUM_HEADS
    mask = is_head & (offs_d < HEAD_DIM)
    first_index = item.to(tl.int64) * NUM_SPLITS * NUM_HEADS + head

    max_lse = tl.full((BLOCK_H, 1), MIN_RUNNING_MAX, tl.float32)
    for split in tl.static_range(NUM_SPLITS):
        max_lse = tl.maximum(max_lse, tl.load(split_lse_ptr + first_index + split * NUM_HEADS, is_head, 0.0))

    total = tl.full((BLOCK_H, 1), 0, tl.float32)
    acc = tl.full((BLOCK_H, BLOCK_D), 0, tl.float32)
    for split in tl.static_range(NUM_SPLITS):
        index = first_index + split * NUM_HEADS
        weight = tl.exp2(tl.load(split_lse_ptr + index, is_head, 0.0) - max_lse)
        total += weight
        acc += weight * tl.load(partials_ptr + index * HEAD_DIM + offs_d, mask, 0.0)

    token = load_span(decode_tokens, item).first_token
    out = acc / tl.where(total == 0, 1, total)
    store_gated_output(out_ptr, out, gate, token, head, offs_d, mask, NUM_HEADS, HEAD_DIM)
    if lse_ptr is not None:
        tl.store(lse_ptr + token.to(tl.int64) * NUM_HEADS + head, (max_lse + tl.log2(total)) * LN_2, is_head)
