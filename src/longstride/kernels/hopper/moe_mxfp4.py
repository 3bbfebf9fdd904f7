"""Launches the kernel of moe_mxfp4.cu, for the routed experts of very few tokens."""

import struct

import torch
from torch import Tensor

from longstride.kernels.hopper.activation import activation_constants
from longstride.kernels.hopper.compiler import KernelSpec
from longstride.kernels.hopper.driver import launch, pack_pointers
from longstride.kernels.ops.branch import Branch
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.gemm.packing import FRAGMENT_COLUMNS, PANEL_ROWS
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.moe.routing import Routing
from longstride.kernels.weights import Activation, Weight, WeightFormat

MAX_FEW_TOKENS = 2  # each token dequantizes its own experts, which the grouped GEMMs do once for all
_WARP_SIZE = 32
_MAX_TOP_K = 8
_PANELS_PER_BLOCK = 2
_CHUNK_K = 256
_NUM_STAGES = 4  # with six experts a block then takes over half an SM's shared memory, so no SM gets two


def supports(moe: MoEWeights, dtype: torch.dtype) -> bool:
    """Whether the kernel covers a layer's routed experts. It has Triton's bits, so a tier may take either."""
    return (
        dtype == torch.bfloat16
        and moe.router.top_k <= _MAX_TOP_K
        and moe.router.shard is None
        and moe.gate_up.gated
        and _supports_projection(moe.gate_up, Activation.SILU)
        and _supports_projection(moe.down, Activation.IDENTITY)
    )


def _supports_projection(weight: Weight, activation: Activation) -> bool:
    return (
        weight.format is WeightFormat.MXFP4
        and weight.activation is activation
        and weight.in_features % _CHUNK_K == 0
        and weight.halves is None
        and weight.bias is None
        and weight.input_permutation is None
    )


def few_token_experts(
    gpu: Gpu,
    x: Tensor,
    moe: MoEWeights,
    routing: Routing,
    shared: Branch[Tensor] | None,
    num_tokens: Tensor,
    out: Tensor,
    *,
    add_residual: bool,
) -> None:
    """Does what Triton's `fused_moe` does. If the layer has a shared expert, `shared` computes it."""
    max_tokens = len(x)
    top_k = moe.router.top_k

    def project(weight: Weight, source: Tensor, target: Tensor, shared_output: Tensor | None = None) -> None:
        constants = {
            "IS_BFLOAT16": True,
            "IS_DOWN": not weight.gated,
            "IN_FEATURES": weight.in_features,
            "OUT_FEATURES": weight.out_features,
            "TOP_K": top_k,
            **activation_constants(weight),
            "HAS_SHARED": shared_output is not None,
            "ADD_RESIDUAL": add_residual and not weight.gated,
            "PANELS_PER_BLOCK": _PANELS_PER_BLOCK,
            "CHUNK_K": _CHUNK_K,
            "NUM_STAGES": _NUM_STAGES,
        }
        spec = KernelSpec(
            name="moe_gate_up_mxfp4_kernel" if weight.gated else "moe_down_mxfp4_kernel",
            file="moe_mxfp4.cu",
            constants=tuple(constants.items()),
            wgmmas=(),
            num_threads=_PANELS_PER_BLOCK * top_k * _WARP_SIZE,
            shared_bytes=_PANELS_PER_BLOCK * top_k * _warp_bytes(),
        )

        # These are the members of `ExpertArguments`.
        pointers = pack_pointers(
            weight.data,
            weight.scales,
            num_tokens,
            routing.topk_ids,
            routing.topk_weights,
            shared_output,
            routing.shared_weights,
            source,
            target,
        )
        shared_stride = 0 if shared_output is None else shared_output.stride(0)
        numbers = struct.pack("iiif", source.stride(0), target.stride(0), shared_stride, weight.output_scale)
        blocks_per_token = weight.out_features // (_PANELS_PER_BLOCK * PANEL_ROWS)
        launch(gpu, spec, max_tokens * blocks_per_token, [pointers + numbers])

    hidden = x.new_empty(max_tokens * top_k, moe.down.in_features)
    project(moe.gate_up, x, hidden)
    project(moe.down, hidden, out, shared.join() if shared else None)


def _warp_bytes() -> int:
    """Returns a warp's part of the kernel's `Storage`: its ring, and its results."""
    weight_bytes = PANEL_ROWS * (_CHUNK_K // 2 + _CHUNK_K // FRAGMENT_COLUMNS)
    chunk_bytes = weight_bytes + 2 * _CHUNK_K
    return _NUM_STAGES * chunk_bytes + 4 * PANEL_ROWS
