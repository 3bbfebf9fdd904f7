"""Rotary frequencies, with the long-context scalings that Llama and Qwen models use."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.checkpoint.config import ModelConfig
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.models.layers import ForwardContext


class Rope(NamedTuple):
    frequencies: Tensor
    scale: float = 1.0
    context: int = 0  # the length that a scaling reaches, which a config's max_position_embeddings may not count

    def to(self, device: torch.device) -> "Rope":
        return self._replace(frequencies=self.frequencies.to(device))

    def begin(self, kernels: Kernels, layout: Layout, cache: Cache) -> ForwardContext:
        """A pass over a located layout, with its tokens' rotations."""
        return ForwardContext(kernels, layout, cache, kernels.rope_cos_sin(self.frequencies, self.scale, layout))


def read_rope(config: ModelConfig, head_size: int, share: float | None = None) -> Rope:
    """A family with partial RoPE gives `share`: the part of a head that turns, where the config does not say."""
    if share is not None:
        config.used.add("partial_rotary_factor")
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    nested = config.values.get(key, {})
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise config.refuse(key, "one object for all layers")
    rope = ModelConfig({"rope_type": nested.get("type")} | config.values | nested, config.file)
    rope.expect("rope_type", "default", "linear", "llama3", "yarn")
    turned = int(head_size * rope.number("partial_rotary_factor", share or 1))
    if not 0 < turned <= head_size or turned % 2:
        raise rope.refuse("partial_rotary_factor", "an even number of a head's dimensions")
    theta = rope.number("rope_theta", 1e4)
    frequencies = 1.0 / theta ** (torch.arange(0, turned, 2, dtype=torch.float32) / turned)

    kind = rope.values.get("rope_type", "default")
    if kind == "default":
        return Rope(frequencies)
    factor = rope.number("factor")
    if kind == "linear":
        return Rope(frequencies / factor)

    # Both of the others slow down the pairs that turned only a few times in the trained context, and keep the rest.
    trained = rope.size("original_max_position_embeddings", rope.size("max_position_embeddings"))
    trained = config.size("original_max_position_embeddings", trained)  # the outer one wins, as in transformers
    if kind == "llama3":
        few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        slowed = ((many - trained * frequencies / math.tau) / (many - few)).clamp(0, 1)
        return Rope(frequencies.lerp(frequencies / factor, slowed))

    rope.expect("mscale_all_dim", 0)
    rope.expect("truncate", True)
    first, last = (
        turned / 2 * math.log(trained / (turns * math.tau), theta)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    first, last = max(math.floor(first), 0), min(math.ceil(last), turned - 1)
    slowed = ((torch.arange(turned // 2) - first) / max(last - first, 1e-3)).clamp(0, 1)
    scale = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return Rope(frequencies.lerp(frequencies / factor, slowed), scale, int(trained * factor))
