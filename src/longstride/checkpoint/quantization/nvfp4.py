"""NVFP4 weights: E2M1 values, two to a byte, with an E4M3 sub-scale for every 16 inputs and one global scale."""

from longstride.checkpoint.quantization.scheme import PER_TENSOR, BitPacking, QuantScheme, Span, TensorLayout
from longstride.checkpoint.tensors import FLOAT_DTYPES
from longstride.kernels.weights import WeightFormat

NVFP4_GROUP_SIZE = 16
_VALUES_PER_BYTE = 2


def nvfp4_scheme(values_suffix: str, global_scale_suffix: str, *, divides_by_scale: bool = False) -> QuantScheme:
    return QuantScheme(
        format=WeightFormat.NVFP4,
        values=TensorLayout(values_suffix, ("U8",), Span(1, _VALUES_PER_BYTE), packing=BitPacking(bits=4)),
        scales=TensorLayout(global_scale_suffix, FLOAT_DTYPES, PER_TENSOR),
        sub_scales=TensorLayout("_scale", ("F8_E4M3",), Span(1, NVFP4_GROUP_SIZE)),
        divides_by_scale=divides_by_scale,
    )
