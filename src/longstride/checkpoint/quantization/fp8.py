"""FP8 checkpoints: E4M3 values, with a scale for each tensor, output channel or block."""

from longstride.checkpoint.quantization.method import QuantMethod, read_block_size, read_choice
from longstride.checkpoint.quantization.mxfp4 import mxfp4_scheme
from longstride.checkpoint.quantization.scheme import PER_CHANNEL, PER_TENSOR, QuantScheme, Span, TensorLayout
from longstride.checkpoint.settings import Settings
from longstride.checkpoint.tensors import E8M0_DTYPES, FLOAT_DTYPES
from longstride.kernels.weights import WeightFormat

_SCALE_SUFFIXES = ("_scale", "_scale_inv")
_BLOCK_SCALE_SUFFIXES = ("_scale_inv", "_scale", ".scale")


class Fp8(QuantMethod):
    def read_schemes(self, config: Settings) -> list[QuantScheme]:
        read_choice(config, "fmt", "e4m3", "float8_e4m3fn")
        if "weight_block_size" in config.values:
            return _read_block_schemes(config)

        schemes = []
        for suffix in _SCALE_SUFFIXES:
            schemes.append(fp8_scheme(suffix, PER_TENSOR))
            schemes.append(fp8_scheme(suffix, PER_CHANNEL))
        return schemes


def _read_block_schemes(config: Settings) -> list[QuantScheme]:
    block_size = read_block_size(config, "weight_block_size")
    is_w8a8 = config.get("activation_scheme") != "static"
    schemes = [fp8_scheme(suffix, block_size, is_w8a8=is_w8a8) for suffix in _BLOCK_SCALE_SUFFIXES]

    # DeepSeek-V4 stores its routed experts in MXFP4.
    expert_dtype = read_choice(config, "expert_dtype", "fp8", "fp4")
    if expert_dtype == "fp4":
        schemes += [mxfp4_scheme("", suffix) for suffix in _BLOCK_SCALE_SUFFIXES]
    return schemes


def fp8_scheme(scales_suffix: str, scales_span: Span, *, is_w8a8: bool = False) -> QuantScheme:
    """Describes FP8 weights. With `is_w8a8`, a GEMM also rounds its activations to FP8."""
    return QuantScheme(
        format=WeightFormat.FP8_W8A8 if is_w8a8 else WeightFormat.FP8,
        values=TensorLayout("", ("F8_E4M3",)),
        scales=TensorLayout(scales_suffix, FLOAT_DTYPES + E8M0_DTYPES, scales_span),
    )
