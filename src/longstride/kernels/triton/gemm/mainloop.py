"""One tile of a matrix product in any format: the device functions that dense layers and experts share.

A tile is weights @ x^T: tensor cores take their left operand from registers, where it is dequantised, and accept a
right operand as narrow as 8. Every tile sums along the inputs in the same order. Kernels that use these are compiled
without fused multiply-adds, as the compiler would fuse differently in different tiles.

`rows` is (list, step, first, count): a tile's rows are the numbers from `first` on that are below `count`, or with a
list its entries at `step` times those, where -1 is no row.
"""

import triton.language as tl

from longstride.kernels.triton.fp8 import from_fp8
from longstride.kernels.triton.gemm.dequantize import load_tile, tile_scale
from longstride.kernels.triton.primitives import (
    cdiv,
    device_function,
    dot,
    round_to,
    silu,
    store_rounded,
    to_float32,
    wgmma_wait,
)


@device_function
def multiply(
    x, w, bulk, rows, expert, first_output, start, run,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, EVEN: tl.constexpr, MATRICES: tl.constexpr = 1,
):  # fmt: skip
    """The [OUTPUTS, ROWS] sums over `run` inputs from `start` on, which if EVEN is a multiple of INPUTS.

    `bulk` holds descriptors of x and of w, or None for each. With FP8 activations in groups, INPUTS is the group.
    A row of x holds the inputs of MATRICES experts side by side.
    """
    dtype: tl.constexpr = x.data.dtype.element_ty
    W8A8: tl.constexpr = x.scales is not None
    row, present = _rows(rows, 0, ROWS)
    row = (row // x.REPEAT).to(tl.int64)
    column = tl.arange(0, INPUTS)[None, :]
    shift = expert * w.inputs if MATRICES > 1 else 0
    x_data = x.data + (row[:, None] * x.stride + column + shift)
    if w.BITS:
        strip = _strips(w, expert, first_output // 16 + tl.arange(0, OUTPUTS // 16))[:, None, None]
    else:
        output = first_output + tl.arange(0, OUTPUTS)
        strip = _strips(w, expert, output // 16)
        w_data = w.data + ((strip * 16 + output % 16)[:, None] * w.inputs + column)
    if W8A8:
        groups = w.inputs // w.GROUP if w.GROUP else 1
        w_scales = w.scales + (strip * groups * 16 + output % 16)
        if MATRICES > 1:
            row = row * MATRICES + expert

    total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    STAGES: tl.constexpr = 4 if W8A8 else None  # only a loop that names its stages also loads scales ahead
    for step in tl.range((run + INPUTS - 1) // INPUTS, num_stages=STAGES):
        k = start + step * INPUTS
        inside = None if EVEN else column < w.inputs - k
        if bulk[0] is not None:
            values = bulk[0].load([rows[2], shift + k])
        else:
            values = tl.load(x_data + k, present[:, None] if EVEN else present[:, None] & inside, 0.0)
        if w.BITS:
            weights = load_tile(w, strip, k, INPUTS, EVEN, dtype)
        elif bulk[1] is not None:
            weights = bulk[1].load([expert * cdiv(w.outputs, 16) * 16 + first_output, k])
        else:
            weights = tl.load(w_data + k, inside, None if EVEN else 0.0)
        if dtype == tl.uint8:
            weights, values = from_fp8(weights, tl.float16), from_fp8(values, tl.float16)
        elif weights.dtype != dtype:
            weights = round_to(to_float32(weights), dtype)
        if W8A8 and w.GROUP:
            scale = _fp8_scale(x, w_scales, row * groups, present, k // INPUTS)
            total = tl.fma(dot(weights, tl.trans(values)), scale, total)
        else:
            total = dot(weights, tl.trans(values), total)
            if w.data.dtype.element_ty != dtype:
                total = wgmma_wait(total)
    if w.BITS:
        total *= tile_scale(dtype)
    elif W8A8 and not w.GROUP:
        total *= _fp8_scale(x, w_scales, row, present, 0)
    return total


@device_function
def finish(total, w, expert, rows, first_output, out, ADD: tl.constexpr, skipped=0):
    """Stores an [outputs, rows] tile of sums, a large one in halves to spare registers."""
    HALF: tl.constexpr = total.shape[1] // 2
    if total.numel > 8192:
        first, second = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, HALF)), (0, 2, 1)))
        finish(first, w, expert, rows, first_output, out, ADD, skipped)
        finish(second, w, expert, rows, first_output, out, ADD, skipped + HALF)
    else:
        write(tl.trans(total), w, expert, rows, first_output, out, ADD, skipped)


@device_function
def write(total, w, expert, rows, first_output, out, ADD: tl.constexpr, skipped=0):
    """Takes a [rows, outputs] tile through the bias, the gate, the gain and the residual. `out` is (data, stride)."""
    WIDTH: tl.constexpr = total.shape[1] // 2 if w.GATED else total.shape[1]
    width = w.outputs // 2 if w.GATED else w.outputs
    column = (first_output // 2 if w.GATED else first_output) + tl.arange(0, WIDTH)[None, :]
    if w.GATED:
        gate, up = tl.split(tl.permute(tl.reshape(total, (total.shape[0], WIDTH // 8, 2, 8)), (0, 1, 3, 2)))
        total, up = tl.reshape(gate, (total.shape[0], WIDTH)), tl.reshape(up, (total.shape[0], WIDTH))
    if w.bias is not None:
        total += tl.load(w.bias + expert * w.outputs + column, column < width)
        if w.GATED:
            up += tl.load(w.bias + expert * w.outputs + width + column, column < width)
    if w.GATED:
        if w.limit is not None:
            total, up = tl.minimum(total, w.limit), tl.minimum(tl.maximum(up, -w.limit), w.limit)
        total = silu(total) * up
    row, present = _rows(rows, skipped, total.shape[0])
    place, mask = out[0] + (row[:, None].to(tl.int64) * out[1] + column), present[:, None] & (column < width)
    total *= w.gain
    if ADD:
        total += tl.load(place, mask)
    store_rounded(place, total, mask)


@device_function
def _rows(rows, skipped, ROWS: tl.constexpr):
    row = rows[2] + skipped + tl.arange(0, ROWS)
    present = row < rows[3]
    if rows[0] is not None:
        row = tl.load(rows[0] + row * rows[1], present, -1)
        present = row >= 0
    return row, present


@device_function
def _strips(w, expert, strip):
    """Where an expert's strips are stored. Those past its end repeat the last."""
    strips = (w.outputs + 15) // 16
    return (expert * strips + tl.minimum(strip, strips - 1)).to(tl.int64)


@device_function
def _fp8_scale(x, w_scales, first, present, group):
    return tl.load(w_scales + group * 16)[:, None] * tl.load(x.scales + first + group, present, 0.0)[None, :]
