"""The drafters' small ops, which compute each token's vector from that token alone, or from a few before it.

All share one grid: persistent programs take tokens along its first axis, and its second axis covers the columns.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, sigmoid, store_rounded, to_float32
from longstride.kernels.triton.tensors import empty_aligned

_BLOCK_D = 1024
_MAX_INPUTS = 3

_TANH = tl.constexpr(int(ElementwiseOp.TANH))
_PRODUCT = tl.constexpr(int(ElementwiseOp.PRODUCT))
_GATE = tl.constexpr(int(ElementwiseOp.GATE))
_BLEND = tl.constexpr(int(ElementwiseOp.BLEND))
_SWIGLU = tl.constexpr(int(ElementwiseOp.SWIGLU))


class _MatrixArg(NamedTuple):
    """A matrix of [tokens, columns], as one kernel argument."""

    data: Tensor
    token_stride: int


def _matrix_arg(x: Tensor) -> _MatrixArg:
    return _MatrixArg(x, x.stride(0))


@device_function
def _token_ptr(matrix, token):
    return matrix.data + tl.cast(token, tl.int64) * matrix.token_stride


def _grid(gpu: Gpu, x: Tensor) -> tuple[int, int]:
    """Returns the grid that covers a matrix."""
    max_tokens, width = x.shape
    num_blocks = triton.cdiv(width, _BLOCK_D)
    (num_programs,) = gpu.persistent_grid(max_tokens, programs_per_sm=16, second_axis=num_blocks)
    return num_programs, num_blocks


def elementwise(gpu: Gpu, op: ElementwiseOp, inputs: tuple[Tensor, ...], num_tokens: Tensor, out: Tensor) -> None:
    operands: list[_MatrixArg | None] = [None] * _MAX_INPUTS
    for index, x in enumerate(inputs):
        operands[index] = _matrix_arg(x)

    gpu.launch(
        elementwise_kernel,
        _grid(gpu, out),
        *operands,
        num_tokens,
        _matrix_arg(out),
        out.shape[1],
        OP=int(op),
        BLOCK_D=_BLOCK_D,
    )


@triton.jit
def elementwise_kernel(a, b, c, num_tokens_ptr, out, width, OP: tl.constexpr, BLOCK_D: tl.constexpr):
    """Computes an `ElementwiseOp` in float32. The operands that it does not read may be None."""
    pdl_begin()
    offs_d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    mask = offs_d < width

    for token in range(tl.program_id(0), tl.load(num_tokens_ptr), tl.num_programs(0)):
        x = _load_float32(a, token, offs_d, mask)
        if OP == _TANH:
            result = _tanh(x)
        elif OP == _PRODUCT:
            result = x * _load_float32(b, token, offs_d, mask)
        elif OP == _GATE:
            result = sigmoid(x) * _load_float32(b, token, offs_d, mask)
        elif OP == _SWIGLU:
            result = x * sigmoid(x) * _load_float32(b, token, offs_d, mask)
        elif OP == _BLEND:
            result = sigmoid(x) * _load_float32(b, token, offs_d, mask)
            result += sigmoid(-x) * _tanh(_load_float32(c, token, offs_d, mask))
        else:
            result = x
        store_rounded(_token_ptr(out, token) + offs_d, result, mask)


@device_function
def _load_float32(matrix, token, offs_d, mask):
    return to_float32(tl.load(_token_ptr(matrix, token) + offs_d, mask))


@device_function
def _tanh(x):
    return 2 * sigmoid(2 * x) - 1


def dynamic_conv1d(
    gpu: Gpu, x: Tensor, base_weight: Tensor, dynamic_weight: Tensor, layout: Layout, out: Tensor, accumulate: bool
) -> None:
    conv_width, num_channels = base_weight.shape
    gpu.launch(
        dynamic_conv1d_kernel,
        _grid(gpu, out),
        _matrix_arg(x),
        base_weight,
        _matrix_arg(dynamic_weight),
        layout.num_tokens,
        layout.token_row,
        layout.query_start_loc,
        _matrix_arg(out),
        NUM_CHANNELS=num_channels,
        CONV_WIDTH=conv_width,
        NUM_GROUPS=dynamic_weight.shape[1] // conv_width,
        ACCUMULATE=accumulate,
        BLOCK_D=_BLOCK_D,
    )


@triton.jit
def dynamic_conv1d_kernel(
    x,
    base_weight_ptr,
    dynamic_weight,
    num_tokens_ptr,
    token_row_ptr,
    query_start_loc_ptr,
    out,
    NUM_CHANNELS: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Computes a causal convolution that stays inside each row, with weights that vary by token."""
    GROUP_SIZE: tl.constexpr = NUM_CHANNELS // NUM_GROUPS
    pdl_begin()
    offs_d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    mask = offs_d < NUM_CHANNELS

    for token in range(tl.program_id(0), tl.load(num_tokens_ptr), tl.num_programs(0)):
        row = tl.load(token_row_ptr + token)
        offset_in_row = token - tl.load(query_start_loc_ptr + row)
        acc = _load_float32(out, token, offs_d, mask) if ACCUMULATE else tl.full((BLOCK_D,), 0, tl.float32)

        for distance in tl.static_range(CONV_WIDTH):
            dynamic = tl.load(_token_ptr(dynamic_weight, token) + distance * NUM_GROUPS + offs_d // GROUP_SIZE, mask)
            base = tl.load(base_weight_ptr + distance * NUM_CHANNELS + offs_d, mask)
            weight = base + to_float32(dynamic)
            earlier = tl.load(_token_ptr(x, token - distance) + offs_d, mask & (distance <= offset_in_row), 0.0)
            acc += weight * to_float32(earlier)
        store_rounded(_token_ptr(out, token) + offs_d, acc, mask)


def scatter_logits(gpu: Gpu, scores: Tensor, token_ids: Tensor, num_rows: Tensor, vocab_size: int) -> Tensor:
    """Returns logits that hold `scores` at `token_ids`, and -inf elsewhere."""
    logits = empty_aligned(len(scores), vocab_size, torch.float32, scores.device)
    gpu.launch(
        fill_neg_inf_kernel,
        _grid(gpu, logits),
        num_rows,
        _matrix_arg(logits),
        vocab_size,
        BLOCK_D=_BLOCK_D,
    )
    gpu.launch(
        scatter_logits_kernel,
        _grid(gpu, scores),
        _matrix_arg(scores),
        _matrix_arg(token_ids),
        num_rows,
        _matrix_arg(logits),
        token_ids.shape[1],
        BLOCK_D=_BLOCK_D,
    )
    return logits


@triton.jit
def fill_neg_inf_kernel(num_tokens_ptr, logits, vocab_size, BLOCK_D: tl.constexpr):
    """Sets every logit to -inf."""
    pdl_begin()
    offs_d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    for token in range(tl.program_id(0), tl.load(num_tokens_ptr), tl.num_programs(0)):
        tl.store(_token_ptr(logits, token) + offs_d, -float("inf"), offs_d < vocab_size)


@triton.jit
def scatter_logits_kernel(scores, token_ids, num_tokens_ptr, logits, num_ids, BLOCK_D: tl.constexpr):
    """Copies each score to the logit of its token id."""
    pdl_begin()
    offs_d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    mask = offs_d < num_ids
    for token in range(tl.program_id(0), tl.load(num_tokens_ptr), tl.num_programs(0)):
        logits_ptr = _token_ptr(logits, token)
        ids = tl.load(_token_ptr(token_ids, token) + offs_d, mask, 0)
        tl.store(logits_ptr + ids, tl.load(_token_ptr(scores, token) + offs_d, mask), mask)
