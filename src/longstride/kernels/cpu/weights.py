"""Converts packed weights into native arguments. csrc/kernels/gemm/formats/packing.h describes their layout."""

import torch
import torch.nn.functional as F

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.checks import require
from longstride.kernels.cpu.recording import NULL, Recording
from longstride.kernels.weights import GROUP_SIZE, GROUP_SIZES, K_QUANT_GROUP_SIZES, Weight, WeightFormat

NO_WEIGHT = _native.Weight(
    data=NULL,
    out_features=0,
    in_features=0,
    group_size=GROUP_SIZE,
    num_experts=0,
    format=_native.Format.FLOAT32,
    gated=False,
    bias=NULL,
    input_permutation=NULL,
    output_scale=1.0,
    swiglu_limit=0.0,
    activation=_native.Activation.IDENTITY,
    codebook=NULL,
    codebook_unit=1.0,
)

_CODEBOOK_SIZE = 16  # the bytes of the table in a byte shuffle
_CODEBOOKS = {
    format: F.pad(
        torch.tensor(format.integer_codebook, dtype=torch.int8, device="cpu"), (0, _CODEBOOK_SIZE - 2**format.bits)
    )
    for format in WeightFormat
    if format.codebook
}


def native_format(format: WeightFormat) -> _native.Format:
    """Codebook formats of one width share their kernels, unless their scales are special."""
    if format.name in _native.Format.__members__:
        return _native.Format[format.name]
    return _native.Format[f"CODEBOOK{format.bits}"]


def packed_bytes(isa: _native.Isa, weight: Weight) -> int:
    """Returns the size of `weight.data`, having checked that the kernels can multiply a weight of this shape."""
    if weight.format.quantized:
        _check_group_size(weight)
    return isa.packed_weight_bytes(_describe(weight))


def convert_packed_data(rec: Recording, weight: Weight) -> _native.Weight:
    """Converts a weight without its bias and its input permutation, which `pack` and `unpack` do not read."""
    return _describe(weight, data=_data_address(rec, weight))


def convert_weight(rec: Recording, weight: Weight) -> _native.Weight:
    bias = rec.optional_address(weight.bias, torch.float32, weight.num_experts * weight.out_features)
    permutation = rec.optional_address(weight.input_permutation, torch.int32, weight.num_experts, weight.in_features)
    if weight.input_permutation is not None:
        largest_index = weight.input_permutation.numpy().view("uint32").max()  # a negative index counts as huge
        require(largest_index < weight.in_features, "an input permutation of the matrix's own inputs")

    return _describe(weight, data=_data_address(rec, weight), bias=bias, input_permutation=permutation)


def _data_address(rec: Recording, weight: Weight) -> int:
    return rec.address(weight.data, torch.uint8, packed_bytes(rec.isa, weight))


def _describe(weight: Weight, *, data: int = NULL, bias: int = NULL, input_permutation: int = NULL) -> _native.Weight:
    codebook = _CODEBOOKS.get(weight.format)
    return _native.Weight(
        data=data,
        out_features=weight.out_features,
        in_features=weight.in_features,
        group_size=weight.group_size,
        num_experts=weight.num_experts,
        format=native_format(weight.format),
        gated=weight.gated,
        bias=bias,
        input_permutation=input_permutation,
        output_scale=weight.output_scale,
        swiglu_limit=weight.swiglu_limit,
        activation=_native.Activation[weight.activation.name],
        codebook=NULL if codebook is None else codebook.data_ptr(),
        codebook_unit=weight.format.codebook_unit,
    )


def _check_group_size(weight: Weight) -> None:
    group_sizes = _supported_group_sizes(weight)
    require(weight.group_size in group_sizes, f"a group size among {group_sizes} for {weight.format.value}")

    has_whole_groups = weight.in_features % GROUP_SIZE == 0 and weight.in_features % weight.group_size == 0
    require(has_whole_groups, f"a multiple of {GROUP_SIZE} input features, in whole groups, to quantize")


def _supported_group_sizes(weight: Weight) -> tuple[int, ...]:
    if weight.format is WeightFormat.NVFP4:
        return (weight.in_features,)
    if weight.format.has_sub_scales:
        return K_QUANT_GROUP_SIZES
    if weight.format is WeightFormat.MXFP4:
        return (GROUP_SIZE,)
    if weight.format is WeightFormat.FP8:
        return (*GROUP_SIZES, weight.in_features)
    return GROUP_SIZES
