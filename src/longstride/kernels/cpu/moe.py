"""Mixture-of-experts layers on the CPU (csrc/kernels/moe)."""

import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import require
from longstride.kernels.cpu.recording import NO_INDICES, Recording
from longstride.kernels.cpu.weights import NO_WEIGHT, convert_weight
from longstride.kernels.ops.moe import MoEWeights, Scoring
from longstride.kernels.weights import RMSNorm, Weight


class CpuMoEOps(CpuBase):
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
        if router_logits is None:
            router_logits = self.linear(x, moe.router.weight, num_tokens, norm=norm)
        with self._record() as rec:
            out = rec.new_output(*x.shape) if residual is None else residual

        self.fused_experts(
            x,
            router_logits,
            moe,
            num_tokens,
            out,
            norm=norm,
            accumulate=residual is not None,
            token_ids=token_ids,
        )
        return out

    def fused_experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        moe: MoEWeights,
        num_tokens: Tensor,
        out: Tensor,
        *,
        norm: RMSNorm | None = None,
        accumulate: bool = False,
        token_ids: Tensor | None = None,
        ready_flag: Tensor | None = None,
        predicted_logits: Tensor | None = None,
    ) -> None:
        """Runs `fused_moe` from the router's float32 logits on. The router itself may be on a GPU.

        With a `ready_flag`, it first waits for the GPU to set that to 1, and then raises it to 2. If the wait takes
        more than a few milliseconds, it does nothing. While it waits, it prefetches the experts that
        `predicted_logits` would select.
        """
        require(moe.router.hash_table is None or token_ids is not None, "token ids for hash routing")
        max_tokens, hidden_size = x.shape
        num_experts = moe.num_experts
        has_shared_gate = moe.shared_expert is not None and router_logits.shape[-1] > num_experts
        num_logits = num_experts + 1 if has_shared_gate else num_experts

        with self._record() as rec:
            rec.program.fused_experts(
                x=rec.tensor(x, max_tokens, hidden_size),
                norm=rec.norm(norm, hidden_size),
                router_logits=rec.tensor(router_logits, max_tokens, num_logits),
                token_ids=rec.optional_address(token_ids, torch.int32, max_tokens),
                moe=_convert_moe(rec, moe, max_tokens, hidden_size),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                ready_flag=rec.optional_address(ready_flag, torch.int32, 1),
                predicted_logits=rec.optional_tensor(predicted_logits, max_tokens, num_experts),
                accumulate=accumulate,
                out=rec.tensor(out, max_tokens, hidden_size),
            )


def _convert_moe(rec: Recording, moe: MoEWeights, max_tokens: int, hidden_size: int) -> _native.MoEWeights:
    num_experts = moe.gate_up.num_experts
    _check_expert_shapes(moe.gate_up, moe.down, num_experts, hidden_size)

    shared_gate_up = NO_WEIGHT
    shared_down = NO_WEIGHT
    if moe.shared_expert:
        gate_up, down = moe.shared_expert
        _check_expert_shapes(gate_up, down, num_experts=1, hidden_size=hidden_size)
        shared_gate_up = convert_weight(rec, gate_up)
        shared_down = convert_weight(rec, down)

    return _native.MoEWeights(
        router=_convert_router(rec, moe, max_tokens),
        gate_up=convert_weight(rec, moe.gate_up),
        down=convert_weight(rec, moe.down),
        shared_gate_up=shared_gate_up,
        shared_down=shared_down,
    )


def _convert_router(rec: Recording, moe: MoEWeights, max_tokens: int) -> _native.Router:
    router = moe.router
    num_experts = moe.num_experts
    require(0 < router.top_k <= num_experts, "a top_k from 1 to the number of experts")
    if router.scoring is Scoring.SOFTMAX:
        require(router.correction_bias is None, "scores other than a softmax with a correction bias")
        require(router.hash_table is None, "scores other than a softmax with hash routing")

    hash_table = NO_INDICES
    if router.hash_table is not None:
        hash_table = rec.index_matrix(router.hash_table, len(router.hash_table), router.top_k)

    routed_experts = None if router.log.experts is None else router.log.experts[:max_tokens]
    return _native.Router(
        num_experts=num_experts,
        first_expert=moe.held_experts.start,
        top_k=router.top_k,
        scoring=_native.Scoring[router.scoring.name],
        renormalize=router.renormalize,
        expert_scales=rec.optional_address(router.expert_scales, torch.float32, num_experts),
        correction_bias=rec.optional_address(router.correction_bias, torch.float32, num_experts),
        hash_table=hash_table,
        routed_experts=rec.optional_address(routed_experts, torch.int32, max_tokens, router.top_k),
    )


def _check_expert_shapes(gate_up: Weight, down: Weight, num_experts: int, hidden_size: int) -> None:
    require(gate_up.has_activation and not down.has_activation, "an activation after an expert's first matrix only")
    rows_per_channel = 2 if gate_up.gated else 1
    shapes_match = (
        gate_up.in_features == down.out_features == hidden_size
        and gate_up.out_features == rows_per_channel * down.num_inputs
        and down.num_inputs <= down.in_features
        and gate_up.num_experts == down.num_experts == num_experts
    )
    require(shapes_match, "experts whose matrices fit each other and the input")
