"""MXFP4 checkpoints: E2M1 values, two to a byte, with an E8M0 scale for every 32 inputs."""

from longstride.checkpoint.quantization.method import QuantMethod
from longstride.checkpoint.quantization.scheme import BitPacking, QuantScheme, Span, TensorLayout
from longstride.checkpoint.settings import Settings
from longstride.checkpoint.tensors import E8M0_DTYPES
from longstride.kernels.weights import WeightFormat

MXFP4_GROUP_SIZE = 32
_VALUES_PER_BYTE = 2


class Mxfp4(QuantMethod):
    """Reads the layout of gpt-oss, in which the bytes of each group have a dimension of their own."""

    def read_schemes(self, config: Settings) -> list[QuantScheme]:
        bytes_per_group = MXFP4_GROUP_SIZE // _VALUES_PER_BYTE
        return [mxfp4_scheme("_blocks", "_scales", inner_dim=bytes_per_group)]


def mxfp4_scheme(values_suffix: str, scales_suffix: str, inner_dim: int | None = None) -> QuantScheme:
    values = TensorLayout(
        values_suffix, ("U8", "I8"), Span(1, _VALUES_PER_BYTE), packing=BitPacking(bits=4), inner_dim=inner_dim
    )
    scales = TensorLayout(scales_suffix, E8M0_DTYPES, Span(1, MXFP4_GROUP_SIZE))
    return QuantScheme(WeightFormat.MXFP4, values, scales)
