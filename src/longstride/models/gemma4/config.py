"""Reads what differs between Gemma 4's layers: their type, the shape of their heads, and whose KV cache they read."""

from typing import Any, NamedTuple

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.settings import Settings
from longstride.kernels.ops.attention import MAX_ATTENTION_HEAD_DIM
from longstride.models.layers.attention import FULL_ATTENTION, SLIDING_ATTENTION, read_layer_types

DEFAULT_ROPES: dict[str, dict[str, Any]] = {
    SLIDING_ATTENTION: {"rope_type": "default", "rope_theta": 1e4},
    FULL_ATTENTION: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_FULL_ATTENTION_INTERVAL = 6


class HeadShape(NamedTuple):
    head_dim: int
    num_kv_heads: int


class LayerPlan(NamedTuple):
    layer_type: str
    heads: HeadShape
    kv_source: int | None  # the earlier layer whose keys and values it reads, if it has none of its own


def plan_layers(config: ModelConfig) -> list[LayerPlan]:
    layer_types = read_layer_types(config, lambda index: (index + 1) % _FULL_ATTENTION_INTERVAL != 0)
    layer_types[-1] = FULL_ATTENTION  # as transformers does
    num_unshared = len(layer_types) - read_count(config, "num_kv_shared_layers")

    plans: list[LayerPlan] = []
    last_unshared: dict[str, int] = {}  # by layer type
    for index, layer_type in enumerate(layer_types):
        heads = _read_head_shape(config, index, layer_type)
        if layer_type in last_unshared and heads != plans[last_unshared[layer_type]].heads:
            raise config.error_for("per_layer_config", "the same heads in all layers of a type")

        if index < num_unshared:
            last_unshared[layer_type] = index
            plans.append(LayerPlan(layer_type, heads, kv_source=None))
        elif layer_type in last_unshared:
            plans.append(LayerPlan(layer_type, heads, kv_source=last_unshared[layer_type]))
        else:
            raise config.error_for("num_kv_shared_layers", "a layer of each type with keys and values of its own")
    return plans


def read_count(config: ModelConfig, key: str, default: int = 0) -> int:
    """Reads a size that may be 0."""
    return config.get_size(key, default) if config.get(key, default) != 0 else 0


def _read_head_shape(config: ModelConfig, index: int, layer_type: str) -> HeadShape:
    """Published configs have keys for the full-attention layers, which transformers saves as per_layer_config."""
    head_dim_key = "head_dim"
    kv_heads_key = "num_key_value_heads"
    defaults = {"head_dim": 256, "global_head_dim": 512}
    overrides = _read_overrides(config, index)
    if layer_type == FULL_ATTENTION and "per_layer_config" not in config.values:
        head_dim_key = "global_head_dim"
        if config.get_bool("attention_k_eq_v") and "num_global_key_value_heads" in config.values:
            kv_heads_key = "num_global_key_value_heads"

    config.used_keys.update(("head_dim", "num_key_value_heads"))
    layer = Settings(defaults | config.values | overrides, config.file)
    head_dim = layer.get_size(head_dim_key, multiple_of=16)
    if head_dim > MAX_ATTENTION_HEAD_DIM:
        raise layer.error_for(head_dim_key, f"at most {MAX_ATTENTION_HEAD_DIM}")
    return HeadShape(head_dim, layer.get_size(kv_heads_key))


def _read_overrides(config: ModelConfig, index: int) -> dict[str, Any]:
    by_layer = config.get_section("per_layer_config")
    for key in by_layer.values:
        overrides = by_layer.get_dict(key)
        if not key.isdecimal() or overrides.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.error_for("per_layer_config", "only head_dim and num_key_value_heads, by layer number")
        if int(key) == index:
            return overrides
    return {}
