"""Some rows of a stored matrix, wherever they lie."""

from collections.abc import Iterator

import torch
from torch import Tensor

from longstride.checkpoint.kinds import Kind, Rows
from longstride.checkpoint.matrices import Matrices
from longstride.parallel.state import ShardRange


class PickedRows:
    """`Matrices` whose row i is row `ids[i]` of `whole`. The ids rise, and `outputs` is a rank's share of them."""

    def __init__(self, whole: Matrices, ids: Tensor, outputs: ShardRange) -> None:
        self._whole, self._ids, self.outputs = whole, ids, outputs
        self.names, self.count, self.inputs, self.kind = whole.names, whole.count, whole.inputs, whole.kind

    @property
    def orders(self) -> Tensor | None:
        return self._whole.orders

    def blocks(self, kind: Kind, device: torch.device, elements: int = 2**20) -> Iterator[Rows]:
        for run in self.outputs.ranges:
            ids, start = self._ids[run.start : run.stop], 0
            for block in self._whole.blocks(kind, device, elements):
                inside = ids[(ids >= start) & (ids < start + len(block.values))] - start
                start += len(block.values)
                if len(inside):
                    yield Rows._make(x if x is None else x[inside.to(device)] for x in block)
