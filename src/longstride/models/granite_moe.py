"""Granite-MoE: Llama with experts, and multipliers on the embedding, attention scores, residuals and logits."""

from dataclasses import replace

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.attention import Attention
from longstride.models.decoder import Decoder
from longstride.models.layers import Layer, ModelBuilder
from longstride.models.moe import MoE, load_moe_weights
from longstride.models.rope import read_rope


def build(config: ModelConfig, loader: Loader) -> Decoder:
    config.expect("norm_topk_prob", True)
    builder = ModelBuilder(config, loader)
    size = builder.head_size("head_dim", builder.hidden_size // config.size("num_attention_heads"))
    residual = config.number("residual_multiplier", 1)

    def attention(_: int, layer: str) -> Layer:
        made = Attention(builder, layer, size)
        made.scale, made.out.output_scale = config.number("attention_multiplier", 1), residual
        return made

    def experts(builder: ModelBuilder, _: int, layer: str) -> Layer:
        name, width = f"{layer}.block_sparse_moe", config.size("intermediate_size")
        has = loader.checkpoint.has
        router = "router" if has(f"{name}.router.weight") else "router.layer"
        published = ("input_linear.weight", "output_linear.weight")
        if any(has(f"{name}.{tensor}") for tensor in published):
            mixture = load_moe_weights(builder, name, width, router=router, fused=published)
        else:
            mixture = load_moe_weights(builder, name, width, router=router)
        mixture.down.output_scale = residual
        return MoE(builder, layer, mixture)

    model = Decoder(builder, read_rope(config, size), attention, experts)
    model.embedding = replace(model.embedding, output_scale=config.number("embedding_multiplier", 1))
    model.lm_head = replace(model.lm_head, output_scale=1 / config.number("logits_scaling", 1))
    return model
