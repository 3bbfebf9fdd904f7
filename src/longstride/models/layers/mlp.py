"""The dense feed-forward layer."""

from typing import NamedTuple

from torch import Tensor

from longstride.checkpoint.loader import Projections
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.weights import Activation, RMSNorm, Weight
from longstride.models.layers.base import ForwardContext, Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import MergedLinear, RowParallelLinear, load_gate_up, run_together
from longstride.parallel.state import ShardRange


class MlpSpec(NamedTuple):
    """The kind of an MLP or an expert, and the names of its projections in a checkpoint."""

    gate: str | None = "gate_proj"  # None if it is not gated
    up: str = "up_proj"
    down: str = "down_proj"
    merged_gate_up: str = "gate_up_proj"  # some checkpoints store this in place of the first two
    activation: Activation = Activation.SILU

    @property
    def gated(self) -> bool:
        return self.gate is not None


SWIGLU = MlpSpec()


class MLP(Layer):
    """Computes down(activation(gate(x)) * up(x)), or down(activation(up(x))). Ranks split the intermediate channels.

    `name` and `norm_name` lie below `prefix`. The default `intermediate_size` is the config's.
    """

    fuses_norms = True

    def __init__(
        self,
        builder: ModelBuilder,
        prefix: str,
        spec: MlpSpec = SWIGLU,
        *,
        name: str = "mlp",
        norm_name: str = "post_attention_layernorm",
        intermediate_size: int | None = None,
    ) -> None:
        self.parallel = builder.parallel
        self.norm = builder.load_norm(f"{prefix}.{norm_name}")

        channels = builder.parallel.split_channels(intermediate_size or builder.config.get_size("intermediate_size"))
        projections = _find_gate_up(builder, f"{prefix}.{name}", channels, spec)
        if spec.gated:
            self.gate_up_projs = load_gate_up(builder, projections)
        else:
            self.gate_up_projs = MergedLinear(builder, projections).gemms
        self.down_proj = RowParallelLinear(builder, f"{prefix}.{name}.{spec.down}", channels)

        # Where the gate and up projections are apart, one op applies SiLU and multiplies, with one rounding fewer.
        self.combine = ElementwiseOp.PRODUCT
        if len(self.gate_up_projs) == 2 and spec.activation is Activation.SILU:
            self.combine = ElementwiseOp.SWIGLU
        else:
            self.gate_up_projs[0].weight.activation = spec.activation

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        kernels = ctx.kernels
        if len(self.gate_up_projs) == 2:  # their formats differ
            gate, up = run_together(self.gate_up_projs, hidden_states, ctx, norm)
            kernels.require(DraftingOps).elementwise(self.combine, (gate, up), ctx.num_tokens, out=gate)
            return self.down_proj(gate, ctx, residual)

        [gate_up_proj] = self.gate_up_projs
        if ctx.applies_adapters:  # `Kernels.mlp` knows no adapters
            return self.down_proj(gate_up_proj(hidden_states, ctx, norm=norm), ctx, residual)

        weights = (gate_up_proj.weight, self.down_proj.weight)
        if self.parallel.tp_size == 1:
            return kernels.mlp(hidden_states, *weights, ctx.num_tokens, norm=norm, residual=residual)

        def project(rows: Tensor, num_rows: Tensor) -> Tensor:
            return kernels.mlp(rows, *weights, num_rows, norm=norm)

        return self.parallel.project_and_all_reduce(
            kernels, project, hidden_states, ctx.num_tokens, residual, ctx.next_norm
        )


def load_mlp(
    builder: ModelBuilder, prefix: str, intermediate_size: int, spec: MlpSpec = SWIGLU
) -> tuple[Weight, Weight]:
    """Loads this rank's shard of an MLP as two weights: the first projection, with any gate, and the second."""
    loader = builder.loader
    channels = builder.parallel.split_channels(intermediate_size)
    gate_up_proj = loader.linear(_find_gate_up(builder, prefix, channels, spec), builder.hidden_size, gated=spec.gated)
    gate_up_proj.activation = spec.activation
    down_proj = loader.linear({f"{prefix}.{spec.down}": builder.hidden_size}, channels)
    return gate_up_proj, down_proj


def _find_gate_up(builder: ModelBuilder, prefix: str, channels: ShardRange, spec: MlpSpec) -> Projections:
    builder.config.expect("mlp_bias", False)
    if not spec.gated:
        return {f"{prefix}.{spec.up}": channels}
    if builder.loader.checkpoint.has(f"{prefix}.{spec.merged_gate_up}.weight"):
        return {f"{prefix}.{spec.merged_gate_up}": channels.concat(channels)}
    return {f"{prefix}.{spec.gate}": channels, f"{prefix}.{spec.up}": channels}
