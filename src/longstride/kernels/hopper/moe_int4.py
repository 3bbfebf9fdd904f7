"""Launches moe_gate_up.cu and moe_down.cu, for the int4 experts of very few tokens."""

import math
import struct

from torch import Tensor

from longstride.kernels.hopper.compiler import KernelSpec
from longstride.kernels.hopper.driver import launch, pack_pointers
from longstride.kernels.hopper.moe_gemm import INT4_FORMATS
from longstride.kernels.hopper.moe_router import pack_logits, routing_constants
from longstride.kernels.hopper.wgmma import WARP_SIZE
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.gemm.packing import PANEL_ROWS
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.weights import GROUP_SIZES, Activation, Weight, WeightFormat

MAX_FEW_TOKENS = 2  # from 4 on, the grouped GEMMs are as fast
_MAX_TOP_K = 16
_GATE_UP_PANELS = 4  # of a block
_MAX_SHARED_BYTES = 113 * 1024  # so that two blocks fit on an SM


def supports(moe: MoEWeights) -> bool:
    """Whether the kernels cover a layer's experts. They have the bits of the grouped GEMMs."""
    shared_gate_up, shared_down = moe.shared_expert or (moe.gate_up, moe.down)
    return (
        moe.router.top_k <= _MAX_TOP_K
        and _supports_projection(moe.gate_up, shared_gate_up, Activation.SILU)
        and _supports_projection(moe.down, shared_down, Activation.IDENTITY)
        and max(_gate_up_bytes(moe), _down_bytes(moe)) <= _MAX_SHARED_BYTES
    )


def _supports_projection(routed: Weight, shared: Weight, activation: Activation) -> bool:
    def is_plain(weight: Weight) -> bool:
        return (
            weight.activation is activation
            and weight.gated == (activation is Activation.SILU)
            and weight.halves is None
            and weight.bias is None
            and weight.input_permutation is None
            and weight.swiglu_limit == math.inf
        )

    is_stored_alike = shared.format is routed.format and shared.group_size == routed.group_size
    return (
        routed.format in INT4_FORMATS
        and routed.group_size in GROUP_SIZES
        and routed.in_features % max(GROUP_SIZES) == 0
        and routed.out_features % (_GATE_UP_PANELS * PANEL_ROWS) == 0
        and is_plain(routed)
        and is_plain(shared)
        and (is_stored_alike or shared.format is WeightFormat.BFLOAT16)
        and shared.out_features == routed.out_features
        and shared.in_features == routed.in_features
    )


def few_token_experts(
    gpu: Gpu, x: Tensor, logits: Tensor, moe: MoEWeights, num_tokens: Tensor, out: Tensor, *, add_residual: bool
) -> None:
    """Writes the layer's output to the float32 `out`, or adds it to the residual there. `x` is normalized."""
    max_tokens = len(x)
    num_ranks = _experts_per_token(moe)
    shared_gate_up, shared_down = moe.shared_expert or (moe.gate_up, moe.down)
    hidden = x.new_empty(max_tokens * num_ranks, moe.down.in_features)

    def constants(routed: Weight, shared: Weight, **more: int) -> tuple[tuple[str, int], ...]:
        values = {
            **routing_constants(moe),
            "IN_FEATURES": routed.in_features,
            "OUT_FEATURES": routed.out_features,
            "GROUP_SIZE": routed.group_size,
            "HAS_ZEROS": routed.zeros is not None,
            "IS_AFFINE": routed.format is WeightFormat.INT4_AFFINE,
            "HAS_SHARED": moe.shared_expert is not None,
            "SHARED_IS_HALF": not shared.format.quantized,
            **more,
        }
        return tuple(values.items())

    def arguments(routed: Weight, shared: Weight, source: Tensor, target: Tensor) -> bytes:
        """Packs the struct `ExpertArguments` of moe_experts.cuh."""
        weights = [part for weight in (routed, shared) for part in (weight.data, weight.scales, weight.zeros)]
        numbers = struct.pack("iiff", source.stride(0), target.stride(0), routed.output_scale, shared.output_scale)
        return pack_logits(moe, logits) + pack_pointers(*weights, num_tokens, source, target) + numbers

    gate_up = KernelSpec(
        name="moe_gate_up_hopper_kernel",
        file="moe_gate_up.cu",
        constants=constants(moe.gate_up, shared_gate_up),
        wgmmas=(),
        num_threads=_GATE_UP_PANELS * WARP_SIZE,
        shared_bytes=_gate_up_bytes(moe),
    )
    num_panels = moe.gate_up.out_features // PANEL_ROWS
    num_shared_blocks = num_panels if moe.shared_expert else 0
    blocks_per_token = moe.router.top_k * num_panels // _GATE_UP_PANELS + num_shared_blocks
    launch(gpu, gate_up, max_tokens * blocks_per_token, [arguments(moe.gate_up, shared_gate_up, x, hidden)])

    down = KernelSpec(
        name="moe_down_hopper_kernel",
        file="moe_down.cu",
        constants=constants(moe.down, shared_down, ADD_RESIDUAL=add_residual),
        wgmmas=(),
        num_threads=num_ranks * WARP_SIZE,
        shared_bytes=_down_bytes(moe),
    )
    blocks_per_token = moe.down.out_features // PANEL_ROWS
    launch(gpu, down, max_tokens * blocks_per_token, [arguments(moe.down, shared_down, hidden, out)])


def _experts_per_token(moe: MoEWeights) -> int:
    return moe.router.top_k + (moe.shared_expert is not None)


# These bound the sizes of the kernels' `Storage`, as each kernel checks when it compiles.


def _gate_up_bytes(moe: MoEWeights) -> int:
    shared = moe.shared_expert[0] if moe.shared_expert else moe.gate_up
    return max(_GATE_UP_PANELS * _panel_bytes(moe.gate_up), _panel_bytes(shared)) + _token_bytes(moe.gate_up)


def _down_bytes(moe: MoEWeights) -> int:
    shared = moe.shared_expert[1] if moe.shared_expert else moe.down
    weight_bytes = moe.router.top_k * _panel_bytes(moe.down) + _panel_bytes(shared)
    return weight_bytes + _experts_per_token(moe) * _token_bytes(moe.down)


def _panel_bytes(weight: Weight) -> int:
    barrier_bytes = weight.in_features // 16 + 16
    if not weight.format.quantized:
        return PANEL_ROWS * 2 * (weight.in_features + 8) + barrier_bytes
    num_groups = weight.in_features // weight.group_size
    return PANEL_ROWS * (weight.in_features // 2 + 3 * num_groups) + barrier_bytes


def _token_bytes(weight: Weight) -> int:
    """Returns the bytes of a token's input, with its barrier and its results."""
    return 2 * weight.in_features + 128
