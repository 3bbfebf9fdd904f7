"""What the reference's operations share."""

from collections.abc import Iterator

from torch import Tensor

from longstride.kernels.layout import Layout, Row
from longstride.kernels.weights import RMSNorm


def live_rows(layout: Layout) -> Iterator[tuple[Row, slice]]:
    """Each with its tokens' place in the step."""
    for fields, start in zip(
        layout.rows.T[: int(layout.num_rows)].tolist(), layout.query_start_loc.tolist(), strict=False
    ):
        row = Row(*fields)
        yield row, slice(start, start + row.length)


def normalize(x: Tensor, norm: RMSNorm) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight
