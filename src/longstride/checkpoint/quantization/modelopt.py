"""Checkpoints that NVIDIA's Model Optimizer (ModelOpt) exports: NVFP4, FP8, or some layers of each."""

import fnmatch
from collections.abc import Iterator

from longstride.checkpoint.quantization.fp8 import fp8_scheme
from longstride.checkpoint.quantization.method import QuantMethod, read_choice
from longstride.checkpoint.quantization.nvfp4 import NVFP4_GROUP_SIZE, nvfp4_scheme
from longstride.checkpoint.quantization.scheme import PER_CHANNEL, PER_TENSOR, QuantScheme, Span
from longstride.checkpoint.settings import Settings

_LAYERS_KEY = "quantized_layers"  # with MIXED_PRECISION, the settings of each quantized module
_FP8_SCALE_SPANS = {"fp8": PER_TENSOR, "fp8_per_channel_per_token": PER_CHANNEL}
_BLOCK_FP8_ALGORITHMS = ("fp8_pb_wo", "fp8_block_scales")  # one checkpoint may use both names for the same layer
_NVFP4_ALGORITHMS = ("nvfp4", "w4a16_nvfp4")
_FP8_KV_SCHEMES = ("FP8", {"dynamic": False, "num_bits": 8, "type": "float"})


class ModelOpt(QuantMethod):
    def normalize(self, config: Settings) -> Settings:
        """hf_quant_config.json nests the settings, and spells two of them in its own way."""
        values = config.values | config.get_dict("quantization")

        wildcards = values.get("exclude_modules") or values.get("ignore") or ()
        values["ignore"] = [*wildcards, *(f"re:{fnmatch.translate(str(name))}" for name in wildcards)]

        # An FP8 KV cache may be declared without scales, so here only stored scales show it to be calibrated.
        kv_scheme = values.get("kv_cache_quant_algo") or values.get("kv_cache_scheme")
        values["kv_cache_scheme"] = None if kv_scheme in _FP8_KV_SCHEMES else kv_scheme
        return Settings(values, config.file)

    def config_groups(self, config: Settings) -> Iterator[Settings]:
        if config.get("quant_algo") == "MIXED_PRECISION":
            layers = config.get_section(_LAYERS_KEY)
            distinct = {repr(value): module for module, value in layers.values.items()}
            yield from (layers.get_section(module) for module in distinct.values())
        elif config.get("quant_algo"):  # else only the KV cache is quantized
            yield config

    def module_configs(self, config: Settings) -> dict[str, Settings]:
        layers = config.get_section(_LAYERS_KEY)
        return {module: layers.get_section(module) for module in layers.values}

    def read_schemes(self, config: Settings) -> list[QuantScheme]:
        algorithms = (*_FP8_SCALE_SPANS, *_BLOCK_FP8_ALGORITHMS, *_NVFP4_ALGORITHMS)
        algorithm = str(read_choice(config, "quant_algo", *algorithms))
        if algorithm in _BLOCK_FP8_ALGORITHMS:
            side = config.get_size("group_size", 128)
            return [fp8_scheme(suffix, Span(side, side)) for suffix in ("_scale_inv", "_scale")]
        if algorithm in _FP8_SCALE_SPANS:
            return [fp8_scheme("_scale", _FP8_SCALE_SPANS[algorithm])]
        read_choice(config, "group_size", NVFP4_GROUP_SIZE)
        return [nvfp4_scheme("", "_scale_2")]
