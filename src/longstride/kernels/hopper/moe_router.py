"""Launches an MoE layer's router: its norm and GEMM (moe_router.cu), and its choice of experts (moe_route.cu).

Both have other bits than Triton's, so whether a layer takes them depends on the layer alone.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper import gemm_swapped
from longstride.kernels.hopper.compiler import KernelSpec
from longstride.kernels.hopper.driver import launch, pack_pointers
from longstride.kernels.hopper.gemm_launch import GemmOutput
from longstride.kernels.hopper.gemm_tiles import GemmTile
from longstride.kernels.hopper.wgmma import WARP_SIZE, WGMMA_M
from longstride.kernels.ops.moe import MoEWeights, Scoring
from longstride.kernels.triton.gemm.configs import choose_split_k
from longstride.kernels.triton.gemm.packing import PANEL_ROWS
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.moe.routing import Routing, compact
from longstride.kernels.triton.tensors import empty_aligned, ensure_aligned
from longstride.kernels.weights import RMSNorm, Weight, WeightFormat

_K_BLOCK = 64
_SPLIT_SIZE = 256
_MAX_IN_FEATURES = 4096  # a block of more warps would lack the registers for their weights
_BLOCK_TOKENS = (1, 2, 4)
_MAX_WAVES = 2


class RouterOutput(NamedTuple):
    normalized: Tensor
    logits: Tensor  # float32


def supports_routing(moe: MoEWeights, dtype: torch.dtype) -> bool:
    """Whether moe_routing.cuh covers a layer."""
    router = moe.router
    return (
        dtype == torch.bfloat16
        and type(moe.gate_up) is Weight  # and so is not on the host
        and router.scoring in (Scoring.SOFTMAX, Scoring.SIGMOID)
        and router.top_k <= WARP_SIZE
        and router.hash_table is None
        and router.shard is None
    )


def supports_gemm(weight: Weight) -> bool:
    """Whether moe_router.cu covers a router. One that the dense GEMMs split along K is faster in those."""
    return (
        weight.format is WeightFormat.BFLOAT16
        and weight.in_features % _K_BLOCK == 0
        and weight.in_features <= _MAX_IN_FEATURES
        and weight.input_permutation is None
        and weight.output_scale == 1
        and choose_split_k(weight) == 1
    )


def norm_and_logits(gpu: Gpu, x: Tensor, norm: RMSNorm | None, weight: Weight, num_tokens: Tensor) -> RouterOutput:
    """Takes one launch, unless the tokens are so many that repeating their norm for each panel would cost more."""
    x = ensure_aligned(x)
    max_tokens = len(x)
    normalized = empty_aligned(max_tokens, weight.in_features, torch.bfloat16, x.device) if norm else x
    out = RouterOutput(normalized, empty_aligned(max_tokens, weight.out_features, torch.float32, x.device))
    num_panels = cdiv(weight.out_features, PANEL_ROWS)

    for block_tokens in _BLOCK_TOKENS:
        max_blocks = gpu.num_sms * (_MAX_WAVES if block_tokens == _BLOCK_TOKENS[-1] else 1)
        if num_panels * cdiv(max_tokens, block_tokens) <= max_blocks:
            _launch(gpu, x, norm, weight, out, block_tokens, with_logits=True)
            return out

    if norm:
        _launch(gpu, x, norm, weight, out, block_tokens=1, with_logits=False)
    is_small = cdiv(max_tokens, 32) * cdiv(weight.out_features, WGMMA_M) <= gpu.num_sms
    tile = GemmTile(32 if is_small else 64, WGMMA_M, stage_k_blocks=_SPLIT_SIZE // _K_BLOCK)
    split_k = cdiv(weight.in_features, _SPLIT_SIZE)
    gemm_swapped.half_gemm(gpu, normalized, weight, GemmOutput(out.logits, num_tokens), tile, split_k)
    return out


def _launch(
    gpu: Gpu,
    x: Tensor,
    norm: RMSNorm | None,
    weight: Weight,
    out: RouterOutput,
    block_tokens: int,
    *,
    with_logits: bool,
) -> None:
    num_warps = cdiv(weight.in_features, _SPLIT_SIZE)
    constants = {
        "IS_BFLOAT16": True,
        "IN_FEATURES": weight.in_features,
        "OUT_FEATURES": weight.out_features,
        "HAS_NORM": norm is not None,
        "HAS_BIAS": weight.bias is not None,
        "WITH_LOGITS": with_logits,
        "BLOCK_TOKENS": block_tokens,
    }
    spec = KernelSpec(
        name="moe_router_kernel" if with_logits else "moe_norm_kernel",
        file="moe_router.cu",
        constants=tuple(constants.items()),
        wgmmas=(),
        num_threads=num_warps * WARP_SIZE,
        shared_bytes=num_warps * block_tokens * 608,
    )

    # These are the members of `RouterArguments`.
    pointers = pack_pointers(x, norm.weight if norm else None, weight.data, weight.bias, *out)
    strides = (x.stride(0), out.normalized.stride(0), out.logits.stride(0))
    numbers = struct.pack("iiiif4x", *strides, len(x), norm.eps if norm else 0)
    num_panels = cdiv(weight.out_features, PANEL_ROWS) if with_logits else 1
    launch(gpu, spec, num_panels * cdiv(len(x), block_tokens), [pointers + numbers])


def route(gpu: Gpu, partial_logits: Tensor, moe: MoEWeights, num_tokens: Tensor) -> Routing:
    """Does what Triton's `route` does, with the bits of the kernels that choose their own experts."""
    num_splits, max_tokens, _ = partial_logits.shape
    routing = Routing.empty(moe, max_tokens, partial_logits.device)
    constants = routing_constants(moe, num_splits) | {"NUM_COUNTERS": len(routing.counters)}
    spec = KernelSpec(
        name="moe_route_hopper_kernel",
        file="moe_route.cu",
        constants=tuple(constants.items()),
        wgmmas=(),
        num_threads=WARP_SIZE,
        shared_bytes=0,
    )
    choices = (routing.topk_ids, routing.topk_weights, routing.shared_weights)
    pointers = pack_pointers(num_tokens, *choices, routing.expert_pairs, routing.counters)
    launch(gpu, spec, max_tokens, [pack_logits(moe, partial_logits) + pointers])
    return compact(gpu, routing, num_tokens)


def routing_constants(moe: MoEWeights, num_splits: int = 1) -> dict[str, int]:
    """Returns the macros of moe_routing.cuh."""
    router = moe.router
    return {
        "IS_BFLOAT16": True,
        "NUM_EXPERTS": moe.num_experts,
        "TOP_K": router.top_k,
        "ROUTER_SPLITS": num_splits,
        "IS_SIGMOID": router.scoring is Scoring.SIGMOID,
        "RENORMALIZE": router.renormalize,
        "HAS_CORRECTION_BIAS": router.correction_bias is not None,
        "HAS_EXPERT_SCALES": router.expert_scales is not None,
        "HAS_SHARED_GATE": router.weight.out_features > moe.num_experts,
    }


def pack_logits(moe: MoEWeights, logits: Tensor | None) -> bytes:
    """Packs the struct `RouterLogits` of moe_routing.cuh. `logits` may have a first axis of splits."""
    pointers = pack_pointers(logits, moe.router.correction_bias, moe.router.expert_scales)
    strides = (0, 0) if logits is None else (logits.stride(-2), logits.stride(0))
    return pointers + struct.pack("ii", *strides)
