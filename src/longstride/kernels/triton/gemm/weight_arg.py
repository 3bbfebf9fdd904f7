"""Turns a `Weight` into one kernel argument."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.fp8 import view_as_fp8
from longstride.kernels.triton.gemm.packing import FRAGMENT_COLUMNS, PANEL_ROWS, needs_lookup, uses_fragment_layout
from longstride.kernels.triton.gemm.planes import plane_constants
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.weights import GROUP_SIZES, Weight, WeightFormat

# The sizes of `packing`, as kernels read them.
PANEL_N = tl.constexpr(PANEL_ROWS)
FRAGMENT_K = tl.constexpr(FRAGMENT_COLUMNS)

_EXPONENT_BITS = {WeightFormat.FP8: 4, WeightFormat.MXFP4: 2, WeightFormat.NVFP4: 2}
_CODEBOOKS = {
    format: int.from_bytes(map(abs, format.integer_codebook), "little")
    for format in WeightFormat
    if needs_lookup(format)
}


class WeightArg(NamedTuple):
    """A packed weight as kernels take it. The fields in capitals are compile-time constants."""

    data: Tensor
    scales: Tensor | None  # in the fragment layout, this and the next two are viewed as whole words
    zeros: Tensor | None
    sub_scales: Tensor | None
    grid: Tensor | None
    bias: Tensor | None
    output_scale: float
    swiglu_limit: float | None
    out_features: int
    in_features: int
    gate: Any  # these two are the WeightArgs of any halves
    up: Any
    HAS_HALVES: tl.constexpr
    BITS: tl.constexpr  # the width of a code in the fragment layout, or 0 if the data is row-major
    EXPONENT_BITS: tl.constexpr  # how many of those bits are an exponent; 0 for integers
    PLANE_SHIFTS: tl.constexpr  # these two are from `plane_constants`
    PLANE_MASKS: tl.constexpr
    GROUP_SIZE: tl.constexpr  # the inputs that share a scale, or 0 if a whole row does
    NUM_SUB_SCALES: tl.constexpr
    HAS_SUB_BLOCKS: tl.constexpr  # whether each 16 inputs have a sub-scale of their own
    HAS_MINS: tl.constexpr
    IS_AFFINE: tl.constexpr  # whether a scale's low bits are a zero point
    IS_MXFP4: tl.constexpr
    CODEBOOK: tl.constexpr  # as `codebook` takes it, or 0 if codes are not looked up
    CODEBOOK_UNIT: tl.constexpr
    GATED: tl.constexpr
    ACTIVATION: tl.constexpr  # the value of an `Activation`


def weight_arg(gpu: Gpu, weight: Weight) -> WeightArg:
    format = weight.format
    data = weight.data
    scales = weight.scales
    zeros = weight.zeros
    if format is WeightFormat.FP8_W8A8:
        data = view_as_fp8(gpu, data)
    elif scales is not None:
        # A word holds the scales of rows r and r + 8. They may be float32, and with mins a row has two.
        has_wide_scales = format.scale_dtype == torch.float32 or format.has_mins
        scales = scales.flatten(2).view(torch.int64 if has_wide_scales else torch.int32)
        if zeros is not None:
            zeros = zeros.flatten(2).view(torch.int32)

    has_groups = weight.group_size in GROUP_SIZES or (format.has_super_groups and format is not WeightFormat.NVFP4)
    has_limit = weight.swiglu_limit < math.inf
    planes = plane_constants(format.bits if uses_fragment_layout(format) else 0)
    return WeightArg(
        data=data,
        scales=scales,
        zeros=None if format.has_sub_scales else zeros,
        sub_scales=zeros if format.has_sub_scales else None,
        grid=format.grid(data.device) if format.has_grid else None,
        bias=weight.bias,
        output_scale=float(weight.output_scale),
        swiglu_limit=float(weight.swiglu_limit) if has_limit else None,
        out_features=weight.out_features,
        in_features=weight.in_features,
        gate=weight_arg(gpu, weight.halves[0]) if weight.halves else None,
        up=weight_arg(gpu, weight.halves[1]) if weight.halves else None,
        HAS_HALVES=tl.constexpr(weight.halves is not None),
        BITS=tl.constexpr(format.bits if uses_fragment_layout(format) else 0),
        EXPONENT_BITS=tl.constexpr(_EXPONENT_BITS.get(format, 0)),
        PLANE_SHIFTS=tl.constexpr(planes["PLANE_SHIFTS"]),
        PLANE_MASKS=tl.constexpr(planes["PLANE_MASKS"]),
        GROUP_SIZE=tl.constexpr(weight.group_size if has_groups else 0),
        NUM_SUB_SCALES=tl.constexpr(format.num_sub_scales),
        HAS_SUB_BLOCKS=tl.constexpr(format.has_sub_blocks),
        HAS_MINS=tl.constexpr(format.has_mins),
        IS_AFFINE=tl.constexpr(format is WeightFormat.INT4_AFFINE),
        IS_MXFP4=tl.constexpr(format is WeightFormat.MXFP4),
        CODEBOOK=tl.constexpr(_CODEBOOKS.get(format, 0)),
        CODEBOOK_UNIT=tl.constexpr(format.codebook_unit),
        GATED=tl.constexpr(weight.gated),
        ACTIVATION=tl.constexpr(weight.activation.value),
    )
