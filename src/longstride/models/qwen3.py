"""Qwen3 and Qwen3-MoE: Llama with an RMSNorm on queries and keys and, in the latter, MoE in some or all layers."""

from functools import partial

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.decoder import Decoder, pair_layers
from longstride.models.layers.attention import Attention
from longstride.models.layers.base import Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.mlp import MLP
from longstride.models.layers.moe import MoE, load_moe_weights
from longstride.models.layers.rope import read_rope


def build(config: ModelConfig, loader: Loader) -> Decoder:
    return _build_decoder(config, loader, default_head_dim=128, has_moe=False)


def build_moe(config: ModelConfig, loader: Loader) -> Decoder:
    default_head_dim = config.get_size("hidden_size") // config.get_size("num_attention_heads")
    return _build_decoder(config, loader, default_head_dim, has_moe=True)


def _build_decoder(config: ModelConfig, loader: Loader, default_head_dim: int, *, has_moe: bool) -> Decoder:
    config.used_keys.add("sliding_window")  # it counts only with use_sliding_window, which is refused
    builder = ModelBuilder(config, loader)
    head_dim = builder.read_head_dim("head_dim", default_head_dim)

    def build_attention(layer_index: int, prefix: str) -> Layer:
        return Attention(builder, prefix, head_dim, qk_norm=True)

    build_mlp = partial(_build_dense_or_moe, builder) if has_moe else None
    return Decoder(builder, read_rope(config, head_dim), pair_layers(builder, build_attention, build_mlp))


def _build_dense_or_moe(builder: ModelBuilder, layer_index: int, prefix: str) -> Layer:
    config = builder.config
    dense_layers = config.values.get("mlp_only_layers", [])
    if not isinstance(dense_layers, list):
        raise config.error_for("mlp_only_layers", "a list of layer numbers")

    sparse_step = config.get_size("decoder_sparse_step", 1)
    if layer_index in dense_layers or (layer_index + 1) % sparse_step:
        return MLP(builder, prefix)

    intermediate_size = config.get_size("moe_intermediate_size")
    renormalize = config.get_bool("norm_topk_prob")
    weights = load_moe_weights(builder, f"{prefix}.mlp", intermediate_size, renormalize=renormalize)
    return MoE(builder, prefix, weights)
