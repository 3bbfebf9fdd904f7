"""Weight formats, and the rule that quantises a matrix."""

import math
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

GROUP = 32  # consecutive inputs that share a scale when Longstride quantises to integers
GROUPS = (32, 64, 128)  # those that kernels take
K_GROUPS = (*GROUPS, 256)  # the same for a format with factors
STRETCHES = (-1.0, -0.5, 0.0, 0.5, 1.0)  # how far past the lowest code a group's largest weight is tried
FP8_MAX = 448.0
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class WeightFormat(Enum):
    """How a matrix is stored. In a quantised one, a weight is (its value - its group's zero) * its group's scale.

    The K formats scale on two levels. In place of zeros they have *factors*: two int8, a and b, for each 32 inputs.
    """

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    INT8 = "int8"  # values -128 to 127
    INT6 = "int6"  # -32 to 31; the head of an int4 model
    INT4 = "int4"  # -8 to 7
    INT8_ZEROS = "int8-zeros"  # the only formats with zeros, which have the values' range
    INT4_ZEROS = "int4-zeros"
    FP8 = "fp8"  # e4m3; its group may also be the whole row
    FP8_W8A8 = "fp8-w8a8"  # e4m3, and a product first takes its input through `round_to_fp8` in the same groups
    MXFP4 = "mxfp4"  # a value is an index into FP4_VALUES, and a scale byte b is 2^(b - 127); groups of 32 only
    INT4_K = "int4-k"  # values 0 to 15; a group has two scales s and m, and a weight is value * s * a + m * b
    INT5_K = "int5-k"  # the same with values 0 to 31
    INT6_K = "int6-k"  # -32 to 31; a weight is value * scale * a in the first 16 of the 32 inputs, and then * b

    @property
    def quantized(self) -> bool:
        return "float" not in self.value

    @property
    def has_zeros(self) -> bool:
        return self.value.endswith("zeros")

    @property
    def has_factors(self) -> bool:
        return self.value.endswith("-k")

    @property
    def has_minima(self) -> bool:
        """Whether values are unsigned, and a group has a second scale for what a value of 0 stands for."""
        return self in (WeightFormat.INT4_K, WeightFormat.INT5_K)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the values, and zeros or factors, that `Kernels.pack` takes."""
        dtype: torch.dtype = _PARTS[self.value[:3]][0] if self.quantized else getattr(torch, self.value)
        return dtype

    @property
    def scale_dtype(self) -> torch.dtype:
        return _PARTS[self.value[:3]][1]

    @property
    def bits(self) -> int:
        """Bits a weight, without the scales."""
        return int(next(filter(str.isdigit, self.value))) if self.quantized else 8 * self.dtype.itemsize

    def nbytes(self, outputs: int, inputs: int, group: int = GROUP) -> int:
        header = self.scale_dtype.itemsize * (1 + self.has_minima) + self.has_zeros if self.quantized else 0
        return outputs * (inputs * self.bits // 8 + inputs // group * header + inputs // GROUP * 2 * self.has_factors)

    def shapes(self, rows: int, inputs: int, group: int) -> list[tuple[int, ...]]:
        """Those of what `Kernels.pack` takes: the values, any scales, and any zeros or factors."""
        groups = (rows, inputs // group)
        if self.has_factors:
            return [(rows, inputs), (*groups, 2) if self.has_minima else groups, (rows, inputs // GROUP, 2)]
        return [(rows, inputs), *[groups] * (self.quantized + self.has_zeros)]


_PARTS = {
    "int": (torch.int8, torch.float16),
    "fp8": (torch.float8_e4m3fn, torch.float32),
    "mxf": (torch.uint8, torch.uint8),
}


@dataclass(frozen=True)
class RMSNorm:
    """x / sqrt(mean(x^2) + eps) * weight, over the last dimension."""

    weight: Tensor
    eps: float


@dataclass
class Weight:
    """A matrix of [outputs, inputs] for each of `experts`, packed as its back end likes.

    In a quantised format GROUP and `group` divide `inputs`. The first half of a `gated` matrix's rows is the gate and
    the second the up projection: its product is silu(gate) * up, half as wide. The last four fields are not packed,
    and the loader sets them.
    """

    out_features: int
    in_features: int
    format: WeightFormat
    gated: bool
    data: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None  # or factors
    group_size: int = GROUP
    num_experts: int = 1
    bias: Tensor | None = None  # float32 [experts * outputs], added before the gate
    input_permutation: Tensor | None = None  # int32 [experts, inputs]: the input that each stored column multiplies
    output_scale: float = 1.0  # multiplies a product with its bias, and the rows of a table; 1 if gated
    swiglu_limit: float = math.inf  # if gated, the gate is held below this, and the up projection within it of 0

    @property
    def nbytes(self) -> int:
        return sum(
            part.nbytes
            for part in (self.data, self.scales, self.zeros, self.bias, self.input_permutation)
            if part is not None
        )


def quantize(rows: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    """Values and scales: for INT8, INT6 and INT4 in groups of GROUP, and for FP8 with one scale a row."""
    if format is WeightFormat.FP8:
        return round_to_fp8(rows, rows.shape[1])
    groups = torch.unflatten(rows.float(), 1, (-1, GROUP))
    if format is WeightFormat.INT8:
        scales = (groups.abs().amax(2, keepdim=True) / 127).half()
        codes = (groups / scales).nan_to_num(0, 0, 0).round().clamp(-127, 127)
    else:
        codes, scales = _search(groups, 2 ** (format.bits - 1))
    return codes.to(torch.int8).flatten(1), scales.half().squeeze(2)


def round_to_fp8(rows: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """e4m3 values, and for each group the float32 scale that takes its largest magnitude to FP8_MAX."""
    groups = torch.unflatten(rows.float(), 1, (-1, group))
    scales = groups.abs().amax(2, keepdim=True).clamp_min(1e-30) / FP8_MAX
    return (groups / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).flatten(1), scales.squeeze(2)


def _search(groups: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Tries several codes for a group's largest weight, fits the scale to each rounding, and keeps the best fit.

    An error counts for more on a large weight. Plain least squares clips those, and on real models does no better than
    no search.
    """
    peak = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    squares = groups.square()
    importance = (squares + squares.mean(2, keepdim=True)).sqrt()
    weighted = importance * groups
    relative = (groups / peak).nan_to_num(0, 0, 0)
    best_codes, best_scales, best_fit = torch.zeros_like(groups), torch.zeros_like(peak), torch.zeros_like(peak)
    for stretch in STRETCHES:
        codes = (relative * -(limit + stretch)).round_().clamp_(-limit, limit - 1)
        match = (weighted * codes).sum(2, keepdim=True)
        scales = match / (importance * codes * codes).sum(2, keepdim=True)
        fit = match * scales  # what the weighted squared error falls by; NaN, and so never better, for a group of zeros
        better = fit > best_fit
        best_codes, best_scales = codes.where(better, best_codes), scales.where(better, best_scales)
        best_fit = fit.where(better, best_fit)
    return best_codes, best_scales


def dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """Float32 rows from what `Kernels.pack` takes, whose types and shapes tell the format and the group."""
    if values.dtype == torch.uint8:
        values, scales = torch.tensor(FP4_VALUES, device=values.device)[values.int()], torch.exp2(scales.float() - 127)
    if zeros is not None and zeros.dim() == 3:
        upper = scales.float().reshape(*scales.shape[:2], 1, -1)
        pairs = (torch.unflatten(zeros, 1, (scales.shape[1], -1)) * upper).flatten(1, 2)
        if scales.dim() == 2:
            return dequantize(values, pairs.flatten(1))
        return (values.reshape(len(values), -1, GROUP) * pairs[..., :1] + pairs[..., 1:]).flatten(1)
    groups = torch.unflatten(values.float(), 1, (scales.shape[1], -1))
    return ((groups if zeros is None else groups - zeros[..., None]) * scales.float()[..., None]).flatten(1)
