"""Activations as the kernels take them: aligned, with strides that are multiples of 16.

Triton compiles a kernel anew for each alignment of its arguments, and may then sum in another order.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.primitives import device_function


def new_rows(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(rows, width + -width % 16, dtype=dtype, device=device)[:, :width]


def aligned(x: Tensor) -> Tensor:
    """`x` itself if it came from one of our kernels, and otherwise perhaps a copy."""
    if x.data_ptr() % 16 == 0 and all(stride % 16 == 0 for stride in x.stride()[:-1]):
        return x
    return new_rows(x.shape[:-1].numel(), x.shape[-1], x.dtype, x.device).view(x.shape).copy_(x)


class Heads(NamedTuple):
    """A tensor of [tokens, heads, head size], as one argument."""

    data: Tensor
    token_stride: int
    head_stride: int


def by_head(x: Tensor) -> Heads:
    x = aligned(x)
    return Heads(x, x.stride(0), x.stride(1))


@device_function
def head_at(x, token, head):
    """The address of a head's first value."""
    return x.data + token.to(tl.int64) * x.token_stride + head * x.head_stride
