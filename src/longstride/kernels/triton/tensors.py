"""Allocates and addresses activations as the kernels take them: aligned, with strides that are multiples of 16.

Triton compiles a kernel anew for each alignment of its arguments, and the variants may sum in different orders. With
one alignment there is one variant.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.primitives import device_function

_ALIGNMENT = 16  # what Triton specializes on: bytes for a pointer, and elements for a stride


def empty_aligned(num_rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocates a matrix whose rows are padded to the alignment."""
    padding = -width % _ALIGNMENT
    return torch.empty(num_rows, width + padding, dtype=dtype, device=device)[:, :width]


def ensure_aligned(x: Tensor) -> Tensor:
    """Returns `x` if it is aligned, as the output of every kernel is, and otherwise an aligned copy."""
    has_aligned_strides = all(stride % _ALIGNMENT == 0 for stride in x.stride()[:-1])
    if has_aligned_strides and x.data_ptr() % _ALIGNMENT == 0:
        return x

    num_rows = x.shape[:-1].numel()
    copy = empty_aligned(num_rows, x.shape[-1], x.dtype, x.device)
    return copy.view(x.shape).copy_(x)


class HeadsArg(NamedTuple):
    """A tensor of [tokens, heads, head_dim] as one kernel argument."""

    data: Tensor
    token_stride: int
    head_stride: int


def heads_arg(x: Tensor) -> HeadsArg:
    x = ensure_aligned(x)
    return HeadsArg(x, x.stride(0), x.stride(1))


@device_function
def head_ptr(x, token, head):
    """Returns the address of a head's first value in a `HeadsArg`."""
    return x.data + token.to(tl.int64) * x.token_stride + head * x.head_stride


@device_function
def tile_offsets(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Returns the int64 [BLOCK_M, 1] rows and the [1, BLOCK_N] columns of this program's tile in a 2D grid."""
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    return offs_m, offs_n
