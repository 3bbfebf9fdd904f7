"""Rotary position embeddings (RoPE), with linear, Llama 3 and YaRN scaling for long contexts.

This computes the frequencies. The op `rope_and_cache` applies the rotation, as it writes the KV cache.

In multimodal RoPE (M-RoPE; Wang et al., "Qwen2-VL", 2024) a token has three positions, for time, height and width, and
each frequency follows one of them. The three are equal for text.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.checkpoint.config import ModelConfig
from longstride.kernels.layout import NUM_ROPE_AXES, Layout
from longstride.kernels.ops.attention import QueryScaling
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.multimodal import MultimodalOps
from longstride.models.layers.base import ForwardContext


@dataclass(frozen=True, eq=False)
class Rope:
    """A model's RoPE: the angle for each position of each rotated pair, and a factor on the cosines and sines."""

    inv_freq: Tensor
    scale: float = 1.0
    scaled_max_len: int = 0  # the length that a scaling reaches, which a config's max_position_embeddings may not count
    axes: Tensor | None = None  # each frequency's M-RoPE axis, in an engine that takes images

    def to(self, device: torch.device) -> "Rope":
        return replace(self, inv_freq=self.inv_freq.to(device))

    def forward_context(self, kernels: Kernels, layout: Layout, cache: Cache) -> ForwardContext:
        """Returns the context of a forward pass, with cos and sin at its positions. Follows `prepare_metadata`."""
        if self.axes is None:
            cos_sin = kernels.rope_cos_sin(self.inv_freq, self.scale, layout)
        else:
            cos_sin = kernels.require(MultimodalOps).mrope_cos_sin(self.inv_freq, self.axes, self.scale, layout)
        return ForwardContext(kernels, layout, cache, cos_sin)


def no_rope() -> Rope:
    """Returns the RoPE of a model without position embeddings (NoPE). Its angles are 0, so it changes no bit."""
    return Rope(torch.zeros(8))


def read_rope(config: ModelConfig, head_dim: int, default_partial_factor: float | None = None) -> Rope:
    """Reads a model's RoPE. A family that supports partial RoPE passes its default for partial_rotary_factor."""
    if default_partial_factor is not None:
        config.used_keys.add("partial_rotary_factor")

    parameters = _read_rope_parameters(config)
    parameters.expect("rope_type", "default", "linear", "llama3", "yarn", "proportional")
    rotary_dim = int(head_dim * parameters.get_float("partial_rotary_factor", default_partial_factor or 1))
    if not 0 < rotary_dim <= head_dim or rotary_dim % 2:
        raise parameters.error_for("partial_rotary_factor", "an even number of a head's dimensions")

    theta = parameters.get_float("rope_theta", 1e4)
    rope_type = parameters.values.get("rope_type", "default")
    if rope_type == "proportional":
        return Rope(_proportional_inv_freq(theta, head_dim, rotary_dim) / parameters.get_float("factor", 1))

    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
    inv_freq = 1.0 / theta**exponents
    if rope_type == "default":
        return Rope(inv_freq)
    factor = parameters.get_float("factor")
    if rope_type == "linear":
        return Rope(inv_freq / factor)

    # Llama 3 and YaRN slow down the pairs that rotated only a few times within the original context, and keep the rest.
    original_length = _read_original_length(config, parameters)
    if rope_type == "llama3":
        ramp = _llama3_ramp(parameters, inv_freq, original_length)
        return Rope(inv_freq.lerp(inv_freq / factor, ramp))

    ramp = _yarn_ramp(parameters, rotary_dim, theta, original_length)
    attention_factor = parameters.get_float("attention_factor", _yarn_attention_factor(parameters, factor))
    return Rope(inv_freq.lerp(inv_freq / factor, ramp), attention_factor, int(original_length * factor))


def read_layer_type_rope(config: ModelConfig, layer_type: str, head_dim: int, default: dict[str, Any]) -> Rope:
    """Reads one RoPE of a model whose rope_parameters have a section for each type of layer."""
    config.expect("rope_scaling")
    section = config.get_section("rope_parameters").get_dict(layer_type) or default
    layer_config = ModelConfig(config.values | {"rope_parameters": section, "text_config": None}, config.file)
    if section.get("rope_type") != "proportional":
        _read_rope_parameters(layer_config).expect("partial_rotary_factor", 1)
    return read_rope(layer_config, head_dim)


def read_query_scaling(config: ModelConfig) -> QueryScaling | None:
    """Reads how queries grow with each multiple of the original context, if they do."""
    key = "llama_4_scaling_beta"
    config.used_keys.add(key)
    parameters = _read_rope_parameters(config)
    if not parameters.get(key):
        return None
    return QueryScaling(beta=parameters.get_float(key), period=_read_original_length(config, parameters))


def read_interleaved_mrope_axes(config: ModelConfig, num_freqs: int, default_sections: list[int]) -> list[int]:
    """Deals out the frequencies to the axes in turn. Once an axis has had its share, time takes its turns."""
    sections = _read_mrope_sections(config, num_freqs, default_sections, is_interleaved=True)
    axes = []
    for index in range(num_freqs):
        turn, axis = divmod(index, NUM_ROPE_AXES)
        axes.append(axis if turn < sections[axis] else 0)
    return axes


def read_sectioned_mrope_axes(config: ModelConfig, num_freqs: int, default_sections: list[int]) -> list[int]:
    """Gives each axis a run of consecutive frequencies."""
    sections = _read_mrope_sections(config, num_freqs, default_sections, is_interleaved=False)
    return [axis for axis, size in enumerate(sections) for _ in range(size)]


def _read_mrope_sections(config: ModelConfig, num_freqs: int, default: list[int], *, is_interleaved: bool) -> list[int]:
    """Returns how many frequencies follow each axis."""
    parameters = _read_rope_parameters(config)
    parameters.expect("mrope_interleaved", is_interleaved)
    sections = parameters.get_indices("mrope_section", below=num_freqs + 1) or default
    if len(sections) != NUM_ROPE_AXES or sum(sections) != num_freqs:
        raise parameters.error_for("mrope_section", f"three counts that add up to {num_freqs}")
    return sections


def _read_rope_parameters(config: ModelConfig) -> ModelConfig:
    """Returns the config with its RoPE section laid over the top level."""
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    section = config.values.get(key, {})
    if not isinstance(section, dict) or any(isinstance(value, dict) for value in section.values()):
        raise config.error_for(key, "one object for all layers")

    old_spelling = {"rope_type": section.get("type")}
    return ModelConfig(old_spelling | config.values | section, config.file)


def _read_original_length(config: ModelConfig, parameters: ModelConfig) -> int:
    """Reads the context length before scaling. The top level wins over the RoPE section, as in transformers."""
    key = "original_max_position_embeddings"
    in_section = parameters.get_size(key, parameters.get_size("max_position_embeddings"))
    return config.get_size(key, in_section)


def _proportional_inv_freq(theta: float, head_dim: int, rotary_dim: int) -> Tensor:
    """Returns the frequencies of a whole head, of which only the fastest turn (Gemma 4)."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    inv_freq: Tensor = 1.0 / theta**exponents
    inv_freq[rotary_dim // 2 :] = 0
    return inv_freq


def _llama3_ramp(parameters: ModelConfig, inv_freq: Tensor, original_length: int) -> Tensor:
    """Returns how far each pair is slowed down, from 0 to 1."""
    low = parameters.get_float("low_freq_factor")
    high = parameters.get_float("high_freq_factor")
    num_rotations = original_length * inv_freq / math.tau
    return ((high - num_rotations) / (high - low)).clamp(0, 1)


def _yarn_attention_factor(parameters: ModelConfig, factor: float) -> float:
    """Returns the default factor on cos and sin. As in transformers, mscale and mscale_all_dim count only as a pair."""

    def magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return magnitude(parameters.get_float("mscale")) / magnitude(parameters.get_float("mscale_all_dim"))
    return magnitude(1)


def _yarn_ramp(parameters: ModelConfig, rotary_dim: int, theta: float, original_length: int) -> Tensor:
    """Returns how far each pair is slowed down, from 0 to 1 (Peng et al., "YaRN", 2023)."""

    def find_pair(num_rotations: float) -> float:
        return rotary_dim / 2 * math.log(original_length / (num_rotations * math.tau), theta)

    fast_pair = find_pair(parameters.get_float("beta_fast", 32))
    slow_pair = find_pair(parameters.get_float("beta_slow", 1))
    if parameters.get_bool("truncate", True):
        fast_pair = math.floor(fast_pair)
        slow_pair = math.ceil(slow_pair)
    start = max(fast_pair, 0)
    end = min(slow_pair, rotary_dim - 1)

    pairs = torch.arange(rotary_dim // 2)
    return ((pairs - start) / max(end - start, 1e-3)).clamp(0, 1)
