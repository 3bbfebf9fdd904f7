"""The exact top-k of items that the ranks of decode context parallelism (DCP) share, from each rank's own top-k.

An item's sort key and its place among all ranks' items make one 63-bit key, which no other item has. A bisection finds
the threshold that k of those keys reach, and a prefix sum lists this rank's items among them.
"""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.deepseek_v4.compressed_kv import index_on_all_ranks
from longstride.kernels.triton.deepseek_v4.top_k import pad_indices
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import MIN_SORT_KEY, max_over_items, pdl_begin, program_items, sum_per_item

_PLACE_BITS = tl.constexpr(31)
_LAST_PLACE = tl.constexpr(2**_PLACE_BITS.value - 1)
_HIGHEST_BIT = tl.constexpr(2**62)


def merge_top_k(gpu: Gpu, best: Tensor, rank: int, interleave: int, num_tokens: Tensor) -> Tensor:
    max_tokens, num_ranks, width = best.shape
    top_k = width // 2
    out = best.new_empty(max_tokens, top_k)
    tile_size = triton.next_power_of_2(num_ranks * top_k)
    gpu.launch(
        merge_top_k_kernel,
        gpu.persistent_grid(max_tokens, programs_per_sm=2),
        best,
        best.stride(0),
        best.stride(1),
        out,
        num_tokens,
        RANK=rank,
        NUM_RANKS=num_ranks,
        INTERLEAVE=interleave,
        TOP_K=top_k,
        TILE_SIZE=tile_size,
        ITEMS=gpu.items_per_program(max_tokens, tile_size),
        num_warps=16 if tile_size > 4096 else 8,
    )
    return out


@triton.jit
def merge_top_k_kernel(
    best_ptr,
    token_stride,
    rank_stride,
    out_ptr,
    num_tokens_ptr,
    RANK: tl.constexpr,
    NUM_RANKS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    ITEMS: tl.constexpr,
):
    """Merges lists. An item is a token, and its tile holds every rank's list."""
    pdl_begin()
    offsets = tl.arange(0, TILE_SIZE)[None, :]
    owner = offsets // TOP_K
    is_listed = owner < NUM_RANKS
    num_tokens = tl.load(num_tokens_ptr)

    for first_item in range(tl.program_id(0) * ITEMS, num_tokens, tl.num_programs(0) * ITEMS):
        token = program_items(first_item, num_tokens, ITEMS).to(tl.int64)
        index_ptrs = best_ptr + token * token_stride + owner.to(tl.int64) * rank_stride + offsets % TOP_K
        index = tl.load(index_ptrs, is_listed, -1)
        sort_key = tl.load(index_ptrs + TOP_K, is_listed, 0)
        place = index_on_all_ranks(index, owner, NUM_RANKS, INTERLEAVE)
        keys = ((sort_key.to(tl.int64) - MIN_SORT_KEY) << _PLACE_BITS) + (_LAST_PLACE - place)
        keys = tl.where(index >= 0, keys, -1)

        threshold = token * 0
        num_reaching = sum_per_item((keys >= 0).to(tl.int32))
        bit = tl.full((), _HIGHEST_BIT, tl.int64)
        while (max_over_items(num_reaching) > TOP_K) & (bit > 0):
            num_reaching_trial = sum_per_item((keys >= threshold + bit).to(tl.int32))
            has_enough = num_reaching_trial >= TOP_K
            threshold = tl.where(has_enough, threshold + bit, threshold)
            num_reaching = tl.where(has_enough, num_reaching_trial, num_reaching)
            bit >>= 1

        is_kept = (keys >= threshold) & (owner == RANK)
        own_ptr = out_ptr + token * TOP_K
        tl.store(own_ptr + tl.cumsum(is_kept.to(tl.int32), -1) - 1, index, is_kept)
        pad_indices(own_ptr, sum_per_item(is_kept.to(tl.int32)), -1, TOP_K, TILE_SIZE)
