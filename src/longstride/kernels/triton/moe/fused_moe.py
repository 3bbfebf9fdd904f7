"""An MoE layer on the GPU.

It is the router's GEMM, the routing (see `routing`), one grouped GEMM for all gate and up projections, one for all down
projections (see `grouped_gemm`), and `moe_sum_kernel`. That last kernel adds each token's experts in the order of their
ranks, and then the shared expert, so a token's bits do not depend on the batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.branch import Branch
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.moe.grouped_gemm import ExpertGemm, grouped_gemm
from longstride.kernels.triton.moe.routing import Routing
from longstride.kernels.triton.primitives import pdl_begin, to_float32
from longstride.kernels.triton.tensors import empty_aligned, tile_offsets
from longstride.kernels.weights import Weight


class Projection(NamedTuple):
    """One projection of a layer's routed experts, and of any shared expert."""

    routed: ExpertGemm
    shared: ExpertGemm | None


def grouped_gemms(gpu: Gpu, routing: Routing, num_tokens: Tensor, gate_up: Projection, down: Projection) -> None:
    grouped_gemm(gpu, routing, num_tokens, gate_up.routed, gate_up.shared)
    grouped_gemm(gpu, routing, num_tokens, down.routed, down.shared, follows_grouped_gemm=True)


def fused_moe(
    gpu: Gpu,
    x: Tensor,
    moe: MoEWeights,
    routing: Routing,
    shared: Branch[Tensor] | None,
    num_tokens: Tensor,
    out: Tensor,
    *,
    add_residual: bool,
    gemms: Callable[[Gpu, Routing, Tensor, Projection, Projection], None] = grouped_gemms,
) -> None:
    """Writes the layer's output to the float32 `out`, or adds it to the residual there.

    The grouped GEMMs take the shared expert too, unless `shared` computes it. `gemms` does what `grouped_gemms` does.
    """
    M, hidden_size = out.shape
    shared_expert = None if shared else moe.shared_expert
    num_pairs = M * moe.router.top_k
    gate_up = _new_gemm(x, moe.gate_up, num_pairs)
    shared_gate_up = _new_gemm(x, shared_expert[0], M) if shared_expert else None
    down = _new_gemm(gate_up.out, moe.down, num_pairs)
    shared_down = _new_gemm(shared_gate_up.out, shared_expert[1], M) if shared_expert and shared_gate_up else None
    gemms(gpu, routing, num_tokens, Projection(gate_up, shared_gate_up), Projection(down, shared_down))

    block_m = gpu.block_size(1, interpreted=128)
    block_n = gpu.block_size(512, interpreted=128)
    gpu.launch(
        moe_sum_kernel,
        (triton.cdiv(M, block_m), triton.cdiv(hidden_size, block_n)),
        routed_ptr=down.out,
        stride_em=down.out.stride(0),
        topk_weights_ptr=routing.topk_weights,
        shared_ptr=shared.join() if shared else (shared_down or down).out,
        shared_weights_ptr=routing.shared_weights,
        num_tokens_ptr=num_tokens,
        M=M,
        out_ptr=out,
        stride_om=out.stride(0),
        N=hidden_size,
        TOP_K=moe.router.top_k,
        MAY_SKIP_PAIRS=moe.router.hash_table is not None or moe.router.shard is not None,
        ADD_RESIDUAL=add_residual,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )


def _new_gemm(x: Tensor, weight: Weight, num_rows: int) -> ExpertGemm:
    """Allocates the output of one projection."""
    width = weight.out_features // 2 if weight.gated else weight.out_features
    return ExpertGemm(x, weight, out=empty_aligned(num_rows, width, x.dtype, x.device))


@triton.jit(do_not_specialize=["M"])
def moe_sum_kernel(
    routed_ptr,
    stride_em,  # of both the routed and the shared experts' outputs
    topk_weights_ptr,
    shared_ptr,  # read only if there are shared weights
    shared_weights_ptr,
    num_tokens_ptr,
    M,
    out_ptr,
    stride_om,
    N,
    TOP_K: tl.constexpr,
    MAY_SKIP_PAIRS: tl.constexpr,
    ADD_RESIDUAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Adds up each token's weighted experts. Padding keeps its residual, or without one becomes zeros."""
    pdl_begin()
    offs_m, offs_n = tile_offsets(BLOCK_M, BLOCK_N)
    mask_m = offs_m < M
    mask = mask_m & (offs_n < N)
    is_real = offs_m < tl.load(num_tokens_ptr)
    out_ptrs = out_ptr + (offs_m * stride_om + offs_n)

    acc = tl.load(out_ptrs, mask) if ADD_RESIDUAL else tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for rank in tl.static_range(TOP_K):
        pair_ids = offs_m * TOP_K + rank
        routed = to_float32(tl.load(routed_ptr + pair_ids * stride_em + offs_n, mask))
        weight = tl.load(topk_weights_ptr + pair_ids, mask_m)
        if MAY_SKIP_PAIRS:  # the row of a pair that is in no list was never written, and may hold NaNs
            routed = tl.where(weight == 0, 0, routed)
        acc = tl.fma(routed, weight, acc)

    if shared_weights_ptr is not None:
        shared_weight = tl.load(shared_weights_ptr + offs_m, mask_m)
        shared = to_float32(tl.load(shared_ptr + offs_m * stride_em + offs_n, mask))
        acc = tl.fma(shared, shared_weight, acc)
    tl.store(out_ptrs, tl.where(is_real, acc, 0), mask & is_real if ADD_RESIDUAL else mask)
