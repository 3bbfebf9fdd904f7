"""The format and group size in which a weight is packed, and lossless conversion between them."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.weights import GROUP_SIZE, GROUP_SIZES, K_QUANT_GROUP_SIZES, WeightFormat

_HELD_BY_INT6_K = {WeightFormat.INT6_K, WeightFormat.INT3_K, WeightFormat.IQ3_S}  # their entries are small integers


class PackSpec(NamedTuple):
    format: WeightFormat
    group_size: int = GROUP_SIZE  # the number of consecutive inputs that share a scale


class RowBlock(NamedTuple):
    """Consecutive rows of a matrix, as `Kernels.pack` takes them. Unquantized rows have only `values`."""

    values: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None  # zero points, or the factors of a K format

    def select_rows(self, index: slice | Tensor) -> "RowBlock":
        return RowBlock._make(None if tensor is None else tensor[index] for tensor in self)


def integer_format(bits: int, *, has_zeros: bool) -> WeightFormat:
    """Returns the format that holds integers of this width. Those of two bits are held in four."""
    suffix = "-zeros" if has_zeros else ""
    return WeightFormat(f"int{max(bits, 4)}{suffix}")


def find_common_spec(specs: Collection[PackSpec], in_features: int) -> PackSpec | None:
    """Returns the narrowest spec that kernels support and that holds all of these exactly, if there is one."""
    format = _find_common_format({spec.format for spec in specs})
    common_divisor = math.gcd(*(spec.group_size for spec in specs))
    if format is None or common_divisor % GROUP_SIZE:
        return None

    has_row_scales = format in (WeightFormat.FP8, WeightFormat.NVFP4) and common_divisor == in_features
    if has_row_scales:
        return PackSpec(format, in_features)

    supported_sizes = K_QUANT_GROUP_SIZES if format.has_sub_scales else GROUP_SIZES
    group_size = max(size for size in supported_sizes if common_divisor % size == 0)
    return PackSpec(format, group_size)


def _find_common_format(formats: set[WeightFormat]) -> WeightFormat | None:
    if len(formats) == 1:
        return next(iter(formats))
    if formats == {WeightFormat.INT4_K, WeightFormat.INT5_K}:
        return WeightFormat.INT5_K
    if formats <= _HELD_BY_INT6_K:
        return WeightFormat.INT6_K
    if formats == {WeightFormat.FP8, WeightFormat.FP8_W8A8}:
        return WeightFormat.FP8
    if all(_is_plain_integer(format) for format in formats):
        bits = max(format.bits for format in formats)
        has_zeros = any(format.has_zeros for format in formats)
        return integer_format(bits, has_zeros=has_zeros)
    return None


def _is_plain_integer(format: WeightFormat) -> bool:
    return format.dtype == torch.int8 and not format.has_sub_scales


def widen_codebook(block: RowBlock, format: WeightFormat) -> RowBlock:
    """Expresses rows of a codebook format in INT6_K, where `find_common_spec` chose that for them."""
    assert block.zeros is not None
    codebook = block.values.new_tensor([int(entry) for entry in format.codebook])
    return RowBlock(codebook[block.values.int()], block.scales, block.zeros.expand(-1, -1, 2))


def convert_to_spec(values: Tensor, scales: Tensor, zeros: Tensor | None, spec: PackSpec) -> RowBlock:
    """Expresses quantized rows, without loss, in a spec that `find_common_spec` chose for them."""
    if zeros is None and spec.format.has_zeros:
        zeros = values.new_zeros(scales.shape)

    num_groups = values.shape[1] // spec.group_size
    num_repeats = num_groups // scales.shape[1]
    if num_repeats > 1:
        scales = scales.repeat_interleave(num_repeats, dim=1)
        if zeros is not None and not spec.format.has_sub_scales:  # factors do not depend on the group size
            zeros = zeros.repeat_interleave(num_repeats, dim=1)
    return RowBlock(values, scales, zeros)
