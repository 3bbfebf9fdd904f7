"""The dense SwiGLU feed-forward layer."""

from typing import NamedTuple

from torch import Tensor

from longstride.checkpoint.loader import Projections
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.weights import RMSNorm, Weight
from longstride.models.layers.base import ForwardContext, Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import RowParallelLinear, load_gate_up
from longstride.parallel.state import ShardRange


class SwigluNames(NamedTuple):
    """The names of a SwiGLU's three projections in a checkpoint."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


HF_SWIGLU_NAMES = SwigluNames()


class MLP(Layer):
    """Computes down_proj(silu(gate_proj(x)) * up_proj(x)). Ranks split the intermediate channels."""

    def __init__(self, builder: ModelBuilder, prefix: str) -> None:
        self.parallel = builder.parallel
        self.norm = builder.load_norm(f"{prefix}.post_attention_layernorm")
        channels = builder.parallel.split_channels(builder.config.get_size("intermediate_size"))
        projections = _find_gate_up(builder, f"{prefix}.mlp", channels, HF_SWIGLU_NAMES)
        self.gate_up_projs = load_gate_up(builder, projections)
        self.down_proj = RowParallelLinear(builder, f"{prefix}.mlp.down_proj", channels)

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        kernels = ctx.kernels
        if len(self.gate_up_projs) == 2:  # their formats differ
            gate, up = (proj(hidden_states, ctx, norm=norm) for proj in self.gate_up_projs)
            kernels.require(DraftingOps).elementwise(ElementwiseOp.SWIGLU, (gate, up), ctx.num_tokens, out=gate)
            return self.down_proj(gate, ctx, residual)

        [gate_up_proj] = self.gate_up_projs
        if ctx.applies_adapters:  # `Kernels.mlp` knows no adapters
            return self.down_proj(gate_up_proj(hidden_states, ctx, norm=norm), ctx, residual)

        weights = (gate_up_proj.weight, self.down_proj.weight)
        if self.parallel.tp_size == 1:
            return kernels.mlp(hidden_states, *weights, ctx.num_tokens, norm=norm, residual=residual)
        partial = kernels.mlp(hidden_states, *weights, ctx.num_tokens, norm=norm)
        return self.parallel.all_reduce(kernels, partial, ctx.num_tokens, residual)


def load_swiglu(
    builder: ModelBuilder, prefix: str, intermediate_size: int, names: SwigluNames = HF_SWIGLU_NAMES
) -> tuple[Weight, Weight]:
    """Loads this rank's shard of the merged gate-up projection, and of the down projection."""
    loader = builder.loader
    channels = builder.parallel.split_channels(intermediate_size)
    gate_up_proj = loader.linear(_find_gate_up(builder, prefix, channels, names), builder.hidden_size, gated=True)
    down_proj = loader.linear({f"{prefix}.{names.down}": builder.hidden_size}, channels)
    return gate_up_proj, down_proj


def _find_gate_up(builder: ModelBuilder, prefix: str, channels: ShardRange, names: SwigluNames) -> Projections:
    builder.config.expect("mlp_bias", False)
    if builder.loader.checkpoint.has(f"{prefix}.gate_up_proj.weight"):
        return {f"{prefix}.gate_up_proj": channels.concat(channels)}
    return {f"{prefix}.{names.gate}": channels, f"{prefix}.{names.up}": channels}
