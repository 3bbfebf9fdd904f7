"""GLM-4.1V's text model: Llama with an RMSNorm after each sublayer too, and interleaved (GPT-J style) partial RoPE."""

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.decoder import Decoder, pair_layers
from longstride.models.layers.attention import Attention
from longstride.models.layers.base import Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.mlp import MLP
from longstride.models.layers.rope import read_rope
from longstride.models.layers.sandwich_norm import SandwichNorm


def build(config: ModelConfig, loader: Loader) -> Decoder:
    builder = ModelBuilder(config, loader, default_eps=1e-5)
    head_dim = builder.read_llama_head_dim()
    rope = read_rope(config, head_dim, default_partial_factor=1)

    # The kernels rotate dimension i with i + rotary_dim / 2, so the even dimensions are loaded before the odd ones.
    # Reordering q and k alike changes no score.
    rotary_dim = 2 * len(rope.inv_freq)
    dim_order = (range(0, rotary_dim, 2), range(1, rotary_dim, 2), range(rotary_dim, head_dim))

    def build_attention(layer_index: int, prefix: str) -> Layer:
        attention = Attention(builder, prefix, head_dim, qkv_bias=True, o_bias=False, qk_dim_order=dim_order)
        return SandwichNorm(attention, builder.load_norm(f"{prefix}.post_self_attn_layernorm"))

    def build_mlp(layer_index: int, prefix: str) -> Layer:
        mlp = MLP(builder, prefix)
        return SandwichNorm(mlp, builder.load_norm(f"{prefix}.post_mlp_layernorm"))

    return Decoder(builder, rope, pair_layers(builder, build_attention, build_mlp))
