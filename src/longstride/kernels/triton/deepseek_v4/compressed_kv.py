"""The paged cache of compressed KV: finding an entry in it, and storing new ones.

An *entry* is one vector that stands for a group of `ratio` tokens. It lies in the page of its group's last token, and a
page is [entries, head_dim]. With decode context parallelism (DCP), kernels count and number only this rank's entries.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.deepseek_v4 import CompressedKV
from longstride.kernels.triton.deepseek_v4.rope import pair_frequencies, rotate_pairs
from longstride.kernels.triton.fp8 import from_fp8, store_fp8, view_as_fp8
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, round_to, store_rounded
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import ensure_aligned
from longstride.kernels.triton.work_lists import load_num_spans, load_span, work_lists
from longstride.kernels.weights import RMSNorm


class CompressedKVArg(NamedTuple):
    """A layer's compressed KV and the page table, as one kernel argument."""

    entries_ptr: Tensor
    page_table_ptr: Tensor
    page_table_stride: int
    scale: float
    PAGE_STRIDE: tl.constexpr
    PAGE_SIZE: tl.constexpr  # in tokens, of one rank
    RATIO: tl.constexpr
    HEAD_DIM: tl.constexpr
    INTERLEAVE: tl.constexpr
    DCP_RANK: tl.constexpr
    DCP_SIZE: tl.constexpr


def compressed_kv_arg(gpu: Gpu, compressed_kv: CompressedKV, layout: Layout) -> CompressedKVArg:
    sequences = layout.sequences
    return CompressedKVArg(
        entries_ptr=view_as_fp8(gpu, compressed_kv.data) if compressed_kv.scale else compressed_kv.data,
        page_table_ptr=sequences.page_table,
        page_table_stride=sequences.page_table.stride(0),
        scale=float(compressed_kv.scale or 1),
        PAGE_STRIDE=tl.constexpr(compressed_kv.data.stride(0)),
        PAGE_SIZE=tl.constexpr(sequences.page_size * compressed_kv.num_replicas),
        RATIO=tl.constexpr(compressed_kv.ratio),
        HEAD_DIM=tl.constexpr(compressed_kv.head_dim),
        INTERLEAVE=tl.constexpr(compressed_kv.interleave),
        DCP_RANK=tl.constexpr(sequences.dcp_rank // compressed_kv.num_replicas),
        DCP_SIZE=tl.constexpr(sequences.dcp_size // compressed_kv.num_replicas),  # a replica is its own only shard
    )


@device_function
def num_visible_entries(cache, position):
    """Returns how many of this rank's entries the token at a position sees."""
    num_entries = (position + 1) // cache.RATIO
    if cache.DCP_SIZE > 1:
        TURN: tl.constexpr = cache.INTERLEAVE * cache.DCP_SIZE
        num_in_last_turn = num_entries % TURN - cache.DCP_RANK * cache.INTERLEAVE
        num_in_last_turn = tl.minimum(tl.maximum(num_in_last_turn, 0), cache.INTERLEAVE)
        num_entries = num_entries // TURN * cache.INTERLEAVE + num_in_last_turn
    return num_entries


@device_function
def holds_newest_entry(cache, position):
    """Returns whether the token at a position sees an entry, and this rank holds the last of those."""
    newest = (position + 1) // cache.RATIO - 1
    return (newest >= 0) & (newest // cache.INTERLEAVE % cache.DCP_SIZE == cache.DCP_RANK)


@device_function
def index_on_all_ranks(index, rank, NUM_RANKS: tl.constexpr, INTERLEAVE: tl.constexpr):
    """Returns the place of a rank's item among those of all ranks, which hold INTERLEAVE items in turn."""
    return (index // INTERLEAVE * NUM_RANKS + rank) * INTERLEAVE + index % INTERLEAVE


@device_function
def entry_ptr(cache, slot, entry, mask):
    """Returns the address of the first value of a slot's entry."""
    PAGE_SPAN: tl.constexpr = cache.PAGE_SIZE * cache.DCP_SIZE
    if cache.DCP_SIZE > 1:
        entry = index_on_all_ranks(entry, cache.DCP_RANK, cache.DCP_SIZE, cache.INTERLEAVE)
    last_position = entry * cache.RATIO + (cache.RATIO - 1)
    last_position = last_position.to(tl.uint32)  # unsigned division takes fewer instructions
    slot_pages_ptr = cache.page_table_ptr + slot.to(tl.int64) * cache.page_table_stride
    page = tl.load(slot_pages_ptr + last_position // PAGE_SPAN, mask, 0)

    index_in_page = (last_position % PAGE_SPAN // cache.RATIO).to(tl.int32)
    if cache.DCP_SIZE > 1:
        turn = index_in_page // (cache.INTERLEAVE * cache.DCP_SIZE)
        index_in_page = turn * cache.INTERLEAVE + index_in_page % cache.INTERLEAVE
    return cache.entries_ptr + (page.to(tl.int64) * cache.PAGE_STRIDE + index_in_page * cache.HEAD_DIM)


@device_function
def load_entries(cache, ptrs, mask, dtype: tl.constexpr):
    """Loads entries as `dtype`, which holds those of an FP8 cache too."""
    entries = tl.load(ptrs, mask, 0.0)
    if entries.dtype != dtype:
        entries = round_to(from_fp8(entries, tl.float32) * cache.scale, dtype)
    return entries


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
        compressed_kv_arg(gpu, compressed_kv, layout),
        work_lists(layout).tokens,
        NUM_FREQS=len(inv_freq),
        BLOCK_T=block_t,
        BLOCK_D=block_d,
    )


@triton.jit
def store_compressed_kv_kernel(
    x_ptr,
    x_stride,
    weight_ptr,
    eps,
    inv_freq_ptr,
    cache,
    tokens,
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
    is_token = token < load_num_spans(tokens)
    span = load_span(tokens, tl.where(is_token, token, 0))
    next_position = span.position + 1
    is_stored = is_token & (next_position % cache.RATIO == 0) & holds_newest_entry(cache, span.position)
    angles = (next_position - cache.RATIO).to(tl.float32) * inv_freq
    cos = tl.cos(angles)
    sin = tl.sin(angles)
    pdl_begin()

    mask = is_stored & (offs_d < cache.HEAD_DIM)
    x = tl.load(x_ptr + token.to(tl.int64) * x_stride + offs_d, mask, 0.0)
    entry = num_visible_entries(cache, span.position) - 1
    out_ptrs = entry_ptr(cache, span.slot, entry, is_stored) + offs_d

    x = rotate_pairs(x * inverse_rms(x, cache.HEAD_DIM, eps) * weight, cos, sin)
    if cache.entries_ptr.dtype.element_ty.primitive_bitwidth == 8:
        store_fp8(out_ptrs, x, cache.scale, mask)
    else:
        store_rounded(out_ptrs, x, mask)
