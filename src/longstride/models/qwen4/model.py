"""Qwen4's decoder: Qwen3.5's layers between gated residuals, with sparse attention and a per-layer embedding."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.ops.hyper_connections import HyperConnectionOps
from longstride.kernels.ops.qwen4 import Qwen4Ops
from longstride.models.decoder import Decoder, DecoderLayer, DecoderNames, HiddenStateHook, MtpSpec
from longstride.models.layers.base import ForwardContext, Layer, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.gated_delta_net import GatedDeltaNet
from longstride.models.layers.mlp import MLP
from longstride.models.layers.rope import read_rope
from longstride.models.qwen3_5 import FULL_ATTENTION, LINEAR_ATTENTION, MTP_LAYER, build_moe_layer, read_layer_types
from longstride.models.qwen4.gated_residual import GatedResidual, Residual, StreamMixer, read_num_streams
from longstride.models.qwen4.ple import load_per_layer_embeddings
from longstride.models.qwen4.sparse_attention import SparseAttention

# Flash-Next's config and two versions of transformers each have their own name for the same layer.
_ATTENTION_TYPES = (FULL_ATTENTION, "indexed_attention", "qwen_sparse_attention")
MTP_OUTPUT_MIXER = "mtp.hyper_connection_mixer"
_OUTPUT_MIXER = "model.hyper_connection_mixer"
_MIXER_CONNECTION = "attn_hyper_connection"
_MLP_CONNECTION = "mlp_hyper_connection"
_NAMES = DecoderNames(norm=f"{_OUTPUT_MIXER}.hc_norm")


class ConnectedLayer(NamedTuple):
    """A layer's token mixer and feed-forward network, each inside its gated residual."""

    mixer: GatedResidual
    mlp: GatedResidual


def connect_layer(builder: ModelBuilder, prefix: str, mixer: Layer, mlp: Layer) -> ConnectedLayer:
    return ConnectedLayer(
        mixer=GatedResidual(builder, f"{prefix}.{_MIXER_CONNECTION}", mixer),
        mlp=GatedResidual(builder, f"{prefix}.{_MLP_CONNECTION}", mlp),
    )


class Qwen4Decoder(Decoder):
    """Its last hidden states are all of a token's streams, which only tokens with logits then mix into one."""

    def __init__(self, config: ModelConfig, loader: Loader, *, is_moe: bool) -> None:
        device = loader.kernels.require(Qwen4Ops).device
        if config.is_embedding_model:
            raise LongstrideError("Qwen4 cannot be served as an embedding model; use another model")
        config.expect("attn_output_gate", True)
        config.expect("output_gate_type", "silu", "swish", "sigmoid")
        config.expect("mlp_only_layers", [])
        config.expect("decoder_sparse_step", 1)
        self.num_streams = read_num_streams(config)
        builder = ModelBuilder(config, loader, norm_offset=1)
        builder.residual_size = self.num_streams * config.get_size("hidden_size", multiple_of=16)

        head_dim = builder.read_head_dim("head_dim", 256)
        rope = read_rope(config, head_dim, default_partial_factor=0.25)
        layer_types = read_layer_types(config, *_ATTENTION_TYPES)
        mixer_norm = f"{_MIXER_CONNECTION}.hc_norm"
        mlp_norm = f"{_MLP_CONNECTION}.hc_norm"

        def build_attention(builder: ModelBuilder, prefix: str) -> SparseAttention:
            return SparseAttention(builder, prefix, head_dim, 2 * len(rope.inv_freq), mixer_norm)

        def build_mlp(builder: ModelBuilder, prefix: str) -> Layer:
            if is_moe:
                return build_moe_layer(builder, prefix, mlp_norm, renormalize=config.get_bool("norm_topk_prob", True))
            return MLP(builder, prefix, norm_name=mlp_norm)

        def build_layer(layer_index: int, prefix: str) -> DecoderLayer:
            if layer_types[layer_index] != LINEAR_ATTENTION:
                return DecoderLayer([build_attention(builder, prefix), build_mlp(builder, prefix)])
            sigmoid_gate = config.get("output_gate_type") == "sigmoid"
            gdn = GatedDeltaNet(builder, prefix, sigmoid_gate=sigmoid_gate, norm_name=mixer_norm)
            return DecoderLayer([gdn, build_mlp(builder, prefix)])

        def build_mtp(builder: ModelBuilder) -> tuple[SparseAttention, Layer]:
            _check_mtp_settings(config)
            return build_attention(builder, MTP_LAYER), build_mlp(builder, MTP_LAYER)

        mtp = MtpSpec(build_mtp, fc="mtp.fc_hidden", norm=f"{MTP_OUTPUT_MIXER}.hc_norm")
        super().__init__(builder, rope, build_layer, _NAMES, mtp)
        self.connected_layers = [
            connect_layer(builder, f"{_NAMES.layers}.{index}", *layer.sublayers)
            for index, layer in enumerate(self.layers)
        ]
        self.output_mixer = StreamMixer(builder, _OUTPUT_MIXER, self.norm)
        self.per_layer_embeddings = load_per_layer_embeddings(builder, _NAMES.layers)
        self.mean_gates = torch.full((1, self.num_streams), 1 / self.num_streams, device=device)

    def forward_layers(self, embeddings: Tensor, ctx: ForwardContext, hook: HiddenStateHook) -> Tensor:
        """Returns [tokens, num_streams * hidden_size]. Between layers, the hook is offered the mean of the streams."""
        ops = ctx.kernels.require(HyperConnectionOps)
        num_tokens = ctx.num_tokens
        mean_gates = self.mean_gates.expand(len(embeddings), -1)

        # The host looks these up first, while a GPU has nothing to wait for.
        ngram_embeddings = {index: ple.ngram_table.look_up(ctx) for index, ple in self.per_layer_embeddings.items()}

        residual = Residual(embeddings[:, None].expand(-1, self.num_streams, -1))
        for index, layer in enumerate(self.connected_layers):
            with ops.trace_range(f"layers.{index}"):
                streams, normalized = layer.mixer.normalize(ops, residual, num_tokens)
                hook(index - 1, partial(ops.mhc_reduce, streams, mean_gates, num_tokens), ctx)
                if index in self.per_layer_embeddings:
                    streams = self.per_layer_embeddings[index](streams, ngram_embeddings.pop(index), ctx)
                    streams, normalized = layer.mixer.normalize(ops, Residual(streams), num_tokens)
                residual = layer.mixer.run_sublayer(streams, normalized, ctx)
                residual = layer.mlp.forward(residual, ctx)

        streams, _ = self.output_mixer.normalize(ops, residual, num_tokens)
        hook(self.num_layers - 1, partial(ops.mhc_reduce, streams, mean_gates, num_tokens), ctx)
        return streams.flatten(1)

    def compute_logits(self, kernels: Kernels, hidden_states: Tensor, num_rows: Tensor) -> Tensor:
        mixed = self._mix_streams(kernels, hidden_states, num_rows)
        return kernels.linear(mixed, self.lm_head, num_rows, out_dtype=torch.float32)

    def write_lm_head_input(self, kernels: Kernels, hidden_states: Tensor, num_rows: Tensor, out: Tensor) -> None:
        mixed = self._mix_streams(kernels, hidden_states, num_rows)
        kernels.require(DraftingOps).elementwise(ElementwiseOp.COPY, (mixed,), num_rows, out)

    def _mix_streams(self, kernels: Kernels, hidden_states: Tensor, num_rows: Tensor) -> Tensor:
        streams = split_heads(hidden_states, self.builder.hidden_size)
        _, normalized = self.output_mixer.normalize(kernels, Residual(streams), num_rows)
        return self.output_mixer(kernels, normalized, num_rows)

    def cache_traffic(self, context_length: int) -> int:
        """Counts every index key, but only the keys and values within the indexer's budget."""
        dtype = self.builder.loader.kernels.dtype
        num_unread = max(0, context_length - self.builder.config.get_size("indexer_budget"))
        unread_bytes = num_unread * sum(layer.token_bytes(dtype) for layer in self.cache_spec.kv)
        return super().cache_traffic(context_length) - unread_bytes


def _check_mtp_settings(config: ModelConfig) -> None:
    config.expect("mtp_num_hidden_layers", 1)
    config.expect("num_mtp_layers", 1)
    config.expect("mtp_use_dedicated_embeddings", False)
    layer_types = [[layer_type] for layer_type in _ATTENTION_TYPES]
    config.expect("mtp_layer_types", *layer_types)
    section = config.get_section("mtp")
    section.expect("layer_types", *layer_types)
    section.expect("mtp_use_hidden_state_from_layer")


def build(config: ModelConfig, loader: Loader) -> Decoder:
    return Qwen4Decoder(config, loader, is_moe=False)


def build_moe(config: ModelConfig, loader: Loader) -> Decoder:
    return Qwen4Decoder(config, loader, is_moe=True)
