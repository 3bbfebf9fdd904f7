"""Rebuilds the settings of Granite 4 and Nemotron-H from a GGUF file. Its tensors show what kind each layer is."""

from collections.abc import Container
from typing import Any

from longstride.checkpoint.settings import Settings

_PER_LAYER_KEYS = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")
# A layer has the first kind whose tensor it holds.
_KIND_BY_TENSOR = {"ssm_in": "mamba", "attn_output": "attention", "ffn_gate_inp": "moe"}


def normalize_metadata(metadata: Settings) -> Settings:
    """Returns the metadata with one number for each list that has the same size, or 0, for every layer."""
    other_spelling = {"attention.layer_norm_rms_epsilon": metadata.get("attention.layer_norm_epsilon")}
    values = other_spelling | metadata.values
    for key in _PER_LAYER_KEYS:
        sizes = values.get(key)
        if isinstance(sizes, list):
            distinct = {size for size in sizes if size}
            if len(distinct) > 1:
                raise metadata.error_for(key, "the same size in every layer that has one")
            values[key] = min(distinct, default=None)
    return Settings(values, metadata.file)


def read_granite_settings(metadata: Settings, tensors: Container[str], num_layers: int) -> dict[str, Any]:
    layer_types = _find_layer_kinds(tensors, num_layers)
    has_rope = metadata.get_bool("rope.scaling.finetuned", True)  # the converter gives the key this meaning
    settings: dict[str, Any] = {
        "layer_types": layer_types,
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_local_experts": 0,
        "shared_intermediate_size": metadata.get_size("feed_forward_length"),
    }
    if metadata.get("expert_count"):
        settings["num_local_experts"] = metadata.get_size("expert_count")
        settings["num_experts_per_tok"] = metadata.get_size("expert_used_count")
    if metadata.get("expert_count") or metadata.get("expert_shared_feed_forward_length"):
        settings["shared_intermediate_size"] = metadata.get_size("expert_shared_feed_forward_length")
    if "mamba" not in layer_types:
        return settings | {"mamba_n_heads": 1}  # transformers checks that it divides the width

    first_mamba = f"blk.{layer_types.index('mamba')}"
    inner_size = metadata.get_size("ssm.inner_size", multiple_of=metadata.get_size("embedding_length"))
    return settings | {
        "mamba_n_heads": metadata.get_size("ssm.time_step_rank"),
        "mamba_expand": inner_size // metadata.get_size("embedding_length"),
        "mamba_n_groups": metadata.get_size("ssm.group_count"),
        "mamba_d_state": metadata.get_size("ssm.state_size"),
        "mamba_d_conv": metadata.get_size("ssm.conv_kernel"),
        "mamba_conv_bias": f"{first_mamba}.ssm_conv1d.bias" in tensors,
    }


def read_nemotron_settings(metadata: Settings, tensors: Container[str], num_layers: int) -> dict[str, Any]:
    layer_types = _find_layer_kinds(tensors, num_layers)
    num_heads = metadata.get_size("ssm.time_step_rank")
    num_mtp_layers = metadata.get_size("block_count") - num_layers
    settings: dict[str, Any] = {
        "layers_block_type": layer_types,
        "layer_norm_epsilon": metadata.get_float("attention.layer_norm_rms_epsilon"),
        "mamba_num_heads": num_heads,
        "mamba_head_dim": metadata.get_size("ssm.inner_size", multiple_of=num_heads) // num_heads,
        "n_groups": metadata.get_size("ssm.group_count"),
        "ssm_state_size": metadata.get_size("ssm.state_size"),
        "conv_kernel": metadata.get_size("ssm.conv_kernel"),
        "use_conv_bias": any(f"blk.{layer}.ssm_conv1d.bias" in tensors for layer in range(num_layers)),
        "num_nextn_predict_layers": num_mtp_layers,
    }
    if "mlp" in layer_types:
        settings["intermediate_size"] = metadata.get_size("feed_forward_length")
    if "moe" not in layer_types:
        return settings

    metadata.expect("expert_group_count", 1)
    return settings | {
        "n_routed_experts": metadata.get_size("expert_count"),
        "num_experts_per_tok": metadata.get_size("expert_used_count"),
        "moe_intermediate_size": metadata.get_size("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": metadata.get_size("expert_shared_feed_forward_length"),
        "moe_latent_size": metadata.get("moe_latent_size") or None,
        "norm_topk_prob": metadata.get_bool("expert_weights_norm"),
        "routed_scaling_factor": metadata.get_float("expert_weights_scale", 1),
    }


def _find_layer_kinds(tensors: Container[str], num_layers: int) -> list[str]:
    layer_kinds = []
    for layer in range(num_layers):
        kinds = [kind for module, kind in _KIND_BY_TENSOR.items() if f"blk.{layer}.{module}.weight" in tensors]
        layer_kinds.append(kinds[0] if kinds else "mlp")
    return layer_kinds
