"""The inputs of Mamba-2's scan, and the arithmetic that its chunked and recurrent forms share."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.mamba2 import Mamba2Params
from longstride.kernels.triton.primitives import device_function, silu, softplus, to_float32
from longstride.kernels.triton.tensors import HeadsArg, heads_arg


class ScanArg(NamedTuple):
    """The inputs, the state and the output of `Mamba2Ops.mamba2_scan`, as one kernel argument."""

    x: HeadsArg
    b: HeadsArg
    c: HeadsArg
    z: HeadsArg
    dt_ptr: Tensor
    dt_stride: int
    decay_rate_ptr: Tensor
    dt_bias_ptr: Tensor
    skip_ptr: Tensor
    ssm_state_ptr: Tensor
    ssm_state_stride: int
    out_ptr: Tensor
    NUM_HEADS: tl.constexpr
    HEADS_PER_GROUP: tl.constexpr
    HEAD_DIM: tl.constexpr
    STATE_SIZE: tl.constexpr
    BLOCK_N: tl.constexpr  # the width of a tile that holds one b or c


def scan_arg(
    x: Tensor, b: Tensor, c: Tensor, z: Tensor, dt: Tensor, params: Mamba2Params, ssm_state: Tensor, out: Tensor
) -> ScanArg:
    _, num_heads, head_dim = x.shape
    _, num_groups, state_size = b.shape
    return ScanArg(
        x=heads_arg(x),
        b=heads_arg(b),
        c=heads_arg(c),
        z=heads_arg(z),
        dt_ptr=dt,
        dt_stride=dt.stride(0),
        decay_rate_ptr=params.decay_rate,
        dt_bias_ptr=params.dt_bias,
        skip_ptr=params.skip,
        ssm_state_ptr=ssm_state,
        ssm_state_stride=ssm_state.stride(0),
        out_ptr=out,
        NUM_HEADS=tl.constexpr(num_heads),
        HEADS_PER_GROUP=tl.constexpr(num_heads // num_groups),
        HEAD_DIM=tl.constexpr(head_dim),
        STATE_SIZE=tl.constexpr(state_size),
        BLOCK_N=tl.constexpr(triton.next_power_of_2(state_size)),
    )


@device_function
def divide(index, divisor):
    """Returns the quotient and the remainder. The interpreter has no `%` for a loop's index and a constant."""
    quotient = index // divisor
    return quotient, index - quotient * divisor


@device_function
def head_state_ptr(scan, slot, head):
    return scan.ssm_state_ptr + slot.to(tl.int64) * scan.ssm_state_stride + head * scan.STATE_SIZE * scan.HEAD_DIM


@device_function
def load_steps(scan, token, head, dt_bias, mask):
    """Returns softplus(dt + dt_bias), or 0 where it is masked off, so that such a token leaves the state alone."""
    dt = tl.load(scan.dt_ptr + token.to(tl.int64) * scan.dt_stride + head, mask, 0.0)
    return tl.where(mask, softplus(to_float32(dt) + dt_bias), 0)


@device_function
def store_gated_output(scan, result, x, z, skip, token, head, offs_p, mask):
    """Stores (result + skip * x) * silu(z) for a tile of [tokens, dimensions] of one head."""
    out = tl.fma(to_float32(x), skip, result) * silu(to_float32(z))
    tl.store(scan.out_ptr + (token.to(tl.int64) * scan.NUM_HEADS + head) * scan.HEAD_DIM + offs_p, out, mask)
