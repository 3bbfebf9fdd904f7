"""The mixture-of-experts (MoE) layer."""

from typing import NamedTuple

from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.weights import RMSNorm, Weight
from longstride.models.layers.base import ForwardContext, Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.mlp import HF_SWIGLU_NAMES, SwigluNames, load_swiglu


class MoENames(NamedTuple):
    """The names of an MoE layer's tensors in a checkpoint, below the layer's own prefix."""

    router: str = "gate"
    fused_gate_up: str = "experts.gate_up_proj"  # these two hold all experts
    fused_down: str = "experts.down_proj"
    swiglu: SwigluNames = HF_SWIGLU_NAMES  # where the fused tensors are not stored, and for the shared expert
    shared_expert: str = "shared_expert"
    shared_expert_gate: str | None = "shared_expert_gate"


HF_MOE_NAMES = MoENames()


class MoE(Layer):
    """A sparse feed-forward layer. Each rank holds a shard of every expert, so routing never unbalances the ranks."""

    def __init__(
        self, builder: ModelBuilder, prefix: str, weights: MoEWeights, norm_name: str = "post_attention_layernorm"
    ) -> None:
        self.parallel = builder.parallel
        self.norm = builder.load_norm(f"{prefix}.{norm_name}")
        self.weights = weights

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        kernels = ctx.kernels
        num_tokens = ctx.num_tokens
        token_ids = ctx.layout.input_ids
        if self.parallel.tp_size == 1:
            return kernels.fused_moe(
                hidden_states, self.weights, num_tokens, norm=norm, residual=residual, token_ids=token_ids
            )

        partial = kernels.fused_moe(hidden_states, self.weights, num_tokens, norm=norm, token_ids=token_ids)
        return self.parallel.all_reduce(kernels, partial, num_tokens, residual)


def load_moe_weights(
    builder: ModelBuilder,
    prefix: str,
    intermediate_size: int,
    *,
    renormalize: bool = True,
    shared_intermediate_size: int = 0,
    names: MoENames = HF_MOE_NAMES,
) -> MoEWeights:
    """Loads the router, this rank's shard of the routed experts and, if it has a size, of the shared expert."""
    config = builder.config
    num_experts = _read_num_experts(config)
    top_k = config.get_size("num_experts_per_tok")
    if top_k > num_experts:
        raise config.error_for("num_experts_per_tok", f"at most the {num_experts} experts")

    router_projections = {f"{prefix}.{names.router}": num_experts}
    shared_expert = None
    if shared_intermediate_size:
        shared_expert = load_swiglu(builder, f"{prefix}.{names.shared_expert}", shared_intermediate_size, names.swiglu)
        if names.shared_expert_gate:
            router_projections[f"{prefix}.{names.shared_expert_gate}"] = 1

    gate_up, down = _load_routed_experts(builder, prefix, num_experts, intermediate_size, names)
    router = builder.loader.router(router_projections, builder.hidden_size)
    return MoEWeights(router, gate_up, down, top_k, renormalize, shared_expert)


def _read_num_experts(config: ModelConfig) -> int:
    for key in ("n_routed_experts", "num_local_experts"):
        if key in config.values:
            return config.get_size(key)
    return config.get_size("num_experts")


def _load_routed_experts(
    builder: ModelBuilder, prefix: str, num_experts: int, intermediate_size: int, names: MoENames
) -> tuple[Weight, Weight]:
    loader = builder.loader
    channels = builder.parallel.split_channels(intermediate_size)
    fused_gate_up = f"{prefix}.{names.fused_gate_up}"
    fused_down = f"{prefix}.{names.fused_down}"

    if loader.checkpoint.has(fused_gate_up) or loader.checkpoint.has(fused_down):
        gate_up_names = [fused_gate_up]
        down_names = [fused_down]
        gate_up_channels = channels.concat(channels)
    else:
        gate_up_names = []
        down_names = []
        gate_up_channels = channels
        for index in range(num_experts):
            expert = f"{prefix}.experts.{index}"
            gate_up_names.append(f"{expert}.{names.swiglu.gate}.weight")
            gate_up_names.append(f"{expert}.{names.swiglu.up}.weight")
            down_names.append(f"{expert}.{names.swiglu.down}.weight")

    gate_up = loader.experts(gate_up_names, num_experts, gate_up_channels, builder.hidden_size, gated=True)
    down = loader.experts(down_names, num_experts, builder.hidden_size, channels)
    return gate_up, down
