"""compressed-tensors checkpoints, as llm-compressor writes them: integers, FP8, MXFP4 and NVFP4."""

from collections.abc import Iterator
from itertools import product

from longstride.checkpoint.quantization.fp8 import fp8_scheme
from longstride.checkpoint.quantization.method import (
    QuantMethod,
    UnsupportedQuantization,
    read_bits,
    read_block_size,
    read_choice,
    read_group_size,
)
from longstride.checkpoint.quantization.mxfp4 import MXFP4_GROUP_SIZE, mxfp4_scheme
from longstride.checkpoint.quantization.nvfp4 import NVFP4_GROUP_SIZE, nvfp4_scheme
from longstride.checkpoint.quantization.scheme import (
    INPUT_DIM,
    OUTPUT_DIM,
    PER_CHANNEL,
    PER_TENSOR,
    QuantScheme,
    Span,
    TensorLayout,
    g_idx_layout,
    packed_int32_layout,
)
from longstride.checkpoint.settings import Settings
from longstride.checkpoint.tensors import FLOAT_DTYPES
from longstride.checkpoint.weights.pack_spec import integer_format

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)


class CompressedTensors(QuantMethod):
    def config_groups(self, config: Settings) -> Iterator[Settings]:
        """Yields the `weights` object of each group, with two keys added: `format` and `has_fp8_activations`."""
        if config.get_dict("transform_config") or _is_sparse(config):
            raise UnsupportedQuantization("compressed-tensors with a transform_config or a sparsity_config")

        groups = config.get_section("config_groups")
        for name in groups.values:
            group = groups.get_section(name)
            weights = group.get_dict("weights")
            if not weights:
                continue
            added = {
                "format": group.get("format", config.get("format")),
                "has_fp8_activations": _is_dynamic_fp8(group.get_section("input_activations")),
            }
            yield Settings(weights | added, config.file)

    def read_schemes(self, config: Settings) -> list[QuantScheme]:
        is_float = read_choice(config, "type", "int", "float") == "float"
        num_bits = config.get_size("num_bits", 8)
        read_choice(config, "format", *_FORMATS)
        read_choice(config, "sub_block_structure", None)
        if is_float and num_bits == 4 and config.get("group_size") != MXFP4_GROUP_SIZE:
            return [_read_nvfp4_scheme(config)]

        default_strategy = "group" if "group_size" in config.values else "tensor"
        strategy = read_choice(config, "strategy", default_strategy, "tensor", "channel", "group", "block")
        scales_span = _read_scales_span(config, strategy)
        if not is_float:
            has_act_order = strategy == "group" and config.get("actorder") in (True, "group", "dynamic")
            return _read_integer_schemes(config, scales_span, requires_g_idx=has_act_order)

        read_choice(config, "symmetric", True)
        read_choice(config, "num_bits", 8, 4)
        if num_bits == 4:
            return [mxfp4_scheme("_packed", "_scale")]
        is_w8a8 = strategy == "block" and config.get_bool("has_fp8_activations")
        return [fp8_scheme("_scale", scales_span, is_w8a8=is_w8a8)]


def _is_sparse(config: Settings) -> bool:
    return bool(config.get_dict("sparsity_config").get("format", "dense") != "dense")


def _is_dynamic_fp8(activations: Settings) -> bool:
    is_fp8 = activations.get("type") == "float" and activations.get("num_bits") == 8
    return bool(is_fp8 and activations.get("dynamic"))


def _read_nvfp4_scheme(config: Settings) -> QuantScheme:
    read_choice(config, "strategy", "tensor_group")
    read_choice(config, "group_size", NVFP4_GROUP_SIZE)
    read_choice(config, "symmetric", True)
    return nvfp4_scheme("_packed", "_global_scale", divides_by_scale=True)


def _read_scales_span(config: Settings, strategy: object) -> Span:
    match strategy:
        case "block":
            return read_block_size(config, "block_structure")
        case "group":
            return Span(1, read_group_size(config, "group_size"))
        case "channel":
            return PER_CHANNEL
        case _:
            return PER_TENSOR


def _read_integer_schemes(config: Settings, scales_span: Span, *, requires_g_idx: bool) -> list[QuantScheme]:
    """Values and zero points may each be packed into int32 or take a byte, so every combination is a scheme."""
    bits = read_bits(config, "num_bits")
    is_symmetric = config.get_bool("symmetric", default=True)

    values_layouts = [packed_int32_layout("_packed", bits, INPUT_DIM), TensorLayout("", ("I8",))]
    zeros_layouts: list[TensorLayout | None] = []
    if is_symmetric:
        zeros_layouts.append(None)
    else:
        if scales_span.num_outputs == 1:
            group_size = scales_span.num_inputs
            zeros_layouts.append(packed_int32_layout("_zero_point", bits, OUTPUT_DIM, group_size=group_size))
        zeros_layouts.append(TensorLayout("_zero_point", ("I8",), scales_span))

    format = integer_format(bits, has_zeros=not is_symmetric)
    scales = TensorLayout("_scale", FLOAT_DTYPES, scales_span)
    return [
        QuantScheme(format, values, scales, zeros, g_idx=g_idx_layout("_g_idx"), requires_g_idx=requires_g_idx)
        for values, zeros in product(values_layouts, zeros_layouts)
    ]
