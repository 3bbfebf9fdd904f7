"""The latent MoE layer of Nemotron 3, whose routed experts work in a space narrower than the hidden states."""

import torch
from torch import Tensor

from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.weights import RMSNorm, Weight
from longstride.models.layers.base import ForwardContext
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.moe import MoE


class LatentMoE(MoE):
    """Projects into the routed experts' space and out again. The router and the shared expert read the full width."""

    def __init__(self, builder: ModelBuilder, prefix: str, routed: MoEWeights, shared: tuple[Weight, Weight]) -> None:
        super().__init__(builder, prefix, routed, norm_name="norm")
        latent_size = routed.gate_up.in_features
        self.shared_up, self.shared_down = shared
        self.to_latent = builder.loader.linear({f"{prefix}.mixer.fc1_latent_proj": latent_size}, builder.hidden_size)
        self.from_latent = builder.loader.linear({f"{prefix}.mixer.fc2_latent_proj": builder.hidden_size}, latent_size)

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        kernels = ctx.kernels
        num_tokens = ctx.num_tokens
        router = self.weights.router.weight
        logits = kernels.linear(hidden_states, router, num_tokens, norm=norm, out_dtype=torch.float32)
        latent, shared = kernels.merged_linear(hidden_states, [self.to_latent, self.shared_up], num_tokens, norm=norm)

        routed = kernels.fused_moe(latent, self.weights, num_tokens, router_logits=logits)
        kernels.require(DraftingOps).elementwise(ElementwiseOp.COPY, (routed,), num_tokens, out=latent)  # rounds it

        # The projection is linear, so each rank applies it to its own partial sum, and one all-reduce serves both.
        is_sharded = self.parallel.tp_size > 1
        output = None if is_sharded else residual
        output = kernels.linear(shared, self.shared_down, num_tokens, residual=output, out_dtype=torch.float32)
        kernels.linear(latent, self.from_latent, num_tokens, residual=output)
        return self.parallel.all_reduce(kernels, output, num_tokens, residual, ctx.next_norm) if is_sharded else output
