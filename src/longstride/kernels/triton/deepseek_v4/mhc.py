"""Manifold-constrained hyper-connections (mHC; Xie et al., 2025): reading and updating several residual streams.

`mhc_reduce_kernel` sums a token's streams, weighted by its pre gates, into a layer's input. In the same launch it can
finish the pre and post gates that `mhc_gates` began, and apply the layer's RMSNorm. `mhc_post_kernel` mixes the streams
by the comb matrix, and adds the layer's output by the post gates, where no `mhc_gemm_kernel` follows that could do so.
Each kernel has one tile for all tiers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.deepseek_v4.mhc_gates import (
    GatesArg,
    compute_pre_and_post_gates,
    select_pre_and_post_gates,
)
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import load_before_wait, pdl_begin, store_rounded, sum_per_item
from longstride.kernels.triton.tensors import empty_aligned, head_ptr, heads_arg
from longstride.kernels.weights import RMSNorm

_MAX_BLOCK_D = 1024


class _Tiling(NamedTuple):
    """How programs share [tokens, streams, hidden_size]. Each takes all the streams of its tokens and columns."""

    num_token_blocks: int
    num_column_blocks: int
    constants: dict[str, int]  # the constexpr arguments of both kernels


def _tile_streams(gpu: Gpu, streams: Tensor, *, whole_rows: bool = False) -> _Tiling:
    max_tokens, num_streams, hidden_size = streams.shape
    block_s = triton.next_power_of_2(num_streams)
    block_d = triton.next_power_of_2(hidden_size)
    if not whole_rows:
        block_d = min(_MAX_BLOCK_D, block_d)
    block_t = gpu.items_per_program(max_tokens, block_s * block_d)
    return _Tiling(
        num_token_blocks=triton.cdiv(max_tokens, block_t),
        num_column_blocks=triton.cdiv(hidden_size, block_d),
        constants={
            "NUM_STREAMS": num_streams,
            "HIDDEN_SIZE": hidden_size,
            "BLOCK_T": block_t,
            "BLOCK_S": block_s,
            "BLOCK_D": block_d,
        },
    )


def mhc_reduce(
    gpu: Gpu,
    streams: Tensor,
    num_tokens: Tensor,
    pre_gates: Tensor | None,
    gates: GatesArg | None = None,
    norm: RMSNorm | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Returns the weighted sum of the streams, or its RMSNorm, and computes the pre and post `gates` if given.

    The weights are `pre_gates`, or without those the pre gates among `gates`.
    """
    max_tokens, _, hidden_size = streams.shape
    out = empty_aligned(max_tokens, hidden_size, out_dtype, streams.device)
    tiling = _tile_streams(gpu, streams, whole_rows=norm is not None)
    gpu.launch(
        mhc_reduce_kernel,
        (tiling.num_token_blocks, tiling.num_column_blocks),
        heads_arg(streams),
        pre_gates,
        None if pre_gates is None else pre_gates.stride(0),
        gates,
        norm.weight if norm else None,
        float(norm.eps) if norm else None,
        out,
        num_tokens,
        num_warps=8 if tiling.constants["BLOCK_D"] > _MAX_BLOCK_D else 4,
        **tiling.constants,
    )
    return out


@triton.jit
def mhc_reduce_kernel(
    streams,
    pre_gates_ptr,
    pre_gates_stride,
    gates,
    norm_weight_ptr,
    norm_eps,
    out_ptr,
    num_tokens_ptr,
    NUM_STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Sums one tile's streams."""
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None, None]
    column_block = tl.program_id(1)
    is_token = token < load_before_wait(num_tokens_ptr)
    offs_d = column_block * BLOCK_D + tl.arange(0, BLOCK_D)[None, None, :]
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + offs_d, offs_d < HIDDEN_SIZE)  # no kernel writes it
    if gates is not None:
        selection = select_pre_and_post_gates(gates, NUM_STREAMS, BLOCK_S)
    pdl_begin()

    mask = is_token & (offs_d < HIDDEN_SIZE)
    x = [tl.load(head_ptr(streams, token, 0) + offs_d, mask, 0.0)]
    for stream in tl.static_range(1, NUM_STREAMS):
        x += (tl.load(head_ptr(streams, token, stream) + offs_d, mask, 0.0),)

    offs_gate = tl.arange(0, 2 * BLOCK_S)[None, None, :]
    if gates is not None:
        should_store = column_block == 0
        weights = compute_pre_and_post_gates(gates, selection, token, is_token, should_store, NUM_STREAMS)
    if pre_gates_ptr is not None:
        weights_ptrs = pre_gates_ptr + token * pre_gates_stride + offs_gate
        weights = tl.load(weights_ptrs, is_token & (offs_gate < NUM_STREAMS))

    acc = tl.full((BLOCK_T, 1, BLOCK_D), 0, tl.float32)
    for stream in tl.static_range(NUM_STREAMS):
        # A scalar has no layout, which Triton might impose on the streams.
        weight = sum_per_item(tl.where(offs_gate == stream, weights, 0))
        acc = tl.fma(x[stream], weight, acc)

    if norm_weight_ptr is not None:
        acc = acc * tl.rsqrt(sum_per_item(acc * acc) / HIDDEN_SIZE + norm_eps) * norm_weight
    store_rounded(out_ptr + token.to(tl.int64) * HIDDEN_SIZE + offs_d, acc, mask)


def mhc_post(gpu: Gpu, streams: Tensor, layer_output: Tensor, gates: Tensor, num_tokens: Tensor) -> Tensor:
    """Returns the streams after a layer."""
    out = streams.new_empty(streams.shape)
    tiling = _tile_streams(gpu, streams)
    gpu.launch(
        mhc_post_kernel,
        (tiling.num_token_blocks, tiling.num_column_blocks),
        heads_arg(streams),
        heads_arg(layer_output[:, None]),
        gates,
        gates.stride(0),
        out,
        num_tokens,
        **tiling.constants,
    )
    return out


@triton.jit
def mhc_post_kernel(
    streams,
    layer_output,
    gates_ptr,
    gates_stride,
    out_ptr,
    num_tokens_ptr,
    NUM_STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Computes one tile of [tokens, new streams, columns]."""
    pdl_begin()
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None, None]
    target = tl.arange(0, BLOCK_S)[None, :, None]
    is_token = token < tl.load(num_tokens_ptr)
    offs_d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, None, :]
    x_mask = is_token & (offs_d < HIDDEN_SIZE)
    gate_mask = is_token & (target < NUM_STREAMS)

    # The post gates follow the pre gates, and the comb matrix's rows follow them.
    post_ptrs = gates_ptr + (token * gates_stride + NUM_STREAMS + target)
    post = tl.load(post_ptrs, gate_mask)
    acc = post * tl.load(head_ptr(layer_output, token, 0) + offs_d, x_mask)
    for source in tl.static_range(NUM_STREAMS):
        comb = tl.load(post_ptrs + (1 + source) * NUM_STREAMS, gate_mask)
        x = tl.load(head_ptr(streams, token, source) + offs_d, x_mask)
        acc = tl.fma(comb, x, acc)

    out_ptrs = out_ptr + (token.to(tl.int64) * NUM_STREAMS + target) * HIDDEN_SIZE + offs_d
    tl.store(out_ptrs, acc, x_mask & gate_mask)
