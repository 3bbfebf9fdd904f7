"""Sums the ranks' partial results in rank order, adds the residual, and computes the next layer's RMSNorm.

A token may meet this kernel in one step and `peer_all_reduce_kernel` in another, so both end in `store_sum`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.all_reduce import SumOutput
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, round_to, store_rounded, to_float32

_BLOCK_D_WITHOUT_NORM = 1024
_ELEMENTS_PER_WARP = 256
_MAX_WARPS = 16


class SumArg(NamedTuple):
    """A `SumOutput` as one kernel argument. Without a norm, its tensors are None."""

    data: Tensor
    stride: int
    norm_weight: Tensor | None
    eps: float
    normalized: Tensor | None
    normalized_stride: int


def sum_arg(out: SumOutput) -> SumArg:
    if out.next_norm is None:
        return SumArg(out.tensor, out.tensor.stride(0), None, 0.0, None, 0)
    norm, normalized = out.next_norm
    return SumArg(out.tensor, out.tensor.stride(0), norm.weight, norm.eps, normalized, normalized.stride(0))


def sum_launch_options(out: SumOutput, block_d: int) -> dict[str, object]:
    """Returns what every kernel that calls `store_sum` is launched with."""
    return {
        "WIDTH": out.tensor.shape[1],
        "ACCUMULATE": out.is_residual,
        "BLOCK_D": block_d,
        "num_warps": min(_MAX_WARPS, max(1, block_d // _ELEMENTS_PER_WARP)),
        "enable_fp_fusion": False,
    }


def sum_ranks(gpu: Gpu, partials: Tensor, num_tokens: Tensor, out: SumOutput) -> None:
    """`partials` is a view with any strides."""
    max_tokens, num_ranks, width = partials.shape
    block_t = gpu.block_size(1, interpreted=128)
    block_d = triton.next_power_of_2(width)
    if out.next_norm is None:
        block_d = min(block_d, _BLOCK_D_WITHOUT_NORM)
    gpu.launch(
        sum_ranks_kernel,
        (triton.cdiv(max_tokens, block_t), triton.cdiv(width, block_d)),
        partials_ptr=partials,
        partials_token_stride=partials.stride(0),
        partials_rank_stride=partials.stride(1),
        num_tokens_ptr=num_tokens,
        out=sum_arg(out),
        NUM_RANKS=num_ranks,
        BLOCK_T=block_t,
        **sum_launch_options(out, block_d),
    )


@device_function
def add_ranks(ptrs, rank_stride, mask, NUM_RANKS: tl.constexpr):
    """Sums in float32, and rounds to the parts' type. It bypasses the L1 cache, which peers' writes do not reach."""
    acc = to_float32(tl.load(ptrs, mask, 0.0, cache_modifier=".cg"))
    for _ in tl.static_range(1, NUM_RANKS):
        ptrs += rank_stride
        acc += to_float32(tl.load(ptrs, mask, 0.0, cache_modifier=".cg"))
    return round_to(acc, ptrs.dtype.element_ty)


@device_function
def load_norm_weight(out, offs_d, WIDTH: tl.constexpr):
    """No kernel writes it, and it is seldom in a cache, so it may be loaded before `pdl_wait`."""
    return 0.0 if out.norm_weight is None else tl.load(out.norm_weight + offs_d, offs_d < WIDTH, 0.0)


@device_function
def load_residual(out, token, offs_d, mask, ACCUMULATE: tl.constexpr):
    return tl.load(out.data + token * out.stride + offs_d, mask, 0.0) if ACCUMULATE else 0.0


@device_function
def store_sum(out, total, residual, norm_weight, token, offs_d, mask, WIDTH: tl.constexpr, ACCUMULATE: tl.constexpr):
    """Writes a tile of a `SumArg`. With a norm the tile holds whole rows, and zeros past their ends."""
    x = to_float32(total)
    if ACCUMULATE:
        x = residual + x
    store_rounded(out.data + token * out.stride + offs_d, x, mask)

    if out.normalized is not None:
        inverse_rms = tl.rsqrt(_sum_pairwise(x * x) / WIDTH + out.eps)
        store_rounded(out.normalized + token * out.normalized_stride + offs_d, x * inverse_rms * norm_weight, mask)


@triton.constexpr_function
def _log2(size):
    return size.bit_length() - 1


@device_function
def _sum_pairwise(x):
    """Sums each row by adding neighbours. The order of `tl.sum` depends on the layout, and so on the kernel."""
    NUM_LEVELS: tl.constexpr = _log2(x.shape[1])
    for _ in tl.static_range(NUM_LEVELS):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@triton.jit
def sum_ranks_kernel(
    partials_ptr,
    partials_token_stride,
    partials_rank_stride,
    num_tokens_ptr,
    out,
    NUM_RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    offs_d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    norm_weight = load_norm_weight(out, offs_d, WIDTH)
    pdl_begin()

    mask = (token < tl.load(num_tokens_ptr)) & (offs_d < WIDTH)
    residual = load_residual(out, token, offs_d, mask, ACCUMULATE)
    total = add_ranks(partials_ptr + token * partials_token_stride + offs_d, partials_rank_stride, mask, NUM_RANKS)
    store_sum(out, total, residual, norm_weight, token, offs_d, mask, WIDTH, ACCUMULATE)
