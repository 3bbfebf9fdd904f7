"""RMS normalisation of the residual stream, ahead of a product."""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, store_rounded, to_float32
from longstride.kernels.triton.tensors import ensure_aligned
from longstride.kernels.weights import RMSNorm


def rms_norm(gpu: Gpu, x: Tensor, norm: RMSNorm, out: Tensor) -> Tensor:
    x, (rows, width) = ensure_aligned(x), x.shape
    tile, block = gpu.block_size(1, interpreted=64), triton.next_power_of_2(width)
    gpu.launch(
        _normalize, (triton.cdiv(rows, tile),),
        x, x.stride(0), norm.weight, norm.eps, out, out.stride(0), rows, width, tile, block,
        num_warps=8 if block >= 2048 else 4,
    )  # fmt: skip
    return out


@device_function
def inverse_rms(x, size, eps):
    """What normalises each row of a tile whose columns past `size` are zero."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / size + eps)


@triton.jit(do_not_specialize=["rows"])
def _normalize(x, stride, weight, eps, out, out_stride, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < width)
    scale = tl.load(weight + column, column < width)  # no kernel writes it, and it is seldom in a cache
    pdl_begin()
    values = to_float32(tl.load(x + row * stride + column, mask, 0.0))
    store_rounded(out + row * out_stride + column, values * inverse_rms(values, width, eps) * scale, mask)
