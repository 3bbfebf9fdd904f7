"""Random weights in every format, beside their exact values worked out without the package's own decoding."""

import math
from typing import NamedTuple

import torch

from longstride.kernels.weights import WeightFormat


class Kind(NamedTuple):
    format: WeightFormat
    group: int = 32  # 0: the whole row

    def __str__(self):
        return self.format.value + ("" if self.group == 32 else f"-{self.group or 'row'}")


KINDS = [
    *(
        Kind(format, 256 if format.has_factors else 32)
        for format in WeightFormat
        if format is not WeightFormat.FP8_W8A8
    ),
    Kind(WeightFormat.INT4, 128),
    Kind(WeightFormat.INT4_ZEROS, 128),
    Kind(WeightFormat.INT8_ZEROS, 64),
    Kind(WeightFormat.FP8, 0),
    Kind(WeightFormat.FP8_W8A8, 128),
    Kind(WeightFormat.FP8_W8A8, 32),
    Kind(WeightFormat.INT5_K),
]


def random_rows(rows, inputs, format, group):
    """What `pack` takes, and the same in float64."""
    spread, groups = inputs**-0.5, (rows, inputs // group)
    if not format.quantized:
        values = (torch.randn(rows, inputs) * spread).to(format.dtype)
        return [values], values.double()
    if format is WeightFormat.MXFP4:
        values = torch.randint(16, (rows, inputs), dtype=torch.uint8)
        powers = torch.randint(-3, 0, groups) + torch.tensor(spread).log2().round().long()
        exponent, half = (values >> 1 & 3).double(), (values & 1).double() / 2
        numbers = torch.where(exponent == 0, half, 2 ** (exponent - 1) * (1 + half)) * (-1.0) ** (values >> 3)
        return [values, (powers + 127).byte()], numbers * (2.0 ** powers.double()).repeat_interleave(group, dim=1)
    if format.has_factors:
        return _random_k_rows(rows, inputs, format, group, spread)
    if format.dtype == torch.int8:
        limit = 2 ** (format.bits - 1)
        values = torch.randint(-limit, limit, (rows, inputs), dtype=torch.int8)
        parts = [values, (torch.randn(groups) / limit * spread).half()]
        if format.has_zeros:
            parts.append(torch.randint(-limit, limit, groups, dtype=torch.int8))
    else:
        values = (torch.randn(rows, inputs) * 5 ** (4 * torch.rand(rows, inputs) ** 0.2 - 1)).clamp(-448, 448)
        values[:, ::13] /= 3000  # subnormal numbers and zeros
        parts = [values.to(format.dtype), (0.5 + torch.rand(groups)) / 64 * spread]
    scales, *zeros = (part.double().repeat_interleave(group, dim=1) for part in parts[1:])
    return parts, (parts[0].double() - sum(zeros)) * scales


def _random_k_rows(rows, inputs, format, group, spread):
    levels, column = 2**format.bits, torch.arange(inputs)
    if not format.has_minima:
        values = torch.randint(-32, 32, (rows, inputs), dtype=torch.int8)
        scales = (torch.randn(rows, inputs // group) / 2048 * spread).half()
        factors = torch.randint(-128, 128, (rows, inputs // 32, 2), dtype=torch.int8)
        steps = scales.double()[:, column // group] * factors[:, column // 32, column // 16 % 2]
        return [values, scales, factors], values * steps
    values = torch.randint(levels, (rows, inputs), dtype=torch.int8)
    size = (0.5 + torch.rand(rows, inputs // group, 2)) * torch.randn(rows, inputs // group, 1) / 32 * spread
    scales = (size * torch.tensor([2 / levels, -1])).half()
    factors = torch.randint(64, (rows, inputs // 32, 2), dtype=torch.int8)
    step, least = (scales.double()[:, column // group] * factors[:, column // 32]).unbind(2)
    return [values, scales, factors], values * step + least


def random_weight(kernels, outputs, inputs, format, gated=False, group=32, experts=1):
    """A weight, packed in uneven slices out of order, and its exact values."""
    group = math.gcd(group, inputs) if format.has_factors else group  # as the loader does
    weight, rows = kernels.new_weight(outputs, inputs, format, gated, group or inputs, experts), experts * outputs
    parts, exact = random_rows(rows, inputs, format, group or inputs)
    for span in (slice(rows // 3 + 1, rows), slice(0, rows // 3 + 1)):
        kernels.pack(weight, span.start, *(part[span].to(kernels.device) for part in parts))
    return weight, exact


def as_multiplied(x, weight):
    """The input that a product with this weight sees."""
    if weight.format is not WeightFormat.FP8_W8A8:
        return x.double()
    groups = x.float().reshape(len(x), -1, weight.group_size)
    step = groups.abs().amax(2, keepdim=True) / 448
    return ((groups / step).to(torch.float8_e4m3fn).double() * step).flatten(1)
