"""The weights of a GGUF file, as a loader asks for them."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.gguf.blocks import PACKINGS, Packing
from longstride.checkpoint.gguf.tensors import GgufTensors
from longstride.checkpoint.kinds import Kind, Rows, widen
from longstride.checkpoint.matrices import Matrices
from longstride.checkpoint.quantization import Quantization
from longstride.checkpoint.tensors import FLOATS, Shape, slices
from longstride.kernels.weights import GROUP, WeightFormat, dequantize
from longstride.parallel.state import ShardRange, Size


class GgufCheckpoint(Checkpoint):
    tensors: GgufTensors

    def __init__(self, tensors: GgufTensors) -> None:
        super().__init__(tensors, Quantization())

    def tensor(self, name: str, shape: Shape, dtypes: Collection[str] = FLOATS) -> Tensor:
        return self.tensors.restore(name, super().tensor(name, shape, dtypes))

    def formats(self) -> set[WeightFormat]:
        return {PACKINGS[entry.dtype].format for entry in self.tensors.stored.values() if entry.dtype in PACKINGS}

    def matrices(self, weights: list[str], outputs: Size, inputs: Size, experts: int = 0) -> list[Matrices]:
        outputs, inputs = ShardRange.of(outputs), ShardRange.of(inputs)
        runs = groupby(weights, lambda weight: self._type(weight, (outputs.total, inputs.total)))
        return [_GgufMatrices(self.tensors, list(run), outputs, inputs, PACKINGS.get(type)) for type, run in runs]

    def _type(self, weight: str, shape: Shape) -> str:
        if (entry := self.tensors.stored.get(weight)) is None:
            raise self.tensors.refuse(weight, "is missing")
        if shape not in (entry.shape, (1, *entry.shape)):
            raise self.tensors.refuse(weight, f"is {list(entry.shape)}, not {list(shape)}")
        self._used.add(weight)
        return entry.dtype


@dataclass
class _GgufMatrices:
    """Where a rank's share or the order of value heads cuts through blocks, each piece gets its block's scales."""

    tensors: GgufTensors
    names: list[str]
    outputs: ShardRange
    inputs: ShardRange
    packing: Packing | None
    orders: None = None
    count: int = field(init=False)
    kind: Kind | None = field(init=False)

    def __post_init__(self) -> None:
        [own], order = self.inputs.ranges, self.tensors.column_order(self.names[0])
        self._columns = None  # in the file, unless they are all of them in order
        self._unit = self.packing.weights if self.packing else len(own)  # how many of those stay together
        if order is not None or len(own) < self.inputs.total:
            self._columns = torch.arange(own.start, own.stop) if order is None else order[own.start : own.stop]
            cuts = torch.cat([torch.zeros(1).long(), (self._columns.diff() != 1).nonzero()[:, 0] + 1])
            self._unit = math.gcd(self._unit, len(own), *cuts.tolist(), *self._columns[cuts].tolist())
        self.count, self.kind = len(self.names), self.packing and Kind(self.packing.format, self._unit)

    def blocks(self, kind: Kind, device: torch.device, elements: int = 2**20) -> Iterator[Rows]:
        rows = torch.cat([torch.arange(run.start, run.stop, run.step) for run in self.outputs.ranges])
        together = max(1, elements // (len(rows) * self.inputs.total))
        for first in range(0, self.count, together):
            names = self.names[first : first + together]
            for start, stop in slices((len(rows), self.inputs.total), elements) if together == 1 else [(0, len(rows))]:
                parts = [self._read(name, rows[start:stop]) for name in names]
                yield self._convert((parts[0] if len(parts) == 1 else torch.cat(parts)).to(device), kind, names[0])

    def _read(self, name: str, rows: Tensor) -> Tensor:
        order = self.tensors.row_order(name)
        return (
            self.tensors.view(name).view(self.outputs.total, -1).index_select(0, rows if order is None else order[rows])
        )

    def _convert(self, stored: Tensor, kind: Kind, name: str) -> Rows:
        if self.packing is None:
            return Rows(self._pick(stored, 1))
        values, scales, factors = self.packing.rows(stored)
        assert scales is not None
        if not (scales != 255 if scales.dtype == torch.uint8 else scales.isfinite()).all():
            raise self.tensors.refuse(name, "holds a scale that is not finite")
        if not kind.format.quantized:
            return Rows(self._pick(dequantize(values, scales, factors), 1))
        factors = None if factors is None else self._pick(factors, GROUP)
        return widen(self._pick(values, 1), self._pick(scales, self.packing.weights), factors, kind)

    def _pick(self, part: Tensor, span: int) -> Tensor:
        """The wanted columns of a part that has one for each `span` inputs."""
        if self._columns is None:
            return part
        starts = self._columns[:: self._unit].to(part.device)
        if span > self._unit:
            return part.index_select(1, starts // span)
        units = part.unfold(1, self._unit // span, 1).movedim(-1, 2)
        return units[:, starts // span].flatten(1, 2)
