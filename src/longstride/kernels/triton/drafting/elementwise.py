"""The small operations that treat each row of a matrix alone, or with a few before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, sigmoid, store_rounded, to_float32
from longstride.kernels.triton.tensors import empty_aligned

_BLOCK = 1024
_TANH, _PRODUCT, _GATE, _BLEND = (
    tl.constexpr(int(ElementwiseOp[name])) for name in ("TANH", "PRODUCT", "GATE", "BLEND")
)


def pointwise(gpu: Gpu, formula: ElementwiseOp, inputs: tuple[Tensor, ...], live: Tensor, out: Tensor) -> None:
    a, b, c, *_ = *map(_rows, inputs), None, None
    gpu.launch(_pointwise, _grid(gpu, out), a, b, c, live, _rows(out), out.shape[1], int(formula), _BLOCK)


def dynamic_conv1d(gpu: Gpu, x: Tensor, base: Tensor, dynamic: Tensor, layout: Layout, out: Tensor, add: bool) -> None:
    taps, channels = base.shape
    gpu.launch(
        _convolve_rows, _grid(gpu, out),
        _rows(x), base, _rows(dynamic), layout.num_tokens, layout.token_row, layout.query_start_loc, _rows(out),
        channels, taps, dynamic.shape[1] // taps, add, _BLOCK,
    )  # fmt: skip


def scatter(gpu: Gpu, scores: Tensor, ids: Tensor, live: Tensor, width: int) -> Tensor:
    out = empty_aligned(len(scores), width, torch.float32, scores.device)
    gpu.launch(_rule_out, _grid(gpu, out), live, _rows(out), width, _BLOCK)
    gpu.launch(_scatter, _grid(gpu, scores), _rows(scores), _rows(ids), live, _rows(out), ids.shape[1], _BLOCK)
    return out


def _rows(x: Tensor) -> tuple[Tensor, int]:
    return x, x.stride(0)


def _grid(gpu: Gpu, x: Tensor) -> tuple[int, int]:
    """Rows are dealt out along the first axis, and the second covers the columns."""
    blocks = triton.cdiv(x.shape[1], _BLOCK)
    return (*gpu.persistent_grid(len(x), 16, second_axis=blocks), blocks)


@device_function
def _at(matrix, row):
    return matrix[0] + tl.cast(row, tl.int64) * matrix[1]


@device_function
def _tanh(x):
    return 2 * sigmoid(2 * x) - 1


@triton.jit
def _pointwise(a, b, c, live, out, width, FORMULA: tl.constexpr, BLOCK: tl.constexpr):
    pdl_begin()
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    for row in range(tl.program_id(0), tl.load(live), tl.num_programs(0)):
        x = to_float32(tl.load(_at(a, row) + column, inside))
        if FORMULA == _TANH:
            x = _tanh(x)
        elif FORMULA == _PRODUCT:
            x *= to_float32(tl.load(_at(b, row) + column, inside))
        elif FORMULA >= _GATE:
            result = sigmoid(x) * to_float32(tl.load(_at(b, row) + column, inside))
            if FORMULA == _BLEND:
                result += sigmoid(-x) * _tanh(to_float32(tl.load(_at(c, row) + column, inside)))
            x = result
        store_rounded(_at(out, row) + column, x, inside)


@triton.jit
def _convolve_rows(
    x, base, dynamic, live, token_row, query_start_loc, out,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, GROUPS: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pdl_begin()
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    for token in range(tl.program_id(0), tl.load(live), tl.num_programs(0)):
        before = token - tl.load(query_start_loc + tl.load(token_row + token))
        total = to_float32(tl.load(_at(out, token) + channel, inside)) if ADD else tl.full((BLOCK,), 0, tl.float32)
        for tap in tl.static_range(TAPS):
            varying = tl.load(_at(dynamic, token) + tap * GROUPS + channel // (CHANNELS // GROUPS), inside)
            weight = tl.load(base + tap * CHANNELS + channel, inside) + to_float32(varying)
            total += weight * to_float32(tl.load(_at(x, token - tap) + channel, inside & (tap <= before), 0.0))
        store_rounded(_at(out, token) + channel, total, inside)


@triton.jit
def _rule_out(live, out, width, BLOCK: tl.constexpr):
    pdl_begin()
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), tl.load(live), tl.num_programs(0)):
        tl.store(_at(out, row) + column, -float("inf"), column < width)


@triton.jit
def _scatter(scores, ids, live, out, count, BLOCK: tl.constexpr):
    pdl_begin()
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < count
    for row in range(tl.program_id(0), tl.load(live), tl.num_programs(0)):
        place = _at(out, row) + tl.load(_at(ids, row) + column, inside, 0)
        tl.store(place, tl.load(_at(scores, row) + column, inside), inside)
