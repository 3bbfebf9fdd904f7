"""How published quantised checkpoints lay a matrix out in tensors."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.checkpoint.tensors import FLOATS, Shape
from longstride.kernels.weights import WeightFormat
from longstride.parallel.state import ShardRange

ALL = 2**31  # a span that covers a whole dimension
OUTPUTS, INPUTS = -2, -1
EXPONENTS = ("U8", "F8_E8M0")  # a byte b is 2^(b - 127)
AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies


class Plane(NamedTuple):
    """One of the tensors of a matrix."""

    suffix: str  # follows the name of the weight, or if it begins with a dot that of the module
    dtypes: tuple[str, ...]
    span: tuple[int, int] = (1, 1)  # the outputs and inputs that one element covers
    transposed: bool = False
    bits: int = 0  # if not 0, an element holds unsigned fields of this width, the lowest first
    along: int = INPUTS  # where those fields belong
    interleaved: bool = False
    bias: int = 0  # what a field holds for 0
    less_one: bool = False  # 1 was taken from each field of a word at once, so a field of 0 borrowed from the next
    tail: int = 0  # if not 0, the last dimension is split into runs of this length

    def name(self, weight: str) -> str:
        return (weight.removesuffix(".weight") if self.suffix.startswith(".") else weight) + self.suffix

    def shape(self, outputs: int, inputs: int) -> Shape:
        shape = (-(-outputs // self.span[0]), -(-inputs // self.span[1]))
        return shape[::-1] if self.transposed else shape

    def part(self, start: int, stop: int, inputs: range) -> tuple[slice, slice]:
        """The elements that cover these outputs and inputs."""
        rows = slice(start // self.span[0], -(-stop // self.span[0]))
        columns = slice(inputs.start // self.span[1], -(-inputs.stop // self.span[1]))
        return (columns, rows) if self.transposed else (rows, columns)

    def decode(self, part: Tensor, start: int, stop: int) -> Tensor:
        """[matrices, outputs, columns] from a stack of such parts. Packed columns keep their padding."""
        numbers = part.mT if self.transposed else part
        if self.bits:
            numbers = self._unpack(numbers.movedim(self.along, -1)).movedim(-1, self.along)
        skipped = start % self.span[0]
        if self.span[0] == 1 or (self.bits and self.along == OUTPUTS):
            return numbers[:, skipped : skipped + stop - start]
        return numbers[:, torch.arange(skipped, skipped + stop - start, device=part.device) // self.span[0]]

    def _unpack(self, words: Tensor) -> Tensor:
        if self.less_one:
            words = words + (2**32 - 1) // (2**self.bits - 1)
        fields = words.flatten().contiguous().view(torch.uint8)
        for half in (4, 2):
            if half >= self.bits:  # each byte becomes two
                pairs = fields.to(torch.int16)
                fields = pairs.bitwise_or_(pairs << 8 - half).bitwise_and_(0x0101 * (2**half - 1)).view(torch.uint8)
        if self.interleaved:
            fields = fields.view(-1, 8)[:, AWQ_FIELDS]
        signed = (fields - self.bias).view(torch.int8) if self.bias else fields
        return signed.view(*words.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class Scheme:
    """Zeros beside a format that has none are optional, and must all be equal."""

    format: WeightFormat
    values: Plane
    scales: Plane
    zeros: Plane | None = None
    groups: Plane | None = None  # the group of each input; optional unless `reordered`
    reordered: bool = False

    def unit(self, inputs: ShardRange) -> int:
        """The widest equal runs of these inputs that each have one scale."""
        [own], span = inputs.ranges, self.scales.span[1]
        return len(own) if span >= inputs.total else math.gcd(span, own.start, len(own))


PLAIN = Plane("", FLOATS)


def integer_format(bits: int, zeros: bool) -> WeightFormat:
    return WeightFormat(f"int{max(bits, 4)}" + "-zeros" * zeros)


def gptq(bits: int, group: int, symmetric: bool, less_one: bool, reordered: bool = False) -> Scheme:
    values = _words(".qweight", bits, INPUTS, transposed=True)
    zeros = _words(".qzeros", bits, OUTPUTS, group, transposed=True)._replace(less_one=less_one and not symmetric)
    scales, groups = Plane(".scales", FLOATS, (1, group), transposed=True), _groups(".g_idx")
    return Scheme(integer_format(bits, not symmetric), values, scales, zeros, groups, reordered)


def awq(group: int, symmetric: bool) -> Scheme:
    values = _words(".qweight", 4, OUTPUTS, transposed=True)._replace(interleaved=True)
    zeros = _words(".qzeros", 4, OUTPUTS, group, transposed=True)._replace(interleaved=True)
    return Scheme(
        integer_format(4, not symmetric), values, Plane(".scales", FLOATS, (1, group), transposed=True), zeros
    )


def compressed_integers(bits: int, span: tuple[int, int], symmetric: bool, reordered: bool) -> list[Scheme]:
    """Values and zeros may each be packed into words, or take a byte."""
    packed_zeros = [_words("_zero_point", bits, OUTPUTS, span[1])] if span[0] == 1 else []
    format, scales = integer_format(bits, not symmetric), Plane("_scale", FLOATS, span)
    return [
        Scheme(format, values, scales, zeros, groups=_groups("_g_idx"), reordered=reordered)
        for values in (_words("_packed", bits, INPUTS), Plane("", ("I8",)))
        for zeros in ([None] if symmetric else [*packed_zeros, Plane("_zero_point", ("I8",), span)])
    ]


def fp8(suffix: str, span: tuple[int, int], rounds_inputs: bool = False) -> Scheme:
    format = WeightFormat.FP8_W8A8 if rounds_inputs else WeightFormat.FP8
    return Scheme(format, Plane("", ("F8_E4M3",)), Plane(suffix, FLOATS + EXPONENTS, span))


def mxfp4(values: str, scales: str, tail: int = 0) -> Scheme:
    return Scheme(
        WeightFormat.MXFP4, Plane(values, ("U8", "I8"), (1, 2), bits=4, tail=tail), Plane(scales, EXPONENTS, (1, 32))
    )


def _words(suffix: str, bits: int, along: int, group: int = 1, transposed: bool = False) -> Plane:
    span = (32 // bits, group) if along == OUTPUTS else (1, 32 // bits)
    return Plane(suffix, ("I32",), span, transposed, bits, along, bias=2 ** (bits - 1))


def _groups(suffix: str) -> Plane:
    return Plane(suffix, ("I32", "I64"), (ALL, 1))
