"""Qwen4's gated residual, a kind of hyper-connection.

There are several residual streams, each with its own RMSNorm. A sublayer reads their mean under a gate for each
channel, which comes from a low-rank MLP. Its output is added to every stream, under one gate for each.
"""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.hyper_connections import MAX_STREAMS
from longstride.kernels.ops.qwen4 import Qwen4Ops
from longstride.kernels.weights import Activation, RMSNorm
from longstride.models.layers.base import ForwardContext, Layer, split_heads
from longstride.models.layers.builder import ModelBuilder


class Residual(NamedTuple):
    """The streams between two sublayers. The earlier one's output is added by the op that normalizes for the later."""

    streams: Tensor  # float32 [tokens, num_streams, hidden_size]
    pending_output: Tensor | None = None
    gate_logits: Tensor | None = None  # of that output


class StreamMixer:
    """Reduces the streams to one vector. `norm` is that of the checkpoint's module `name`."""

    def __init__(self, builder: ModelBuilder, name: str, norm: RMSNorm) -> None:
        loader = builder.loader
        rank = builder.config.get_size("hc_lowrank")
        self.hidden_size = builder.hidden_size

        # The mean and both kinds of gate divide by the number of streams, so the norm does that for all three.
        num_streams = read_num_streams(builder.config)
        self.norm = replace(norm, weight=norm.weight / num_streams)

        self.down = loader.linear({f"{name}.input_mix_weight_down": rank}, builder.residual_size)
        self.down.activation = Activation.SILU
        self.up = loader.linear({f"{name}.input_mix_weight_up": builder.residual_size}, rank)

    def normalize(self, kernels: Kernels, residual: Residual, num_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the streams with any pending output added, and their norm."""
        ops = kernels.require(Qwen4Ops)
        streams, output, gate_logits = residual
        if output is None or gate_logits is None:
            return streams, ops.group_rms_norm(streams, self.norm, num_tokens)
        return ops.inject_and_norm(streams, output, gate_logits, self.norm, num_tokens)

    def __call__(self, kernels: Kernels, normalized: Tensor, num_tokens: Tensor) -> Tensor:
        """Mixes the streams that `normalize` has normalized."""
        low_rank = kernels.linear(normalized, self.down, num_tokens)
        return self._mix(kernels, normalized, low_rank, num_tokens)

    def _mix(self, kernels: Kernels, normalized: Tensor, low_rank: Tensor, num_tokens: Tensor) -> Tensor:
        ops = kernels.require(Qwen4Ops)
        gate_logits = ops.linear(low_rank, self.up, num_tokens)
        return ops.mix_streams(
            split_heads(normalized, self.hidden_size),
            split_heads(gate_logits, self.hidden_size),
            num_tokens,
        )


class GatedResidual(StreamMixer):
    """Connects one sublayer to the streams. Every rank computes all of it."""

    def __init__(self, builder: ModelBuilder, name: str, sublayer: Layer) -> None:
        super().__init__(builder, name, sublayer.norm)
        self.sublayer = sublayer

        num_streams = read_num_streams(builder.config)
        inject_projection = {f"{name}.block_inject_weight": num_streams}
        self.inject = builder.loader.router(inject_projection, builder.residual_size)

    def run_sublayer(self, streams: Tensor, normalized: Tensor, ctx: ForwardContext) -> Residual:
        """Runs the sublayer on the results of `normalize`."""
        kernels = ctx.kernels
        weights = [self.down, self.inject]
        low_rank, gate_logits = kernels.merged_linear(normalized, weights, ctx.num_tokens)
        hidden_states = self._mix(kernels, normalized, low_rank, ctx.num_tokens)

        sublayer_name = type(self.sublayer).__name__
        with kernels.trace_range(sublayer_name):
            output = self.sublayer.forward(hidden_states, ctx, norm=None, residual=None)
        return Residual(streams, output, gate_logits)

    def forward(self, residual: Residual, ctx: ForwardContext) -> Residual:
        """Adds the previous sublayer's output to the streams, and runs this sublayer on them."""
        streams, normalized = self.normalize(ctx.kernels, residual, ctx.num_tokens)
        return self.run_sublayer(streams, normalized, ctx)


def read_num_streams(config: ModelConfig) -> int:
    """Reads the number of residual streams, and refuses more than the kernels take."""
    num_streams = config.get_size("hc_count", 4)
    if not 2 <= num_streams <= MAX_STREAMS:
        raise config.error_for("hc_count", f"2 to {MAX_STREAMS}")
    return num_streams
