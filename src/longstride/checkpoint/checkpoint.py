"""Finds how a checkpoint stores each matrix, and keeps track of the tensors that were asked for."""

from collections.abc import Callable, Collection, Iterator
from copy import copy
from functools import lru_cache
from itertools import groupby
from typing import Self

import torch
from torch import Tensor

from longstride.checkpoint.kinds import Kind
from longstride.checkpoint.matrices import Matrices, StoredMatrices
from longstride.checkpoint.quantization import SUPPORTED, Quantization
from longstride.checkpoint.schemes import Plane, Scheme
from longstride.checkpoint.tensors import FLOATS, Shape, Tensors, slices
from longstride.errors import LongstrideError
from longstride.kernels.weights import WeightFormat
from longstride.parallel.state import ShardRange, Size

# Tensors beside a weight, which show that it is quantised.
MARKS = [Plane(suffix, ()) for suffix in (".qweight", "_packed", "_blocks", ".scales", "_scale", "_scale_inv")]
# What a quantised module may also store: its shape, and how to round inputs that Longstride keeps more precise.
SPARE = [Plane(suffix, ()) for suffix in ("_shape", ".input_scale", ".input_zero_point", ".activation_scale")]


class Checkpoint:
    random = False  # whether it makes up whatever is asked of it

    def __init__(self, tensors: Tensors, quantization: Quantization) -> None:
        self.tensors = tensors
        self.quantization = quantization
        self._used: set[str] = set()
        self._skipped: list[str] = []
        self.stored_name: Callable[[str], str] = str  # of a tensor in transformers' modules

    def unread(self) -> Self:
        """The same checkpoint, with no tensor used or skipped."""
        other = copy(self)
        other._used, other._skipped = set(), []
        return other

    def rename(self, rename: Callable[[str], str | None]) -> None:
        """For a family that is published under several sets of names. Tensors that get none are left out."""
        self.tensors, self.stored_name = self.tensors.renamed(rename), lambda name: rename(name) or name

    def skip(self, *parts: str) -> None:
        """Lets tensors with one of these in their name go unused."""
        self._skipped += parts

    def check(self) -> None:
        """Raises if a tensor went unused, or a scheme is declared that none showed."""
        if self.quantization.unsupported:
            raise self._unsupported(None)
        for name, entry in self.tensors.entries.items():
            if name in self._used or any(part in name for part in self._skipped):
                continue
            # Some GPTQ writers give every module a bias of zeros.
            packed = name.removesuffix("bias") + "qweight" in self._used
            if not (packed and entry.dtype in FLOATS and not self.tensors.view(name).any()):
                raise self.tensors.refuse(name, "is not used by this architecture and quantization_config")

    def has(self, weight: str) -> bool:
        """Whether a weight is stored, quantised or not."""
        return weight in self.tensors.entries or self._mark(weight) is not None

    def formats(self) -> set[WeightFormat]:
        """The formats in which its quantised matrices are stored."""
        return {scheme.format for scheme in self.quantization.schemes}

    def differs(self, weight: str, other: "Checkpoint", other_weight: str) -> bool:
        """Whether both are stored, and are not the same floats."""
        if not (self.has(weight) and other.has(other_weight)):
            return False
        quantized = self._mark(weight) or other._mark(other_weight)
        return bool(quantized) or _differ(self.tensors, weight, other.tensors, other_weight)

    def tensor(self, name: str, shape: Shape, dtypes: Collection[str] = FLOATS) -> Tensor:
        self.tensors.require(name, shape, dtypes)
        self._used.add(name)
        return self.tensors.view(name).view(shape)

    def mapped(self, name: str, shape: Shape, dtypes: Collection[str] = FLOATS) -> Tensor:
        """A tensor that stays in its file and is never written, so it may be larger than memory."""
        if self.random:
            return self.tensor(name, shape, dtypes)
        self.tensors.require(name, shape, dtypes)
        self._used.add(name)
        return self.tensors.view(name, scattered=True).view(shape)

    def matrices(self, weights: list[str], outputs: Size, inputs: Size, experts: int = 0) -> list[Matrices]:
        """These weights, in runs that are stored alike. With `experts`, a single one holds that many matrices."""
        outputs, inputs = ShardRange.of(outputs), ShardRange.of(inputs)
        lead = (experts,) if experts else ()
        runs: list[Matrices] = []
        for (scheme, _), run in groupby(
            weights, lambda weight: self._storage(weight, lead, outputs.total, inputs.total)
        ):
            names = list(run)
            runs.append(StoredMatrices(self.tensors, names, experts or len(names), outputs, inputs, scheme))
        return runs

    def floats(self, weight: str, shape: Shape) -> Tensor:
        """A weight of [outputs, inputs] or [experts, outputs, inputs] in float32, however it is stored."""
        [stored] = self.matrices([weight], shape[-2], shape[-1], *shape[:-2])
        blocks = stored.blocks(Kind(WeightFormat.FLOAT32), torch.device("cpu"))
        return torch.cat([block.values.float() for block in blocks]).view(shape)

    def _storage(self, weight: str, lead: Shape, outputs: int, inputs: int) -> tuple[Scheme | None, object]:
        """The first declared scheme that the weight's tensors fit, and what else the weights of one run share."""
        tensors, mark = self.tensors, self._mark(weight)
        if mark is None:
            if self.quantization.unsupported and weight not in tensors.entries:
                raise self._unsupported(None)
            tensors.require(weight, (*lead, outputs, inputs))
            self._used.add(weight)
            return None, tensors.entries[weight].dtype

        misfits = []
        for scheme in self.quantization.schemes:
            wanted = list(self._wanted(scheme, weight, lead, outputs, inputs))
            problems = [(tensor[0], problem) for tensor in wanted if (problem := tensors.misfit(*tensor))]
            if not problems:
                self._used.update([name for name, *_ in wanted], [plane.name(weight) for plane in SPARE])
                return scheme, [(name.rpartition(".")[2], tensors.entries[name].dtype) for name, *_ in wanted]
            misfits.append(problems)
        if self.quantization.unsupported:
            raise self._unsupported(mark)
        if not misfits:
            raise tensors.refuse(mark, f"is {tensors.entries[mark].dtype}, but no quantization_config describes it")
        nearest = min(misfits, key=lambda problems: sum(1 + (name not in tensors.entries) for name, _ in problems))
        name, problem = nearest[0]
        raise tensors.refuse(name, f"{problem}, which contradicts the quantization_config")

    def _wanted(
        self, scheme: Scheme, weight: str, lead: Shape, outputs: int, inputs: int
    ) -> Iterator[tuple[str, Shape, tuple[str, ...]]]:
        needed = (True, True, scheme.format.has_zeros, scheme.reordered)
        for plane, required in zip((scheme.values, scheme.scales, scheme.zeros, scheme.groups), needed, strict=True):
            if plane and ((name := plane.name(weight)) in self.tensors.entries or required):
                rows, columns = plane.shape(outputs, inputs)
                last = (columns // plane.tail, plane.tail) if plane.tail else (columns,)
                yield name, (*lead, rows, *last), plane.dtypes

    def _mark(self, weight: str) -> str | None:
        entries = self.tensors.entries
        if weight in entries and entries[weight].dtype not in FLOATS:
            return weight
        return next((name for plane in MARKS if (name := plane.name(weight)) in entries), None)

    def _unsupported(self, tensor: str | None) -> LongstrideError:
        problem = f"is quantised by {self.quantization.unsupported}, which is not supported"
        if tensor is None:
            return LongstrideError(f"this checkpoint {problem}; {SUPPORTED}")
        return self.tensors.refuse(tensor, problem, SUPPORTED)


@lru_cache(maxsize=4)  # a model is built twice
def _differ(tensors: Tensors, name: str, other_tensors: Tensors, other: str) -> bool:
    shape = tensors.entries[name].shape
    return shape != other_tensors.entries[other].shape or not all(
        torch.equal(tensors.view(name)[start:stop].float(), other_tensors.view(other)[start:stop].float())
        for start, stop in slices(shape)
    )
