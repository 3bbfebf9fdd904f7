"""Gemma 4's feed-forward networks: a GELU-gated MLP, and in the MoE models routed experts beside it."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from longstride.kernels.ops.branch import Branch
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.weights import Activation, RMSNorm
from longstride.models.layers.base import ForwardContext, Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.mlp import MLP, MlpSpec
from longstride.models.layers.moe import MoE, MoENames, load_routed_experts, load_router, read_num_experts

_GEGLU = MlpSpec(activation=Activation.GELU_TANH)


def build_feed_forward(builder: ModelBuilder, prefix: str, intermediate_size: int) -> Layer:
    mlp = MLP(builder, prefix, _GEGLU, norm_name="pre_feedforward_layernorm", intermediate_size=intermediate_size)
    if builder.config.get_bool("enable_moe_block"):
        return DenseAndSparse(builder, prefix, mlp)
    return mlp


class DenseAndSparse(MoE):
    """Sums an MLP and routed experts. Each has an RMSNorm before and after it, and the router has one of its own."""

    def __init__(self, builder: ModelBuilder, prefix: str, mlp: MLP) -> None:
        config = builder.config
        loader = builder.loader
        self.mlp = mlp
        self.mlp_post_norm = builder.load_norm(f"{prefix}.post_feedforward_layernorm_1")
        self.experts_post_norm = builder.load_norm(f"{prefix}.post_feedforward_layernorm_2")

        router_scale = loader.float_tensor(f"{prefix}.router.scale", builder.hidden_size)
        self.router_norm = RMSNorm(router_scale * builder.hidden_size**-0.5, builder.eps)
        router = load_router(builder, f"{prefix}.router.proj", top_k_key="top_k_experts")
        scales_name = f"{prefix}.router.per_expert_scale"
        if loader.checkpoint.has(scales_name) or not config.get_bool("may_lack_expert_scales"):
            router = replace(router, expert_scales=loader.float_tensor(scales_name, read_num_experts(config)))

        intermediate_size = config.get_size("moe_intermediate_size")
        gate_up, down = load_routed_experts(builder, prefix, intermediate_size, MoENames(expert=_GEGLU))
        weights = MoEWeights(router, gate_up, down)
        super().__init__(builder, prefix, weights, norm_name="pre_feedforward_layernorm_2")

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        assert residual is None, "a `SandwichNorm` adds the output"
        kernels = ctx.kernels
        num_tokens = ctx.num_tokens
        run_mlp = partial(self._run_mlp, hidden_states, ctx)
        can_fork = self.parallel.tp_size == 1 and not ctx.applies_adapters  # neither a collective nor a fork may nest
        dense = kernels.fork(len(hidden_states), run_mlp) if can_fork else Branch(run_mlp())

        router = self.weights.router.weight
        logits = kernels.linear(hidden_states, router, num_tokens, norm=self.router_norm, out_dtype=torch.float32)
        routed = kernels.fused_moe(hidden_states, self.weights, num_tokens, norm=norm, router_logits=logits)
        if self.parallel.tp_size > 1:
            routed = self.parallel.all_reduce(kernels, routed, num_tokens)

        output = dense.join()
        kernels.add_rms_norm(routed, self.experts_post_norm, num_tokens, output)
        return output

    def _run_mlp(self, hidden_states: Tensor, ctx: ForwardContext) -> Tensor:
        output = self.mlp.forward(hidden_states, ctx, self.mlp.norm, residual=None)
        ctx.kernels.rms_norm(output, self.mlp_post_norm, ctx.num_tokens, output)
        return output
