"""What the reference ops share."""

from collections.abc import Iterator

import torch
from torch import Tensor

from longstride.kernels.layout import Layout, Row
from longstride.kernels.weights import RMSNorm


def iterate_rows(layout: Layout) -> Iterator[tuple[Row, slice]]:
    """Yields each row that is not padding, with the slice of the step's tokens that it owns."""
    for index in range(int(layout.num_rows)):
        row = Row(*layout.rows[:, index].tolist())
        start = int(layout.query_start_loc[index])
        yield row, slice(start, start + row.length)


def rms_norm(x: Tensor, norm: RMSNorm) -> Tensor:
    return unweighted_rms_norm(x, norm.eps) * norm.weight


def unweighted_rms_norm(x: Tensor, eps: float) -> Tensor:
    mean_square = x.square().mean(-1, keepdim=True)
    return x / (mean_square + eps).sqrt()


def zero_padding(indices: Tensor, num_rows: Tensor) -> Tensor:
    """Returns `indices` with the padding rows set to 0, since those may hold anything."""
    result = torch.zeros_like(indices)
    result[: int(num_rows)] = indices[: int(num_rows)]
    return result
