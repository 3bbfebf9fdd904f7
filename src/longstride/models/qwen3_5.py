"""Qwen3.5 and Qwen3.6, dense or with experts: Gated DeltaNet layers, with gated attention in every few."""

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.attention import Attention
from longstride.models.decoder import Decoder, NewFeedForward, dense
from longstride.models.layers import GatedDeltaNet, Layer, ModelBuilder
from longstride.models.moe import MoE, load_moe_weights
from longstride.models.rope import read_rope

LINEAR, FULL = "linear_attention", "full_attention"


def build(config: ModelConfig, loader: Loader, feed_forward: NewFeedForward = dense) -> Decoder:
    config.expect("attn_output_gate", True)
    builder = ModelBuilder(config, loader, norm_offset=1)
    size = builder.head_size("head_dim", 256)
    count, interval = config.size("num_hidden_layers"), config.size("full_attention_interval", 4)
    kinds = config.layer_types([LINEAR if (i + 1) % interval else FULL for i in range(count)], LINEAR, FULL)

    def mixer(index: int, name: str) -> Layer:
        if kinds[index] == LINEAR:
            return GatedDeltaNet(builder, name)
        return Attention(builder, name, size, qk_norm=True, gated=True)

    # The mrope settings share out frequencies among position axes. Text has equal axes, so they change nothing.
    return Decoder(builder, read_rope(config, size, share=0.25), mixer, feed_forward)


def build_moe(config: ModelConfig, loader: Loader) -> Decoder:
    config.expect("mlp_only_layers", [])
    config.expect("decoder_sparse_step", 1)
    config.expect("norm_topk_prob", True)
    return build(config, loader, _experts)


def _experts(build: ModelBuilder, index: int, layer: str) -> Layer:
    width, shared = (build.config.size(f"{kind}_intermediate_size") for kind in ("moe", "shared_expert"))
    return MoE(build, layer, load_moe_weights(build, f"{layer}.mlp", width, shared_width=shared))
