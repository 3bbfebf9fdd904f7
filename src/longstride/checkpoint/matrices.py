"""Stored matrices, turned into the rows that a back end packs."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Protocol

import torch
from torch import Tensor

from longstride.checkpoint.kinds import Kind, Rows, stored_kind, widen
from longstride.checkpoint.schemes import PLAIN, Plane, Scheme
from longstride.checkpoint.tensors import Tensors, slices
from longstride.kernels.weights import WeightFormat, dequantize
from longstride.parallel.state import ShardRange

log = logging.getLogger("longstride")

DAMAGED = "download the model again, or use another checkpoint of it"


class Matrices(Protocol):
    """`count` consecutive matrices of one shape that are stored alike, or one rank's share of them."""

    names: list[str]
    count: int
    outputs: ShardRange
    inputs: ShardRange  # one run
    kind: Kind | None  # None for floats

    @property
    def orders(self) -> Tensor | None:
        """[count, inputs], as in `Weight.input_permutation`."""

    def blocks(self, kind: Kind, device: torch.device, elements: int = 2**20) -> Iterator[Rows]:
        """All their rows, about `elements` at a time: packed as `kind` with their columns in `orders`, or floats."""


@dataclass
class StoredMatrices:
    tensors: Tensors
    names: list[str]
    count: int  # more than the names if a tensor holds all experts
    outputs: ShardRange
    inputs: ShardRange
    scheme: Scheme | None
    kind: Kind | None = field(init=False)
    _vanished: bool = False

    def __post_init__(self) -> None:
        self.kind = stored_kind(self.scheme, self.inputs)
        self._columns = self.inputs.ranges[0]  # those that are read
        if self.kind and self.inputs.size < self.inputs.total:
            self._columns = range(self.inputs.total)
            if self.orders is None:
                self._columns = self.inputs.ranges[0]
            else:  # a rank's inputs are scattered over all groups
                self.kind = self.kind._replace(group=1)

    @cached_property
    def orders(self) -> Tensor | None:
        if self.scheme is None or not self._has(plane := self.scheme.groups) or plane is None:
            return None
        groups = self._read(plane, range(self.count), 0, 1, torch.device("cpu"))
        regular = torch.arange(self.inputs.total) // self.scheme.scales.span[1]
        if bool((groups == regular).all()):
            return None
        ranked, orders = groups.sort(dim=1, stable=True)
        self._expect(ranked == regular, plane, range(self.count), "does not give each group its share of the inputs")
        return orders.int()

    def blocks(self, kind: Kind, device: torch.device, elements: int = 2**20) -> Iterator[Rows]:
        runs, inputs = self.outputs.ranges, len(self._columns)
        together = max(1, elements // (self.outputs.size * inputs)) if len(runs) == 1 and runs[0].step == 1 else 1
        for first, run in product(range(0, self.count, together), runs):
            members = range(first, min(first + together, self.count))
            for start, stop in slices((len(run), inputs), elements) if together == 1 else [(0, len(run))]:
                part = (members, run[start], run[stop - 1] + 1)
                if self.scheme:
                    rows = self._repack(self.scheme, *part, kind, device)
                else:
                    rows = Rows(self._read(PLAIN, *part, device))
                yield Rows._make(x if x is None else x[:: run.step] for x in rows)

    def _repack(self, scheme: Scheme, members: range, start: int, stop: int, kind: Kind, device: torch.device) -> Rows:
        part = (members, start, stop, device)
        columns, span = self._columns, scheme.scales.span[1]
        values = self._read(scheme.values, *part)[:, columns.start % scheme.values.span[1] :][:, : len(columns)]
        scales = self._convert_scales(self._read(scheme.scales, *part), scheme, members, kind)
        zeros = self._read_zeros(scheme, *part)
        if scheme.values.dtypes == ("I8",) and scheme.format.bits < 8:
            self._expect((values >= -8) & (values < 8), scheme.values, members, "holds more bits than its config says")

        # A last group that is cut short is split, like the others, into runs that divide the inputs.
        unit = scheme.unit(ShardRange(self.inputs.total, (columns,)))
        groups = torch.arange(columns.start, columns.stop, unit, device=device) // span - columns.start // span
        scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
        order = None if self.orders is None else self.orders[members.start : members.stop, None].to(device).long()
        shape = (len(members), stop - start, len(columns))
        if order is not None:
            values = values.reshape(shape).gather(2, order.expand(shape)).flatten(0, 1)
        if kind.format.quantized:
            return widen(values.contiguous(), scales, zeros, kind)
        floats = dequantize(values, scales, zeros)
        if order is not None:
            [own] = self.inputs.ranges
            places = order.argsort(2)[..., own.start : own.stop]
            floats = floats.reshape(shape).gather(2, places.expand(*shape[:2], -1)).flatten(0, 1)
        return Rows(floats)

    def _convert_scales(self, scales: Tensor, scheme: Scheme, members: range, kind: Kind) -> Tensor:
        exact = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
        self._expect(exact.isfinite(), scheme.scales, members, "holds a scale that is not finite")
        if scheme.format is WeightFormat.MXFP4:
            return scales
        if kind.format.dtype != torch.int8:
            return exact
        narrow = exact.half()
        self._expect(narrow.isfinite(), scheme.scales, members, "holds a scale outside the range of float16")
        if not self._vanished and not (held := (narrow != 0) | (exact == 0)).all():
            self._vanished = True
            log.warning(
                "%s has scales below float16's 3e-8, which become zero", self._blame(held, scheme.scales, members)
            )
        return narrow

    def _read_zeros(self, scheme: Scheme, members: range, start: int, stop: int, device: torch.device) -> Tensor | None:
        if not self._has(plane := scheme.zeros) or plane is None:
            return None
        zeros = self._read(plane, members, start, stop, device)
        if not scheme.format.has_zeros:  # their value is no guide: Qwen's hold 8 where the convention asks for 7
            each = zeros.reshape(len(members), -1)
            self._expect(each == each[:, :1], plane, members, "is not symmetric, as the quantization_config says")
            return None
        return zeros

    def _has(self, plane: Plane | None) -> bool:
        return plane is not None and plane.name(self.names[0]) in self.tensors.entries

    def _read(self, plane: Plane, members: range, start: int, stop: int, device: torch.device) -> Tensor:
        """The same outputs of several matrices, one below the other."""
        fused = self.count > len(self.names)
        names = self.names if fused else self.names[members.start : members.stop]
        part = (slice(members.start, members.stop) if fused else slice(None), *plane.part(start, stop, self._columns))
        shape = (self.count if fused else 1, *plane.shape(self.outputs.total, self.inputs.total))
        stored = self.tensors.stack([plane.name(name) for name in names], shape, part)
        return plane.decode(stored.to(device), start, stop).flatten(0, 1)

    def _expect(self, right: Tensor, plane: Plane, members: range, problem: str) -> None:
        if not right.all():
            raise self.tensors.refuse(self._blame(right, plane, members), problem, DAMAGED)

    def _blame(self, right: Tensor, plane: Plane, members: range) -> str:
        member = members[int(right.reshape(len(members), -1).all(1).byte().argmin())]
        return plane.name(self.names[member % len(self.names)])
