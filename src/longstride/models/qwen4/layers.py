"""Builds Qwen4's layers: Qwen3.5's sublayers with sparse attention, each inside a gated residual."""

from typing import NamedTuple

from longstride.checkpoint.config import ModelConfig
from longstride.models.decoder import DecoderLayer
from longstride.models.layers.attention import FULL_ATTENTION
from longstride.models.layers.base import Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.gated_delta_net import GatedDeltaNet
from longstride.models.layers.mlp import MLP
from longstride.models.layers.rope import read_rope
from longstride.models.qwen3_5 import LINEAR_ATTENTION, MTP_LAYER, build_moe_layer, read_layer_types
from longstride.models.qwen4.gated_residual import GatedResidual
from longstride.models.qwen4.sparse_attention import SparseAttention

# Flash-Next's config and two versions of transformers each have their own name for the same layer.
_ATTENTION_TYPES = (FULL_ATTENTION, "indexed_attention", "qwen_sparse_attention")
_MIXER_CONNECTION = "attn_hyper_connection"
_MLP_CONNECTION = "mlp_hyper_connection"
_MIXER_NORM = f"{_MIXER_CONNECTION}.hc_norm"
_MLP_NORM = f"{_MLP_CONNECTION}.hc_norm"


class ConnectedLayer(NamedTuple):
    """A layer's token mixer and feed-forward network, each inside its gated residual."""

    mixer: GatedResidual
    mlp: GatedResidual


def connect_layer(builder: ModelBuilder, prefix: str, mixer: Layer, mlp: Layer) -> ConnectedLayer:
    return ConnectedLayer(
        mixer=GatedResidual(builder, f"{prefix}.{_MIXER_CONNECTION}", mixer),
        mlp=GatedResidual(builder, f"{prefix}.{_MLP_CONNECTION}", mlp),
    )


class SublayerBuilder:
    """Builds the sublayers of the model's layers, and those of its MTP layer."""

    def __init__(self, builder: ModelBuilder, *, is_moe: bool) -> None:
        config = builder.config
        config.expect("attn_output_gate", True)
        config.expect("output_gate_type", "silu", "swish", "sigmoid")
        config.expect("mlp_only_layers", [])
        config.expect("decoder_sparse_step", 1)

        self._builder = builder
        self._is_moe = is_moe
        self._layer_types = read_layer_types(config, *_ATTENTION_TYPES)
        self._head_dim = builder.read_head_dim("head_dim", 256)
        self.rope = read_rope(config, self._head_dim, default_partial_factor=0.25)

    def build_layer(self, layer_index: int, prefix: str) -> DecoderLayer:
        builder = self._builder
        mixer: Layer
        if self._layer_types[layer_index] == LINEAR_ATTENTION:
            sigmoid_gate = builder.config.get("output_gate_type") == "sigmoid"
            mixer = GatedDeltaNet(builder, prefix, sigmoid_gate=sigmoid_gate, norm_name=_MIXER_NORM)
        else:
            mixer = self._build_attention(builder, prefix)

        mlp = self._build_mlp(builder, prefix)
        return DecoderLayer([mixer, mlp])

    def build_mtp(self, builder: ModelBuilder) -> tuple[SparseAttention, Layer]:
        """`builder` is the drafter's own."""
        _check_mtp_settings(self._builder.config)
        attention = self._build_attention(builder, MTP_LAYER)
        mlp = self._build_mlp(builder, MTP_LAYER)
        return attention, mlp

    def _build_attention(self, builder: ModelBuilder, prefix: str) -> SparseAttention:
        rotary_dim = 2 * len(self.rope.inv_freq)
        return SparseAttention(builder, prefix, self._head_dim, rotary_dim, _MIXER_NORM)

    def _build_mlp(self, builder: ModelBuilder, prefix: str) -> Layer:
        if not self._is_moe:
            return MLP(builder, prefix, norm_name=_MLP_NORM)
        renormalize = builder.config.get_bool("norm_topk_prob", True)
        return build_moe_layer(builder, prefix, _MLP_NORM, renormalize=renormalize)


def _check_mtp_settings(config: ModelConfig) -> None:
    one_attention_layer = [[layer_type] for layer_type in _ATTENTION_TYPES]
    config.expect("mtp_num_hidden_layers", 1)
    config.expect("num_mtp_layers", 1)
    config.expect("mtp_use_dedicated_embeddings", False)
    config.expect("mtp_layer_types", *one_attention_layer)

    section = config.get_section("mtp")
    section.expect("layer_types", *one_attention_layer)
    section.expect("mtp_use_hidden_state_from_layer")
