"""Granite, MoE or dense: Llama with multipliers on the embedding, attention scores, residuals and logits."""

from dataclasses import replace

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.weights import Weight
from longstride.models.decoder import Decoder, DecoderLayer, LayerFactory
from longstride.models.layers.attention import Attention
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.mlp import MLP
from longstride.models.layers.moe import MoE, MoENames, load_moe_weights
from longstride.models.layers.rope import Rope, read_rope

_PUBLISHED_GATE_UP = "input_linear.weight"
_PUBLISHED_DOWN = "output_linear.weight"


def build(config: ModelConfig, loader: Loader) -> Decoder:
    builder = ModelBuilder(config, loader)

    def build_layer(layer_index: int, prefix: str) -> DecoderLayer:
        attention = build_attention(builder, prefix)
        return DecoderLayer([attention, MoE(builder, prefix, load_experts(builder, prefix))])

    return build_decoder(builder, read_rope(config, builder.read_llama_head_dim()), build_layer)


def build_dense(config: ModelConfig, loader: Loader) -> Decoder:
    builder = ModelBuilder(config, loader)

    def build_layer(layer_index: int, prefix: str) -> DecoderLayer:
        attention = build_attention(builder, prefix)
        mlp = MLP(builder, prefix)
        scale_residual(builder, mlp.down_proj.weight)
        return DecoderLayer([attention, mlp])

    return build_decoder(builder, read_rope(config, builder.read_llama_head_dim()), build_layer)


def build_decoder(builder: ModelBuilder, rope: Rope, build_layer: LayerFactory) -> Decoder:
    model = Decoder(builder, rope, build_layer)

    # These are copies that share their data, since a tied embedding and LM head need different scales.
    model.embedding = replace(model.embedding, output_scale=builder.config.get_float("embedding_multiplier", 1))
    model.lm_head = replace(model.lm_head, output_scale=1 / builder.config.get_float("logits_scaling", 1))
    return model


def scale_residual(builder: ModelBuilder, output_projection: Weight) -> None:
    """Applies the multiplier on what a sublayer adds to the residual stream."""
    output_projection.output_scale = builder.config.get_float("residual_multiplier", 1)


def build_attention(builder: ModelBuilder, prefix: str) -> Attention:
    scale = builder.config.get_float("attention_multiplier", 1)
    attention = Attention(builder, prefix, builder.read_llama_head_dim(), scale=scale)
    scale_residual(builder, attention.o_proj.weight)
    return attention


def load_experts(builder: ModelBuilder, prefix: str) -> MoEWeights:
    builder.config.expect("norm_topk_prob", True)
    name = f"{prefix}.block_sparse_moe"
    names = _find_moe_names(builder.loader.checkpoint, name)
    weights = load_moe_weights(builder, name, builder.config.get_size("intermediate_size"), names=names)
    scale_residual(builder, weights.down)
    return weights


def _find_moe_names(checkpoint: Checkpoint, prefix: str) -> MoENames:
    """Published checkpoints have names of their own, which transformers replaces with the usual ones when it saves."""
    router = "router" if checkpoint.has(f"{prefix}.router.weight") else "router.layer"
    if checkpoint.has(f"{prefix}.{_PUBLISHED_GATE_UP}") or checkpoint.has(f"{prefix}.{_PUBLISHED_DOWN}"):
        return MoENames(router=router, fused_gate_up=_PUBLISHED_GATE_UP, fused_down=_PUBLISHED_DOWN)
    return MoENames(router=router)
