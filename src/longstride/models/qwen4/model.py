"""Qwen4's decoder: Qwen3.5's layers between gated residuals, with sparse attention and a per-layer embedding."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.ops.hyper_connections import HyperConnectionOps
from longstride.kernels.ops.qwen4 import Qwen4Ops
from longstride.models.decoder import Decoder, DecoderNames, HiddenStateHook, MtpSpec
from longstride.models.layers.base import ForwardContext, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.qwen4.gated_residual import Residual, StreamMixer, read_num_streams
from longstride.models.qwen4.layers import ConnectedLayer, SublayerBuilder, connect_layer
from longstride.models.qwen4.ple import load_per_layer_embeddings

MTP_OUTPUT_MIXER = "mtp.hyper_connection_mixer"
MTP_JOINED_FC = "mtp.fc"  # a GGUF file has this one matrix for the embedding and the hidden states, side by side
_OUTPUT_MIXER = "model.hyper_connection_mixer"
_NAMES = DecoderNames(norm=f"{_OUTPUT_MIXER}.hc_norm")


class Qwen4Decoder(Decoder):
    """Its last hidden states are all of a token's streams, which only tokens with logits then mix into one."""

    def __init__(self, config: ModelConfig, loader: Loader, *, is_moe: bool) -> None:
        kernels = loader.kernels.require(Qwen4Ops)
        if config.is_embedding_model:
            raise LongstrideError("Qwen4 cannot be served as an embedding model; use another model")

        self.num_streams = read_num_streams(config)
        hidden_size = config.get_size("hidden_size", multiple_of=16)
        builder = ModelBuilder(config, loader, norm_offset=1)
        builder.residual_size = self.num_streams * hidden_size

        sublayers = SublayerBuilder(builder, is_moe=is_moe)
        mtp = _describe_mtp(loader, sublayers)
        super().__init__(builder, sublayers.rope, sublayers.build_layer, _NAMES, mtp)

        self.connected_layers: list[ConnectedLayer] = []
        for index, layer in enumerate(self.layers):
            prefix = f"{_NAMES.layers}.{index}"
            mixer, mlp = layer.sublayers
            self.connected_layers.append(connect_layer(builder, prefix, mixer, mlp))

        self.output_mixer = StreamMixer(builder, _OUTPUT_MIXER, self.norm)
        self.per_layer_embeddings = load_per_layer_embeddings(builder, _NAMES.layers)
        self.mean_gates = torch.full((1, self.num_streams), 1 / self.num_streams, device=kernels.device)

    def forward_layers(self, embeddings: Tensor, ctx: ForwardContext, hook: HiddenStateHook) -> Tensor:
        """Returns [tokens, num_streams * hidden_size].

        Between layers, the hook is offered the mean of the streams. A layer's output is added to them only by the next
        layer's first norm, so that is where the hook is called.
        """
        kernels = ctx.kernels
        num_tokens = ctx.num_tokens

        # The host looks these up first, while a GPU has nothing to wait for.
        ngram_embeddings = {}
        for index, ple in self.per_layer_embeddings.items():
            ngram_embeddings[index] = ple.ngram_table.look_up(ctx)

        # Every stream starts as the embedding.
        streams = embeddings[:, None].expand(-1, self.num_streams, -1)
        residual = Residual(streams)
        for index, layer in enumerate(self.connected_layers):
            with kernels.trace_range(f"layers.{index}"):
                streams, normalized = layer.mixer.normalize(kernels, residual, num_tokens)
                hook(index - 1, self._mean_of(streams, ctx), ctx)

                if index in ngram_embeddings:
                    ple = self.per_layer_embeddings[index]
                    streams = ple(streams, ngram_embeddings.pop(index), ctx)
                    residual = Residual(streams)
                    streams, normalized = layer.mixer.normalize(kernels, residual, num_tokens)

                residual = layer.mixer.run_sublayer(streams, normalized, ctx)
                residual = layer.mlp.forward(residual, ctx)

        streams, _ = self.output_mixer.normalize(kernels, residual, num_tokens)
        hook(self.num_layers - 1, self._mean_of(streams, ctx), ctx)
        return streams.flatten(1)

    def compute_logits(self, kernels: Kernels, hidden_states: Tensor, num_rows: Tensor) -> Tensor:
        mixed = self._mix_streams(kernels, hidden_states, num_rows)
        return kernels.linear(mixed, self.lm_head, num_rows, out_dtype=torch.float32)

    def write_lm_head_input(self, kernels: Kernels, hidden_states: Tensor, num_rows: Tensor, out: Tensor) -> None:
        ops = kernels.require(DraftingOps)
        mixed = self._mix_streams(kernels, hidden_states, num_rows)
        ops.elementwise(ElementwiseOp.COPY, (mixed,), num_rows, out)

    def cache_traffic(self, context_length: int) -> int:
        """Counts every index key, but only the keys and values within the indexer's budget."""
        dtype = self.builder.loader.kernels.dtype
        budget = self.builder.config.get_size("indexer_budget")
        num_unread = max(0, context_length - budget)

        num_bytes = super().cache_traffic(context_length)
        for layer in self.cache_spec.kv:
            num_bytes -= num_unread * layer.token_bytes(dtype)
        return num_bytes

    def _mean_of(self, streams: Tensor, ctx: ForwardContext) -> Callable[[], Tensor]:
        """Returns a function that computes the mean of the streams."""
        ops = ctx.kernels.require(HyperConnectionOps)
        gates = self.mean_gates.expand(len(streams), -1)
        return partial(ops.mhc_reduce, streams, gates, ctx.num_tokens)

    def _mix_streams(self, kernels: Kernels, hidden_states: Tensor, num_rows: Tensor) -> Tensor:
        """Reduces the last hidden states to the LM head's input. It takes the place of a final norm."""
        streams = split_heads(hidden_states, self.builder.hidden_size)
        residual = Residual(streams)
        _, normalized = self.output_mixer.normalize(kernels, residual, num_rows)
        return self.output_mixer(kernels, normalized, num_rows)


def _describe_mtp(loader: Loader, sublayers: SublayerBuilder) -> MtpSpec:
    fc = "mtp.fc_hidden"
    if loader.checkpoint.has(f"{MTP_JOINED_FC}.weight"):
        fc = MTP_JOINED_FC
    return MtpSpec(sublayers.build_mtp, fc=fc, norm=f"{MTP_OUTPUT_MIXER}.hc_norm")


def build(config: ModelConfig, loader: Loader) -> Decoder:
    """Builds a model whose feed-forward networks are dense."""
    return Qwen4Decoder(config, loader, is_moe=False)


def build_moe(config: ModelConfig, loader: Loader) -> Decoder:
    return Qwen4Decoder(config, loader, is_moe=True)
