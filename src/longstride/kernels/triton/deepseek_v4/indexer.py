"""Scores a token's entries, and picks the best. A step's tokens go through one scratch buffer, in passes if need be.

The scores are written as integer keys, with the highest of each block beside them. The `top` best entries lie in the
`top` best blocks, ties included, so the choice reads those peaks and then few of the scores.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, CompressedKV
from longstride.kernels.triton.deepseek_v4.compressed_kv import as_paged, entry_at
from longstride.kernels.triton.deepseek_v4.top_k import list_best, pad_list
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
from longstride.kernels.triton.work_lists import load_max_position, load_num_spans, load_span

SCRATCH_BYTES = 2**28  # for the scores of one pass
CHOICE_TILE = 4096  # the keys that a choice holds in registers
_BLOCK = 8  # entries, where the caller has no blocks


class _Scores(NamedTuple):
    """A pass's scratch, as one argument. With `listed`, a row holds the listed blocks one after another."""

    keys: Tensor  # [tokens, blocks * SIZE]
    peaks: Tensor  # [tokens, blocks]
    blocks: int
    listed: Tensor | None  # of the whole step
    listed_stride: int
    SIZE: Any
    COUNT: Any


def indexer_top_k(
    gpu: Gpu, q: Tensor, weights: Tensor, keys: CompressedKV, top: int, layout: Layout, blocks: CandidateBlocks | None
) -> tuple[Tensor, CandidateBlocks | None]:
    """`q` is turned, and dense."""
    (tokens, heads, _), new, exact = q.shape, layout.rows.new_empty, q.dtype == torch.float32
    size, many, listed = (blocks.size, blocks.count, blocks.listed) if blocks else (_BLOCK, 1, None)
    width = triton.cdiv(layout.sequences.max_model_len // keys.ratio, size) if listed is None else many
    width = max(16, width + -width % 16)
    rows = min(tokens, max(1, SCRATCH_BYTES // (4 * width * size) // 16) * 16)
    stride = 0 if listed is None else listed.stride(0)
    scores = _Scores(new(rows, width * size), new(rows, width), width, listed, stride, *map(tl.constexpr, (size, many)))
    picks, shortlists = new(tokens, top), new(rows, top)
    wanted = new(tokens, many) if blocks and listed is None else None

    lanes, dims, padded = (triton.next_power_of_2(n) for n in (max(16, heads), keys.size, size))
    bundle = max(1, (16 if exact else 128 if gpu.fits_hopper_tiles else 64) // lanes) if listed is None else 1
    bundle, block = (
        min(8, gpu.block_size(bundle, interpreted=4 if listed is None else 1)),
        max(padded, 32 if exact else 64),
    )
    steps = 2 if listed is None else 3  # loads that depend on each other share the stages
    tile = min(CHOICE_TILE, triton.next_power_of_2(max(width, top * size)))
    for first in range(0, tokens, rows):
        gpu.launch(
            _score_entries, gpu.persistent_grid(triton.cdiv(rows, bundle) * triton.cdiv(width * padded, block), 2),
            q, weights, weights.stride(0), as_paged(keys, layout), scores, layout.backend_metadata.tokens, first, rows,
            heads, lanes, dims, bundle, block, padded, 1 if exact else 1 + 2 * steps,
            gpu.items_per_program(triton.cdiv(rows, bundle), max(block, dims) * max(dims, bundle * lanes)),
            num_stages=1, enable_fp_fusion=False,
        )  # fmt: skip
        gpu.launch(
            _choose_entries, gpu.persistent_grid(rows, 2),
            scores, shortlists, picks, wanted, layout.backend_metadata.tokens, first, rows, keys.ratio, top, tile,
            gpu.items_per_program(rows, tile), num_warps=8, num_stages=1, **gpu.register_limit(16),
        )  # fmt: skip
    return picks, blocks if wanted is None else CandidateBlocks(size, many, wanted)


@triton.jit(do_not_specialize=["start", "rows"])
def _score_entries(
    q, weights, weights_stride, entries, scores, work, start, rows,
    HEADS: tl.constexpr, LANES: tl.constexpr, DIMS: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr,
    PADDED: tl.constexpr, STAGES: tl.constexpr, ITEMS: tl.constexpr,
):  # fmt: skip
    """An item is TOKENS neighbours in the step, of which those in one row go together, and some tiles of their keys.

    Keys are a product's rows, so that a thread holds many heads of one score. No bit depends on how tiles are dealt.
    """
    pdl_launch_dependents()
    BLOCKS: tl.constexpr = KEYS // PADDED
    tokens, programs = tl.minimum(load_num_spans(work) - start, rows), tl.num_programs(0)
    bundles = cdiv(tl.maximum(tokens, 0), TOKENS)
    tiles, among = cdiv(_blocks_seen(load_max_position(work), entries.RATIO, scores), BLOCKS), tl.maximum(bundles, 1)
    splits = tl.maximum(
        tl.maximum(tl.minimum(programs // among, tiles), tl.minimum(4 * programs // among, tiles // 16)), 1
    )
    lane, dim = tl.arange(0, TOKENS * LANES), tl.arange(0, DIMS)[None, :]
    key, member = tl.arange(0, KEYS)[:, None], tl.arange(0, TOKENS)[None, None, :]
    for first in tl.range(tl.program_id(0) * ITEMS, bundles * splits, programs * ITEMS, disable_licm=True):
        item = program_items(first, bundles * splits, ITEMS)
        split, row = item // bundles, item % bundles * TOKENS
        end = tl.minimum(row + TOKENS, tokens)
        while while_condition(max_over_items(end - row) > 0, disable_licm=True):
            token, position, remaining, slot = load_span(work, start + tl.minimum(row, end - 1))
            token, length = token.to(tl.int64), tl.minimum(remaining, end - row)
            seen = tl.where(length > 0, (position + length) // entries.RATIO, 0)
            blocks = tl.where(length > 0, _blocks_seen(position + length - 1, entries.RATIO, scores), 0)
            offset, head = lane // LANES, lane % LANES
            pdl_wait()
            place = q + ((token + offset[:, None]) * HEADS + head[:, None]) * entries.SIZE + dim
            queries = tl.load(place, (offset[:, None] < length) & (head[:, None] < HEADS) & (dim < entries.SIZE), 0.0)
            place = weights + (token + offset[None, :]) * weights_stride + head[None, :]
            shares = tl.load(place, (offset[None, :] < length) & (head[None, :] < HEADS), 0.0)
            line, mine = (row + member).to(tl.int64) * scores.blocks, member < length
            for step in tl.range(0, max_over_items(cdiv(blocks - split * BLOCKS, splits * BLOCKS)), num_stages=STAGES):
                base = (split + step * splits) * BLOCKS
                block = base + key // PADDED
                inside, number = (block < blocks) & (key % PADDED < scores.SIZE), block
                if scores.listed is not None:
                    number = tl.load(scores.listed + token * scores.listed_stride + block, inside, -1)
                entry = number * scores.SIZE + key % PADDED
                known = inside & (entry >= 0) & (entry < seen)
                held = tl.load(entry_at(entries, slot, entry, known) + dim, known & (dim < entries.SIZE), 0.0)
                terms = tl.maximum(dot(held, tl.trans(queries)), 0) * shares
                keys = to_sort_key(tl.sum(tl.reshape(terms, (ITEMS, KEYS, TOKENS, LANES)), 3))
                keys = tl.where(known & (entry < (position + member + 1) // entries.RATIO), keys, MIN_SORT_KEY)
                tl.store(scores.keys + (line + block) * scores.SIZE + key % PADDED, keys, inside & mine)
                block = base + tl.arange(0, BLOCKS)[:, None]
                peaks = tl.max(tl.reshape(keys, (ITEMS, BLOCKS, PADDED, TOKENS)), 2)
                tl.store(scores.peaks + line + block, peaks, (block < blocks) & mine)
            row += length
    pdl_exit()


@device_function
def _blocks_seen(position, RATIO: tl.constexpr, scores):
    """The most blocks that a token's row of scores holds."""
    blocks = cdiv((position + 1) // RATIO, scores.SIZE)
    return blocks if scores.listed is None else tl.minimum(blocks, scores.COUNT)


@triton.jit(do_not_specialize=["start", "rows"])
def _choose_entries(
    scores, shortlists, picks, wanted, work, start, rows,
    RATIO: tl.constexpr, TOP: tl.constexpr, TILE: tl.constexpr, ITEMS: tl.constexpr,
):  # fmt: skip
    """An item is a token. In its blocks, an entry that it does not see has MIN_SORT_KEY."""
    pdl_launch_dependents()
    tokens = tl.minimum(load_num_spans(work) - start, rows)
    for first in range(tl.program_id(0) * ITEMS, tokens, tl.num_programs(0) * ITEMS):
        row = program_items(first, tokens, ITEMS).to(tl.int64)
        token, position, _remaining, _slot = load_span(work, start + row)
        token, blocks, line = token.to(tl.int64), _blocks_seen(position, RATIO, scores), row * scores.blocks
        pdl_wait()
        peaks, shortlist = scores.peaks + line, shortlists + row * TOP
        chosen = list_best(peaks, None, None, blocks, shortlist, TOP, 1, TILE)
        tl.debug_barrier()  # other threads read the shortlist
        listed = None if scores.listed is None else scores.listed + token * scores.listed_stride
        keys, out = scores.keys + line * scores.SIZE, picks + token * TOP
        found = list_best(keys, shortlist, listed, chosen * scores.SIZE, out, TOP, scores.SIZE, TILE)
        pad_list(out, found, -1, TOP, TILE)
        if wanted is not None:
            own = wanted + token * scores.COUNT
            found = list_best(peaks, None, None, blocks - 1, own, scores.COUNT - 1, 1, TILE)
            pad_list(own, found, blocks - 1, scores.COUNT, TILE)
    pdl_exit()
