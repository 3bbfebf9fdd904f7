"""Stored matrices, turned into the rows that a back end packs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from longstride.checkpoint.kinds import Kind, Rows, widen
from longstride.checkpoint.schemes import PLAIN, Plane, Scheme
from longstride.checkpoint.tensors import Tensors, slices
from longstride.kernels.weights import Format, dequantize

DAMAGED = "download the model again, or use another checkpoint of it"


class Matrices(Protocol):
    """`count` consecutive matrices of one shape that are stored alike."""

    names: list[str]
    count: int
    outputs: int
    kind: Kind | None  # None for floats

    @property
    def orders(self) -> Tensor | None:
        """[count, inputs], as in `Weight.order`."""

    def blocks(self, kind: Kind, device: torch.device, elements: int = 2**20) -> Iterator[Rows]:
        """All their rows, about `elements` at a time: packed as `kind` with their columns in `orders`, or floats."""


@dataclass
class StoredMatrices:
    tensors: Tensors
    names: list[str]
    count: int  # more than the names if a tensor holds all experts
    outputs: int
    inputs: int
    scheme: Scheme | None
    kind: Kind | None

    @cached_property
    def orders(self) -> Tensor | None:
        if self.scheme is None or not self._has(plane := self.scheme.groups) or plane is None:
            return None
        groups = self._read(plane, range(self.count), 0, 1, torch.device("cpu"))
        regular = torch.arange(self.inputs) // self.scheme.scales.span[1]
        if bool((groups == regular).all()):
            return None
        ranked, orders = groups.sort(dim=1, stable=True)
        self._expect(ranked == regular, plane, range(self.count), "does not give each group its share of the inputs")
        return orders.int()

    def blocks(self, kind: Kind, device: torch.device, elements: int = 2**20) -> Iterator[Rows]:
        step = max(1, elements // (self.outputs * self.inputs))
        for first in range(0, self.count, step):
            members = range(first, min(first + step, self.count))
            for start, stop in slices((self.outputs, self.inputs), elements) if step == 1 else [(0, self.outputs)]:
                if self.scheme:
                    yield self._repack(self.scheme, members, start, stop, kind, device)
                else:
                    yield Rows(self._read(PLAIN, members, start, stop, device))

    def _repack(self, scheme: Scheme, members: range, start: int, stop: int, kind: Kind, device: torch.device) -> Rows:
        part = (members, start, stop, device)
        values = self._read(scheme.values, *part)[:, : self.inputs]
        scales = self._convert_scales(self._read(scheme.scales, *part), scheme, members, kind)
        zeros = self._read_zeros(scheme, *part)
        if scheme.values.dtypes == ("I8",) and scheme.format.bits < 8:
            self._expect((values >= -8) & (values < 8), scheme.values, members, "holds more bits than its config says")

        # A last group that is cut short is split, like the others, into runs that divide the inputs.
        groups = torch.arange(0, self.inputs, scheme.unit(self.inputs), device=device) // scheme.scales.span[1]
        scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
        order = None if self.orders is None else self.orders[members.start : members.stop, None].to(device).long()
        shape = (len(members), stop - start, self.inputs)
        if order is not None:
            values = values.reshape(shape).gather(2, order.expand(shape)).flatten(0, 1)
        if kind.format.quantized:
            return widen(values.contiguous(), scales, zeros, kind)
        floats = dequantize(values, scales, zeros)
        if order is not None:
            floats = floats.reshape(shape).gather(2, order.argsort(2).expand(shape)).flatten(0, 1)
        return Rows(floats)

    def _convert_scales(self, scales: Tensor, scheme: Scheme, members: range, kind: Kind) -> Tensor:
        exact = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
        self._expect(exact.isfinite(), scheme.scales, members, "holds a scale that is not finite")
        if scheme.format is Format.MXFP4:
            return scales
        if kind.format.dtype != torch.int8:
            return exact
        narrow = exact.half()
        held = narrow.isfinite() & ((narrow != 0) | (exact == 0))
        self._expect(held, scheme.scales, members, "holds a scale outside the range of float16")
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
        part = (slice(members.start, members.stop) if fused else slice(None), *plane.part(start, stop))
        shape = (self.count if fused else 1, *plane.shape(self.outputs, self.inputs))
        stored = self.tensors.stack([plane.name(name) for name in names], shape, part)
        return plane.decode(stored.to(device), start, stop).flatten(0, 1)

    def _expect(self, right: Tensor, plane: Plane, members: range, problem: str) -> None:
        if not right.all():
            member = members[int(right.reshape(len(members), -1).all(1).byte().argmin())]
            raise self.tensors.refuse(plane.name(self.names[member % len(self.names)]), problem, DAMAGED)
