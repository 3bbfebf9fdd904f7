"""Qwen Sparse Attention over one rank's keys, for decode context parallelism (DCP).

A kernel lists this rank's tokens of each token's blocks, and block-sparse attention takes them as blocks of one token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.attention.arguments import AttentionArgs
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin
from longstride.kernels.triton.qwen4.block_sparse_attention import (
    ChosenBlocks,
    block_sparse_decode,
    block_sparse_prefill,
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

    if not layout.is_decode_only:
        block_sparse_prefill(gpu, args, local_keys, layout, out, lse)
    block_sparse_decode(gpu, args, local_keys, layout, out, lse)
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
