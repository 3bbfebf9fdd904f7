"""Latent attention's entries. A page is [entries, size]."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.deepseek_v4 import CompressedKV
from longstride.kernels.triton.deepseek_v4.rope import pair_frequencies, turned
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, store_rounded
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import ensure_aligned
from longstride.kernels.weights import RMSNorm


class Paged(NamedTuple):
    """A layer's entries and every slot's pages, as one argument."""

    data: Tensor
    table: Tensor
    table_stride: int
    STRIDE: Any
    PAGE: Any
    RATIO: Any
    SIZE: Any


def as_paged(entries: CompressedKV, layout: Layout) -> Paged:
    table, sizes = layout.sequences.page_table, (layout.sequences.page_size, entries.ratio, entries.size)
    return Paged(entries.data, table, table.stride(0), *map(tl.constexpr, (entries.data.stride(0), *sizes)))


@device_function
def entry_at(entries, slot, entry, mask):
    """The address of an entry's first value."""
    last = (entry * entries.RATIO + (entries.RATIO - 1)).to(tl.uint32)  # which divides in fewer instructions
    page = tl.load(entries.table + slot.to(tl.int64) * entries.table_stride + last // entries.PAGE, mask, 0)
    return _in_page(entries, page, (last % entries.PAGE // entries.RATIO).to(tl.int32))


@device_function
def _in_page(entries, page, index):
    return entries.data + (page.to(tl.int64) * entries.STRIDE + index * entries.SIZE)


def store_compressed_kv(
    gpu: Gpu, x: Tensor, norm: RMSNorm, frequencies: Tensor, entries: CompressedKV, layout: Layout
) -> None:
    x, dims = ensure_aligned(x), triton.next_power_of_2(entries.size)
    tile = gpu.items_per_program(len(x), dims)
    gpu.launch(
        _store_entries, (triton.cdiv(len(x), tile),),
        x, x.stride(0), norm.weight, float(norm.eps), frequencies, as_paged(entries, layout),
        layout.positions, layout.slot_mapping, len(x), len(frequencies), tile, dims,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _store_entries(
    x, stride, weight, eps, frequencies, entries, positions, cells, tokens,
    PAIRS: tl.constexpr, TOKENS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    token, dim = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, DIMS)[None, :]
    index, turns = pair_frequencies(entries.SIZE, PAIRS, DIMS)
    frequency, scale = tl.load(frequencies + index, turns, 0.0), tl.load(weight + dim, dim < entries.SIZE, 0.0)
    pdl_begin()
    cell, end = tl.load(cells + token, token < tokens, -1), tl.load(positions + token, token < tokens, 0) + 1
    mask = (cell >= 0) & (end % entries.RATIO == 0) & (dim < entries.SIZE)
    values = tl.load(x + token.to(tl.int64) * stride + dim, mask, 0.0)
    angle = (end - entries.RATIO).to(tl.float32) * frequency
    values = turned(values * inverse_rms(values, entries.SIZE, eps) * scale, tl.cos(angle), tl.sin(angle))
    store_rounded(_in_page(entries, cell // entries.PAGE, cell % entries.PAGE // entries.RATIO) + dim, values, mask)
