"""The dense SwiGLU feed-forward layer."""

from typing import NamedTuple

from torch import Tensor

from longstride.kernels.weights import RMSNorm, Weight
from longstride.models.layers.base import ForwardContext, Layer
from longstride.models.layers.builder import ModelBuilder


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
        intermediate_size = builder.config.get_size("intermediate_size")
        self.gate_up_proj, self.down_proj = load_swiglu(builder, f"{prefix}.mlp", intermediate_size)

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        kernels = ctx.kernels
        weights = (self.gate_up_proj, self.down_proj)
        if self.parallel.tp_size == 1:
            return kernels.mlp(hidden_states, *weights, ctx.num_tokens, norm=norm, residual=residual)
        partial = kernels.mlp(hidden_states, *weights, ctx.num_tokens, norm=norm)
        return self.parallel.all_reduce(kernels, partial, ctx.num_tokens, residual)


def load_swiglu(
    builder: ModelBuilder, prefix: str, intermediate_size: int, names: SwigluNames = HF_SWIGLU_NAMES
) -> tuple[Weight, Weight]:
    """Loads this rank's shard of the merged gate-up projection, and of the down projection."""
    builder.config.expect("mlp_bias", False)
    loader = builder.loader
    channels = builder.parallel.split_channels(intermediate_size)

    if loader.checkpoint.has(f"{prefix}.gate_up_proj.weight"):
        projections = {f"{prefix}.gate_up_proj": channels.concat(channels)}
    else:
        projections = {f"{prefix}.{names.gate}": channels, f"{prefix}.{names.up}": channels}

    gate_up_proj = loader.linear(projections, builder.hidden_size, gated=True)
    down_proj = loader.linear({f"{prefix}.{names.down}": builder.hidden_size}, channels)
    return gate_up_proj, down_proj
