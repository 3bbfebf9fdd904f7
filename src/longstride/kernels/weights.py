"""Weight formats, and the rules that quantize and dequantize a matrix."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels import affine
from longstride.kernels.grids import POSITIVE, expand_grid, load_grid

GROUP_SIZE = 32  # the consecutive inputs that share a scale when Longstride quantizes to integers
GROUP_SIZES = (32, 64, 128)  # the group sizes that kernels accept
_SUPER_GROUP_SIZE = 256  # a format with sub-scales may also have groups of this size
SCALE_SEARCH_OFFSETS = (-1.0, -0.5, 0.0, 0.5, 1.0)  # how far past the lowest code a group's largest weight is tried
FP8_MAX = 448.0
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
E8M0_BIAS = 127  # a scale byte b means 2^(b - 127)
SWIGLU_OAI_ALPHA = 1.702
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class WeightFormat(Enum):
    """How a matrix is stored. In a quantized format, a weight is (its value - its group's zero point) * its scale.

    The K-quants, which come from GGUF, scale on two levels. In place of zero points they have *sub-scales*: two int8
    numbers, a and b, for each 32 inputs.

    In a *codebook format*, a value is an index into the format's `codebook`, and a weight is that entry * (its
    sub-scale * its group's scale). Each 32 inputs have at most one sub-scale for each half. A *grid format* is a
    codebook format whose indices and sub-scales are compressed; see `grids`.
    """

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    INT8 = "int8"  # values from -128 to 127
    INT6 = "int6"  # -32 to 31; the LM head of an int4 model
    INT5 = "int5"  # -16 to 15
    INT4 = "int4"  # -8 to 7
    INT4_AFFINE = "int4-affine"  # the same, with a zero point in the low bits of each scale; see `affine`
    INT8_ZEROS = "int8-zeros"  # these two are the only formats with `zeros`, which have the values' range
    INT4_ZEROS = "int4-zeros"
    FP8 = "fp8"  # e4m3; a group may also be the whole row
    FP8_W8A8 = "fp8-w8a8"  # e4m3, and a GEMM first puts its input through `round_to_fp8` in the same groups
    MXFP4 = "mxfp4"  # a value is an index into FP4_VALUES, and a scale is an e8m0 byte; groups of 32 only
    INT4_MINS = "int4-mins"  # INT4_K with no sub-scales
    INT5_MINS = "int5-mins"
    INT4_K = "int4-k"  # values from 0 to 15; a group has two scales s and m, and a weight is value * s * a + m * b
    INT5_K = "int5-k"  # the same with values from 0 to 31
    INT6_K = "int6-k"  # -32 to 31; a weight is value * scale * a in the first 16 of 32 inputs, and * b in the rest

    # The codebook formats.
    IQ4 = "iq4"  # GGUF's IQ4_XS
    IQ4_NL = "iq4-nl"  # the same with no sub-scales
    INT3_K = "int3-k"
    INT2_K = "int2-k"  # scales s and m; a sub-scale byte is a + 16 * b, and a weight is value * (s * a) + m * b
    NVFP4 = "nvfp4"  # a sub-scale is the byte of an e4m3 number that is not negative; a group is the whole row

    # The grid formats, under their names in GGUF.
    IQ3_S = "iq3-s"
    IQ3_XXS = "iq3-xxs"
    IQ2_S = "iq2-s"
    IQ2_XS = "iq2-xs"
    IQ2_XXS = "iq2-xxs"

    @property
    def quantized(self) -> bool:
        return _STORAGE[self].scale_dtype is not None

    @property
    def has_zeros(self) -> bool:
        return self in (WeightFormat.INT8_ZEROS, WeightFormat.INT4_ZEROS)

    @property
    def has_sub_scales(self) -> bool:
        return self.num_sub_scales > 0

    @property
    def num_sub_scales(self) -> int:
        """The sub-scale bytes of each 32 inputs."""
        return _STORAGE[self].num_sub_scales

    @property
    def has_sub_blocks(self) -> bool:
        """Whether each 16 inputs may have a sub-scale of their own, and not each 32."""
        if self.has_grid:
            return self.bits == 2
        return self.num_sub_scales == 2 and self not in (WeightFormat.INT4_K, WeightFormat.INT5_K)

    @property
    def codebook(self) -> tuple[float, ...]:
        """What each index of a codebook format stands for, exactly even in bfloat16; else empty."""
        return _STORAGE[self].codebook

    @property
    def codebook_unit(self) -> float:
        """A power of two, of which every entry of the codebook is an int8 multiple."""
        return 1 / math.lcm(*(float(entry).as_integer_ratio()[1] for entry in self.codebook))

    @property
    def integer_codebook(self) -> list[int]:
        """The codebook in multiples of `codebook_unit`."""
        unit = self.codebook_unit
        return [round(entry / unit) for entry in self.codebook]

    @property
    def has_mins(self) -> bool:
        """Whether values are unsigned, and a group has a second scale for what a value of 0 stands for."""
        return _STORAGE[self].has_mins

    @property
    def has_grid(self) -> bool:
        return _STORAGE[self].has_grid

    def grid(self, device: torch.device) -> Tensor:
        """Returns the points of a grid format."""
        return load_grid(self.name, device)

    @property
    def has_super_groups(self) -> bool:
        """Whether a second level of scales lets a group be larger than any of GROUP_SIZES."""
        return self.has_sub_scales or self.has_grid

    def group_sizes(self, in_features: int) -> tuple[int, ...]:
        """Returns the group sizes that kernels accept for rows of this width."""
        if self is WeightFormat.NVFP4:
            return (in_features,)
        if self in (WeightFormat.MXFP4, WeightFormat.INT4_AFFINE):
            return (GROUP_SIZE,)
        if self is WeightFormat.FP8:
            return (*GROUP_SIZES, in_features)
        return (*GROUP_SIZES, _SUPER_GROUP_SIZE) if self.has_super_groups else GROUP_SIZES

    @property
    def inputs_per_value(self) -> int:
        """The inputs that one place on the second axis of the values stands for."""
        return GROUP_SIZE if self.has_grid else 1

    @property
    def dtype(self) -> torch.dtype:
        """The type in which `Kernels.pack` takes the values. Zero points and sub-scales are int8."""
        return _STORAGE[self].dtype

    @property
    def scale_dtype(self) -> torch.dtype:
        scale_dtype = _STORAGE[self].scale_dtype
        assert scale_dtype is not None, f"{self.value} has no scales"
        return scale_dtype

    @property
    def bits(self) -> int:
        """The bits of one weight, not counting the scales."""
        return _STORAGE[self].bits

    def nbytes(self, out_features: int, in_features: int, group_size: int = GROUP_SIZE) -> int:
        """Returns the bytes of a tightly packed matrix."""
        row_bytes = in_features * self.bits // 8
        num_groups = in_features // group_size
        if self.quantized:
            scales_per_group = 2 if self.has_mins else 1
            row_bytes += num_groups * scales_per_group * self.scale_dtype.itemsize
        if self.has_zeros:
            row_bytes += num_groups
        row_bytes += self.num_sub_scales * (in_features // GROUP_SIZE)
        return out_features * row_bytes

    def shapes(self, num_rows: int, in_features: int, group_size: int) -> list[tuple[int, ...]]:
        """Returns the shapes that `Kernels.pack` takes: of the values, any scales, and any zeros or sub-scales."""
        per_block = (num_rows, in_features // GROUP_SIZE)
        shapes: list[tuple[int, ...]] = [(*per_block, self.bits) if self.has_grid else (num_rows, in_features)]
        per_group = (num_rows, in_features // group_size)
        if self.quantized:
            shapes.append((*per_group, 2) if self.has_mins else per_group)
        if self.has_zeros:
            shapes.append(per_group)
        if self.has_sub_scales:
            shapes.append((*per_block, self.num_sub_scales))
        return shapes


class _Storage(NamedTuple):
    bits: int
    dtype: torch.dtype
    scale_dtype: torch.dtype | None = None
    num_sub_scales: int = 0
    codebook: tuple[float, ...] = ()
    has_mins: bool = False
    has_grid: bool = False


def _grid_storage(bits: int, num_sub_scales: int, magnitudes: tuple[float, ...]) -> _Storage:
    padded = (*magnitudes, *[0] * (POSITIVE - len(magnitudes)))
    codebook = tuple(sign * magnitude for sign in (-1, 1) for magnitude in padded)
    return _Storage(bits, torch.int32, torch.float16, num_sub_scales, codebook, has_grid=True)


_IQ2_MAGNITUDES = (1, 3.125, 5.375)
_STORAGE = {
    WeightFormat.FLOAT32: _Storage(32, torch.float32),
    WeightFormat.BFLOAT16: _Storage(16, torch.bfloat16),
    WeightFormat.FLOAT16: _Storage(16, torch.float16),
    WeightFormat.INT8: _Storage(8, torch.int8, torch.float16),
    WeightFormat.INT6: _Storage(6, torch.int8, torch.float16),
    WeightFormat.INT5: _Storage(5, torch.int8, torch.float16),
    WeightFormat.INT4: _Storage(4, torch.int8, torch.float16),
    WeightFormat.INT4_AFFINE: _Storage(4, torch.int8, torch.int16),
    WeightFormat.INT8_ZEROS: _Storage(8, torch.int8, torch.float16),
    WeightFormat.INT4_ZEROS: _Storage(4, torch.int8, torch.float16),
    WeightFormat.FP8: _Storage(8, torch.float8_e4m3fn, torch.float32),
    WeightFormat.FP8_W8A8: _Storage(8, torch.float8_e4m3fn, torch.float32),
    WeightFormat.MXFP4: _Storage(4, torch.uint8, torch.uint8),
    WeightFormat.INT4_MINS: _Storage(4, torch.int8, torch.float16, has_mins=True),
    WeightFormat.INT5_MINS: _Storage(5, torch.int8, torch.float16, has_mins=True),
    WeightFormat.INT4_K: _Storage(4, torch.int8, torch.float16, 2, has_mins=True),
    WeightFormat.INT5_K: _Storage(5, torch.int8, torch.float16, 2, has_mins=True),
    WeightFormat.INT6_K: _Storage(6, torch.int8, torch.float16, 2),
    WeightFormat.IQ4: _Storage(4, torch.int8, torch.float16, 1, IQ4_VALUES),
    WeightFormat.IQ4_NL: _Storage(4, torch.int8, torch.float16, 0, IQ4_VALUES),
    WeightFormat.INT3_K: _Storage(3, torch.int8, torch.float16, 2, (-4, -3, -2, -1, 0, 1, 2, 3)),
    WeightFormat.INT2_K: _Storage(2, torch.int8, torch.float16, 2, (0, 1, 2, 3), has_mins=True),
    WeightFormat.NVFP4: _Storage(4, torch.int8, torch.float32, 2, FP4_VALUES),
    WeightFormat.IQ3_S: _grid_storage(3, 2, (1, 3, 5, 7, 9, 11, 13, 15)),
    WeightFormat.IQ3_XXS: _grid_storage(3, 0, (1, 3, 5, 7, 9, 11, 13, 15.5)),
    WeightFormat.IQ2_S: _grid_storage(2, 2, _IQ2_MAGNITUDES),
    WeightFormat.IQ2_XS: _grid_storage(2, 1, _IQ2_MAGNITUDES),
    WeightFormat.IQ2_XXS: _grid_storage(2, 0, _IQ2_MAGNITUDES),
}


@dataclass(frozen=True)
class RMSNorm:
    """The parameters of x / sqrt(mean(x^2) + eps) * weight, over the last dimension."""

    weight: Tensor
    eps: float


class Activation(Enum):
    """The function that a GEMM applies to its result or, if its weight is gated, to the gate."""

    IDENTITY = "identity"
    SILU = "silu"
    GELU_TANH = "gelu_tanh"
    RELU2 = "relu2"  # relu(x)^2
    SWIGLU_OAI = "swiglu_oai"  # gpt-oss's x * sigmoid(SWIGLU_OAI_ALPHA * x); as a gate, it multiplies up + 1


@dataclass
class Weight:
    """An [out_features, in_features] matrix for each of `num_experts`, packed in its back end's own layout.

    In a quantized format, 32 and `group_size` divide `in_features`. The first half of a `gated` matrix's rows is the
    gate projection and the second half the up projection, so its GEMM gives activation(gate) * up, half as wide.
    """

    out_features: int
    in_features: int
    format: WeightFormat
    gated: bool
    data: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None  # zero points or sub-scales
    group_size: int = GROUP_SIZE
    num_experts: int = 1
    # A gated weight's gate and up projections as two plain matrices, if their formats differ. They alone then hold
    # rows, and the format, data and group size here repeat the gate's.
    halves: "tuple[Weight, Weight] | None" = None

    # The rest is not packed. The loader or the model sets it.
    bias: Tensor | None = None  # float32 [num_experts * out_features], added before the activation
    input_permutation: Tensor | None = None  # int32 [num_experts, in_features]: the input of each stored column
    num_padding_columns: int = 0  # stored columns beyond the number of inputs; the permutation has -1, for a zero
    output_scale: float = 1.0  # multiplies a GEMM's result with its bias, and an embedding's rows; 1 if gated
    swiglu_limit: float = math.inf  # if gated, the gate is clamped from above to this, and up to plus or minus this
    activation: Activation = Activation.IDENTITY  # a gated weight starts with SILU

    def __post_init__(self) -> None:
        if self.gated and self.activation is Activation.IDENTITY:
            self.activation = Activation.SILU

    @property
    def num_inputs(self) -> int:
        """The width of what each matrix multiplies."""
        return self.in_features - self.num_padding_columns

    @property
    def has_activation(self) -> bool:
        """Whether this is the first projection of an MLP."""
        return self.activation is not Activation.IDENTITY

    @property
    def nbytes(self) -> int:
        tensors = [self.bias, self.input_permutation]
        for part in self.halves or (self,):
            tensors += [part.data, part.scales, part.zeros]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def join_halves(gate: Weight, up: Weight) -> Weight:
    """Returns the gated weight whose `halves` are these."""
    return replace(gate, out_features=2 * gate.out_features, gated=True, halves=(gate, up))


def quantize(rows: Tensor, format: WeightFormat, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns values and scales. Integers have a scale for each 32 inputs, and FP8 has one for each row.

    INT4_AFFINE alone takes `importance`, from `affine.column_importance`.
    """
    if format is WeightFormat.INT4_AFFINE:
        assert importance is not None
        return affine.quantize_affine(rows, importance)
    if format is WeightFormat.FP8:
        return round_to_fp8(rows, group_size=rows.shape[1])

    groups = _split_groups(rows, GROUP_SIZE)
    if format is WeightFormat.INT8:
        absmax = groups.abs().amax(2, keepdim=True)
        scales = (absmax / 127).half()
        scaled = (groups / scales).nan_to_num(0, 0, 0)
        codes = scaled.round().clamp(-127, 127)
    else:
        codes, scales = _search_scales(groups, limit=2 ** (format.bits - 1))

    values = codes.to(torch.int8).flatten(1)
    return values, scales.half().squeeze(2)


def round_to_fp8(rows: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Returns e4m3 values, and for each group the float32 scale that takes its largest magnitude to FP8_MAX."""
    groups = _split_groups(rows, group_size)
    absmax = groups.abs().amax(2, keepdim=True)
    scales = absmax.clamp_min(1e-30) / FP8_MAX
    scaled = (groups / scales).clamp(-FP8_MAX, FP8_MAX)
    values = scaled.to(torch.float8_e4m3fn).flatten(1)
    return values, scales.squeeze(2)


def _search_scales(groups: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Returns codes from -limit to limit - 1, and scales.

    It tries several codes for each group's largest weight, fits the scale to each rounding by weighted least squares,
    and keeps the best fit. An error counts for more on a large weight. Plain least squares clips those, and on real
    models does no better than no search.
    """
    largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    relative = (groups / largest).nan_to_num(0, 0, 0)

    squares = groups.square()
    importance = (squares + squares.mean(2, keepdim=True)).sqrt()
    weighted = importance * groups

    best_codes = torch.zeros_like(groups)
    best_scales = torch.zeros_like(largest)
    best_gain = torch.zeros_like(largest)
    for offset in SCALE_SEARCH_OFFSETS:
        largest_code = -(limit + offset)
        codes = (relative * largest_code).round_().clamp_(-limit, limit - 1)
        correlation = (weighted * codes).sum(2, keepdim=True)
        scales = correlation / (importance * codes * codes).sum(2, keepdim=True)

        # This is the fall in the weighted squared error. For a group of zeros it is NaN, and so never better.
        gain = correlation * scales
        is_better = gain > best_gain
        best_codes = codes.where(is_better, best_codes)
        best_scales = scales.where(is_better, best_scales)
        best_gain = gain.where(is_better, best_gain)
    return best_codes, best_scales


def dequantize(
    values: Tensor, scales: Tensor, zeros: Tensor | None = None, format: WeightFormat | None = None
) -> Tensor:
    """Returns float32 rows from what `Kernels.pack` takes.

    The types and shapes tell the group size and the format, except that a codebook format must be named.
    """
    if format is not None and format.codebook:
        if format.has_grid:
            values, zeros = expand_grid(values, zeros, format.grid(values.device))
        return _dequantize_codebook(values, scales, _or_ones(zeros, values), format)
    has_mins = scales.dim() == 3
    if has_mins or (zeros is not None and zeros.dim() == 3):
        return _dequantize_k_quant(values, scales, sub_scales=_or_ones(zeros, values))

    if values.dtype == torch.uint8:  # MXFP4
        fp4_values = torch.tensor(FP4_VALUES, device=values.device)
        values = fp4_values[values.int()]
        scales = torch.exp2(scales.float() - E8M0_BIAS)
    if scales.dtype == torch.int16:  # INT4_AFFINE
        scales, zeros = affine.split_words(scales)

    num_groups = scales.shape[1]
    groups = torch.unflatten(values.float(), 1, (num_groups, -1))
    if zeros is not None:
        groups = groups - zeros[..., None]
    return (groups * scales.float()[..., None]).flatten(1)


def _or_ones(sub_scales: Tensor | None, values: Tensor) -> Tensor:
    """Returns the sub-scales, which are 1 in a format that stores none."""
    num_rows, in_features = values.shape
    return values.new_ones(num_rows, in_features // GROUP_SIZE, 2) if sub_scales is None else sub_scales


def _dequantize_codebook(values: Tensor, scales: Tensor, sub_scales: Tensor, format: WeightFormat) -> Tensor:
    num_rows, num_groups = scales.shape[:2]
    sub_scales = sub_scales.reshape(num_rows, num_groups, -1, 1)
    group_scales = scales.float().reshape(num_rows, num_groups, 1, -1)
    codebook = torch.tensor(format.codebook, dtype=torch.float32, device=values.device)
    entries = codebook[values.int()].reshape(*sub_scales.shape[:3], -1)  # [rows, groups, sub-blocks, inputs]

    if format.has_mins:
        steps = (sub_scales & 15) * group_scales[..., :1]
        mins = (sub_scales >> 4 & 15) * group_scales[..., 1:]
        return (entries * steps + mins).flatten(1)

    if format is WeightFormat.NVFP4:
        sub_scales = sub_scales.view(torch.float8_e4m3fn)
    return (entries * (sub_scales.float() * group_scales)).flatten(1)


def _dequantize_k_quant(values: Tensor, scales: Tensor, sub_scales: Tensor) -> Tensor:
    num_rows, num_groups = scales.shape[:2]
    group_scales = scales.float().reshape(num_rows, num_groups, 1, -1)
    sub_scales = torch.unflatten(sub_scales, 1, (num_groups, -1))
    pairs = (sub_scales * group_scales).flatten(1, 2)  # [rows, in_features / 32, 2]

    has_mins = scales.dim() == 3
    if not has_mins:
        return dequantize(values, pairs.flatten(1))  # each of a pair scales 16 inputs

    steps = pairs[..., :1]
    mins = pairs[..., 1:]
    return (values.reshape(num_rows, -1, GROUP_SIZE) * steps + mins).flatten(1)


def _split_groups(rows: Tensor, group_size: int) -> Tensor:
    return torch.unflatten(rows.float(), 1, (-1, group_size))
