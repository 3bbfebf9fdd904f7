"""RMSNorm (Zhang and Sennrich, 2019). A program holds a whole row, so each value is read once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, store_rounded, to_float32
from longstride.kernels.triton.tensors import empty_aligned, ensure_aligned
from longstride.kernels.weights import RMSNorm


def apply_input_norm(gpu: Gpu, x: Tensor, norm: RMSNorm | None, dtype: torch.dtype) -> Tensor:
    """Returns the input of a GEMM: `x` normalized and rounded to `dtype`, or `x` itself if there is no norm."""
    if norm is None:
        return x
    out = empty_aligned(len(x), x.shape[1], dtype, x.device)
    return rms_norm(gpu, x, norm, out)


def rms_norm(gpu: Gpu, x: Tensor, norm: RMSNorm, out: Tensor) -> Tensor:
    _launch(gpu, x, norm, out, accumulate=False, scale=None)
    return out


def add_rms_norm(gpu: Gpu, x: Tensor, norm: RMSNorm, residual: Tensor, scale: Tensor | None) -> None:
    _launch(gpu, x, norm, residual, accumulate=True, scale=scale)


def _launch(gpu: Gpu, x: Tensor, norm: RMSNorm, out: Tensor, *, accumulate: bool, scale: Tensor | None) -> None:
    x = ensure_aligned(x)
    M, N = x.shape
    block_m = gpu.block_size(1, interpreted=64)
    block_n = triton.next_power_of_2(N)
    gpu.launch(
        rms_norm_kernel,
        (triton.cdiv(M, block_m),),
        x_ptr=x,
        stride_xm=x.stride(0),
        weight_ptr=norm.weight,
        eps=norm.eps,
        scale_ptr=scale,
        out_ptr=out,
        stride_om=out.stride(0),
        M=M,
        N=N,
        ACCUMULATE=accumulate,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=8 if block_n >= 2048 else 4,
    )


@device_function
def inverse_rms(x, width, eps):
    """Returns 1 / sqrt(mean(x^2) + eps) for each row of a tile whose columns past `width` are zero."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps)


@triton.jit(do_not_specialize=["M"])
def rms_norm_kernel(
    x_ptr,
    stride_xm,
    weight_ptr,
    eps,
    scale_ptr,
    out_ptr,
    stride_om,
    M,
    N,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    mask = (offs_m < M) & (offs_n < N)

    # No kernel writes the weight, and it is seldom in a cache, so it is loaded before the wait.
    weight = tl.load(weight_ptr + offs_n, offs_n < N)
    pdl_begin()

    x = to_float32(tl.load(x_ptr + offs_m * stride_xm + offs_n, mask, 0.0))
    out_ptrs = out_ptr + offs_m * stride_om + offs_n
    if ACCUMULATE:
        residual = tl.load(out_ptrs, mask, 0.0)
    result = x * inverse_rms(x, N, eps) * weight
    if ACCUMULATE:
        result = residual + tl.where(mask, result, 0.0)  # the select keeps the sum from fusing with the product
    if scale_ptr is not None:
        result *= tl.load(scale_ptr)
    store_rounded(out_ptrs, result, mask)
