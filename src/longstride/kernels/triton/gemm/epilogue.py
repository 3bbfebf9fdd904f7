"""The fused epilogue of a GEMM tile: bias, activation, output scale and residual, in that order, then the store."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.gemm.tile_rows import row_offsets
from longstride.kernels.triton.primitives import device_function, sigmoid, silu, store_rounded
from longstride.kernels.weights import SWIGLU_OAI_ALPHA

_MAX_EPILOGUE_ELEMENTS = tl.constexpr(8192)  # a larger tile would take too many registers
_SWIGLU_OAI_ALPHA = tl.constexpr(SWIGLU_OAI_ALPHA)
_TWICE_SQRT_2_OVER_PI = tl.constexpr(1.5957691216057308)


class OutputArg(NamedTuple):
    """The output of a GEMM as kernels take it."""

    data: Tensor
    stride: int


@device_function
def store_accumulator(acc, w, expert, rows, n_start, out, ADD_RESIDUAL: tl.constexpr, skip_rows=0):
    """Runs the epilogue on the main loop's [BLOCK_N, BLOCK_M] accumulator. A large one goes through it in halves."""
    BLOCK_N: tl.constexpr = acc.shape[0]
    HALF_M: tl.constexpr = acc.shape[1] // 2
    if acc.numel > _MAX_EPILOGUE_ELEMENTS:
        halves = tl.reshape(acc, (BLOCK_N, 2, HALF_M))
        first, second = tl.split(tl.permute(halves, (0, 2, 1)))
        store_accumulator(first, w, expert, rows, n_start, out, ADD_RESIDUAL, skip_rows)
        store_accumulator(second, w, expert, rows, n_start, out, ADD_RESIDUAL, skip_rows + HALF_M)
    else:
        gemm_epilogue(tl.trans(acc), w, expert, rows, n_start, out, ADD_RESIDUAL, skip_rows)


@device_function
def gemm_epilogue(acc, w, expert, rows, n_start, out, ADD_RESIDUAL: tl.constexpr, skip_rows=0):
    """Finishes and stores [BLOCK_M, BLOCK_N] sums. A gated weight's output is half as wide as its sums."""
    BLOCK_M: tl.constexpr = acc.shape[0]
    BLOCK_OUT: tl.constexpr = acc.shape[1] // 2 if w.GATED else acc.shape[1]
    out_width = w.out_features // 2 if w.GATED else w.out_features
    out_start = n_start // 2 if w.GATED else n_start
    offs_out = out_start + tl.arange(0, BLOCK_OUT)[None, :]

    if w.GATED:
        gate, up = _split_gate_up(acc)
        if w.bias is not None:
            bias_ptr = w.bias + expert * w.out_features
            gate += tl.load(bias_ptr + offs_out, offs_out < out_width)
            up += tl.load(bias_ptr + out_width + offs_out, offs_out < out_width)
        acc = _activate_and_multiply(gate, up, w.swiglu_limit, w.ACTIVATION)
    else:
        if w.bias is not None:
            acc += tl.load(w.bias + expert * w.out_features + offs_out, offs_out < out_width)
        acc = _activate(acc, w.ACTIVATION)

    offs_m, mask_m = row_offsets(rows, skip_rows, BLOCK_M)
    out_ptrs = out.data + (offs_m[:, None].to(tl.int64) * out.stride + offs_out)
    mask = mask_m[:, None] & (offs_out < out_width)
    acc *= w.output_scale
    if ADD_RESIDUAL:
        acc += tl.load(out_ptrs, mask)
    store_rounded(out_ptrs, acc, mask)


@device_function
def _split_gate_up(acc):
    """Separates the sums of a gated weight, in which 8 gate columns alternate with their 8 up columns."""
    BLOCK_M: tl.constexpr = acc.shape[0]
    BLOCK_OUT: tl.constexpr = acc.shape[1] // 2
    panels = tl.reshape(acc, (BLOCK_M, BLOCK_OUT // 8, 2, 8))
    gate, up = tl.split(tl.permute(panels, (0, 1, 3, 2)))
    gate = tl.reshape(gate, (BLOCK_M, BLOCK_OUT))
    up = tl.reshape(up, (BLOCK_M, BLOCK_OUT))
    return gate, up


@device_function
def _activate_and_multiply(gate, up, limit, ACTIVATION: tl.constexpr):
    if limit is not None:
        gate = tl.minimum(gate, limit)
        up = tl.minimum(tl.maximum(up, -limit), limit)
    if ACTIVATION == "swiglu_oai":
        up += 1
    return _activate(gate, ACTIVATION) * up


@device_function
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = silu(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        x *= sigmoid(x * _TWICE_SQRT_2_OVER_PI * (1 + 0.044715 * x * x))
    elif ACTIVATION == "relu2":
        x *= tl.maximum(x, 0)
    elif ACTIVATION == "swiglu_oai":
        x *= sigmoid(x * _SWIGLU_OAI_ALPHA)
    return x
