"""The prefill of Qwen4's sparse attention.

A token that gathers its own keys is bound by the L2 cache. Early in a sequence it is faster to read every page once for
64 tokens, and mask the blocks that a token has not chosen. Which way a token takes depends on its position alone.
"""

from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper import attention
from longstride.kernels.hopper.attention import PAGE_SIZE
from longstride.kernels.layout import Layout
from longstride.kernels.triton.attention.arguments import AttentionArgs
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.qwen4.block_masks import block_masks, fits_masks
from longstride.kernels.triton.qwen4.block_sparse_attention import ChosenBlocks, block_sparse_prefill

_MAX_KEYS_PER_CHOSEN_KEY = 12  # on an H200, the two ways take equally long at about 14


def supports(args: AttentionArgs, blocks: ChosenBlocks) -> bool:
    return attention.supports_prefill(args) and fits_masks(blocks.size, PAGE_SIZE)


def prefill(gpu: Gpu, args: AttentionArgs, blocks: ChosenBlocks, layout: Layout, out: Tensor) -> None:
    num_masked_pages = cdiv(_MAX_KEYS_PER_CHOSEN_KEY * blocks.top_k * blocks.size, PAGE_SIZE)
    masks = block_masks(gpu, blocks, layout, num_masked_pages)
    attention.prefill_attention(gpu, args, layout, out, masks)

    num_masked_positions = num_masked_pages * PAGE_SIZE
    if layout.sequences.max_model_len > num_masked_positions:
        block_sparse_prefill(gpu, args, blocks, layout, out, first_position=num_masked_positions)
