"""Qwen3.5 and Qwen3.6, dense or MoE: Gated DeltaNet layers, with gated full attention in every few layers."""

from collections.abc import Callable

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.decoder import Decoder, DecoderLayer, MtpSpec
from longstride.models.layers.attention import FULL_ATTENTION, Attention
from longstride.models.layers.base import Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.gated_delta_net import GatedDeltaNet
from longstride.models.layers.mlp import MLP
from longstride.models.layers.moe import MoE, load_moe_weights
from longstride.models.layers.rope import read_rope

LINEAR_ATTENTION = "linear_attention"
MTP_LAYER = "mtp.layers.0"

_Factory = Callable[[ModelBuilder, str], Layer]  # it is given the layer's prefix


def build(config: ModelConfig, loader: Loader) -> Decoder:
    return _build_decoder(config, loader, GatedDeltaNet, MLP)


def build_moe(config: ModelConfig, loader: Loader, build_gdn: _Factory = GatedDeltaNet) -> Decoder:
    config.expect("mlp_only_layers", [])
    config.expect("decoder_sparse_step", 1)
    config.expect("norm_topk_prob", True)
    return _build_decoder(config, loader, build_gdn, build_moe_layer)


def _build_decoder(config: ModelConfig, loader: Loader, build_gdn: _Factory, build_mlp: _Factory) -> Decoder:
    config.expect("attn_output_gate", True)
    builder = ModelBuilder(config, loader, norm_offset=1)
    head_dim = builder.read_head_dim("head_dim", 256)
    layer_types = read_layer_types(config, FULL_ATTENTION)

    def build_attention(builder: ModelBuilder, prefix: str) -> Attention:
        return Attention(builder, prefix, head_dim, qk_norm=True, gated=True)

    def build_layer(layer_index: int, prefix: str) -> DecoderLayer:
        is_linear = layer_types[layer_index] == LINEAR_ATTENTION
        mixer = build_gdn(builder, prefix) if is_linear else build_attention(builder, prefix)
        return DecoderLayer([mixer, build_mlp(builder, prefix)])

    def build_mtp(builder: ModelBuilder) -> tuple[Attention, Layer]:
        config.expect("mtp_num_hidden_layers", 1)
        config.expect("mtp_use_dedicated_embeddings", False)
        return build_attention(builder, MTP_LAYER), build_mlp(builder, MTP_LAYER)

    rope = read_rope(config, head_dim, default_partial_factor=0.25)
    return Decoder(builder, rope, build_layer, mtp=MtpSpec(build_mtp))


def read_layer_types(config: ModelConfig, *attention_types: str) -> list[str]:
    """Reads whether each layer has linear attention, or one of the other types."""
    num_layers = config.get_size("num_hidden_layers")
    interval = config.get_size("full_attention_interval", 4)
    default = [LINEAR_ATTENTION if (index + 1) % interval else FULL_ATTENTION for index in range(num_layers)]
    return config.get_layer_types(default, LINEAR_ATTENTION, *attention_types)


def build_moe_layer(
    builder: ModelBuilder, prefix: str, norm_name: str = "post_attention_layernorm", *, renormalize: bool = True
) -> Layer:
    intermediate_size = builder.config.get_size("moe_intermediate_size")
    shared_size = builder.config.get_size("shared_expert_intermediate_size")
    weights = load_moe_weights(
        builder, f"{prefix}.mlp", intermediate_size, renormalize=renormalize, shared_intermediate_size=shared_size
    )
    return MoE(builder, prefix, weights, norm_name)
