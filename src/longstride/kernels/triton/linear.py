"""The matrix product, for every format and number of rows.

A program computes weights @ x^T: tensor cores take their left operand from registers, where it is dequantised, and
accept a right operand as narrow as 8. Every tile sums along the inputs in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from longstride.kernels.triton import tiles
from longstride.kernels.triton.dequantize import load_tile, tile_scale
from longstride.kernels.triton.launch import Card
from longstride.kernels.triton.packing import STRIP
from longstride.kernels.triton.primitives import (
    admit_next,
    await_previous,
    begin,
    device_function,
    dot,
    narrow,
    silu,
    store,
    widen,
)
from longstride.kernels.triton.tensors import aligned
from longstride.kernels.weights import Weight

_BAND = 8  # row tiles that run side by side, and so share each tile of weights in the L2 cache


def linear(card: Card, x: Tensor, weight: Weight, live: Tensor, out: Tensor, add: bool) -> None:
    x, rows = aligned(x), len(x)
    tile, splits = tiles.choose(card, rows, weight, x.dtype), tiles.splits(weight)
    strips = triton.cdiv(weight.outputs, STRIP)
    row_tiles, output_tiles = triton.cdiv(rows, tile.rows), triton.cdiv(weight.outputs, tile.outputs)
    spread = splits if tile.spread else 1  # programs that share one tile's runs of inputs
    parts = x.new_empty(spread, rows, strips * STRIP, dtype=torch.float32) if spread > 1 else None

    quantized = weight.scales is not None
    bulk = tile.bulk and card.capability >= 9 and weight.inputs % 16 == 0
    x_tiles = TensorDescriptor.from_tensor(x, [tile.rows, tile.inputs]) if bulk else None
    w_tiles = TensorDescriptor.from_tensor(weight.data, [tile.outputs, tile.inputs]) if bulk and not quantized else None
    scales = None if weight.scales is None else weight.scales.view(torch.int32)

    result = (out, out.stride(0), out.shape[1], weight.bias)
    card.launch(
        _multiply, (min(row_tiles, _BAND), output_tiles, triton.cdiv(row_tiles, _BAND) * spread),
        x, x_tiles, x.stride(0), weight.data, w_tiles, scales, strips, weight.inputs, live, result, parts, rows,
        weight.format.bits if quantized else 0, weight.gated, add, splits, weight.inputs % tile.inputs == 0,
        tile.rows, tile.outputs, tile.inputs, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if parts is not None:
        grid = (triton.cdiv(rows, 4), triton.cdiv(weight.outputs, 256))
        card.launch(_sum_parts, grid, parts, rows, strips, live, result, weight.gated, add, splits, 4, 256)


@triton.jit(do_not_specialize=["rows", "strips"])
def _multiply(
    x, x_tiles, x_stride, w, w_tiles, scales, strips, inputs, live, result, parts, rows,
    BITS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, SPLITS: tl.constexpr, EVEN: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = x.dtype.element_ty
    SPREAD: tl.constexpr = 1 if parts is None else SPLITS
    first_row = (tl.program_id(2) // SPREAD * tl.num_programs(0) + tl.program_id(0)) * ROWS
    first_output = tl.program_id(1) * OUTPUTS
    part = tl.program_id(2) % SPREAD
    run = inputs if SPLITS == 1 else inputs // (SPLITS * INPUTS) * INPUTS

    await_previous()
    count = tl.load(live)
    if ROWS > 16 and first_row >= count:  # a smaller tile is the only one, and starts without waiting for `count`
        return

    row = first_row + tl.arange(0, ROWS)
    column = tl.arange(0, INPUTS)
    x += row[:, None].to(tl.int64) * x_stride + column[None, :]
    if BITS:
        strip = tl.minimum(first_output // 16 + tl.arange(0, OUTPUTS // 16), strips - 1)
        group = tl.arange(0, INPUTS // 32)[None, :, None]
        unit = strip[:, None, None].to(tl.int64) * (inputs // 32) + group
    else:
        output = tl.minimum(first_output + tl.arange(0, OUTPUTS), strips * 16 - 1)
        w += output[:, None].to(tl.int64) * inputs + column[None, :]

    total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    for split in range(SPLITS // SPREAD):
        product = tl.full((OUTPUTS, ROWS), 0, tl.float32)
        for step in range((run + INPUTS - 1) // INPUTS):
            k = (part + split) * run + step * INPUTS
            inside = None if EVEN else column[None, :] < inputs - k
            if x_tiles is not None:
                values = x_tiles.load([first_row, k])
            else:
                values = tl.load(x + k, row[:, None] < rows if EVEN else (row[:, None] < rows) & inside, 0.0)
            if BITS:
                weights = load_tile(w, scales, unit + k // 32, None if EVEN else group * 32 < inputs - k, BITS, dtype)
            elif w_tiles is not None:
                weights = w_tiles.load([first_output, k])
            else:
                weights = tl.load(w + k, inside, None if EVEN else 0.0)
            if weights.dtype != dtype:
                weights = narrow(widen(weights), dtype)
            product = dot(weights, tl.trans(values), product)
        total = product if SPLITS == SPREAD else total + product
    admit_next()  # any sooner, and the next product's programs crowd onto the few processors that have room

    if BITS:
        total *= tile_scale(dtype)
    if parts is None:
        _finish(total, first_row, count, first_output, result, GATED, ADD)
    else:
        place = first_output + tl.arange(0, OUTPUTS)[None, :]
        mask = (row[:, None] < count) & (place < strips * 16)
        tl.store(parts + (part * rows + row[:, None]) * (strips * 16) + place, tl.trans(total), mask)


@triton.jit(do_not_specialize=["rows", "strips"])
def _sum_parts(
    parts, rows, strips, live, result,
    GATED: tl.constexpr, ADD: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    begin()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first_output = tl.program_id(1) * OUTPUTS
    place = first_output + tl.arange(0, OUTPUTS)[None, :]
    count = tl.load(live)
    total = tl.full((ROWS, OUTPUTS), 0, tl.float32)
    for part in tl.static_range(SPLITS):
        mask = (row[:, None] < rows) & (place < strips * 16)
        total += tl.load(parts + (part * rows + row[:, None]) * (strips * 16) + place, mask)
    _store(total, row, count, first_output, result, GATED, ADD)


@device_function
def _finish(total, first_row, count, first_output, result, GATED: tl.constexpr, ADD: tl.constexpr):
    """Stores an [outputs, rows] tile of sums, a large one in halves to spare registers."""
    HALF: tl.constexpr = total.shape[1] // 2
    if total.numel > 8192:
        first, second = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, HALF)), (0, 2, 1)))
        _finish(first, first_row, count, first_output, result, GATED, ADD)
        _finish(second, first_row + HALF, count, first_output, result, GATED, ADD)
    else:
        _store(tl.trans(total), first_row + tl.arange(0, 2 * HALF), count, first_output, result, GATED, ADD)


@device_function
def _store(total, row, count, first_output, result, GATED: tl.constexpr, ADD: tl.constexpr):
    """Takes a [rows, outputs] tile through the gate, the bias and the residual."""
    out, stride, width = result[0], result[1], result[2]
    if GATED:
        HALF: tl.constexpr = total.shape[1] // 2
        gate, up = tl.split(tl.permute(tl.reshape(total, (total.shape[0], HALF // 8, 2, 8)), (0, 1, 3, 2)))
        total = tl.reshape(silu(gate) * up, (total.shape[0], HALF))
        first_output //= 2
    column = first_output + tl.arange(0, total.shape[1])[None, :]
    if result[3] is not None:
        total += tl.load(result[3] + column, column < width)
    out += row[:, None].to(tl.int64) * stride + column
    mask = (row[:, None] < count) & (column < width)
    if ADD:
        total += tl.load(out, mask)
    store(out, total, mask)
