"""Qwen3: Llama with normalised queries and keys, and in Qwen3-MoE experts in some or all layers."""

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.attention import Attention
from longstride.models.decoder import Decoder, NewFeedForward, dense
from longstride.models.layers import MLP, Layer, ModelBuilder
from longstride.models.moe import MoE, load_moe_weights
from longstride.models.rope import read_rope


def build(config: ModelConfig, loader: Loader, feed_forward: NewFeedForward = dense, head_size: int = 128) -> Decoder:
    config.used.add("sliding_window")  # it counts only under use_sliding_window
    builder = ModelBuilder(config, loader)
    size = builder.head_size("head_dim", head_size)
    rope = read_rope(config, size)
    return Decoder(builder, rope, lambda _, name: Attention(builder, name, size, qk_norm=True), feed_forward)


def build_moe(config: ModelConfig, loader: Loader) -> Decoder:
    return build(config, loader, _experts, config.size("hidden_size") // config.size("num_attention_heads"))


def _experts(build: ModelBuilder, index: int, layer: str) -> Layer:
    config = build.config
    dense_layers = config.values.get("mlp_only_layers", [])
    if not isinstance(dense_layers, list):
        raise config.refuse("mlp_only_layers", "a list of layer numbers")
    if index in dense_layers or (index + 1) % config.size("decoder_sparse_step", 1):
        return MLP(build, layer)
    width, renormalize = config.size("moe_intermediate_size"), config.flag("norm_topk_prob")
    return MoE(build, layer, load_moe_weights(build, f"{layer}.mlp", width, renormalize=renormalize))
