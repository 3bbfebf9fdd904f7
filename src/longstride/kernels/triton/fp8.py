"""e4m3 numbers. Cards without FP8 instructions see them as bytes, and convert them with integer instructions."""

import torch
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, round_to
from longstride.kernels.weights import FP8_MAX

E4M3_MAX = tl.constexpr(FP8_MAX)


def view_as_fp8(gpu: Gpu, x: Tensor) -> Tensor:
    return x.view(torch.float8_e4m3fn if gpu.has_fp8 else torch.uint8)


@device_function
def from_fp8(x, dtype: tl.constexpr):
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True) * 256
        result = half if dtype == tl.float16 else round_to(half.to(tl.float32), dtype)
    else:
        result = x.to(dtype)
    return result


@device_function
def store_fp8(pointer, x, scale, mask):
    """Stores the nearest e4m3 number to float32 values over their scale."""
    x = tl.div_rn(x, scale)
    if pointer.dtype.element_ty == tl.uint8:
        size = tl.minimum(tl.abs(x), E4M3_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # the sum's last place is 2^-9
        tl.store(pointer, (tl.where(size < 2.0**-6, subnormal, normal) | tl.where(x < 0, 0x80, 0)).to(tl.uint8), mask)
    else:
        tl.store(pointer, x.to(tl.float8e4nv), mask)  # the instruction clamps
