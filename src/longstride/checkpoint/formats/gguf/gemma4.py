"""Rebuilds the settings of Gemma 4, whose GGUF files give some sizes for each layer or for each type of layer."""

from typing import Any

import numpy as np

from longstride.checkpoint.formats.gguf.rope import ReadTensor
from longstride.checkpoint.settings import Settings
from longstride.checkpoint.tensors import TensorEntry

_PER_LAYER_KEYS = ("feed_forward_length", "attention.head_count_kv")
_MIN_STILL_DIVISOR = 1e20  # the converter stops a frequency of RoPE by dividing it by 1e30


def with_first_layers_sizes(metadata: Settings) -> Settings:
    """Returns the metadata with one number for each size, as the other architectures have."""
    sizes = {key: _read_per_layer(metadata, key)[0] for key in _PER_LAYER_KEYS}
    return Settings(metadata.values | sizes, metadata.file)


def read_gemma4_settings(metadata: Settings, tensors: dict[str, TensorEntry], read: ReadTensor) -> dict[str, Any]:
    """Returns what config.json has beyond the common settings, or in place of them."""
    is_sliding = _read_per_layer(metadata, "attention.sliding_window_pattern")
    if not all(isinstance(value, bool) for value in is_sliding) or is_sliding[-1]:
        raise metadata.error_for("attention.sliding_window_pattern", "true or false for each layer, and false last")
    full_head_dim = metadata.get_size("attention.key_length")
    sliding_head_dim = metadata.get_size("attention.key_length_swa")
    metadata.expect("rope.dimension_count", full_head_dim)
    metadata.expect("rope.dimension_count_swa", sliding_head_dim)
    metadata.expect("rope.scaling.type", "none")

    heads_by_layer = {}
    for layer, num_kv_heads in enumerate(_read_per_layer(metadata, "attention.head_count_kv")):
        head_dim = sliding_head_dim if is_sliding[layer] else full_head_dim
        heads_by_layer[str(layer)] = {"head_dim": head_dim, "num_key_value_heads": num_kv_heads}

    intermediate_sizes = _read_per_layer(metadata, "feed_forward_length")
    settings = {
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in is_sliding],
        "sliding_window": metadata.get_size("attention.sliding_window"),
        "head_dim": sliding_head_dim,
        "per_layer_config": heads_by_layer,
        "attention_k_eq_v": _has_keys_as_values(tensors, is_sliding.index(False)),
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": intermediate_sizes[-1] != intermediate_sizes[0],
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": metadata.get_float("rope.freq_base_swa", 1e4)},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": metadata.get_float("rope.freq_base", 1e6),
                "partial_rotary_factor": _read_rotated_share(metadata, tensors, full_head_dim // 2, read),
            },
        },
    }
    if metadata.get("expert_count"):
        settings["enable_moe_block"] = True
        settings["num_experts"] = metadata.get_size("expert_count")
        settings["top_k_experts"] = metadata.get_size("expert_used_count")
        settings["moe_intermediate_size"] = metadata.get_size("expert_feed_forward_length")
        # The converter multiplies the router's scale for an NVFP4 expert into that expert's own.
        settings["may_lack_expert_scales"] = any(entry.dtype == "NVFP4" for entry in tensors.values())
    return settings


def _read_per_layer(metadata: Settings, key: str) -> list[Any]:
    num_layers = metadata.get_size("block_count")
    value = metadata.get(key)
    if not isinstance(value, list):
        return [value] * num_layers
    if len(value) != num_layers:
        raise metadata.error_for(key, f"one value, or one for each of {num_layers} layers")
    return value


def _has_keys_as_values(tensors: dict[str, TensorEntry], layer: int) -> bool:
    return f"blk.{layer}.attn_k.weight" in tensors and f"blk.{layer}.attn_v.weight" not in tensors


def _read_rotated_share(metadata: Settings, tensors: dict[str, TensorEntry], num_freqs: int, read: ReadTensor) -> float:
    """Returns the share of the full-attention layers' frequencies that turn."""
    entry = tensors.get("rope_freqs.weight")
    if entry is None:
        return 1.0
    if entry.dtype == "F32" and entry.shape == (num_freqs,):
        divisors = np.frombuffer(read(entry), np.float32)
        num_rotated = int((divisors == 1).sum())
        if (divisors[num_rotated:] > _MIN_STILL_DIVISOR).all():
            return num_rotated / num_freqs
    raise metadata.error_for("a valid rope_freqs.weight", "divisors of 1, and then of 1e30")
