"""GPTQ checkpoints, as AutoGPTQ and GPTQModel write them: `qweight`, `qzeros`, `scales` and `g_idx`."""

from longstride.checkpoint.quantization.method import QuantMethod, present_key, read_bits, read_choice, read_group_size
from longstride.checkpoint.quantization.scheme import (
    INPUT_DIM,
    OUTPUT_DIM,
    WHOLE_DIM,
    QuantScheme,
    Span,
    TensorLayout,
    g_idx_layout,
    packed_int32_layout,
)
from longstride.checkpoint.settings import Settings
from longstride.checkpoint.tensors import FLOAT_DTYPES
from longstride.checkpoint.weights.pack_spec import integer_format


class Gptq(QuantMethod):
    overrides_key = "dynamic"

    def read_schemes(self, config: Settings) -> list[QuantScheme]:
        format_key = present_key(config, "checkpoint_format", otherwise="format")
        checkpoint_format = read_choice(config, format_key, "gptq", "gptq_v2")
        read_choice(config, "is_marlin_format", False)
        read_choice(config, "pack_dtype", "int32")
        read_choice(config, "rotation", None)
        read_choice(config, "adapter", None)

        bits = read_bits(config, "bits")
        group_size = read_group_size(config, "group_size")
        scheme = gptq_scheme(
            bits,
            group_size,
            is_symmetric=config.get_bool("sym", default=True),
            is_v1=checkpoint_format == "gptq",
            requires_g_idx=config.get_bool("desc_act") and group_size != WHOLE_DIM,
        )
        return [scheme]


def gptq_scheme(
    bits: int, group_size: int, *, is_symmetric: bool, is_v1: bool, requires_g_idx: bool = False
) -> QuantScheme:
    """Describes GPTQ's tensors. The v1 format stores each zero point minus one."""
    zeros = packed_int32_layout(
        ".qzeros",
        bits,
        OUTPUT_DIM,
        group_size=group_size,
        is_transposed=True,
        is_minus_one=is_v1 and not is_symmetric,
    )
    return QuantScheme(
        format=integer_format(bits, has_zeros=not is_symmetric),
        values=packed_int32_layout(".qweight", bits, INPUT_DIM, is_transposed=True),
        scales=TensorLayout(".scales", FLOAT_DTYPES, Span(1, group_size), is_transposed=True),
        zeros=zeros,
        g_idx=g_idx_layout(".g_idx"),
        requires_g_idx=requires_g_idx,
    )
