"""The format and group size in which a weight is packed, and lossless conversion between them."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.weights import GROUP_SIZE, WeightFormat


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

    group_sizes = [size for size in format.group_sizes(in_features) if common_divisor % size == 0]
    return PackSpec(format, max(group_sizes)) if group_sizes else None


def _find_common_format(formats: set[WeightFormat]) -> WeightFormat | None:
    if len(formats) == 1:
        return next(iter(formats))
    if (
        WeightFormat.INT4_AFFINE in formats
    ):  # it is only ever made from floats, which may as well be rounded symmetrically
        return _find_common_format(formats - {WeightFormat.INT4_AFFINE} | {WeightFormat.INT4})
    if formats == {WeightFormat.INT4_K, WeightFormat.INT5_K}:
        return WeightFormat.INT5_K
    if formats == {WeightFormat.FP8, WeightFormat.FP8_W8A8}:
        return WeightFormat.FP8
    if all(_is_plain_integer(format) for format in formats):
        bits = max(format.bits for format in formats)
        has_zeros = any(format.has_zeros for format in formats)
        return integer_format(bits, has_zeros=has_zeros)
    return None


def _is_plain_integer(format: WeightFormat) -> bool:
    has_plain_scales = format.dtype == torch.int8 and format.scale_dtype == torch.float16
    return has_plain_scales and not (format.has_sub_scales or format.has_mins or format.codebook)


def convert_to_spec(values: Tensor, scales: Tensor, zeros: Tensor | None, spec: PackSpec) -> RowBlock:
    """Expresses quantized rows, without loss, in a spec that `find_common_spec` chose for them."""
    if zeros is None and spec.format.has_zeros:
        zeros = values.new_zeros(scales.shape)

    num_groups = values.shape[1] * spec.format.inputs_per_value // spec.group_size
    num_repeats = num_groups // scales.shape[1]
    if num_repeats > 1:
        scales = scales.repeat_interleave(num_repeats, dim=1)
        if zeros is not None and not spec.format.has_sub_scales:  # factors do not depend on the group size
            zeros = zeros.repeat_interleave(num_repeats, dim=1)
    return RowBlock(values, scales, zeros)
