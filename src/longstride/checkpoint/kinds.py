"""What a weight is packed as, and how rows get there without loss."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.checkpoint.schemes import Scheme, integer_format
from longstride.kernels.weights import GROUP, GROUPS, K_GROUPS, WeightFormat
from longstride.parallel.state import ShardRange


class Kind(NamedTuple):
    format: WeightFormat
    group: int = GROUP


class Rows(NamedTuple):
    """What `Kernels.pack` takes."""

    values: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None


def stored_kind(scheme: Scheme | None, inputs: ShardRange) -> Kind | None:
    return None if scheme is None else Kind(scheme.format, scheme.unit(inputs))


def common_kind(kinds: Collection[Kind], inputs: int) -> Kind | None:
    """The narrowest that kernels take and that holds all of these exactly, if there is one."""
    formats = {kind.format for kind in kinds}
    if len(formats) == 1:
        [format] = formats
    elif formats == {WeightFormat.INT4_K, WeightFormat.INT5_K}:
        format = WeightFormat.INT5_K
    elif all(format.dtype == torch.int8 and not format.has_factors for format in formats):
        format = integer_format(max(format.bits for format in formats), any(format.has_zeros for format in formats))
    elif formats == {WeightFormat.FP8, WeightFormat.FP8_W8A8}:
        format = WeightFormat.FP8
    else:
        return None
    unit = math.gcd(*(kind.group for kind in kinds))
    if unit % GROUP:
        return None
    whole_rows = format is WeightFormat.FP8 and unit == inputs
    groups = K_GROUPS if format.has_factors else GROUPS
    return Kind(format, unit if whole_rows else max(group for group in groups if unit % group == 0))


def widen(values: Tensor, scales: Tensor, zeros: Tensor | None, kind: Kind) -> Rows:
    """The same weights in a kind from `common_kind`."""
    repeats = values.shape[1] // kind.group // scales.shape[1]
    if zeros is None and kind.format.has_zeros:
        zeros = values.new_zeros(scales.shape)
    if repeats > 1:
        scales = scales.repeat_interleave(repeats, dim=1)
        zeros = zeros if zeros is None or kind.format.has_factors else zeros.repeat_interleave(repeats, dim=1)
    return Rows(values, scales, zeros)
