"""Reads the schemes that a quantization_config declares. The stored tensors then say which one a module has, if any."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from longstride.checkpoint import schemes
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.schemes import ALL, Scheme
from longstride.checkpoint.source import ModelSource

SIDE_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json")
TELLING_KEYS = {"zero_point": "awq", "bits": "gptq", "producer": "modelopt"}  # where there is no quant_method
SUPPORTED = "use a GPTQ, AWQ, AutoRound, compressed-tensors, FP8 or MXFP4 checkpoint that docs/models.md lists"


class Quantization(NamedTuple):
    schemes: tuple[Scheme, ...] = ()
    unsupported: str | None = None  # names a declared scheme that cannot be read
    settings: ModelConfig = ModelConfig({})

    def excludes(self, module: str) -> bool:
        """Whether the config lists a module as unquantised. Real lists mislead, so only random weights follow them."""
        values = self.settings.values
        listed = [
            name for key in ("modules_to_not_convert", "ignored_layers", "ignore") for name in values.get(key, ())
        ]
        patterns = [name[3:] for name in listed if name.startswith("re:")]
        patterns += [key[2:] for key in values.get("dynamic", ()) if key.startswith("-:")]
        patterns += [re.escape(key) for key, layer in values.get("extra_config", {}).items() if layer.get("bits") == 16]
        return any(f".{name}." in f".{module}." for name in listed) or any(re.match(p, module) for p in patterns)


class _Unsupported(Exception):
    pass


def read_quantization(source: ModelSource, config: ModelConfig) -> Quantization:
    """Older files keep it beside config.json, which may then hold a part of it."""
    key = "compression_config" if "compression_config" in config.values else "quantization_config"
    beside = next((source.json(file) for file in SIDE_FILES if source.find(file)), {})
    values = beside | _object(config, key)
    if not values:
        return Quantization()
    settings = ModelConfig({"expert_dtype": config.values.get("expert_dtype")} | values, f"the {key} of {config.file}")
    guess = next((method for key, method in TELLING_KEYS.items() if key in values), None)
    method = str(settings.values.get("quant_method", guess)).lower().replace("_", "-").removeprefix("intel/")
    found: list[Scheme] = []
    unsupported = None
    try:
        if method not in _READERS:
            algorithm = (_object(settings, "quantization") or values).get("quant_algo")
            raise _Unsupported(f"quant_method {method}" + (f" ({algorithm})" if algorithm else ""))
        for read, group in _READERS[method](settings):
            try:
                found += read(group)
            except _Unsupported as error:  # the other groups still tell which tensors are not at fault
                unsupported = f"{method} with {error}"
    except _Unsupported as error:
        unsupported = str(error)
    # Where two fit the same tensors, reading the zeros is right for both.
    return Quantization(tuple(sorted(found, key=lambda scheme: not scheme.format.has_zeros)), unsupported, settings)


Groups = Iterator[tuple[Callable[[ModelConfig], list[Scheme]], ModelConfig]]


def _with_overrides(read: Callable[[ModelConfig], list[Scheme]], key: str = "") -> Callable[[ModelConfig], Groups]:
    """The config's own settings, and each distinct way in which the object at `key` changes them for some modules."""

    def groups(settings: ModelConfig) -> Groups:
        overrides = ModelConfig(_object(settings, key), settings.file)
        distinct = {repr(value): _object(overrides, name) for name, value in overrides.values.items() if value}
        for override in [{}, *distinct.values()]:
            if override.get("bits") not in (16, 32):
                yield read, ModelConfig(settings.values | ModelConfig(override).values, settings.file)

    return groups


def _gptq(settings: ModelConfig) -> list[Scheme]:
    key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
    layout = _choice(settings, key, "gptq", "gptq_v2")
    _choice(settings, "is_marlin_format", False)
    _choice(settings, "pack_dtype", "int32")
    _choice(settings, "rotation", None)
    _choice(settings, "adapter", None)
    bits, group, symmetric = _bits(settings, "bits"), _group(settings, "group_size"), settings.flag("sym", True)
    return [schemes.gptq(bits, group, symmetric, layout == "gptq", settings.flag("desc_act") and group != ALL)]


def _awq(settings: ModelConfig) -> list[Scheme]:
    _choice(settings, "version", "gemm")
    _choice(settings, "bits" if "bits" in settings.values else "w_bit", 4)
    group = _group(settings, "q_group_size" if "q_group_size" in settings.values else "group_size")
    symmetric = [] if settings.flag("zero_point", True) else [schemes.awq(group, True)]
    return [schemes.awq(group, False), *symmetric]


def _auto_round(settings: ModelConfig) -> list[Scheme]:
    _choice(settings, "data_type", "int", "int_sym", "int_asym")
    _choice(settings, "rotation_config", None)
    key = "packing_format" if "packing_format" in settings.values else "backend"
    packing = str(settings.values.get(key, "auto_round:auto_gptq")).removeprefix("auto_round:")
    bits, group, symmetric = _bits(settings, "bits"), _group(settings, "group_size"), settings.flag("sym", True)
    if "awq" in packing:
        _choice(settings, "bits", 4)
        return [schemes.awq(group, symmetric)]
    true_zeros = packing in ("auto_round", "gptqmodel", "exllamav2", "tritonv2")
    if not true_zeros and packing.partition(":")[0] not in ("auto_gptq", "gptq", "auto"):
        raise _Unsupported(f"{key} {settings.values[key]}")
    return [schemes.gptq(bits, group, symmetric, less_one=not true_zeros)]


def _fp8(settings: ModelConfig) -> list[Scheme]:
    _choice(settings, "fmt", "e4m3", "float8_e4m3fn")
    if "weight_block_size" not in settings.values:
        return [schemes.fp8(name, span) for name in ("_scale", "_scale_inv") for span in ((ALL, ALL), (1, ALL))]
    block, dynamic = _block(settings, "weight_block_size"), settings.values.get("activation_scheme") != "static"
    names = ("_scale_inv", "_scale", ".scale")
    experts = names if _choice(settings, "expert_dtype", "fp8", "fp4") == "fp4" else ()
    return [*(schemes.fp8(name, block, dynamic) for name in names), *(schemes.mxfp4("", name) for name in experts)]


def _compressed_groups(settings: ModelConfig) -> Groups:
    if _object(settings, "transform_config") or _object(settings, "sparsity_config").get("format", "dense") != "dense":
        raise _Unsupported("compressed-tensors with a transform_config or a sparsity_config")
    groups = ModelConfig(_object(settings, "config_groups"), settings.file)
    for name in groups.values:
        group = ModelConfig(_object(groups, name), settings.file)
        if weights := _object(group, "weights"):
            inputs = _object(group, "input_activations")
            format = group.values.get("format", settings.values.get("format"))
            rounds_inputs = inputs.get("dynamic") and (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
            yield _compressed, ModelConfig(weights | {"format": format, "rounds_inputs": rounds_inputs}, settings.file)


def _compressed(weights: ModelConfig) -> list[Scheme]:
    kind = _choice(weights, "type", "int", "float"), weights.size("num_bits", 8)
    if kind == ("float", 4) and weights.values.get("group_size") != 32:
        raise _Unsupported("NVFP4")
    formats = (f"{name}-quantized" for name in ("pack", "int", "float", "naive", "mxfp4-pack", "mxfp8"))
    _choice(weights, "format", *formats, "mixed-precision")
    _choice(weights, "sub_block_structure", None)
    implied = "tensor" if "group_size" not in weights.values else "group"
    strategy = _choice(weights, "strategy", implied, "tensor", "channel", "group", "block")
    if strategy == "block":
        span = _block(weights, "block_structure")
    else:
        span = (ALL if strategy == "tensor" else 1, _group(weights, "group_size") if strategy == "group" else ALL)
    if kind[0] == "int":
        reordered = weights.values.get("actorder") in (True, "group", "dynamic") and strategy == "group"
        return schemes.compressed_integers(_bits(weights, "num_bits"), span, weights.flag("symmetric", True), reordered)
    _choice(weights, "symmetric", True)
    if _choice(weights, "num_bits", 8, 4) == 4:
        return [schemes.mxfp4("_packed", "_scale")]
    return [schemes.fp8("_scale", span, strategy == "block" and weights.flag("rounds_inputs"))]


_READERS: dict[str, Callable[[ModelConfig], Groups]] = {
    "gptq": _with_overrides(_gptq, "dynamic"),
    "awq": _with_overrides(_awq),
    "auto-round": _with_overrides(_auto_round, "extra_config"),
    "compressed-tensors": _compressed_groups,
    "fp8": _with_overrides(_fp8),
    "mxfp4": _with_overrides(lambda _: [schemes.mxfp4("_blocks", "_scales", tail=16)]),
}


def _choice(settings: ModelConfig, key: str, *supported: object) -> object:
    """The first is the default."""
    value = settings.values.get(key, supported[0])
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise _Unsupported(f"{key} {value}")
    return value


def _bits(settings: ModelConfig, key: str) -> int:
    _choice(settings, key, 2, 4, 8)
    return settings.size(key)


def _group(settings: ModelConfig, key: str) -> int:
    return ALL if settings.values.get(key) == -1 else settings.size(key)


def _block(settings: ModelConfig, key: str) -> tuple[int, int]:
    match settings.values.get(key):
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
    raise settings.refuse(key, "two positive integers")


def _object(settings: ModelConfig, key: str) -> dict[str, Any]:
    value = settings.values.get(key, {})
    if not isinstance(value, dict):
        raise settings.refuse(key, "an object")
    return value
