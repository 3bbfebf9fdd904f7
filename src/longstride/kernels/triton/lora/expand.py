"""LoRA's second product, delta = low_rank @ B.T, which is added to a GEMM's sums before that GEMM's own epilogue runs.

A program takes one tile of the sums. In each *pass* it takes 16 ranks of several neighbouring adapters, and stacks
their B along K. A token's row has zeros against every adapter but its own, which add nothing, so its bits do not depend
on the others. The first pass loads B while the kernel before still runs (PDL), and is often the only one.

`expand_and_finish` does all of it in one kernel. `expand` and `finish` give the same bits in two, of which only the
short second one has to wait for the GEMM.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.lora import LoraWeights
from longstride.kernels.triton.gemm.epilogue import OutputArg, gemm_epilogue
from longstride.kernels.triton.gemm.tile_rows import TileRows
from longstride.kernels.triton.gemm.weight_arg import WeightArg
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.lora.arguments import BLOCK_R, load_adapters, lora_arg
from longstride.kernels.triton.primitives import device_function, dot, pdl_launch_dependents, pdl_wait, round_to
from longstride.kernels.triton.tensors import tile_offsets

_MAX_TOKENS_FOR_STACKING = 256  # a larger step is mostly prefill, where a block of tokens has one adapter
_MAX_STACKED_LORAS = 8
_STACKED_BLOCK_N = 64
_SINGLE_BLOCK_N = 128
_FINISH_BLOCK_N = 512


class EpilogueArg(NamedTuple):
    """A GEMM that has stopped short of its epilogue."""

    sums: Tensor  # float32, with rows of at least `LoraArg.b_width`
    stride: int
    num_tokens: Tensor
    out: Tensor
    out_stride: int
    ADD_RESIDUAL: tl.constexpr


def expand(gpu: Gpu, low_rank: Tensor, lora: LoraWeights, lora_indices: Tensor) -> Tensor:
    """Returns delta: float32 [tokens, columns of the sums]."""
    delta = low_rank.new_empty(len(lora_indices), len(lora.column_rows))
    _launch_expand(gpu, low_rank, lora, lora_indices, delta_ptr=delta, gemm=None, w=None)
    return delta


def expand_and_finish(
    gpu: Gpu, low_rank: Tensor, lora: LoraWeights, lora_indices: Tensor, gemm: EpilogueArg, w: WeightArg
) -> None:
    _launch_expand(gpu, low_rank, lora, lora_indices, delta_ptr=None, gemm=gemm, w=w)


def finish(gpu: Gpu, delta: Tensor, gemm: EpilogueArg, w: WeightArg) -> None:
    M, N = delta.shape
    block_m = gpu.block_size(1 if M <= 16 else 4, interpreted=32)
    gpu.launch(
        lora_finish_kernel,
        (triton.cdiv(M, block_m), triton.cdiv(N, _FINISH_BLOCK_N)),
        delta_ptr=delta,
        gemm=gemm,
        w=w,
        M=M,
        N=N,
        BLOCK_M=block_m,
        BLOCK_N=_FINISH_BLOCK_N,
        enable_fp_fusion=False,
    )


def _launch_expand(gpu: Gpu, low_rank: Tensor, lora: LoraWeights, lora_indices: Tensor, **outputs: Any) -> None:
    num_splits, M, _, _ = low_rank.shape
    is_float32 = lora.b.dtype == torch.float32  # without tensor cores, the zeros of a stack are not free
    stacks = M <= _MAX_TOKENS_FOR_STACKING and not is_float32
    block_loras = min(triton.next_power_of_2(len(lora.b)), _MAX_STACKED_LORAS) if stacks else 1
    block_m = gpu.block_size(16, interpreted=64)
    block_n = gpu.block_size(_STACKED_BLOCK_N if stacks else _SINGLE_BLOCK_N, interpreted=256)
    gpu.launch(
        lora_expand_kernel,
        (triton.cdiv(M, block_m), triton.cdiv(len(lora.column_rows), block_n)),
        low_rank_ptr=low_rank,
        lora=lora_arg(lora, lora_indices),
        **outputs,
        M=M,
        SPLIT_K=num_splits,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_LORAS=gpu.block_size(block_loras, interpreted=2),
        num_stages=1,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["M"])
def lora_expand_kernel(
    low_rank_ptr,
    lora,
    delta_ptr,  # either this is None, or the next two are
    gemm,
    w,
    M,
    SPLIT_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_LORAS: tl.constexpr,
):
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)

    column_parts = tl.load(lora.column_parts + offs_n, offs_n < lora.b_width, lora.NUM_PARTS - 1)
    parts = (column_parts, tl.min(column_parts), tl.max(column_parts) + 1)
    indices, ranks = load_adapters(lora, offs_m, M)
    ranks_done = tl.full((BLOCK_M,), 0, tl.int32)
    places = _choose_pass(indices, ranks_done < ranks, BLOCK_LORAS)
    b = _load_b(lora, indices, places, ranks_done, offs_n, BLOCK_LORAS)

    pdl_wait()
    pdl_launch_dependents()  # any sooner, and the next GEMM's programs would crowd onto the few SMs that have room
    delta = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    delta = _add_pass(delta, b, low_rank_ptr, lora, offs_m, M, places, ranks_done, parts, SPLIT_K)
    ranks_done += tl.where(places >= 0, BLOCK_R, 0)
    while tl.max(ranks - ranks_done) > 0:
        places = _choose_pass(indices, ranks_done < ranks, BLOCK_LORAS)
        b = _load_b(lora, indices, places, ranks_done, offs_n, BLOCK_LORAS)
        delta = _add_pass(delta, b, low_rank_ptr, lora, offs_m, M, places, ranks_done, parts, SPLIT_K)
        ranks_done += tl.where(places >= 0, BLOCK_R, 0)

    if delta_ptr is None:
        _add_and_finish(delta, gemm, w, M, lora.b_width)
    else:
        mask = (offs_m[:, None] < M) & (offs_n[None, :] < lora.b_width)
        tl.store(delta_ptr + offs_m[:, None] * lora.b_width + offs_n[None, :], delta, mask)


@triton.jit(do_not_specialize=["M"])
def lora_finish_kernel(delta_ptr, gemm, w, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    pdl_wait()
    pdl_launch_dependents()
    offs_m, offs_n = tile_offsets(BLOCK_M, BLOCK_N)
    delta = tl.load(delta_ptr + offs_m * N + offs_n, (offs_m < M) & (offs_n < N), 0.0)
    _add_and_finish(delta, gemm, w, M, N)


@device_function
def _add_and_finish(delta, gemm, w, M, N):
    BLOCK_M: tl.constexpr = delta.shape[0]
    BLOCK_N: tl.constexpr = delta.shape[1]
    offs_m, offs_n = tile_offsets(BLOCK_M, BLOCK_N)
    rows = TileRows(tl.program_id(0) * BLOCK_M, tl.load(gemm.num_tokens))
    sums = tl.load(gemm.sums + offs_m * gemm.stride + offs_n, (offs_m < M) & (offs_n < N), 0.0)

    acc = tl.where(delta == 0, sums, sums + delta)  # a token of the base model keeps even the sign of a zero
    gemm_epilogue(acc, w, 0, rows, tl.program_id(1) * BLOCK_N, OutputArg(gemm.out, gemm.out_stride), gemm.ADD_RESIDUAL)


@device_function
def _choose_pass(indices, is_pending, BLOCK_LORAS: tl.constexpr):
    """Returns the place of each token's adapter in the next pass's stack, or -1 if the token takes no part."""
    last_index = tl.max(tl.where(is_pending, indices, -1))
    places = last_index - indices
    return tl.where(is_pending & (places < BLOCK_LORAS), places, -1)


@device_function
def _load_b(lora, indices, places, ranks_done, offs_n, BLOCK_LORAS: tl.constexpr):
    """Returns a pass's stack of B, as [BLOCK_LORAS * BLOCK_R, BLOCK_N]. A place that no token has holds zeros."""
    has_place = tl.arange(0, BLOCK_LORAS)[:, None] == places[None, :]
    token_blocks = (indices * lora.max_rank + ranks_done) // BLOCK_R
    blocks = tl.max(tl.where(has_place, token_blocks[None, :], -1), 1)[:, None, None]

    rows = blocks.to(tl.int64) * lora.b_width + offs_n[None, None, :]
    mask = (blocks >= 0) & (offs_n < lora.b_width)[None, None, :]
    b = tl.load(lora.b + rows * BLOCK_R + tl.arange(0, BLOCK_R)[None, :, None], mask, 0.0)
    return tl.reshape(b, (BLOCK_LORAS * BLOCK_R, offs_n.shape[0]))


@device_function
def _add_pass(delta, b, low_rank_ptr, lora, offs_m, M, places, ranks_done, parts, SPLIT_K: tl.constexpr):
    """Adds one pass's products to `delta`. `parts` has each column's part, and the range of those."""
    column_parts, first_part, end_part = parts
    BLOCK_M: tl.constexpr = delta.shape[0]
    BLOCK_LORAS: tl.constexpr = b.shape[0] // BLOCK_R
    offs_r = tl.multiple_of(ranks_done, BLOCK_R)[:, None] + tl.arange(0, BLOCK_R)[None, :]
    is_own_place = places[:, None, None] == tl.arange(0, BLOCK_LORAS)[None, :, None]

    for part in range(first_part, end_part):
        low_rank = tl.full((BLOCK_M, BLOCK_R), 0, tl.float32)
        for split in tl.static_range(SPLIT_K):
            rows = (split * M + offs_m[:, None].to(tl.int64)) * lora.NUM_PARTS + part
            low_rank += tl.load(low_rank_ptr + rows * lora.max_rank + offs_r, places[:, None] >= 0, 0.0)

        stacked = tl.reshape(tl.where(is_own_place, low_rank[:, None, :], 0), (BLOCK_M, BLOCK_LORAS * BLOCK_R))
        with_part = dot(round_to(stacked, b.dtype), b, delta)
        delta = tl.where(column_parts[None, :] == part, with_part, delta)
    return delta
