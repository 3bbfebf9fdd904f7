"""The indexer of DeepSeek Sparse Attention (DeepSeek-AI, 2025), which selects each token's top-k compressed entries.

1. `indexer_scores_kernel` scores the entries. It writes the scores as integer sort keys, with each block's highest
   beside them.
2. `indexer_top_k_kernel` selects. The k best entries lie in the k best blocks, ties included, so it reads the blocks'
   maxima and then few of the scores.

The scores' scratch is bounded, so a long step goes through both kernels in several passes. With decode context
parallelism (DCP) both take this rank's entries, and the selection writes their sort keys too, for `merge_top_k`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, CompressedKV
from longstride.kernels.triton.deepseek_v4.compressed_kv import (
    compressed_kv_arg,
    entry_ptr,
    holds_newest_entry,
    load_entries,
    num_visible_entries,
)
from longstride.kernels.triton.deepseek_v4.top_k import pad_indices, store_top_k
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import (
    MIN_SORT_KEY,
    cdiv,
    device_function,
    dot,
    max_over_items,
    pdl_exit,
    pdl_launch_dependents,
    pdl_wait,
    program_items,
    to_sort_key,
    while_condition,
)
from longstride.kernels.triton.work_lists import load_max_position, load_num_spans, load_span, work_lists

SCRATCH_BYTES = 2**28  # for the scores of one pass
MAX_TOP_K_TILE = 4096  # the sort keys that a selection holds in registers
_MAX_SORT_KEY = tl.constexpr(2**31 - 1)

# Where the caller has no candidate blocks, this gives only the size of the blocks whose maxima are kept.
_DEFAULT_BLOCKS = CandidateBlocks(8, 1)


class _ScoresArg(NamedTuple):
    """One pass's scores, as one kernel argument. With candidates, a token's scores are those of its blocks in turn."""

    keys_ptr: Tensor  # [tokens of a pass, max_blocks * BLOCK_SIZE]
    block_max_ptr: Tensor  # [tokens of a pass, max_blocks]
    max_blocks: int
    candidates_ptr: Tensor | None  # [tokens of the step, NUM_CANDIDATES]
    candidates_stride: int
    BLOCK_SIZE: tl.constexpr
    NUM_CANDIDATES: tl.constexpr


def indexer_top_k(
    gpu: Gpu,
    q: Tensor,
    head_weights: Tensor,
    compressed_k: CompressedKV,
    top_k: int,
    layout: Layout,
    candidates: CandidateBlocks | None,
) -> tuple[Tensor, CandidateBlocks | None]:
    """Implements `SparseMlaOps.indexer_top_k` for a dense `q` that is already rotated."""
    max_tokens = len(q)
    num_pages_per_slot = layout.sequences.page_table.shape[1]
    max_entries = min(
        layout.sequences.max_model_len // compressed_k.ratio, num_pages_per_slot * compressed_k.data.shape[1]
    )
    scores = _allocate_scores(max_tokens, max_entries, candidates or _DEFAULT_BLOCKS, layout.rows.device)
    tokens_per_pass = len(scores.keys_ptr)

    words_per_index = 2 if layout.sequences.dcp_size > compressed_k.num_replicas else 1
    topk_indices = layout.rows.new_empty(max_tokens, words_per_index * top_k)
    topk_blocks = layout.rows.new_empty(tokens_per_pass, top_k)
    new_candidates = None
    if candidates and candidates.indices is None:
        new_candidates = layout.rows.new_empty(max_tokens, words_per_index * candidates.num_blocks)
        candidates = CandidateBlocks(candidates.block_size, candidates.num_blocks, new_candidates)

    max_keys = max(scores.max_blocks, top_k * scores.BLOCK_SIZE.value)
    tile_size = min(MAX_TOP_K_TILE, triton.next_power_of_2(max_keys))
    for pass_start in range(0, max_tokens, tokens_per_pass):
        _compute_scores(gpu, q, head_weights, compressed_k, scores, layout, pass_start)
        gpu.launch(
            indexer_top_k_kernel,
            gpu.persistent_grid(tokens_per_pass, programs_per_sm=2),
            compressed_kv_arg(gpu, compressed_k, layout),
            scores,
            topk_blocks,
            topk_indices,
            new_candidates,
            work_lists(layout).tokens,
            pass_start,
            tokens_per_pass,
            TOP_K=top_k,
            TILE_SIZE=tile_size,
            ITEMS=gpu.items_per_program(tokens_per_pass, tile_size),
            num_warps=8,
            num_stages=1,
            **gpu.register_limit(16),
        )
    return topk_indices, candidates


def _allocate_scores(max_tokens: int, max_entries: int, blocks: CandidateBlocks, device: torch.device) -> _ScoresArg:
    """Allocates the scores of as many tokens as fit in SCRATCH_BYTES, in multiples of 16 and at least 16."""
    num_blocks = triton.cdiv(max_entries, blocks.block_size) if blocks.indices is None else blocks.num_blocks
    max_blocks = 16 * max(1, triton.cdiv(num_blocks, 16))
    max_keys = max_blocks * blocks.block_size
    num_fitting = SCRATCH_BYTES // (torch.int32.itemsize * max_keys)
    tokens_per_pass = min(max_tokens, 16 * max(1, num_fitting // 16))
    return _ScoresArg(
        keys_ptr=torch.empty(tokens_per_pass, max_keys, dtype=torch.int32, device=device),
        block_max_ptr=torch.empty(tokens_per_pass, max_blocks, dtype=torch.int32, device=device),
        max_blocks=max_blocks,
        candidates_ptr=blocks.indices,
        candidates_stride=0 if blocks.indices is None else blocks.indices.stride(0),
        BLOCK_SIZE=tl.constexpr(blocks.block_size),
        NUM_CANDIDATES=tl.constexpr(blocks.num_blocks),
    )


def _compute_scores(
    gpu: Gpu,
    q: Tensor,
    head_weights: Tensor,
    compressed_k: CompressedKV,
    scores: _ScoresArg,
    layout: Layout,
    pass_start: int,
) -> None:
    """Scores the entries for the tokens of one pass."""
    num_heads = q.shape[1]
    tokens_per_pass = len(scores.keys_ptr)
    is_float32 = q.dtype == torch.float32
    has_candidates = scores.candidates_ptr is not None

    block_h = triton.next_power_of_2(max(16, num_heads))
    block_d = triton.next_power_of_2(compressed_k.head_dim)
    padded_block_size = triton.next_power_of_2(scores.BLOCK_SIZE.value)
    block_n = max(padded_block_size, 32 if is_float32 else 64)
    # Tokens with candidates of their own cannot share a pass over the keys.
    block_t = 1 if has_candidates else _tokens_per_tile(gpu, block_h, is_float32)

    # A key's address takes a load from the page table, and before that one of its candidate. They share the stages.
    num_dependent_loads = 3 if has_candidates else 2
    num_token_tiles = triton.cdiv(tokens_per_pass, block_t)
    num_key_tiles = triton.cdiv(scores.max_blocks * padded_block_size, block_n)
    max_tile_elements = max(block_n, block_d) * max(block_d, block_t * block_h)
    gpu.launch(
        indexer_scores_kernel,
        gpu.persistent_grid(num_token_tiles * num_key_tiles, programs_per_sm=2),
        q,
        head_weights,
        head_weights.stride(0),
        compressed_kv_arg(gpu, compressed_k, layout),
        scores,
        work_lists(layout).tokens,
        pass_start,
        tokens_per_pass,
        NUM_HEADS=num_heads,
        PADDED_BLOCK_SIZE=padded_block_size,
        BLOCK_T=block_t,
        BLOCK_H=block_h,
        BLOCK_N=block_n,
        BLOCK_D=block_d,
        NUM_STAGES=1 if is_float32 else 1 + 2 * num_dependent_loads,
        ITEMS=gpu.items_per_program(num_token_tiles, max_tile_elements),
        num_stages=1,
        enable_fp_fusion=False,
    )


def _tokens_per_tile(gpu: Gpu, block_h: int, is_float32: bool) -> int:
    """Returns how many tokens' heads make up one tile of queries."""
    if is_float32:
        max_queries = 16
    elif gpu.fits_hopper_tiles:
        max_queries = 128
    else:
        max_queries = 64
    return min(8, gpu.block_size(max(1, max_queries // block_h), interpreted=4))


@triton.jit(do_not_specialize=["pass_start", "tokens_per_pass"])
def indexer_scores_kernel(
    q_ptr,
    head_weights_ptr,
    head_weights_stride,
    cache,
    scores,
    tokens,
    pass_start,
    tokens_per_pass,
    NUM_HEADS: tl.constexpr,
    PADDED_BLOCK_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    ITEMS: tl.constexpr,
):
    """Scores entries. An item is a tile of BLOCK_T neighbouring tokens, and every `num_splits`-th tile of their keys.

    The tokens of a tile that lie in one row are scored together. Keys are the rows of the GEMM, so that a thread holds
    many heads of one score. No bit depends on how the tiles are shared out.
    """
    BLOCKS_PER_TILE: tl.constexpr = BLOCK_N // PADDED_BLOCK_SIZE
    pdl_launch_dependents()
    num_tokens = tl.minimum(load_num_spans(tokens) - pass_start, tokens_per_pass)
    num_programs = tl.num_programs(0)
    num_token_tiles = cdiv(tl.maximum(num_tokens, 0), BLOCK_T)
    num_key_tiles = cdiv(_num_scored_blocks(load_max_position(tokens), cache, scores), BLOCKS_PER_TILE)
    num_splits = _num_splits(num_programs, num_token_tiles, num_key_tiles)
    offs_m = tl.arange(0, BLOCK_T * BLOCK_H)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    offs_n = tl.arange(0, BLOCK_N)[:, None]
    offs_t = tl.arange(0, BLOCK_T)[None, None, :]

    for first_item in tl.range(
        tl.program_id(0) * ITEMS, num_token_tiles * num_splits, num_programs * ITEMS, disable_licm=True
    ):
        item = program_items(first_item, num_token_tiles * num_splits, ITEMS)
        split = item // num_token_tiles
        start_t = item % num_token_tiles * BLOCK_T  # counted from the pass's first token
        end_t = tl.minimum(start_t + BLOCK_T, num_tokens)

        while while_condition(max_over_items(end_t - start_t) > 0, disable_licm=True):
            span = load_span(tokens, pass_start + tl.minimum(start_t, end_t - 1))
            token = span.first_token.to(tl.int64)
            length = tl.minimum(span.num_remaining, end_t - start_t)
            num_entries = tl.where(length > 0, num_visible_entries(cache, span.position + length - 1), 0)
            num_blocks = tl.where(length > 0, _num_scored_blocks(span.position + length - 1, cache, scores), 0)
            offset = offs_m // BLOCK_H
            head = offs_m % BLOCK_H

            pdl_wait()
            q_ptrs = q_ptr + ((token + offset[:, None]) * NUM_HEADS + head[:, None]) * cache.HEAD_DIM + offs_d
            q_mask = (offset[:, None] < length) & (head[:, None] < NUM_HEADS) & (offs_d < cache.HEAD_DIM)
            q = tl.load(q_ptrs, q_mask, 0.0)
            weights_ptrs = head_weights_ptr + (token + offset[None, :]) * head_weights_stride + head[None, :]
            head_weights = tl.load(weights_ptrs, (offset[None, :] < length) & (head[None, :] < NUM_HEADS), 0.0)
            token_blocks_start = (start_t + offs_t).to(tl.int64) * scores.max_blocks
            is_token = offs_t < length

            num_steps = cdiv(num_blocks - split * BLOCKS_PER_TILE, num_splits * BLOCKS_PER_TILE)
            for step in tl.range(0, max_over_items(num_steps), num_stages=NUM_STAGES):
                # Load a tile of keys.
                first_block = (split + step * num_splits) * BLOCKS_PER_TILE
                block = first_block + offs_n // PADDED_BLOCK_SIZE
                is_block = block < num_blocks
                index_in_block = offs_n % PADDED_BLOCK_SIZE
                is_scored = is_block & (index_in_block < scores.BLOCK_SIZE)
                block_id = block
                if scores.candidates_ptr is not None:
                    block_id = tl.load(scores.candidates_ptr + token * scores.candidates_stride + block, is_scored, -1)
                entry = block_id * scores.BLOCK_SIZE + index_in_block
                is_entry = is_scored & (entry >= 0) & (entry < num_entries)
                k_ptrs = entry_ptr(cache, span.slot, entry, is_entry) + offs_d
                k = load_entries(cache, k_ptrs, is_entry & (offs_d < cache.HEAD_DIM), q.dtype)

                # An entry's score is the weighted sum over heads of relu(q . k).
                head_scores = tl.maximum(dot(k, tl.trans(q)), 0) * head_weights
                keys = to_sort_key(tl.sum(tl.reshape(head_scores, (ITEMS, BLOCK_N, BLOCK_T, BLOCK_H)), 3))
                is_visible = is_entry & (entry < num_visible_entries(cache, span.position + offs_t))
                keys = tl.where(is_visible, keys, MIN_SORT_KEY)
                keys_ptrs = scores.keys_ptr + (token_blocks_start + block) * scores.BLOCK_SIZE + index_in_block
                tl.store(keys_ptrs, keys, is_scored & is_token)

                tile_blocks = first_block + tl.arange(0, BLOCKS_PER_TILE)[:, None]
                block_max = tl.max(tl.reshape(keys, (ITEMS, BLOCKS_PER_TILE, PADDED_BLOCK_SIZE, BLOCK_T)), 2)
                block_max_ptrs = scores.block_max_ptr + token_blocks_start + tile_blocks
                tl.store(block_max_ptrs, block_max, (tile_blocks < num_blocks) & is_token)
            start_t += length
    pdl_exit()


@device_function
def _num_splits(num_programs, num_token_tiles, num_key_tiles):
    """Returns among how many items a token tile's keys are split.

    That is enough to give every program an item, or up to four while an item still has 16 tiles of keys.
    """
    num_sharing = tl.maximum(num_token_tiles, 1)
    for_one_item_each = tl.minimum(num_programs // num_sharing, num_key_tiles)
    for_four_items_each = tl.minimum(4 * num_programs // num_sharing, num_key_tiles // 16)
    return tl.maximum(tl.maximum(for_one_item_each, for_four_items_each), 1)


@device_function
def _num_scored_blocks(position, cache, scores):
    """Returns the most blocks that the scores of the token at a position can hold."""
    num_blocks = cdiv(num_visible_entries(cache, position), scores.BLOCK_SIZE)
    if scores.candidates_ptr is not None:
        num_blocks = tl.minimum(num_blocks, scores.NUM_CANDIDATES)
    return num_blocks


@triton.jit(do_not_specialize=["pass_start", "tokens_per_pass"])
def indexer_top_k_kernel(
    cache,
    scores,
    topk_blocks_ptr,
    topk_indices_ptr,
    new_candidates_ptr,
    tokens,
    pass_start,
    tokens_per_pass,
    TOP_K: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    ITEMS: tl.constexpr,
):
    """Selects entries. An item is a token. In its blocks, an entry that it does not see has MIN_SORT_KEY."""
    KEEPS_KEYS: tl.constexpr = cache.DCP_SIZE > 1
    WORDS_PER_INDEX: tl.constexpr = 2 if KEEPS_KEYS else 1
    pdl_launch_dependents()
    num_tokens = tl.minimum(load_num_spans(tokens) - pass_start, tokens_per_pass)

    for first_item in range(tl.program_id(0) * ITEMS, num_tokens, tl.num_programs(0) * ITEMS):
        item = program_items(first_item, num_tokens, ITEMS).to(tl.int64)
        span = load_span(tokens, pass_start + item)
        token = span.first_token.to(tl.int64)
        num_blocks = _num_scored_blocks(span.position, cache, scores)
        token_blocks_start = item * scores.max_blocks

        block_max_ptr = scores.block_max_ptr + token_blocks_start
        ids_ptr = None if scores.candidates_ptr is None else scores.candidates_ptr + token * scores.candidates_stride
        keys_ptr = scores.keys_ptr + token_blocks_start * scores.BLOCK_SIZE
        out_ptr = topk_indices_ptr + token * (WORDS_PER_INDEX * TOP_K)
        keys_out_ptr = out_ptr + TOP_K if KEEPS_KEYS else None

        # Select the best blocks, unless that would be all of them, and then the best entries in them.
        pdl_wait()
        best_blocks_ptr = topk_blocks_ptr + item * TOP_K
        has_best_blocks = max_over_items(num_blocks) > TOP_K
        num_best_blocks = num_blocks
        if has_best_blocks:
            num_best_blocks = store_top_k(block_max_ptr, num_blocks, best_blocks_ptr, TOP_K, TILE_SIZE)
            tl.debug_barrier()  # other threads read that list
        num_selected = store_top_k(
            keys_ptr,
            num_best_blocks * scores.BLOCK_SIZE,
            out_ptr,
            TOP_K,
            TILE_SIZE,
            keys_out_ptr,
            blocks_ptr=best_blocks_ptr,
            has_blocks=has_best_blocks,
            block_ids_ptr=ids_ptr,
            BLOCK_SIZE=scores.BLOCK_SIZE,
        )
        pad_indices(out_ptr, num_selected, -1, TOP_K, TILE_SIZE)

        # The candidates for later layers are the newest block, and the best of the others.
        if new_candidates_ptr is not None:
            list_ptr = new_candidates_ptr + token * (WORDS_PER_INDEX * scores.NUM_CANDIDATES)
            list_keys_ptr = list_ptr + scores.NUM_CANDIDATES if KEEPS_KEYS else None
            num_newest = holds_newest_entry(cache, span.position).to(tl.int32)
            num_wanted = scores.NUM_CANDIDATES - num_newest
            num_others = store_top_k(
                block_max_ptr, num_blocks - num_newest, list_ptr, num_wanted, TILE_SIZE, list_keys_ptr
            )
            newest_block = tl.where(num_newest > 0, num_blocks - 1, -1)
            pad_indices(list_ptr, num_others, newest_block, scores.NUM_CANDIDATES, TILE_SIZE)
            if KEEPS_KEYS:
                tl.store(list_keys_ptr + num_others, _MAX_SORT_KEY, num_newest > 0)
    pdl_exit()
