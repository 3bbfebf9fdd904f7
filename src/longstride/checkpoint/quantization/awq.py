"""AWQ checkpoints in AutoAWQ's GEMM layout: 4-bit `qweight`, `qzeros` and `scales`."""

from longstride.checkpoint.quantization.method import QuantMethod, present_key, read_choice, read_group_size
from longstride.checkpoint.quantization.scheme import OUTPUT_DIM, QuantScheme, Span, TensorLayout, packed_int32_layout
from longstride.checkpoint.settings import Settings
from longstride.checkpoint.tensors import FLOAT_DTYPES
from longstride.checkpoint.weights.pack_spec import integer_format

AWQ_BITS = 4


class Awq(QuantMethod):
    def read_schemes(self, config: Settings) -> list[QuantScheme]:
        read_choice(config, "version", "gemm")
        read_choice(config, present_key(config, "bits", otherwise="w_bit"), AWQ_BITS)
        group_size = read_group_size(config, present_key(config, "q_group_size", otherwise="group_size"))

        # Stored zero points are followed even if the config says that there are none.
        schemes = [awq_scheme(group_size, is_symmetric=False)]
        if not config.get_bool("zero_point", default=True):
            schemes.append(awq_scheme(group_size, is_symmetric=True))
        return schemes


def awq_scheme(group_size: int, *, is_symmetric: bool) -> QuantScheme:
    zeros = packed_int32_layout(
        ".qzeros", AWQ_BITS, OUTPUT_DIM, group_size=group_size, is_transposed=True, has_awq_order=True
    )
    return QuantScheme(
        format=integer_format(AWQ_BITS, has_zeros=not is_symmetric),
        values=packed_int32_layout(".qweight", AWQ_BITS, OUTPUT_DIM, is_transposed=True, has_awq_order=True),
        scales=TensorLayout(".scales", FLOAT_DTYPES, Span(1, group_size), is_transposed=True),
        zeros=zeros,
    )
