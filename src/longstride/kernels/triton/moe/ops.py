"""The MoE op of the Triton back end."""

from functools import partial

import torch
from torch import Tensor

from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.branch import Branch
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.gemm.linear import linear_partial_sums
from longstride.kernels.triton.moe.fused_moe import fused_moe
from longstride.kernels.triton.moe.routing import Routing, route
from longstride.kernels.triton.rms_norm import apply_input_norm
from longstride.kernels.triton.tensors import empty_aligned
from longstride.kernels.weights import RMSNorm, WeightFormat


class TritonMoEOps(TritonBase):
    """Implements `Kernels.fused_moe`, with the routed experts on the GPU or on the host."""

    def fused_moe(
        self,
        x: Tensor,
        moe: MoEWeights,
        num_tokens: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        token_ids: Tensor | None = None,
        router_logits: Tensor | None = None,
    ) -> Tensor:
        add_residual = residual is not None
        out = residual
        if out is None:
            out = empty_aligned(len(x), moe.down.out_features, torch.float32, self.device)

        if isinstance(moe.gate_up, HostWeight):
            return self.host_experts.fused_moe(
                self, x, moe, norm, num_tokens, token_ids, router_logits, out, add_residual=add_residual
            )
        x = apply_input_norm(self.gpu, x, norm, self.dtype)
        shared = self._fork_shared_expert(x, moe, num_tokens)
        if router_logits is None:
            partial_logits = linear_partial_sums(self.gpu, x, moe.router.weight, num_tokens)
        else:
            partial_logits = router_logits.unsqueeze(0)
        routing = self._route(partial_logits, moe, num_tokens, token_ids)
        self._experts(x, moe, routing, shared, num_tokens, out, add_residual=add_residual)
        if moe.router.log.experts is not None and not moe.router.shard:  # a shard's routing has logged its own
            moe.router.log.experts[: len(x)] = routing.topk_ids.view(len(x), -1)
        return out

    def refresh_host_routers(self) -> None:
        for layer in self.host_experts.layers.values():
            for host_table, table in zip(layer.routed.router.tables(), layer.moe.router.tables(), strict=True):
                host_table.copy_(table)

    def _fork_shared_expert(self, x: Tensor, moe: MoEWeights, num_tokens: Tensor) -> Branch[Tensor] | None:
        """Starts a shared expert that alone takes FP8 inputs. Rounding those would hold up the routed experts."""
        if moe.shared_expert is None or moe.gate_up.format is WeightFormat.FP8_W8A8:
            return None
        gate_up, down = moe.shared_expert
        if gate_up.format is not WeightFormat.FP8_W8A8:
            return None
        return self.fork(len(x), partial(self.mlp, x, gate_up, down, num_tokens))

    def _experts(
        self,
        x: Tensor,
        moe: MoEWeights,
        routing: Routing,
        shared: Branch[Tensor] | None,
        num_tokens: Tensor,
        out: Tensor,
        *,
        add_residual: bool,
    ) -> None:
        fused_moe(self.gpu, x, moe, routing, shared, num_tokens, out, add_residual=add_residual)

    def _route(self, partial_logits: Tensor, moe: MoEWeights, num_tokens: Tensor, token_ids: Tensor | None) -> Routing:
        return route(self.gpu, partial_logits, moe, num_tokens, token_ids)
