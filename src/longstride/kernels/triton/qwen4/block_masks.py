"""Turns lists of chosen blocks into bit masks, with which a dense attention kernel computes sparse attention.

A token has one word for each page up to its own. Bit b says whether it sees the page's block b.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin
from longstride.kernels.triton.qwen4.block_sparse_attention import ChosenBlocks
from longstride.kernels.triton.work_lists import load_num_spans, load_span, work_lists

_WORD_BITS = 32


class BlockMasks(NamedTuple):
    words: Tensor  # int32 [tokens, pages], with a page's worth of spare rows, so that a reader need not check bounds
    block_size: int

    @property
    def num_pages(self) -> int:
        return self.words.shape[1]


def fits_masks(block_size: int, page_size: int) -> bool:
    return page_size % block_size == 0 and page_size // block_size <= _WORD_BITS


def block_masks(gpu: Gpu, blocks: ChosenBlocks, layout: Layout, num_pages: int) -> BlockMasks:
    """Tokens that lie past those pages get no mask."""
    page_size = layout.sequences.page_size
    words = blocks.indices.new_empty(layout.max_tokens + page_size, num_pages)
    gpu.launch(
        block_masks_kernel,
        (layout.max_tokens,),
        blocks.indices,
        blocks.indices.stride(0),
        words,
        work_lists(layout).tokens,
        TOP_K=blocks.top_k,
        BLOCK_SIZE=blocks.size,
        PAGE_SIZE=page_size,
        NUM_PAGES=num_pages,
    )
    return BlockMasks(words, blocks.size)


@triton.jit
def block_masks_kernel(
    blocks_ptr,
    blocks_stride,
    masks_ptr,
    tokens,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NUM_PAGES: tl.constexpr,
):
    """Writes one token's masks."""
    BLOCKS_PER_PAGE: tl.constexpr = PAGE_SIZE // BLOCK_SIZE
    token = tl.program_id(0)
    num_tokens = load_num_spans(tokens)
    position = load_span(tokens, tl.where(token < num_tokens, token, 0)).position
    pdl_begin()
    if (token >= num_tokens) | (position >= NUM_PAGES * PAGE_SIZE):
        return

    # Start with the unfinished block, or with all blocks if the list has room for all.
    own_masks_ptr = masks_ptr + token.to(tl.int64) * NUM_PAGES
    page = tl.arange(0, triton.next_power_of_2(NUM_PAGES))
    num_ended_blocks = (position + 1) // BLOCK_SIZE
    sees_all = num_ended_blocks <= TOP_K
    unfinished = tl.where(page == num_ended_blocks // BLOCKS_PER_PAGE, 1 << num_ended_blocks % BLOCKS_PER_PAGE, 0)
    tl.store(own_masks_ptr + page, tl.where(sees_all, -1, unfinished), page <= position // PAGE_SIZE)
    if sees_all:
        return

    tl.debug_barrier()
    index = tl.arange(0, triton.next_power_of_2(TOP_K))
    block = tl.load(blocks_ptr + token.to(tl.int64) * blocks_stride + index, index < TOP_K, -1)
    tl.atomic_or(own_masks_ptr + block // BLOCKS_PER_PAGE, 1 << block % BLOCKS_PER_PAGE, block >= 0, sem="relaxed")
