"""Chooses, for each part of an MoE layer, between a Hopper kernel and the Triton one."""

import torch
from torch import Tensor

from longstride.kernels.hopper import moe_gemm, moe_int4, moe_router, moe_stream
from longstride.kernels.hopper.moe_stream import StreamCall
from longstride.kernels.ops.branch import Branch
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.backend import TritonKernels
from longstride.kernels.triton.moe.fused_moe import fused_moe
from longstride.kernels.triton.moe.routing import Routing
from longstride.kernels.triton.rms_norm import apply_input_norm
from longstride.kernels.triton.tensors import empty_aligned, ensure_aligned
from longstride.kernels.weights import RMSNorm


class HopperMoEOps(TritonKernels):
    """The experts' kernels have Triton's bits, so a tier may take either. The router's have their own."""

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
        chooses_experts = moe_router.supports_routing(moe, self.dtype)
        if chooses_experts and router_logits is None and moe_router.supports_gemm(moe.router.weight):
            x, router_logits = moe_router.norm_and_logits(self.gpu, x, norm, moe.router.weight, num_tokens)
            norm = None

        if not (chooses_experts and self._routes_in_experts(len(x), moe)):
            return super().fused_moe(
                x, moe, num_tokens, norm=norm, residual=residual, token_ids=token_ids, router_logits=router_logits
            )

        add_residual = residual is not None
        out = empty_aligned(len(x), moe.down.out_features, torch.float32, x.device) if residual is None else residual
        x = ensure_aligned(apply_input_norm(self.gpu, x, norm, self.dtype))
        if router_logits is None:
            router_logits = self.linear(x, moe.router.weight, num_tokens, out_dtype=torch.float32)
        if moe_int4.supports(moe):
            moe_int4.few_token_experts(self.gpu, x, router_logits, moe, num_tokens, out, add_residual=add_residual)
        else:
            StreamCall(self.gpu, moe, num_tokens, router_logits).run(x, out, add_residual=add_residual)
        return out

    def _routes_in_experts(self, max_tokens: int, moe: MoEWeights) -> bool:
        """Whether a tier takes kernels that repeat the top-k, and so leave no `Routing`."""
        if moe.router.log.experts is not None:
            return False
        if moe_int4.supports(moe):
            return max_tokens <= moe_int4.MAX_FEW_TOKENS
        return max_tokens <= moe_stream.MAX_FEW_TOKENS and moe_stream.supports(moe, self.dtype, with_shared=True)

    def _route(self, partial_logits: Tensor, moe: MoEWeights, num_tokens: Tensor, token_ids: Tensor | None) -> Routing:
        if not moe_router.supports_routing(moe, self.dtype):
            return super()._route(partial_logits, moe, num_tokens, token_ids)
        return moe_router.route(self.gpu, partial_logits, moe, num_tokens)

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
        with_shared = shared is None
        if len(x) <= moe_stream.MAX_FEW_TOKENS and moe_stream.supports(moe, self.dtype, with_shared=with_shared):
            call = StreamCall(self.gpu, moe, num_tokens, routing=routing, shared=shared)
            call.run(ensure_aligned(x), out, add_residual=add_residual)
        elif moe_gemm.supports(moe, self.dtype, with_shared=with_shared):
            gemms = moe_gemm.grouped_gemms
            fused_moe(self.gpu, x, moe, routing, shared, num_tokens, out, add_residual=add_residual, gemms=gemms)
        else:
            super()._experts(x, moe, routing, shared, num_tokens, out, add_residual=add_residual)
