"""The main loop of a GEMM tile in any weight format, which dense layers and MoE experts share.

Each step loads [BLOCK_M, BLOCK_K] activations and [BLOCK_N, BLOCK_K] weights, by pointer or through TMA, dequantizes
the weights and accumulates in float32. Triton pipelines the loads.

The operands are swapped: a tile is weights @ x^T. Tensor cores take their left operand from registers, which is where
weights are dequantized, and they accept a right operand as narrow as 8, which suits a decode step's few tokens.

Every tile shape sums along K in the same order, so a token's bits do not depend on the batch. For the same reason a
kernel that uses this loop must be launched with `enable_fp_fusion=False`: the compiler would fuse multiplies and adds
differently in different tiles.
"""

import triton.language as tl

from longstride.kernels.triton.fp8 import from_fp8
from longstride.kernels.triton.gemm.dequantize import dequantize_scale, load_dequantized
from longstride.kernels.triton.gemm.tile_rows import row_offsets
from longstride.kernels.triton.gemm.weight_arg import PANEL_N
from longstride.kernels.triton.primitives import cdiv, device_function, dot, round_to, to_float32, wgmma_wait


@device_function
def gemm_mainloop(
    x,  # an InputArg
    w,  # a WeightArg
    rows,  # a TileRows
    expert,
    n_start,
    k_start,
    k_size,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,  # with FP8 activations in groups, this must be the group size
    EVEN_K: tl.constexpr,  # whether BLOCK_K divides k_size
    NUM_MATRICES: tl.constexpr = 1,  # a row of x holds the inputs of this many experts, side by side
    x_desc=None,  # TMA descriptors; an operand that has none is loaded by pointer
    w_desc=None,
):
    """Returns the float32 [BLOCK_N, BLOCK_M] sums over `k_size` inputs from `k_start` on."""
    if w.HAS_HALVES:  # each half takes half of the tile, and their rows then alternate as a gated weight's do
        HALF_N: tl.constexpr = BLOCK_N // 2
        gate = _sum_tile(x, w.gate, rows, expert, n_start // 2, k_start, k_size, BLOCK_M, HALF_N, BLOCK_K, EVEN_K)
        up = _sum_tile(x, w.up, rows, expert, n_start // 2, k_start, k_size, BLOCK_M, HALF_N, BLOCK_K, EVEN_K)
        both = tl.reshape(tl.join(gate, up), (BLOCK_N // PANEL_N, PANEL_N // 2, BLOCK_M, 2))
        acc = tl.reshape(tl.permute(both, (0, 3, 1, 2)), (BLOCK_N, BLOCK_M))
    else:
        acc = _sum_tile(
            x,
            w,
            rows,
            expert,
            n_start,
            k_start,
            k_size,
            BLOCK_M,
            BLOCK_N,
            BLOCK_K,
            EVEN_K,
            NUM_MATRICES,
            x_desc,
            w_desc,
        )
    return acc


@device_function
def _sum_tile(
    x,
    w,
    rows,
    expert,
    n_start,
    k_start,
    k_size,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    NUM_MATRICES: tl.constexpr = 1,
    x_desc=None,
    w_desc=None,
):
    dtype: tl.constexpr = x.data.dtype.element_ty
    W8A8: tl.constexpr = x.scales is not None

    offs_m, mask_m = row_offsets(rows, 0, BLOCK_M)
    offs_m = (offs_m // x.REPEAT).to(tl.int64)
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    x_k_offset = expert * w.in_features if NUM_MATRICES > 1 else 0
    x_ptrs = x.data + (offs_m[:, None] * x.stride + offs_k + x_k_offset)

    if w.BITS:
        offs_panel = n_start // PANEL_N + tl.arange(0, BLOCK_N // PANEL_N)
        panels = _stored_panels(w, expert, offs_panel)[:, None, None]
    else:
        offs_n = n_start + tl.arange(0, BLOCK_N)
        panels = _stored_panels(w, expert, offs_n // PANEL_N)
        stored_n = panels * PANEL_N + offs_n % PANEL_N
        w_ptrs = w.data + (stored_n[:, None] * w.in_features + offs_k)

    if W8A8:
        num_groups = w.in_features // w.GROUP_SIZE if w.GROUP_SIZE else 1
        w_scale_ptrs = w.scales + (panels * num_groups * PANEL_N + offs_n % PANEL_N)
        x_scale_rows = offs_m * NUM_MATRICES + expert if NUM_MATRICES > 1 else offs_m

    acc = tl.full((BLOCK_N, BLOCK_M), 0, tl.float32)
    NUM_STAGES: tl.constexpr = 4 if W8A8 else None  # Triton pipelines the scales only in a loop that names its stages
    for step in tl.range(cdiv(k_size, BLOCK_K), num_stages=NUM_STAGES):
        k = k_start + step * BLOCK_K
        mask_k = None if EVEN_K else offs_k < w.in_features - k

        if x_desc is not None:
            inputs = x_desc.load([rows.start, x_k_offset + k])
        else:
            inputs = tl.load(x_ptrs + k, mask_m[:, None] if EVEN_K else mask_m[:, None] & mask_k, 0.0)

        if w.BITS:
            weights = load_dequantized(w, panels, k, BLOCK_K, EVEN_K, dtype)
        elif w_desc is not None:
            expert_n_start = expert * cdiv(w.out_features, PANEL_N) * PANEL_N
            weights = w_desc.load([expert_n_start + n_start, k])
        else:
            weights = tl.load(w_ptrs + k, mask_k, None if EVEN_K else 0.0)

        if dtype == tl.uint8:  # FP8 on a GPU that has no instructions for it
            weights = from_fp8(weights, tl.float16)
            inputs = from_fp8(inputs, tl.float16)
        elif weights.dtype != dtype:
            weights = round_to(to_float32(weights), dtype)

        if W8A8 and w.GROUP_SIZE:
            scales = _load_fp8_scales(x, w_scale_ptrs, x_scale_rows * num_groups, mask_m, k // BLOCK_K)
            acc = tl.fma(dot(weights, tl.trans(inputs)), scales, acc)
        else:
            acc = dot(weights, tl.trans(inputs), acc)
            if w.data.dtype.element_ty != dtype:  # the weights were converted, so they are in registers
                acc = wgmma_wait(acc)

    if w.BITS:
        acc *= dequantize_scale(dtype)
    elif W8A8 and not w.GROUP_SIZE:
        acc *= _load_fp8_scales(x, w_scale_ptrs, x_scale_rows, mask_m, 0)
    return acc


@device_function
def _stored_panels(w, expert, offs_panel):
    """Returns where an expert's panels lie among all experts'. Panels past the expert's end repeat its last one."""
    num_panels = cdiv(w.out_features, PANEL_N)
    return (expert * num_panels + tl.minimum(offs_panel, num_panels - 1)).to(tl.int64)


@device_function
def _load_fp8_scales(x, w_scale_ptrs, x_scale_offsets, mask_m, group):
    """Returns one group's weight scales times its activation scales, as [BLOCK_N, BLOCK_M]."""
    w_scales = tl.load(w_scale_ptrs + group * PANEL_N)[:, None]
    x_scales = tl.load(x.scales + x_scale_offsets + group, mask_m, 0.0)[None, :]
    return w_scales * x_scales
