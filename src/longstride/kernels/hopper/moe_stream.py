"""Launches the kernels of moe_stream.cuh, for the bfloat16 or MXFP4 experts of very few tokens."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper import moe_gemm
from longstride.kernels.hopper.activation import activation_constants
from longstride.kernels.hopper.compiler import KernelSpec
from longstride.kernels.hopper.driver import launch, pack_pointers
from longstride.kernels.hopper.moe_router import pack_logits, routing_constants
from longstride.kernels.ops.branch import Branch
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.gemm.packing import FRAGMENT_COLUMNS, PANEL_ROWS
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.moe.routing import Routing
from longstride.kernels.weights import Weight, WeightFormat

MAX_FEW_TOKENS = 2  # each token reads its own experts, which the grouped GEMMs do once for all
_WARP_SIZE = 32
_MAX_WARPS = 12
_MAX_SHARED_RATIO = 4  # of the shared expert's ring to a routed one's
_SUM_BYTES = 2048  # bounds what the down projection keeps beside its rings


class StreamPlan(NamedTuple):
    """The size of a kernel's rings. It decides speed and never bits."""

    chunk_k: int
    ring_bytes: int  # of a whole block
    panels_per_block: int = 1  # of the down projection
    min_bytes: int = 0


def choose_plan(weight: Weight, is_down: bool) -> StreamPlan:
    if weight.format is WeightFormat.MXFP4:
        chunk_k = 320 if weight.in_features % 320 == 0 else 256
        return StreamPlan(chunk_k, 128 * 1024, panels_per_block=2)
    return StreamPlan(128, 110 * 1024)


def supports(moe: MoEWeights, dtype: torch.dtype, *, with_shared: bool) -> bool:
    """Whether the kernels cover a layer's routed experts, and perhaps its shared one. They have Triton's bits."""
    has_few_ranks = moe.router.top_k < _MAX_WARPS
    return has_few_ranks and moe.router.shard is None and moe_gemm.supports(moe, dtype, with_shared=with_shared)


@dataclass(frozen=True)
class StreamCall:
    """One layer's experts. They are chosen from the router's logits, unless there is a `routing`."""

    gpu: Gpu
    moe: MoEWeights
    num_tokens: Tensor
    logits: Tensor | None = None
    routing: Routing | None = None
    shared: Branch[Tensor] | None = None  # computes the shared expert in place of these kernels

    def run(self, x: Tensor, out: Tensor, *, add_residual: bool) -> None:
        """Writes the layer's output to the float32 `out`, or adds it to the residual there. `x` is normalized."""
        shared_gate_up, shared_down = self._shared_expert or (self.moe.gate_up, self.moe.down)
        width = max(self.moe.down.in_features, shared_down.in_features)
        hidden = x.new_empty(len(x) * self._experts_per_token, width)
        self._gate_up(shared_gate_up, x, hidden)
        self._down(shared_down, hidden, out, add_residual)

    @property
    def _shared_expert(self) -> tuple[Weight, Weight] | None:
        return None if self.shared else self.moe.shared_expert

    @property
    def _experts_per_token(self) -> int:
        return self.moe.router.top_k + (self._shared_expert is not None)

    def _gate_up(self, shared: Weight, x: Tensor, hidden: Tensor) -> None:
        routed = self.moe.gate_up
        plan = choose_plan(routed, is_down=False)
        num_features = self.moe.router.top_k * routed.out_features + (shared.out_features if self._shared_expert else 0)
        num_panels = num_features // PANEL_ROWS
        num_warps = min(cdiv(len(x) * num_panels, self.gpu.num_sms), _MAX_WARPS)
        num_stages = _count_stages(routed, plan, num_warps)

        spec = KernelSpec(
            name="moe_stream_gate_up_kernel",
            file="moe_stream_gate_up.cu",
            constants=self._constants(routed, plan, NUM_STAGES=num_stages, SHARED_OUT_FEATURES=shared.out_features),
            wgmmas=(),
            num_threads=num_warps * _WARP_SIZE,
            shared_bytes=max(num_warps * num_stages * _chunk_bytes(routed, plan), plan.min_bytes),
        )
        launch(self.gpu, spec, len(x) * cdiv(num_panels, num_warps), [self._arguments(routed, shared, x, hidden)])

    def _down(self, shared: Weight, hidden: Tensor, out: Tensor, add_residual: bool) -> None:
        routed = self.moe.down
        plan = choose_plan(routed, is_down=True)
        num_panels = routed.out_features // PANEL_ROWS
        panels_per_block = plan.panels_per_block if num_panels % plan.panels_per_block == 0 else 1
        shared_ratio = min(cdiv(shared.in_features, routed.in_features), _MAX_SHARED_RATIO)
        num_rings = panels_per_block * (self.moe.router.top_k + (shared_ratio if self._shared_expert else 0))
        num_stages = _count_stages(routed, plan, num_rings)
        shared_output = self.shared.join() if self.shared else None

        constants = self._constants(
            routed,
            plan,
            NUM_STAGES=num_stages,
            NUM_SHARED_STAGES=num_stages * shared_ratio,
            SHARED_IN_FEATURES=shared.in_features,
            PANELS_PER_BLOCK=panels_per_block,
            HAS_SHARED_OUTPUT=shared_output is not None,
            ADD_RESIDUAL=add_residual,
        )
        spec = KernelSpec(
            name="moe_stream_down_kernel",
            file="moe_stream_down.cu",
            constants=constants,
            wgmmas=(),
            num_threads=panels_per_block * self._experts_per_token * _WARP_SIZE,
            shared_bytes=max(num_rings * num_stages * _chunk_bytes(routed, plan) + _SUM_BYTES, plan.min_bytes),
        )
        arguments = self._arguments(routed, shared, hidden, out, shared_output)
        launch(self.gpu, spec, len(out) * num_panels // panels_per_block, [arguments])

    def _constants(self, routed: Weight, plan: StreamPlan, **more: int) -> tuple[tuple[str, int | str], ...]:
        constants = {
            **routing_constants(self.moe),
            **activation_constants(routed),
            "CHOOSES_EXPERTS": self.routing is None,
            "IS_MXFP4": routed.format is WeightFormat.MXFP4,
            "IN_FEATURES": routed.in_features,
            "OUT_FEATURES": routed.out_features,
            "HAS_SHARED": self._shared_expert is not None,
            "CHUNK_K": plan.chunk_k,
            **more,
        }
        return tuple(constants.items())

    def _arguments(
        self, routed: Weight, shared: Weight, x: Tensor, out: Tensor, shared_output: Tensor | None = None
    ) -> bytes:
        """Packs the struct `StreamArguments`."""
        members = [pack_logits(self.moe, self.logits)]
        for weight in (routed, shared):
            members.append(pack_pointers(weight.data, weight.scales, weight.bias))
            members.append(struct.pack("f4x", weight.output_scale))

        routing = self.routing
        choices = (routing.topk_ids, routing.topk_weights, routing.shared_weights) if routing else (None, None, None)
        members.append(pack_pointers(self.num_tokens, *choices, shared_output, x, out))
        shared_output_stride = 0 if shared_output is None else shared_output.stride(0)
        members.append(struct.pack("iii4x", x.stride(0), out.stride(0), shared_output_stride))
        return b"".join(members)


def _count_stages(weight: Weight, plan: StreamPlan, num_rings: int) -> int:
    num_chunks: int = cdiv(weight.in_features, plan.chunk_k)
    return min(max(plan.ring_bytes // (num_rings * _chunk_bytes(weight, plan)), 2), num_chunks)


def _chunk_bytes(weight: Weight, plan: StreamPlan) -> int:
    """Returns the size of the struct `Chunk`."""
    if weight.format is WeightFormat.MXFP4:
        row_bytes = plan.chunk_k // 2 + plan.chunk_k // FRAGMENT_COLUMNS
    else:
        row_bytes = 2 * (plan.chunk_k + 8)
    return PANEL_ROWS * row_bytes + 2 * plan.chunk_k
