"""The input of a product, with its columns in the weight's order and rounded to FP8 if the format asks for it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.fp8 import E4M3_MAX, store_fp8, view_as_fp8
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin, store_rounded, to_float32
from longstride.kernels.triton.tensors import empty_aligned, ensure_aligned
from longstride.kernels.weights import Weight, WeightFormat


class Operand(NamedTuple):
    data: Tensor
    stride: int
    scales: Tensor | None  # [rows, groups], if the data is FP8
    REPEAT: Any  # row r of the product reads row r // REPEAT


def as_operand(gpu: Gpu, x: Tensor, weight: Weight, repeat: int = 1, experts: Tensor | None = None) -> Operand:
    """`experts` holds the expert of each row of the product."""
    rounded = weight.format is WeightFormat.FP8_W8A8
    if weight.input_permutation is None and not rounded:
        x = ensure_aligned(x)
        return Operand(x, x.stride(0), None, tl.constexpr(repeat))
    copies = 1 if weight.input_permutation is None else repeat
    rows, groups = len(x) * copies, x.shape[1] // weight.group_size
    out = empty_aligned(rows, x.shape[1], torch.uint8 if rounded else x.dtype, x.device)
    out, scales = (view_as_fp8(gpu, out), x.new_empty(rows, groups, dtype=torch.float32)) if rounded else (out, None)
    block = triton.next_power_of_2(weight.group_size)
    tile = max(1, gpu.block_size(1024, interpreted=16384) // block)
    gpu.launch(
        _arrange, (triton.cdiv(rows * groups, tile),),
        x, x.stride(0), weight.input_permutation, experts, out, out.stride(0), scales, rows, groups,
        weight.group_size, copies,
        tile, block,
    )  # fmt: skip
    return Operand(out, out.stride(0), scales, tl.constexpr(repeat // copies))


@triton.jit(do_not_specialize=["rows", "groups", "copies"])
def _arrange(
    x, stride, order, experts, out, out_stride, scales, rows, groups, GROUP: tl.constexpr, copies,
    TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes TILE groups."""
    pdl_begin()
    index, lane = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, BLOCK)[None, :]
    row, column = (index // groups).to(tl.int64), index % groups * GROUP + lane
    mask = (row < rows) & (lane < GROUP)
    source = column
    if order is not None:
        if experts is not None:
            order += tl.load(experts + row, row < rows, 0) * groups * GROUP
        source = tl.load(order + column, mask, 0)
    values = to_float32(tl.load(x + row // copies * stride + source, mask, 0.0))
    if scales is None:
        store_rounded(out + row * out_stride + column, values, mask)
    else:
        scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30), E4M3_MAX)
        tl.store(scales + index, scale, row < rows)
        store_fp8(out + row * out_stride + column, values, scale, mask)
