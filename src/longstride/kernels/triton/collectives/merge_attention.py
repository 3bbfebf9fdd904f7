"""Merges the DCP ranks' attention outputs by their LSEs.

It goes through the ranks one after another, so every rank gets the same bits. The inputs are views with any strides.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.attention.flash import store_gated_output
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin, to_float32
from longstride.kernels.triton.tensors import heads_arg


def merge_attention_states(
    gpu: Gpu, partials: Tensor, lse: Tensor, num_tokens: Tensor, gate: Tensor | None, dtype: torch.dtype
) -> Tensor:
    max_tokens, num_ranks, num_heads, head_dim = partials.shape
    out = partials.new_empty(max_tokens, num_heads * head_dim, dtype=dtype)
    block_m = gpu.block_size(2, interpreted=512)
    gpu.launch(
        merge_attention_states_kernel,
        (triton.cdiv(max_tokens * num_heads, block_m),),
        partials,
        *partials.stride()[:3],
        lse,
        *lse.stride(),
        num_tokens,
        None if gate is None else heads_arg(gate),
        out,
        NUM_RANKS=num_ranks,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_M=block_m,
        BLOCK_D=triton.next_power_of_2(head_dim),
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["lse_token_stride", "lse_rank_stride", "lse_head_stride"])
def merge_attention_states_kernel(
    partials_ptr,
    partials_token_stride,
    partials_rank_stride,
    partials_head_stride,
    lse_ptr,
    lse_token_stride,
    lse_rank_stride,
    lse_head_stride,
    num_tokens_ptr,
    gate,
    out_ptr,
    NUM_RANKS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Averages the ranks' attention outputs, weighted by their LSEs. A program takes BLOCK_M (token, head) pairs."""
    pdl_begin()
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    token = (offs_m // NUM_HEADS).to(tl.int64)
    head = offs_m % NUM_HEADS
    is_token = token < tl.load(num_tokens_ptr)
    partials_ptr += token * partials_token_stride + head * partials_head_stride + offs_d
    lse_ptr += token * lse_token_stride + head * lse_head_stride

    max_lse = tl.full((BLOCK_M, 1), -float("inf"), tl.float32)
    for rank in tl.static_range(NUM_RANKS):
        lse = tl.load(lse_ptr + rank * lse_rank_stride, is_token, 0.0)
        max_lse = tl.maximum(max_lse, lse)

    acc = tl.full((BLOCK_M, BLOCK_D), 0, tl.float32)
    weight_sum = tl.full((BLOCK_M, 1), 0, tl.float32)
    for rank in tl.static_range(NUM_RANKS):
        lse = tl.load(lse_ptr + rank * lse_rank_stride, is_token, 0.0)
        weight = tl.exp(lse - max_lse)
        has_keys = weight > 0  # the output of a rank without any is undefined, and may be NaN
        mask = is_token & (offs_d < HEAD_DIM)
        partial = to_float32(tl.load(partials_ptr, mask, 0.0))
        acc = tl.where(has_keys, tl.fma(partial, weight, acc), acc)
        weight_sum += weight
        partials_ptr += partials_rank_stride

    store_gated_output(out_ptr, acc / weight_sum, gate, token, head, offs_d, mask, NUM_HEADS, HEAD_DIM)
