"""A `Weight` as kernels take it."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.fp8 import view_as_fp8
from longstride.kernels.triton.gemm.packing import in_units
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.weights import GROUPS, Weight, WeightFormat

_EXPONENTS = {WeightFormat.FP8: 4, WeightFormat.MXFP4: 2}


class Matrix(NamedTuple):
    """One argument, whose fields in capitals are constants of the compiled kernel."""

    data: Tensor
    scales: Tensor | None  # as whole words if it is in units, like the next two
    zeros: Tensor | None
    factors: Tensor | None
    bias: Tensor | None
    gain: float
    limit: float | None
    outputs: int
    inputs: int
    BITS: Any  # 0 unless it is in units
    EXPONENT: Any  # how many of those bits are an exponent
    GROUP: Any  # 0 for the whole row
    GATED: Any


def as_matrix(gpu: Gpu, weight: Weight) -> Matrix:
    format, data, scales, zeros = weight.format, weight.data, weight.scales, weight.zeros
    if format is WeightFormat.FP8_W8A8:
        data = view_as_fp8(gpu, data)
    elif scales is not None:
        scales = scales.flatten(2).view(torch.int64 if format is WeightFormat.FP8 or format.has_minima else torch.int32)
        zeros = None if zeros is None else zeros.flatten(2).view(torch.int32)
    zeros, factors = (None, zeros) if format.has_factors else (zeros, None)
    bits = format.bits if in_units(format) else 0
    group = weight.group_size if weight.group_size in GROUPS or format.has_factors else 0
    constants = map(tl.constexpr, (bits, _EXPONENTS.get(format, 0), group, weight.gated))
    gain, limit = float(weight.output_scale), float(weight.swiglu_limit) if weight.swiglu_limit < math.inf else None
    return Matrix(
        data, scales, zeros, factors, weight.bias, gain, limit, weight.out_features, weight.in_features, *constants
    )
