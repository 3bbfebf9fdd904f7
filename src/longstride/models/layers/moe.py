"""The mixture-of-experts (MoE) layer."""

from typing import NamedTuple

from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.moe import ExpertShard, MoEWeights, Router
from longstride.kernels.weights import RMSNorm, Weight
from longstride.models.layers.base import ForwardContext, Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.mlp import SWIGLU, MlpSpec, load_mlp


class MoENames(NamedTuple):
    """The kind of an MoE layer's experts, and the names of its tensors below the layer's own prefix."""

    router: str = "gate"
    fused_gate_up: str = "experts.gate_up_proj"  # these two hold all experts
    fused_down: str = "experts.down_proj"
    expert: MlpSpec = SWIGLU  # the kind of every expert, and its names where the fused tensors are not stored
    shared_expert: str = "shared_expert"
    shared_expert_gate: str | None = "shared_expert_gate"


HF_MOE_NAMES = MoENames()


class MoE(Layer):
    """A sparse feed-forward layer. A rank holds some channels of every expert, or with --ep-size of some experts."""

    def __init__(
        self, builder: ModelBuilder, prefix: str, weights: MoEWeights, norm_name: str = "post_attention_layernorm"
    ) -> None:
        self.parallel = builder.parallel
        self.norm = builder.load_norm(f"{prefix}.{norm_name}")
        self.weights = weights
        # Host experts predict the next layer's routing from the residual stream itself.
        self.fuses_norms = not isinstance(weights.gate_up, HostWeight)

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
        return self.parallel.all_reduce(kernels, partial, num_tokens, residual, ctx.next_norm)


def load_moe_weights(
    builder: ModelBuilder,
    prefix: str,
    intermediate_size: int,
    *,
    renormalize: bool = True,
    shared_intermediate_size: int = 0,
    names: MoENames = HF_MOE_NAMES,
) -> MoEWeights:
    """Loads a softmax router, this rank's shard of the routed experts and, if it has a size, of the shared expert."""
    shared_expert = None
    shared_gate = None
    if shared_intermediate_size:
        shared_expert = load_mlp(builder, f"{prefix}.{names.shared_expert}", shared_intermediate_size, names.expert)
        if names.shared_expert_gate:
            shared_gate = f"{prefix}.{names.shared_expert_gate}"

    gate_up, down = load_routed_experts(builder, prefix, intermediate_size, names)
    router = load_router(builder, f"{prefix}.{names.router}", renormalize=renormalize, shared_gate=shared_gate)
    return MoEWeights(router, gate_up, down, shared_expert)


def load_router(
    builder: ModelBuilder,
    name: str,
    *,
    renormalize: bool = True,
    bias: bool = False,
    shared_gate: str | None = None,
    top_k_key: str = "num_experts_per_tok",
) -> Router:
    """Loads a softmax router, with any gate of the shared expert. A family may replace its scoring and its tables."""
    config = builder.config
    num_experts = read_num_experts(config)
    top_k = config.get_size(top_k_key)
    if top_k > num_experts:
        raise config.error_for(top_k_key, f"at most the {num_experts} experts")

    projections = {name: num_experts}
    if shared_gate:
        projections[shared_gate] = 1
    weight = builder.loader.router(projections, builder.hidden_size)
    if bias:
        weight.bias = builder.loader.float_tensor(f"{name}.bias", num_experts)

    [held] = builder.parallel.split_experts(num_experts).ranges
    shard = ExpertShard(held.start, num_experts) if len(held) < num_experts else None
    router = Router(weight, top_k, renormalize=renormalize, shard=shard)
    builder.routers.append(router)
    return router


def read_num_experts(config: ModelConfig) -> int:
    for key in ("n_routed_experts", "num_local_experts"):
        if key in config.values:
            return config.get_size(key)
    return config.get_size("num_experts")


def load_routed_experts(
    builder: ModelBuilder,
    prefix: str,
    intermediate_size: int,
    names: MoENames = HF_MOE_NAMES,
    width: int | None = None,
) -> tuple[Weight, Weight]:
    """Loads this rank's shard of the experts' two projections. They read and write `width`, by default hidden_size."""
    loader = builder.loader
    spec = names.expert
    width = width or builder.hidden_size
    num_experts = read_num_experts(builder.config)
    experts = builder.parallel.split_experts(num_experts)
    channels = builder.parallel.split_expert_channels(intermediate_size)
    fused_gate_up = f"{prefix}.{names.fused_gate_up}"
    fused_down = f"{prefix}.{names.fused_down}"

    if loader.checkpoint.has(fused_gate_up) or loader.checkpoint.has(fused_down):
        gate_up_names = [fused_gate_up]
        down_names = [fused_down]
        gate_up_channels = channels.concat(channels) if spec.gated else channels
    else:
        gate_up_names = []
        down_names = []
        gate_up_channels = channels
        for index in range(num_experts):
            expert = f"{prefix}.experts.{index}"
            if spec.gated:
                gate_up_names.append(f"{expert}.{spec.gate}.weight")
            gate_up_names.append(f"{expert}.{spec.up}.weight")
            down_names.append(f"{expert}.{spec.down}.weight")

    gate_up = loader.experts(gate_up_names, experts, gate_up_channels, width, gated=spec.gated)
    gate_up.activation = spec.activation
    down = loader.experts(down_names, experts, width, channels)
    return gate_up, down
