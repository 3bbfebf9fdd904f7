"""Combines what several ranks computed, one rank after another. The inputs are views with any strides."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.attention.paged import write_heads
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin
from longstride.kernels.triton.tensors import empty_aligned, heads_arg


def sum_ranks(gpu: Gpu, parts: Tensor, live: Tensor, residual: Tensor | None) -> Tensor:
    rows, ranks, width = parts.shape
    out = empty_aligned(rows, width, torch.float32, parts.device) if residual is None else residual
    tile = gpu.block_size(1, interpreted=128)
    gpu.launch(
        _add_ranks, (triton.cdiv(rows, tile), triton.cdiv(width, 512)),
        parts, *parts.stride()[:2], live, out, out.stride(0), width, ranks, residual is not None, tile, 512,
    )  # fmt: skip
    return out


def merge_attention_states(
    gpu: Gpu, parts: Tensor, lse: Tensor, live: Tensor, gate: Tensor | None, out: Tensor
) -> Tensor:
    tokens, ranks, heads, size = parts.shape
    tile = gpu.block_size(2, interpreted=512)
    gpu.launch(
        _merge_shards, (triton.cdiv(tokens * heads, tile),),
        parts, *parts.stride()[:3], lse, *lse.stride(), live, None if gate is None else heads_arg(gate), out,
        ranks, heads, size, tile, triton.next_power_of_2(size), enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit
def _add_ranks(
    parts, stride, rank_stride, live, out, out_stride, width,
    RANKS: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pdl_begin()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < tl.load(live)) & (column < width)
    parts += row * stride + column
    out += row * out_stride + column
    total = tl.load(parts, mask)
    for _ in tl.static_range(1, RANKS):
        parts += rank_stride
        total += tl.load(parts, mask)
    tl.store(out, tl.load(out, mask) + total if ADD else total, mask)


@triton.jit(do_not_specialize=["sum_stride", "sum_rank_stride", "sum_head_stride"])
def _merge_shards(
    parts, stride, rank_stride, head_stride, lse, sum_stride, sum_rank_stride, sum_head_stride, live, gate, out,
    RANKS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """A program takes TILE heads."""
    pdl_begin()
    index, dim = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, DIMS)[None, :]
    token, head = (index // HEADS).to(tl.int64), index % HEADS
    counted = token < tl.load(live)
    parts += token * stride + head * head_stride + dim
    lse += token * sum_stride + head * sum_head_stride
    peak = tl.full((TILE, 1), -float("inf"), tl.float32)
    for rank in tl.static_range(RANKS):
        peak = tl.maximum(peak, tl.load(lse + rank * sum_rank_stride, counted, 0.0))
    total, mass = tl.full((TILE, DIMS), 0, tl.float32), tl.full((TILE, 1), 0, tl.float32)
    for rank in tl.static_range(RANKS):
        weight = tl.exp(tl.load(lse + rank * sum_rank_stride, counted, 0.0) - peak)
        total = tl.where(weight > 0, tl.fma(tl.load(parts, counted & (dim < SIZE), 0.0), weight, total), total)
        mass += weight
        parts += rank_stride
    write_heads(total / mass, gate, out, token, head, dim, counted & (dim < SIZE), HEADS, SIZE)


class TritonCollectiveOps(TritonBase):
    def sum_ranks(self, parts: Tensor, live: Tensor, residual: Tensor | None = None) -> Tensor:
        return sum_ranks(self.gpu, parts, live, residual)

    def merge_attention_states(self, parts: Tensor, lse: Tensor, live: Tensor, gate: Tensor | None = None) -> Tensor:
        out = parts.new_empty(len(parts), parts.shape[2:].numel(), dtype=self.dtype)
        return merge_attention_states(self.gpu, parts, lse, live, gate, out)
