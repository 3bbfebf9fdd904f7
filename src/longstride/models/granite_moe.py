"""Granite-MoE: Llama with experts, and multipliers on the embedding, attention scores, residuals and logits."""

from dataclasses import replace

from longstride.checkpoint.config import Config
from longstride.checkpoint.loader import Loader
from longstride.models.attention import Attention
from longstride.models.decoder import Decoder
from longstride.models.experts import Experts, load_mixture
from longstride.models.layers import Builder, Layer
from longstride.models.rope import read_rope


def build(config: Config, loader: Loader) -> Decoder:
    config.expect("norm_topk_prob", True)
    builder = Builder(config, loader)
    size = builder.head_size("head_dim", builder.hidden // config.size("num_attention_heads"))
    residual = config.number("residual_multiplier", 1)

    def attention(_: int, layer: str) -> Layer:
        made = Attention(builder, layer, size)
        made.scale, made.out.gain = config.number("attention_multiplier", 1), residual
        return made

    def experts(builder: Builder, _: int, layer: str) -> Layer:
        name, width = f"{layer}.block_sparse_moe", config.size("intermediate_size")
        has = loader.checkpoint.has
        router = "router" if has(f"{name}.router.weight") else "router.layer"
        published = ("input_linear.weight", "output_linear.weight")
        if any(has(f"{name}.{tensor}") for tensor in published):
            mixture = load_mixture(builder, name, width, router=router, fused=published)
        else:
            mixture = load_mixture(builder, name, width, router=router)
        mixture.down.gain = residual
        return Experts(builder, layer, mixture)

    model = Decoder(builder, read_rope(config, size), attention, experts)
    model.embedding = replace(model.embedding, gain=config.number("embedding_multiplier", 1))
    model.head = replace(model.head, gain=1 / config.number("logits_scaling", 1))
    return model
