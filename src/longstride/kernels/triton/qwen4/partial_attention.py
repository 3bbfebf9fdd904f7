"""Qwen Sparse Attention over one rank's keys, for decode context parallelism (DCP).

1. `list_local_keys_kernel` lists this rank's tokens of each token's blocks.
2. `block_sparse_attention_kernel` attends to them, as blocks of one token.
3. `merge_partial_splits_kernel` merges a token's splits, and writes their log-sum-exp (LSE).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.attention.arguments import AttentionArgs
from longstride.kernels.triton.attention.flash import LN_2, MIN_RUNNING_MAX
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin
from longstride.kernels.triton.qwen4.block_sparse_attention import (
    DECODE_SPLIT_SIZE,
    DECODE_TILE,
    PREFILL_TILE,
    ChosenBlocks,
    attend_to_blocks,
)
from longstride.kernels.triton.work_lists import load_num_spans, load_span, work_lists

_LIST_TILE_SIZE = 256


def partial_block_attention(
    gpu: Gpu, args: AttentionArgs, blocks: ChosenBlocks, layout: Layout
) -> tuple[Tensor, Tensor]:
    """Implements `Qwen4Ops.partial_block_sparse_attention`."""
    local_keys = _list_local_keys(gpu, blocks, layout)
    lse = layout.rows.new_empty(layout.max_tokens, args.num_heads, dtype=torch.float32)
    out = lse.new_empty(*lse.shape, args.head_dim)

    # This pass takes the decode tokens too, whose results the next one replaces.
    if not layout.is_decode_only:
        tokens = work_lists(layout).tokens
        partials = torch.empty_like(out).unsqueeze(1)
        split_lse = torch.empty_like(lse).unsqueeze(1)
        attend_to_blocks(gpu, args, local_keys, tokens, PREFILL_TILE, partials, split_lse)
        _merge_splits(gpu, partials, split_lse, tokens, out, lse)

    tokens = work_lists(layout).decode_tokens
    num_splits = triton.cdiv(local_keys.max_keys, DECODE_SPLIT_SIZE)
    split_lse = lse.new_empty(layout.max_outputs, num_splits, args.num_heads)
    partials = lse.new_empty(*split_lse.shape, args.head_dim)
    attend_to_blocks(gpu, args, local_keys, tokens, DECODE_TILE, partials, split_lse)
    _merge_splits(gpu, partials, split_lse, tokens, out, lse)
    return out, lse


def _list_local_keys(gpu: Gpu, blocks: ChosenBlocks, layout: Layout) -> ChosenBlocks:
    """Returns each token's keys as this rank numbers them. Every block gets equal room, whose unused part is -1."""
    sequences = layout.sequences
    keys_per_block = triton.cdiv(blocks.size, sequences.dcp_size)
    max_keys = (blocks.top_k + 1) * keys_per_block
    keys = blocks.indices.new_empty(layout.max_tokens, max_keys)
    gpu.launch(
        list_local_keys_kernel,
        (layout.max_tokens, triton.cdiv(max_keys, _LIST_TILE_SIZE)),
        blocks.indices,
        blocks.indices.stride(0),
        keys,
        work_lists(layout).tokens,
        TOP_K=blocks.top_k,
        BLOCK_SIZE=blocks.size,
        KEYS_PER_BLOCK=keys_per_block,
        DCP_RANK=sequences.dcp_rank,
        DCP_SIZE=sequences.dcp_size,
        BLOCK_N=_LIST_TILE_SIZE,
    )
    return ChosenBlocks(keys, size=1)


@triton.jit
def list_local_keys_kernel(
    blocks_ptr,
    blocks_stride,
    keys_ptr,
    tokens,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS_PER_BLOCK: tl.constexpr,
    DCP_RANK: tl.constexpr,
    DCP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Writes one tile of a token's list: the keys of its chosen blocks, and then those of its unfinished one."""
    MAX_KEYS: tl.constexpr = (TOP_K + 1) * KEYS_PER_BLOCK
    pdl_begin()
    token = tl.program_id(0)
    if token >= load_num_spans(tokens):
        return
    end = load_span(tokens, token).position + 1
    num_ended_blocks = end // BLOCK_SIZE
    num_listed_blocks = tl.minimum(num_ended_blocks, TOP_K)

    index = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    list_index = index // KEYS_PER_BLOCK
    is_listed = list_index < num_listed_blocks
    listed_block = tl.load(blocks_ptr + token.to(tl.int64) * blocks_stride + list_index, is_listed, 0)
    block = tl.where(is_listed, listed_block, num_ended_blocks)

    block_start = block * BLOCK_SIZE
    key = (block_start + DCP_SIZE - 1 - DCP_RANK) // DCP_SIZE + index % KEYS_PER_BLOCK
    is_in_block = key * DCP_SIZE + DCP_RANK < tl.minimum(block_start + BLOCK_SIZE, end)
    is_key = (list_index <= num_listed_blocks) & (block >= 0) & is_in_block
    tl.store(keys_ptr + token.to(tl.int64) * MAX_KEYS + index, tl.where(is_key, key, -1), index < MAX_KEYS)


def _merge_splits(gpu: Gpu, partials: Tensor, split_lse: Tensor, tokens: Tensor, out: Tensor, lse: Tensor) -> None:
    """`partials` is [items of `tokens`, splits, heads, head_dim]."""
    max_items, num_splits, num_heads, head_dim = partials.shape
    block_h = gpu.block_size(2, interpreted=16)
    gpu.launch(
        merge_partial_splits_kernel,
        (max_items, triton.cdiv(num_heads, block_h)),
        partials,
        split_lse,
        out,
        lse,
        tokens,
        NUM_SPLITS=num_splits,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_H=block_h,
        BLOCK_D=triton.next_power_of_2(head_dim),
    )


@triton.jit
def merge_partial_splits_kernel(
    partials_ptr,
    split_lse_ptr,
    out_ptr,
    lse_ptr,
    tokens,
    NUM_SPLITS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Merges the splits of a block of one token's heads, in order. With no key it gives zeros and an LSE of -inf."""
    pdl_begin()
    item = tl.program_id(0)
    if item >= load_num_spans(tokens):
        return
    token = load_span(tokens, item).first_token
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    is_head = head < NUM_HEADS
    mask = is_head & (offs_d < HEAD_DIM)

    running_max = tl.full((BLOCK_H, 1), MIN_RUNNING_MAX, tl.float32)
    running_sum = tl.full((BLOCK_H, 1), 0, tl.float32)
    acc = tl.full((BLOCK_H, BLOCK_D), 0, tl.float32)
    for split in tl.static_range(NUM_SPLITS):
        index = (item.to(tl.int64) * NUM_SPLITS + split) * NUM_HEADS + head
        split_lse = tl.load(split_lse_ptr + index, is_head, 0.0)
        new_max = tl.maximum(running_max, split_lse)
        rescale = tl.exp2(running_max - new_max)
        weight = tl.exp2(split_lse - new_max)
        running_max = new_max
        running_sum = running_sum * rescale + weight
        acc = acc * rescale + weight * tl.load(partials_ptr + index * HEAD_DIM + offs_d, mask, 0.0)

    out_index = token.to(tl.int64) * NUM_HEADS + head
    tl.store(out_ptr + out_index * HEAD_DIM + offs_d, acc / tl.where(running_sum > 0, running_sum, 1), mask)
    tl.store(lse_ptr + out_index, (running_max + tl.log2(running_sum)) * LN_2, is_head)
