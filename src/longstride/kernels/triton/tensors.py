"""Activations as the kernels take them: aligned, with strides that are multiples of 16.

Triton compiles a kernel anew for each alignment of its arguments, and may then sum in another order.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.primitives import device_function


def empty_aligned(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(rows, width + -width % 16, dtype=dtype, device=device)[:, :width]


def ensure_aligned(x: Tensor) -> Tensor:
    """`x` itself if it came from one of our kernels, and otherwise perhaps a copy."""
    if x.data_ptr() % 16 == 0 and all(stride % 16 == 0 for stride in x.stride()[:-1]):
        return x
    return empty_aligned(x.shape[:-1].numel(), x.shape[-1], x.dtype, x.device).view(x.shape).copy_(x)


class HeadsArg(NamedTuple):
    """A tensor of [tokens, heads, head size], as one argument."""

    data: Tensor
    token_stride: int
    head_stride: int


def heads_arg(x: Tensor) -> HeadsArg:
    x = ensure_aligned(x)
    return HeadsArg(x, x.stride(0), x.stride(1))


@device_function
def head_ptr(x, token, head):
    """The address of a head's first value."""
    return x.data + token.to(tl.int64) * x.token_stride + head * x.head_stride
