"""Launches the kernels of moe_stream.cuh, for the bfloat16 or MXFP4 experts of very few tokens."""

import struct
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper import moe_gemm
from longstride.kernels.hopper.activation import activation_constants
from longstride.kernels.hopper.compiler import KernelSpec
from longstride.kernels.hopper.driver import launch, pack_pointers
from longstride.kernels.hopper.moe_router import pack_logits, routing_constants
from longstride.kernels.hopper.wgmma import WARP_SIZE
from longstride.kernels.ops.branch import Branch
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.gemm.packing import FRAGMENT_COLUMNS, PANEL_ROWS
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.moe.routing import Routing
from longstride.kernels.weights import Weight, WeightFormat

MAX_FEW_TOKENS = 1  # each token reads its own experts, which the grouped GEMMs do once for all
_MAX_WARPS = 12
_MAX_SHARED_RATIO = 4  # of the shared expert's ring to a routed one's
_RING_BYTES = 150 * 1024  # of a whole block
_SUM_BYTES = 2048  # bounds what the down projection keeps beside its rings


def supports(moe: MoEWeights, dtype: torch.dtype, *, with_shared: bool) -> bool:
    """Whether the kernels cover a layer's routed experts, and perhaps its shared one. They have Triton's bits."""
    shared = moe.shared_expert[0] if moe.shared_expert and with_shared else moe.gate_up
    return (
        moe.router.top_k < _MAX_WARPS
        and moe.router.shard is None
        and moe.gate_up.format in (WeightFormat.BFLOAT16, WeightFormat.MXFP4)
        and shared.format is moe.gate_up.format
        and moe_gemm.supports(moe, dtype, with_shared=with_shared)
    )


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
        num_features = self.moe.router.top_k * routed.out_features + (shared.out_features if self._shared_expert else 0)
        num_panels = num_features // PANEL_ROWS
        num_warps = min(cdiv(len(x) * num_panels, self.gpu.num_sms), _MAX_WARPS)
        num_stages = _count_stages(routed, num_warps)

        spec = KernelSpec(
            name="moe_stream_gate_up_kernel",
            file="moe_stream_gate_up.cu",
            constants=self._constants(routed, NUM_STAGES=num_stages, SHARED_OUT_FEATURES=shared.out_features),
            wgmmas=(),
            num_threads=num_warps * WARP_SIZE,
            shared_bytes=max(num_warps * num_stages * _chunk_bytes(routed), moe_gemm.LONE_BLOCK_BYTES),
        )
        launch(self.gpu, spec, len(x) * cdiv(num_panels, num_warps), [self._arguments(routed, shared, x, hidden)])

    def _down(self, shared: Weight, hidden: Tensor, out: Tensor, add_residual: bool) -> None:
        routed = self.moe.down
        num_panels = routed.out_features // PANEL_ROWS
        panels_per_block = 2 if routed.format.quantized and num_panels % 2 == 0 else 1  # dequantizing needs more warps
        shared_ratio = min(cdiv(shared.in_features, routed.in_features), _MAX_SHARED_RATIO)
        num_rings = panels_per_block * (self.moe.router.top_k + (shared_ratio if self._shared_expert else 0))
        num_stages = _count_stages(routed, num_rings)
        shared_output = self.shared.join() if self.shared else None

        constants = self._constants(
            routed,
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
            num_threads=panels_per_block * self._experts_per_token * WARP_SIZE,
            shared_bytes=max(num_rings * num_stages * _chunk_bytes(routed) + _SUM_BYTES, moe_gemm.LONE_BLOCK_BYTES),
        )
        arguments = self._arguments(routed, shared, hidden, out, shared_output)
        launch(self.gpu, spec, len(out) * num_panels // panels_per_block, [arguments])

    def _constants(self, routed: Weight, **more: int) -> tuple[tuple[str, int | str], ...]:
        constants = {
            **routing_constants(self.moe),
            **activation_constants(routed),
            "CHOOSES_EXPERTS": self.routing is None,
            "IS_MXFP4": routed.format is WeightFormat.MXFP4,
            "IN_FEATURES": routed.in_features,
            "OUT_FEATURES": routed.out_features,
            "HAS_SHARED": self._shared_expert is not None,
            "CHUNK_K": _chunk_k(routed),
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


def _chunk_k(weight: Weight) -> int:
    if weight.format is WeightFormat.MXFP4:  # a last chunk that is not full would cost as much to dequantize
        return 320 if weight.in_features % 320 == 0 else 256
    return 128


def _count_stages(weight: Weight, num_rings: int) -> int:
    num_chunks: int = cdiv(weight.in_features, _chunk_k(weight))
    return min(max(_RING_BYTES // (num_rings * _chunk_bytes(weight)), 2), num_chunks)


def _chunk_bytes(weight: Weight) -> int:
    """Returns the size of the struct `Chunk`."""
    chunk_k = _chunk_k(weight)
    x_bytes = 2 * chunk_k
    if weight.format is WeightFormat.MXFP4:
        return x_bytes + PANEL_ROWS * (chunk_k // 2 + chunk_k // FRAGMENT_COLUMNS)
    return x_bytes + PANEL_ROWS * 2 * (chunk_k + 8)
