"""Says which rows of the activations and of the output a GEMM tile covers."""

from typing import Any, NamedTuple

import triton.language as tl

from longstride.kernels.triton.primitives import device_function


class TileRows(NamedTuple):
    """The rows of one tile. A kernel builds this, so its fields are Triton values.

    A dense GEMM's tile covers the rows from `start` on that lie below `end`. In a grouped GEMM those numbers are
    positions in a list of rows, `indices`, in which -1 stands for no row.
    """

    start: Any
    end: Any
    indices: Any = None
    indices_stride: Any = 1


@device_function
def row_offsets(rows, skip, BLOCK_M: tl.constexpr):
    """Returns BLOCK_M of a tile's rows, after its first `skip`, and the mask of those that exist."""
    offs_m = rows.start + skip + tl.arange(0, BLOCK_M)
    mask_m = offs_m < rows.end
    if rows.indices is not None:
        offs_m = tl.load(rows.indices + offs_m * rows.indices_stride, mask_m, -1)
        mask_m = offs_m >= 0
    return offs_m, mask_m
