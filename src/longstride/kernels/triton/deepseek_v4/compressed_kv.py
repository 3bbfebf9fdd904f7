"""The paged cache of compressed KV: finding an entry in it, and storing new ones.

An *entry* is one vector that stands for a group of `ratio` tokens. It lies in the page of its group's last token, and a
page is [entries, head_dim].
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.deepseek_v4 import CompressedKV
from longstride.kernels.triton.deepseek_v4.rope import pair_frequencies, rotate_pairs
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, store_rounded
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import ensure_aligned
from longstride.kernels.weights import RMSNorm


class CompressedKVArg(NamedTuple):
    """A layer's compressed KV and the page table, as one kernel argument."""

    entries_ptr: Tensor
    page_table_ptr: Tensor
    page_table_stride: int
    PAGE_STRIDE: tl.constexpr
    PAGE_SIZE: tl.constexpr  # in tokens
    RATIO: tl.constexpr
    HEAD_DIM: tl.constexpr


def compressed_kv_arg(compressed_kv: CompressedKV, layout: Layout) -> CompressedKVArg:
    sequences = layout.sequences
    return CompressedKVArg(
        entries_ptr=compressed_kv.data,
        page_table_ptr=sequences.page_table,
        page_table_stride=sequences.page_table.stride(0),
        PAGE_STRIDE=tl.constexpr(compressed_kv.data.stride(0)),
        PAGE_SIZE=tl.constexpr(sequences.page_size),
        RATIO=tl.constexpr(compressed_kv.ratio),
        HEAD_DIM=tl.constexpr(compressed_kv.head_dim),
    )


@device_function
def entry_ptr(cache, slot, entry, mask):
    """Returns the address of the first value of a slot's entry."""
    last_position = entry * cache.RATIO + (cache.RATIO - 1)
    last_position = last_position.to(tl.uint32)  # unsigned division takes fewer instructions
    slot_pages_ptr = cache.page_table_ptr + slot.to(tl.int64) * cache.page_table_stride
    page = tl.load(slot_pages_ptr + last_position // cache.PAGE_SIZE, mask, 0)
    index_in_page = last_position % cache.PAGE_SIZE // cache.RATIO
    return _ptr_in_page(cache, page, index_in_page.to(tl.int32))


@device_function
def _ptr_in_page(cache, page, index_in_page):
    return cache.entries_ptr + (page.to(tl.int64) * cache.PAGE_STRIDE + index_in_page * cache.HEAD_DIM)


def store_compressed_kv(
    gpu: Gpu, x: Tensor, norm: RMSNorm, inv_freq: Tensor, compressed_kv: CompressedKV, layout: Layout
) -> None:
    """Normalizes, rotates and stores the vector of each token that ends a group."""
    x = ensure_aligned(x)
    max_tokens = len(x)
    block_d = triton.next_power_of_2(compressed_kv.head_dim)
    block_t = gpu.items_per_program(max_tokens, block_d)
    gpu.launch(
        store_compressed_kv_kernel,
        (triton.cdiv(max_tokens, block_t),),
        x,
        x.stride(0),
        norm.weight,
        float(norm.eps),
        inv_freq,
        compressed_kv_arg(compressed_kv, layout),
        layout.positions,
        layout.slot_mapping,
        max_tokens,
        NUM_FREQS=len(inv_freq),
        BLOCK_T=block_t,
        BLOCK_D=block_d,
    )


@triton.jit(do_not_specialize=["max_tokens"])
def store_compressed_kv_kernel(
    x_ptr,
    x_stride,
    weight_ptr,
    eps,
    inv_freq_ptr,
    cache,
    positions_ptr,
    slot_mapping_ptr,
    max_tokens,
    NUM_FREQS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Stores the entries of a block of tokens. Each is rotated as at its group's first position."""
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    offs_f, is_rotary = pair_frequencies(cache.HEAD_DIM, NUM_FREQS, BLOCK_D)
    inv_freq = tl.load(inv_freq_ptr + offs_f, is_rotary, 0.0)  # no kernel writes these two
    weight = tl.load(weight_ptr + offs_d, offs_d < cache.HEAD_DIM, 0.0)
    pdl_begin()

    cache_index = tl.load(slot_mapping_ptr + token, token < max_tokens, -1)
    next_position = tl.load(positions_ptr + token, token < max_tokens, 0) + 1
    ends_group = (cache_index >= 0) & (next_position % cache.RATIO == 0)
    mask = ends_group & (offs_d < cache.HEAD_DIM)
    x = tl.load(x_ptr + token.to(tl.int64) * x_stride + offs_d, mask, 0.0)

    group_position = next_position - cache.RATIO
    angles = group_position.to(tl.float32) * inv_freq
    x = x * inverse_rms(x, cache.HEAD_DIM, eps) * weight
    x = rotate_pairs(x, tl.cos(angles), tl.sin(angles))

    page = cache_index // cache.PAGE_SIZE
    index_in_page = cache_index % cache.PAGE_SIZE // cache.RATIO
    store_rounded(_ptr_in_page(cache, page, index_in_page) + offs_d, x, mask)
