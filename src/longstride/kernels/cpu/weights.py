"""Converts packed weights into native arguments. csrc/kernels/gemm/formats/packing.h describes their layout."""

from typing import Any

import torch

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.checks import require
from longstride.kernels.cpu.recording import NULL, Recording
from longstride.kernels.weights import GROUP_SIZE, Weight, WeightFormat

_CPU = torch.device("cpu")
_CODEBOOKS = {
    format: torch.tensor(format.integer_codebook, dtype=torch.int8, device=_CPU)
    for format in WeightFormat
    if len(format.codebook) == 16  # the smaller codebooks are plain integers
}
# These formats are others whose sub-scales are all 1.
_SHARED_KERNELS = {
    WeightFormat.INT4_MINS: WeightFormat.INT4_K,
    WeightFormat.INT5_MINS: WeightFormat.INT5_K,
    WeightFormat.IQ4_NL: WeightFormat.IQ4,
}


def native_format(format: WeightFormat) -> _native.Format:
    if format.has_grid:
        return _native.Format[f"GRID{format.bits}"]
    return _native.Format[_SHARED_KERNELS.get(format, format).name]


def packed_bytes(isa: _native.Isa, weight: Weight) -> int:
    """Returns the size of `weight.data`, having checked that the kernels can multiply a weight of this shape."""
    if weight.format.quantized:
        _check_group_size(weight)
    return isa.packed_weight_bytes(_describe(weight))


def convert_packed_data(rec: Recording, weight: Weight) -> _native.Weight:
    """Converts a weight without its bias and its input permutation, which `pack` and `unpack` do not read."""
    require(weight.halves is None, "a weight that holds its own rows")
    return _describe(weight, data=_data_address(rec, weight))


def convert_weight(rec: Recording, weight: Weight) -> _native.Weight:
    bias = rec.optional_address(weight.bias, torch.float32, weight.num_experts * weight.out_features)
    permutation = rec.optional_address(weight.input_permutation, torch.int32, weight.num_experts, weight.in_features)
    if weight.input_permutation is not None:
        indices = weight.input_permutation.numpy()
        require(
            indices.min() >= -1 and indices.max() < weight.num_inputs, "an input permutation of the matrix's own inputs"
        )
    else:
        require(weight.num_padding_columns == 0, "an input permutation to go with padding columns")

    if weight.halves is None:
        return _describe(weight, data=_data_address(rec, weight), bias=bias, input_permutation=permutation)

    gate, up = weight.halves
    shape = (weight.num_experts, weight.out_features / 2, weight.in_features)
    has_shape = all((half.num_experts, half.out_features, half.in_features) == shape for half in weight.halves)
    require(has_shape and weight.gated and permutation == NULL, "two plain halves of a gated matrix")
    require((weight.format, weight.group_size) == (gate.format, gate.group_size), "a weight in the format of its gate")
    up_storage = _native.WeightStorage(**_storage_fields(up, _data_address(rec, up)))
    return _describe(weight, data=_data_address(rec, gate), bias=bias, up=up_storage)


def _data_address(rec: Recording, weight: Weight) -> int:
    return rec.address(weight.data, torch.uint8, packed_bytes(rec.isa, weight))


def _storage_fields(weight: Weight, data: int) -> dict[str, Any]:
    format = weight.format
    codebook = _CODEBOOKS.get(format)
    return {
        "data": data,
        "format": native_format(format),
        "group_size": weight.group_size,
        "num_sub_scales": format.num_sub_scales,
        "codebook": NULL if codebook is None else codebook.data_ptr(),
        "codebook_unit": format.codebook_unit,
        "grid": format.grid(_CPU).data_ptr() if format.has_grid else NULL,
    }


_EMPTY_WEIGHT = Weight(0, 0, WeightFormat.FLOAT32, gated=False, data=torch.empty(0), num_experts=0)
_NO_STORAGE = _native.WeightStorage(**_storage_fields(_EMPTY_WEIGHT, NULL))


def _describe(
    weight: Weight,
    *,
    data: int = NULL,
    bias: int = NULL,
    input_permutation: int = NULL,
    up: _native.WeightStorage = _NO_STORAGE,
) -> _native.Weight:
    return _native.Weight(
        **_storage_fields(weight, data),
        up=up,
        out_features=weight.out_features,
        in_features=weight.in_features,
        num_experts=weight.num_experts,
        gated=weight.gated,
        bias=bias,
        input_permutation=input_permutation,
        output_scale=weight.output_scale,
        swiglu_limit=weight.swiglu_limit,
        activation=_native.Activation[weight.activation.name],
    )


NO_WEIGHT = _describe(_EMPTY_WEIGHT)


def _check_group_size(weight: Weight) -> None:
    group_sizes = weight.format.group_sizes(weight.in_features)
    require(weight.group_size in group_sizes, f"a group size among {group_sizes} for {weight.format.value}")

    has_whole_groups = weight.in_features % GROUP_SIZE == 0 and weight.in_features % weight.group_size == 0
    require(has_whole_groups, f"a multiple of {GROUP_SIZE} input features, in whole groups, to quantize")
