"""Qwen4's multi-token prediction (MTP) layer, which reads and writes all of a token's residual streams."""

from collections.abc import Callable

import torch
from torch import Tensor

from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.ops.qwen4 import Qwen4Ops
from longstride.models.decoder import MtpSpec
from longstride.models.layers.attention import ContextKV
from longstride.models.layers.base import ForwardContext, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.qwen3_5 import MTP_LAYER
from longstride.models.qwen4.gated_residual import Residual, StreamMixer
from longstride.models.qwen4.layers import connect_layer
from longstride.models.qwen4.model import MTP_JOINED_FC, MTP_OUTPUT_MIXER
from longstride.models.qwen4.sparse_attention import SparseAttention
from longstride.parallel.state import ShardRange
from longstride.speculation.drafters.mtp import MtpDrafter


class Qwen4MtpDrafter(MtpDrafter):
    """Each stream starts as the sum of two projections: of the same stream before it, and of the next token.

    Its hidden states are the streams before any norm.
    """

    def _load_layer(self, builder: ModelBuilder, spec: MtpSpec) -> None:
        hidden_size = builder.hidden_size
        self.hidden_size = hidden_size
        self.embedding_norm = builder.load_norm(spec.embedding_norm, hidden_size)
        self.hidden_norm = builder.load_norm(spec.hidden_norm)
        self._load_fc(builder.loader, spec.fc)

        attention, mlp = spec.build_sublayers(builder)
        assert isinstance(attention, SparseAttention)
        self.indexer = attention.indexer
        self.context_kv = ContextKV(builder, [attention])
        self.layer = connect_layer(builder, MTP_LAYER, attention, mlp)

        output_norm = builder.load_norm(spec.norm)
        self.output_mixer = StreamMixer(builder, MTP_OUTPUT_MIXER, output_norm)

    def _load_fc(self, loader: Loader, name: str) -> None:
        size = self.hidden_size
        if name == MTP_JOINED_FC:
            left_half = ShardRange(2 * size, (range(size),))
            right_half = ShardRange(2 * size, (range(size, 2 * size),))
            self.fc_embedding = loader.linear({name: size}, left_half)
            self.fc_hidden = loader.linear({name: size}, right_half)
        else:
            self.fc_embedding = loader.linear({"mtp.fc_embedding": size}, size)
            self.fc_hidden = loader.linear({name: size}, size)

    def _allocate_fc_buffer(self, kernels: Kernels, max_tokens: int) -> None:
        self.fc_outputs = torch.empty_like(self.hidden_states)

    def on_hidden_state(self, layer: int, get_hidden_states: Callable[[], Tensor], ctx: ForwardContext) -> None:
        if layer == self.target.num_layers:
            self._keep_hidden_states(get_hidden_states(), ctx.num_tokens)

    def _keep_hidden_states(self, streams: Tensor, num_tokens: Tensor) -> None:
        kept = self.hidden_states[: len(streams)]
        self.ops.elementwise(ElementwiseOp.COPY, (streams,), num_tokens, kept)

    def _project(self, embeddings: Tensor, num_tokens: Tensor) -> Tensor:
        ops = self.ops
        max_tokens = len(embeddings)
        streams = split_heads(self.hidden_states[:max_tokens], self.hidden_size)
        normalized = ops.require(Qwen4Ops).group_rms_norm(streams, self.hidden_norm, num_tokens)
        token_part = ops.linear(
            embeddings, self.fc_embedding, num_tokens, norm=self.embedding_norm, out_dtype=torch.float32
        )

        outputs = self.fc_outputs[:max_tokens]
        num_streams = streams.shape[1]
        inputs_by_stream = normalized.chunk(num_streams, 1)
        outputs_by_stream = outputs.chunk(num_streams, 1)
        for x, output in zip(inputs_by_stream, outputs_by_stream, strict=True):
            ops.elementwise(ElementwiseOp.COPY, (token_part,), num_tokens, output)
            ops.linear(x, self.fc_hidden, num_tokens, residual=output)
        return outputs

    def _store_kv(self, inputs: Tensor, ctx: ForwardContext) -> None:
        residual = Residual(split_heads(inputs, self.hidden_size))
        mixer = self.layer.mixer
        _, normalized = mixer.normalize(self.ops, residual, ctx.num_tokens)
        hidden_states = mixer(self.ops, normalized, ctx.num_tokens)

        self.context_kv.store(hidden_states, None, ctx)
        self.indexer.store_keys(hidden_states, ctx)

    def _forward(self, residual: Tensor, ctx: ForwardContext, num_tokens: Tensor) -> Tensor:
        streams = split_heads(residual, self.hidden_size)
        after_attention = self.layer.mixer.forward(Residual(streams), ctx)
        after_mlp = self.layer.mlp.forward(after_attention, ctx)
        streams, normalized = self.output_mixer.normalize(self.ops, after_mlp, num_tokens)
        self._keep_hidden_states(streams.flatten(1), num_tokens)

        mixed = self.output_mixer(self.ops, normalized, num_tokens)
        vocab_size = self.target.vocab_size
        return self.parallel.vocab_parallel_logits(self.ops, mixed, self.lm_head, num_tokens, None, vocab_size)
