"""The names and settings that Qwen3.8-Flash-Next's GGUF files have beyond Qwen3.5's."""

from typing import Any

from longstride.checkpoint.settings import Settings
from longstride.checkpoint.tensors import TensorEntry
from longstride.errors import LongstrideError

NGRAM_TABLE = "per_layer_token_embd"
_MAX_TABLE_ROWS = 2**31


def _mixer_names(gguf_prefix: str, module: str) -> dict[str, str]:
    return {
        f"{gguf_prefix}_norm": f"{module}.hc_norm",
        f"{gguf_prefix}_down": f"{module}.input_mix_weight_down",
        f"{gguf_prefix}_up": f"{module}.input_mix_weight_up",
    }


SIZE_KEYS = {
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
}
TOP_LEVEL_NAMES = _mixer_names("output_hc", "model.hyper_connection_mixer")
MTP_NAMES = _mixer_names("nextn.hc_head", "mtp.hyper_connection_mixer")
LAYER_NAMES = {
    **_mixer_names("hc_attn", "attn_hyper_connection"),
    **_mixer_names("hc_ffn", "mlp_hyper_connection"),
    "hc_attn_inject": "attn_hyper_connection.block_inject_weight",
    "hc_ffn_inject": "mlp_hyper_connection.block_inject_weight",
    "indexer.q_proj": "self_attn.indexer.q_proj",
    "indexer.k_proj": "self_attn.indexer.k_proj",
    "indexer.q_norm": "self_attn.indexer.q_layernorm",
    "indexer.k_norm": "self_attn.indexer.k_layernorm",
    "ple_key": "ple.key_proj",
    "ple_value": "ple.value_proj",
    "ple_norm_key": "ple.norm_key",
    "ple_norm_query": "ple.norm_query",
    "ple_norm_conv": "ple.norm_conv",
    "ple_conv1d": "ple.conv1d",
}


def ngram_table_name(config: dict[str, Any]) -> str:
    """A file has one table, which belongs to the one layer with a per-layer embedding."""
    [layer_number] = config["ple_layer_ids"]
    return f"model.layers.{layer_number - 1}.ple.ple_embedding.ngram_embedding"


def read_qwen4_settings(metadata: Settings, tensors: dict[str, TensorEntry]) -> dict[str, Any]:
    """Returns what config.json has beyond the settings of Qwen3.5 and SIZE_KEYS."""
    ratios = set(metadata.get_indices("attention.compress_ratios", below=2**16)) - {0}
    if len(ratios) != 1:
        raise metadata.error_for("attention.compress_ratios", "the same ratio in every attention layer")

    settings = {
        "output_gate_type": "sigmoid",
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": ratios.pop(),
    }
    if "ple.layers" not in metadata.values:
        return settings
    return settings | _read_ple_settings(metadata, tensors)


def _read_ple_settings(metadata: Settings, tensors: dict[str, TensorEntry]) -> dict[str, Any]:
    layers = metadata.get_indices("ple.layers", below=metadata.get_size("block_count"))
    if len(layers) != 1:
        raise metadata.error_for("ple.layers", "one layer")
    table = tensors.get(f"{NGRAM_TABLE}.weight")
    if table is None:
        raise LongstrideError(f"{metadata.file} has no tensor {NGRAM_TABLE}.weight; give the file of a whole model")

    head_sizes = metadata.get_indices("ple.head_vocab_sizes", below=_MAX_TABLE_ROWS)
    if not head_sizes:
        raise metadata.error_for("ple.head_vocab_sizes", "a size for each hash head")

    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(head_sizes) * table.shape[-1],
        "ple_conv_kernel_size": metadata.get_size("ple.conv_kernel"),
        "ngram_size": metadata.get_size("ple.ngram_size"),
        "heads_per_ngram": metadata.get_size("ple.heads_per_ngram"),
        "eos_token_id": metadata.get("ple.eos_token_id"),
        "ngram_vocab_size_base": head_sizes[0],
        "make_ngram_vocab_size_divisible_by": table.shape[0],  # which gives the table its stored size
        # A checkpoint has these three as tensors.
        "ngram_heads_vocab_sizes": head_sizes,
        "ngram_heads_offsets": metadata.get("ple.head_offsets"),
        "layer_multipliers": metadata.get("ple.layer_multipliers"),
    }
