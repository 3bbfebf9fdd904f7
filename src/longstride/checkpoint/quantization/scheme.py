"""Describes how a quantized safetensors checkpoint lays one matrix out in several tensors."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.checkpoint.tensors import INDEX_DTYPES, Shape
from longstride.checkpoint.weights.pack_spec import PackSpec
from longstride.kernels.weights import WeightFormat
from longstride.parallel.state import ShardRange

WHOLE_DIM = 2**31  # a span that covers a whole dimension
OUTPUT_DIM = -2
INPUT_DIM = -1

_WORD_BITS = 32
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the position in an int32 of each of its eight outputs


class Span(NamedTuple):
    """The part of a matrix that one stored element covers."""

    num_outputs: int
    num_inputs: int


PER_ELEMENT = Span(1, 1)
PER_CHANNEL = Span(1, WHOLE_DIM)
PER_TENSOR = Span(WHOLE_DIM, WHOLE_DIM)


@dataclass(frozen=True)
class BitPacking:
    """Describes stored elements that each hold several unsigned integers, the first in the lowest bits."""

    bits: int
    dim: int = INPUT_DIM  # the dimension of the matrix along which an element's integers lie
    zero_code: int = 0  # the stored integer that stands for 0
    has_awq_order: bool = False
    # GPTQ v1 subtracts 1 from all integers of an int32 at once, so an integer of 0 borrows from the next one.
    is_minus_one: bool = False

    def unpack(self, packed: Tensor) -> Tensor:
        """Unpacks [..., outputs, inputs] to one byte for each integer."""
        packed = packed.movedim(self.dim, -1)
        if self.is_minus_one:
            one_in_each_field = (2**_WORD_BITS - 1) // (2**self.bits - 1)
            packed = packed + one_in_each_field

        codes = packed.flatten().contiguous().view(torch.uint8)
        if self.bits <= 4:
            codes = _split_bytes(codes, half_bits=4)
        if self.bits <= 2:
            codes = _split_bytes(codes, half_bits=2)

        if self.has_awq_order:
            codes = codes.view(-1, len(_AWQ_ORDER))[:, _AWQ_ORDER]
        if self.zero_code:
            codes = (codes - self.zero_code).view(torch.int8)
        return codes.view(*packed.shape[:-1], -1).movedim(-1, self.dim)


def _split_bytes(codes: Tensor, half_bits: int) -> Tensor:
    """Turns each byte into two: its lowest `half_bits` bits, and then the next `half_bits`."""
    pairs = codes.to(torch.int16)
    pairs.bitwise_or_(pairs << (8 - half_bits))
    pairs.bitwise_and_(0x0101 * (2**half_bits - 1))
    return pairs.view(torch.uint8)


@dataclass(frozen=True)
class TensorLayout:
    """Describes one of the tensors of a matrix, such as its values or its scales."""

    suffix: str  # see `tensor_name`
    dtypes: tuple[str, ...]
    span: Span = PER_ELEMENT
    is_transposed: bool = False  # whether it is stored as [inputs, outputs]
    packing: BitPacking | None = None
    inner_dim: int | None = None  # if given, the last dimension is stored as two, and the second has this size

    def name(self, weight_name: str) -> str:
        return tensor_name(weight_name, self.suffix)

    def shape(self, out_features: int, in_features: int) -> tuple[int, int]:
        """Returns the tensor's shape as a matrix, for a weight of this size."""
        num_rows = _cdiv(out_features, self.span.num_outputs)
        num_columns = _cdiv(in_features, self.span.num_inputs)
        if self.is_transposed:
            return num_columns, num_rows
        return num_rows, num_columns

    def stored_shape(self, out_features: int, in_features: int) -> Shape:
        """Returns the tensor's shape in the file."""
        num_rows, num_columns = self.shape(out_features, in_features)
        if self.inner_dim:
            return num_rows, num_columns // self.inner_dim, self.inner_dim
        return num_rows, num_columns

    def index(self, outputs: range, inputs: range) -> tuple[slice, slice]:
        """Returns the index of the stored elements that cover these outputs and inputs."""
        rows = _covering_slice(outputs, self.span.num_outputs)
        columns = _covering_slice(inputs, self.span.num_inputs)
        if self.is_transposed:
            return columns, rows
        return rows, columns

    def decode(self, stored: Tensor, outputs: range) -> Tensor:
        """Turns a stack of slices from `index` into [matrices, outputs, columns]. Packed columns keep their padding."""
        decoded = stored.mT if self.is_transposed else stored
        if self.packing:
            decoded = self.packing.unpack(decoded)

        # The first stored row may begin before the first output that is wanted.
        start = outputs.start % self.span.num_outputs
        stop = start + len(outputs)
        is_packed_along_outputs = self.packing is not None and self.packing.dim == OUTPUT_DIM
        if self.span.num_outputs == 1 or is_packed_along_outputs:
            return decoded[:, start:stop]

        stored_rows = torch.arange(start, stop, device=stored.device) // self.span.num_outputs
        return decoded[:, stored_rows]


@dataclass(frozen=True, eq=False)
class QuantScheme:
    """Lists the tensors of a quantized matrix, and the format in which Longstride holds it.

    If the format has no zero points, the `zeros` tensor is optional, and its elements must all be equal.
    """

    format: WeightFormat
    values: TensorLayout
    scales: TensorLayout
    zeros: TensorLayout | None = None
    g_idx: TensorLayout | None = None  # the group of each input, for activation ordering
    requires_g_idx: bool = False
    sub_scales: TensorLayout | None = None  # NVFP4's second level, below `scales`
    divides_by_scale: bool = False  # whether `scales` holds reciprocals

    @property
    def group_size(self) -> int:
        return self.scales.span.num_inputs

    def shard_group_size(self, inputs: range, in_features: int) -> int:
        """Returns the largest size of equal groups of these inputs such that each group has one scale."""
        if self.group_size >= in_features:
            return len(inputs)
        return math.gcd(self.group_size, inputs.start, len(inputs))

    def pack_spec(self, in_shard: ShardRange) -> PackSpec:
        [inputs] = in_shard.ranges
        if self.sub_scales and inputs.start % self.sub_scales.span.num_inputs:
            return PackSpec(self.format, group_size=1)  # which no kernel takes, so the shard is dequantized
        return PackSpec(self.format, self.shard_group_size(inputs, in_shard.total))


def tensor_name(weight_name: str, suffix: str) -> str:
    """Appends a suffix to the name of a weight, or to that of its module if the suffix begins with a dot."""
    if suffix.startswith("."):
        return weight_name.removesuffix(".weight") + suffix
    return weight_name + suffix


def packed_int32_layout(
    suffix: str,
    bits: int,
    dim: int,
    *,
    group_size: int = 1,
    is_transposed: bool = False,
    has_awq_order: bool = False,
    is_minus_one: bool = False,
) -> TensorLayout:
    """Describes signed integers that are offset to be unsigned, and packed into int32 along `dim`.

    `group_size` is for zero points, which are packed along the outputs and each cover a group of inputs.
    """
    pack_factor = _WORD_BITS // bits
    span = Span(pack_factor, group_size) if dim == OUTPUT_DIM else Span(1, pack_factor)
    packing = BitPacking(bits, dim, zero_code=2 ** (bits - 1), has_awq_order=has_awq_order, is_minus_one=is_minus_one)
    return TensorLayout(suffix, ("I32",), span, is_transposed=is_transposed, packing=packing)


def g_idx_layout(suffix: str) -> TensorLayout:
    return TensorLayout(suffix, INDEX_DTYPES, Span(WHOLE_DIM, 1))


def _covering_slice(positions: range, span: int) -> slice:
    return slice(positions.start // span, _cdiv(positions.stop, span))


def _cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
