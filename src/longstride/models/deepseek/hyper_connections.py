"""A decoder with manifold-constrained hyper-connections (mHC).

It has several residual streams in place of one. Each sublayer reads a gated mix of them, and writes to all of them.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.ops.branch import Branch
from longstride.kernels.ops.hyper_connections import HyperConnection, HyperConnectionOps, SublayerInput
from longstride.kernels.weights import RMSNorm
from longstride.models.decoder import Decoder, HiddenStateHook, SublayerFactory, no_hook, pair_layers
from longstride.models.deepseek.attention import CrossLayerState, SparseMla
from longstride.models.deepseek.config import has_fp8_cache, read_num_streams
from longstride.models.deepseek.engram import Engram
from longstride.models.deepseek.names import DECODER_NAMES
from longstride.models.layers.base import ForwardContext, Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.rope import Rope


class _ConnectedLayer(NamedTuple):
    """A decoder layer, with the hyper-connection around each of its halves."""

    attention: SparseMla
    attention_connection: HyperConnection
    mlp: Layer
    mlp_connection: HyperConnection


class _Residual(NamedTuple):
    """The streams between two sublayers. The earlier one's output is added by the op that reads the later's input."""

    streams: Tensor
    gates: Tensor  # of the earlier sublayer
    pending_output: Tensor | None = None

    def updated_streams(self, ctx: ForwardContext) -> Tensor:
        if self.pending_output is None:
            return self.streams
        ops = ctx.kernels.require(HyperConnectionOps)
        return ops.mhc_post(self.streams, self.pending_output, self.gates, ctx.num_tokens)


class HyperConnectedLayers:
    """Runs a stack of decoder layers over several residual streams.

    Args:
        layers: Each layer's attention and MLP, by the layer's prefix in the checkpoint.
        head_prefix: The prefix of the connection that reduces the streams to one at the end, as in V4. Without one, as
            in V4.1, each sublayer is read by the pre gates of the sublayer before it, and the end by those of the last.
        engrams: The Engram modules, by the index of the layer before which each runs.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        layers: Mapping[str, Sequence[Layer]],
        head_prefix: str | None,
        engrams: Mapping[int, Engram] | None = None,
    ) -> None:
        device = builder.loader.kernels.require(HyperConnectionOps).device
        num_streams = read_num_streams(builder.config)
        self.num_streams = num_streams
        self.engrams = engrams or {}

        self.layers: list[_ConnectedLayer] = []
        gate_counts = [num_streams, num_streams, num_streams * num_streams]  # pre, post and comb
        for prefix, (attention, mlp) in layers.items():
            assert isinstance(attention, SparseMla)
            attention_connection = _load_connection(builder, f"{prefix}.hc_attn", gate_counts)
            mlp_connection = _load_connection(builder, f"{prefix}.hc_ffn", gate_counts)
            self.layers.append(_ConnectedLayer(attention, attention_connection, mlp, mlp_connection))
        self.head_connection = _load_connection(builder, head_prefix, [num_streams]) if head_prefix else None

        self.first_stream_gates = torch.eye(1, num_streams).to(device)
        self.mean_gates = torch.full((1, num_streams), 1 / num_streams).to(device)

    def __call__(self, embeddings: Tensor, ctx: ForwardContext, hook: HiddenStateHook = no_hook) -> Tensor:
        """Returns the hidden states that the final norm reads. The hook is offered the mean of the streams."""
        ops = ctx.kernels.require(HyperConnectionOps)
        num_tokens = ctx.num_tokens
        max_tokens = len(embeddings)

        # The host looks these up first, while a GPU has nothing to wait for.
        engram_embeddings = {index: engram.ngram_table.look_up(ctx) for index, engram in self.engrams.items()}

        mean_gates = self.mean_gates.expand(max_tokens, -1)
        residual = _Residual(
            streams=embeddings[:, None].expand(-1, self.num_streams, -1),
            gates=self.first_stream_gates.expand(max_tokens, -1),
        )
        state = CrossLayerState()

        for index, layer in enumerate(self.layers):
            if index in self.engrams:
                with ops.trace_range("Engram"):
                    streams = self.engrams[index](residual.updated_streams(ctx), engram_embeddings.pop(index), ctx)
                    residual = _Residual(streams, residual.gates)

            with ops.trace_range(f"layers.{index}"):
                x = self._read_streams(residual, layer.attention_connection, layer.attention.norm, ctx)
                hook(index - 1, partial(ops.mhc_reduce, x.streams, mean_gates, num_tokens), ctx)
                with ops.trace_range(type(layer.attention).__name__):
                    output, state = layer.attention.forward_with_state(x.hidden_states, ctx, x.norm, None, state)
                residual = _Residual(x.streams, x.gates.join(), output)

                x = self._read_streams(residual, layer.mlp_connection, layer.mlp.norm, ctx)
                with ops.trace_range(type(layer.mlp).__name__):
                    output = layer.mlp.forward(x.hidden_states, ctx, x.norm, residual=None)
                residual = _Residual(x.streams, x.gates.join(), output)

        streams = residual.updated_streams(ctx)
        hook(len(self.layers) - 1, partial(ops.mhc_reduce, streams, mean_gates, num_tokens), ctx)
        if self.head_connection is None:
            return ops.mhc_reduce(streams, residual.gates[:, : self.num_streams], num_tokens)
        hidden_states, _ = ops.mhc_pre(streams, self.head_connection, num_tokens)
        return hidden_states

    def _read_streams(
        self, residual: _Residual, connection: HyperConnection, norm: RMSNorm, ctx: ForwardContext
    ) -> SublayerInput:
        ops = ctx.kernels.require(HyperConnectionOps)
        streams, gates, output = residual
        pre_gates = gates[:, : self.num_streams] if self.head_connection is None else None
        if output is not None:
            return ops.mhc_post_pre(streams, output, gates, connection, norm, ctx.num_tokens, pre_gates)

        hidden_states, gates = ops.mhc_pre(streams, connection, ctx.num_tokens, pre_gates)
        return SublayerInput(streams, Branch(gates), hidden_states, norm)


class DeepseekDecoder(Decoder):
    """The decoder of DeepSeek-V4 and V4.1, whose layers run between hyper-connections."""

    def __init__(
        self,
        builder: ModelBuilder,
        rope: Rope,
        build_attention: SublayerFactory,
        build_mlp: SublayerFactory,
        head_prefix: str | None,
        engrams: Mapping[int, Engram] | None = None,
    ) -> None:
        super().__init__(builder, rope, pair_layers(builder, build_attention, build_mlp), DECODER_NAMES)
        layers = {f"{DECODER_NAMES.layers}.{index}": layer.sublayers for index, layer in enumerate(self.layers)}
        self.stack = HyperConnectedLayers(builder, layers, head_prefix, engrams)

    def forward_layers(self, embeddings: Tensor, ctx: ForwardContext, hook: HiddenStateHook) -> Tensor:
        return self.stack(embeddings, ctx, hook)

    def cache_traffic(self, context_length: int) -> int:
        """Counts the windows, the entries attended to and the keys that indexers score, as if without candidates."""
        kernels = self.builder.loader.kernels
        entry_itemsize = 1 if has_fp8_cache(self.builder.loader) else kernels.dtype.itemsize
        total = 0
        for layer in self.stack.layers:
            attention = layer.attention
            window_tokens = min(context_length, attention.window_size)
            total += window_tokens * attention.head_dim * kernels.activation_dtype.itemsize

            compression = attention.compression
            if compression is None:
                continue
            num_entries = context_length // compression.kv_source.ratio
            if compression.indexer:
                total += num_entries * compression.indexer.head_dim * entry_itemsize
            if compression.is_sparse:
                num_entries = min(num_entries, self.builder.config.get_size("index_topk"))
            total += num_entries * attention.head_dim * entry_itemsize
        return total


def _load_connection(builder: ModelBuilder, prefix: str, gate_counts: list[int]) -> HyperConnection:
    """Loads a connection that has so many gates of each kind. The checkpoint has one scale for each kind."""
    config = builder.config
    loader = builder.loader
    num_streams = gate_counts[0]
    num_gates = sum(gate_counts)

    scales_by_kind = loader.float_tensor(f"{prefix}_scale", len(gate_counts))
    scales = [scale.expand(count) for scale, count in zip(scales_by_kind, gate_counts, strict=True)]
    return HyperConnection(
        weight=loader.float_tensor(f"{prefix}_fn", num_gates, num_streams * builder.hidden_size),
        scales=torch.cat(scales),
        biases=loader.float_tensor(f"{prefix}_base", num_gates),
        norm_eps=builder.eps,
        eps=config.get_float("hc_eps", 1e-6),
        sinkhorn_iterations=config.get_size("hc_sinkhorn_iters", 20),
    )
