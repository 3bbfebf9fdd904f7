"""Converts FP8 (e4m3) numbers. A GPU without FP8 instructions sees them as bytes, and converts them bit by bit."""

import torch
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, round_to
from longstride.kernels.weights import FP8_MAX

E4M3_MAX = tl.constexpr(FP8_MAX)
_E4M3_MIN_NORMAL = tl.constexpr(2.0**-6)


def view_as_fp8(gpu: Gpu, x: Tensor) -> Tensor:
    """Views FP8 data as the type in which this GPU's kernels take it."""
    return x.view(torch.float8_e4m3fn if gpu.has_fp8 else torch.uint8)


@device_function
def from_fp8(x, dtype: tl.constexpr):
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        magnitude = (bits & 0x7F) << 7
        sign = (bits & 0x80) << 8
        half = (magnitude | sign).to(tl.float16, bitcast=True) * 256  # float16's exponent bias is larger by 8
        result = half if dtype == tl.float16 else round_to(half.to(tl.float32), dtype)
    else:
        result = x.to(dtype)
    return result


@device_function
def store_fp8(ptr, x, scale, mask):
    """Stores the e4m3 numbers that are nearest to the float32 `x / scale`, clamped to the format's range."""
    x = tl.div_rn(x, scale)
    if ptr.dtype.element_ty == tl.uint8:
        tl.store(ptr, _encode_e4m3(x), mask)
    else:
        tl.store(ptr, x.to(tl.float8e4nv), mask)  # the instruction clamps


@device_function
def _encode_e4m3(x):
    magnitude = tl.minimum(tl.abs(x), E4M3_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)

    # Drop 20 bits of the mantissa, with ties to even, and lower the exponent's bias from 127 to 7.
    last_kept_bit = (bits >> 20) & 1
    normal = ((bits + 0x7FFFF + last_kept_bit) >> 20) - ((127 - 7) << 3)

    # The last place of this sum is 2^-9, the distance between subnormals, so the addition does the rounding.
    subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 0xF

    code = tl.where(magnitude < _E4M3_MIN_NORMAL, subnormal, normal)
    sign = tl.where(x < 0, 0x80, 0)
    return (code | sign).to(tl.uint8)
