"""The product with a dense layer's matrix, or with several side by side, for every format and number of rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from longstride.kernels.triton.gemm import tiles
from longstride.kernels.triton.gemm.mainloop import finish, multiply, write
from longstride.kernels.triton.gemm.matrix import as_matrix
from longstride.kernels.triton.gemm.operands import as_operand
from longstride.kernels.triton.gemm.packing import STRIP, in_units
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import cdiv, pdl_begin, pdl_launch_dependents, pdl_wait, prefetch_l2
from longstride.kernels.triton.tensors import empty_aligned
from longstride.kernels.weights import Weight

_BAND = 8  # row tiles that run side by side, and so share each tile of weights in the L2 cache


def linear(gpu: Gpu, x: Tensor, weight: Weight, live: Tensor, out: Tensor, add: bool) -> Tensor:
    if (parts := _launch(gpu, x, weight, live, out, add)) is not None:
        rows, high = len(x), gpu.block_size(1 if len(x) <= 16 else 4, interpreted=32)
        gpu.launch(
            _sum_parts, (triton.cdiv(rows, high), triton.cdiv(weight.out_features, 512), weight.num_experts),
            parts, rows, as_matrix(gpu, weight), live, (out, out.stride(0)), add,
            len(parts), weight.num_experts, high, 512, enable_fp_fusion=False,
        )  # fmt: skip
    return out


def linear_in_parts(gpu: Gpu, x: Tensor, weight: Weight, live: Tensor) -> Tensor:
    """float32 [parts, rows, at least the outputs], which the caller adds up in order. That spares a launch."""
    out = empty_aligned(len(x), weight.out_features, torch.float32, x.device)
    if weight.bias is not None or weight.output_scale != 1:
        return linear(gpu, x, weight, live, out, add=False)[None]
    parts = _launch(gpu, x, weight, live, out, add=False)
    return out[None] if parts is None else parts


def _launch(gpu: Gpu, x: Tensor, weight: Weight, live: Tensor, out: Tensor, add: bool) -> Tensor | None:
    """Writes the result, or else returns its parts."""
    rows, width = len(x), weight.out_features + -weight.out_features % STRIP
    tile, splits = tiles.choose(gpu, rows, weight, x.dtype), tiles.splits(weight)
    row_tiles, output_tiles = triton.cdiv(rows, tile.rows), triton.cdiv(weight.out_features, tile.outputs)
    spread = splits if tile.spread else 1  # programs that share one tile's runs of inputs
    parts = x.new_empty(spread, rows, weight.num_experts * width, dtype=torch.float32) if spread > 1 else None

    operand, matrix, result = as_operand(gpu, x, weight), as_matrix(gpu, weight), (out, out.stride(0))
    x_tiles = w_tiles = None
    if tile.bulk and gpu.capability >= 9 and weight.in_features % 16 == 0:
        x_tiles = TensorDescriptor.from_tensor(operand.data, [tile.rows, tile.inputs])
        if not in_units(weight.format):
            w_tiles = TensorDescriptor.from_tensor(matrix.data, [tile.outputs, tile.inputs])
    gpu.launch(
        _multiply, (min(row_tiles, _BAND), weight.num_experts * output_tiles, triton.cdiv(row_tiles, _BAND) * spread),
        operand, matrix, x_tiles, w_tiles, live, result, parts, rows,
        add, splits, weight.num_experts, weight.in_features % tile.inputs == 0, tile.rows, tile.outputs, tile.inputs,
        tile.ahead if x_tiles else 0,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
    )  # fmt: skip
    return parts


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, w, x_tiles, w_tiles, live, out, parts, rows,
    ADD: tl.constexpr, SPLITS: tl.constexpr, MATRICES: tl.constexpr, EVEN: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    SPREAD: tl.constexpr = 1 if parts is None else SPLITS
    first_row = (tl.program_id(2) // SPREAD * tl.num_programs(0) + tl.program_id(0)) * ROWS
    matrix = tl.program_id(1) // cdiv(w.outputs, OUTPUTS) if MATRICES > 1 else 0
    first_output = (tl.program_id(1) - matrix * cdiv(w.outputs, OUTPUTS)) * OUTPUTS
    width = cdiv(w.outputs, 16) * 16
    part = tl.program_id(2) % SPREAD
    run = w.inputs if SPLITS == 1 else w.inputs // (SPLITS * INPUTS) * INPUTS

    if AHEAD:  # two pieces of each row, which gives every thread one
        half, size = tl.arange(0, 2 * OUTPUTS), tl.minimum(run, AHEAD) // 16 * 8
        output = matrix * width + tl.minimum(first_output + half // 2, w.outputs - 1).to(tl.int64)
        prefetch_l2(w.data + output * w.inputs + part * run + half % 2 * size, size)
    pdl_wait()
    if not ADD and not w.GATED:  # what follows is no product, and can fetch its state meanwhile
        pdl_launch_dependents()
    count = tl.load(live)
    if ROWS > 16 and first_row >= count:  # a smaller tile starts without waiting for `count`
        return

    total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    for split in range(SPLITS // SPREAD):
        product = multiply(
            x, w, (x_tiles, w_tiles), (None, 1, first_row, rows), matrix, first_output, (part + split) * run, run,
            ROWS, OUTPUTS, INPUTS, EVEN, MATRICES,
        )  # fmt: skip
        total = product if SPLITS == SPREAD else total + product
    pdl_launch_dependents()  # any sooner, and the next product's programs crowd onto the few processors that have room

    if parts is None:
        finish(total, w, 0, (None, 1, first_row, count), first_output, (out[0] + matrix * w.outputs, out[1]), ADD)
    else:
        row, place = first_row + tl.arange(0, ROWS)[:, None], first_output + tl.arange(0, OUTPUTS)[None, :]
        line = (part * rows + row) * MATRICES + matrix
        tl.store(parts + line * width + place, tl.trans(total), (row < count) & (place < width))


@triton.jit(do_not_specialize=["rows"])
def _sum_parts(
    parts, rows, w, live, out,
    ADD: tl.constexpr, SPLITS: tl.constexpr, MATRICES: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    pdl_begin()
    matrix = tl.program_id(2) if MATRICES > 1 else 0
    first_row, first_output = tl.program_id(0) * ROWS, tl.program_id(1) * OUTPUTS
    row, place = first_row + tl.arange(0, ROWS)[:, None], first_output + tl.arange(0, OUTPUTS)[None, :]
    width, count = (w.outputs + 15) // 16 * 16, tl.load(live)
    total = tl.full((ROWS, OUTPUTS), 0, tl.float32)
    for part in tl.static_range(SPLITS):
        line = (part * rows + row) * MATRICES + matrix
        total += tl.load(parts + line * width + place, (row < rows) & (place < width))
    write(total, w, 0, (None, 1, first_row, count), first_output, (out[0] + matrix * w.outputs, out[1]), ADD)
