"""Granite-MoE: Llama with MoE layers, and multipliers on the embedding, attention scores, residuals and logits."""

from dataclasses import replace

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.decoder import Decoder, pair_layers
from longstride.models.layers.attention import Attention
from longstride.models.layers.base import Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.moe import MoE, MoENames, load_moe_weights
from longstride.models.layers.rope import read_rope

_PUBLISHED_GATE_UP = "input_linear.weight"
_PUBLISHED_DOWN = "output_linear.weight"


def build(config: ModelConfig, loader: Loader) -> Decoder:
    config.expect("norm_topk_prob", True)
    builder = ModelBuilder(config, loader)
    head_dim = builder.read_llama_head_dim()
    residual_multiplier = config.get_float("residual_multiplier", 1)
    attention_multiplier = config.get_float("attention_multiplier", 1)

    def build_attention(layer_index: int, prefix: str) -> Layer:
        attention = Attention(builder, prefix, head_dim, scale=attention_multiplier)
        attention.o_proj.weight.output_scale = residual_multiplier
        return attention

    def build_moe(layer_index: int, prefix: str) -> Layer:
        moe_prefix = f"{prefix}.block_sparse_moe"
        names = _find_moe_names(loader.checkpoint, moe_prefix)
        weights = load_moe_weights(builder, moe_prefix, config.get_size("intermediate_size"), names=names)
        weights.down.output_scale = residual_multiplier
        return MoE(builder, prefix, weights)

    model = Decoder(builder, read_rope(config, head_dim), pair_layers(builder, build_attention, build_moe))

    # These are copies that share their data, since a tied embedding and LM head need different scales.
    model.embedding = replace(model.embedding, output_scale=config.get_float("embedding_multiplier", 1))
    model.lm_head = replace(model.lm_head, output_scale=1 / config.get_float("logits_scaling", 1))
    return model


def _find_moe_names(checkpoint: Checkpoint, prefix: str) -> MoENames:
    """Published checkpoints have names of their own, which transformers replaces with the usual ones when it saves."""
    router = "router" if checkpoint.has(f"{prefix}.router.weight") else "router.layer"
    if checkpoint.has(f"{prefix}.{_PUBLISHED_GATE_UP}") or checkpoint.has(f"{prefix}.{_PUBLISHED_DOWN}"):
        return MoENames(router=router, fused_gate_up=_PUBLISHED_GATE_UP, fused_down=_PUBLISHED_DOWN)
    return MoENames(router=router)
