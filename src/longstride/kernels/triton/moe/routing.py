"""Chooses each row's experts, and lists each expert's rows. A *pair* is a row's choice: row * top + its rank.

Where a table names an expert again, the first pair takes both weights. The other has weight 0, and is in no list.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import MIN_SORT_KEY, pdl_begin, sigmoid, softplus, to_sort_key

FEW = tl.constexpr(16)  # so many rows fit any tile, and so their lists may have gaps


class Routing(NamedTuple):
    experts: Tensor  # of each pair
    weights: Tensor  # of each pair
    gates: Tensor | None  # the shared expert's weight in each row
    lists: Tensor  # [rows, experts]: a column holds an expert's live pairs, in order
    counts: Tensor | None  # the lists' lengths; without them, pairs stay in their own rows and the gaps are -1


def route(gpu: Gpu, scores: Tensor, mixture: MoEWeights, live: Tensor, ids: Tensor | None = None) -> Routing:
    """`scores` is [parts, rows, scores], and is added up here."""
    rows, experts, top = scores.shape[1], mixture.up.num_experts, mixture.top_k
    gates = scores.new_empty(rows) if mixture.shared else None
    taken, weights, pairs = live.new_empty(rows * top), scores.new_empty(rows * top), live.new_empty(rows, experts)
    tile, block = gpu.block_size(1, interpreted=128), triton.next_power_of_2(experts)
    table = None if mixture.hash_table is None else (mixture.hash_table, ids)
    gpu.launch(
        _route, (triton.cdiv(rows, tile),),
        scores, scores.stride(1), live, rows, taken, weights, gates, pairs, mixture.correction_bias, table,
        len(scores), experts, top, mixture.renormalize, mixture.softplus, mixture.router.out_features > experts,
        tile, block, num_warps=1,
    )  # fmt: skip
    if rows <= FEW.value:
        return Routing(taken, weights, gates, pairs, None)
    lists, counts, tile = torch.empty_like(pairs), live.new_empty(experts), gpu.block_size(1, interpreted=block)
    gpu.launch(_close_gaps, (triton.cdiv(experts, tile),), pairs, live, lists, counts, experts, tile, 512)
    return Routing(taken, weights, gates, lists, counts)


@triton.jit(do_not_specialize=["rows"])
def _route(
    scores, stride, live, rows, taken, weights, gates, pairs, favour, table,
    PARTS: tl.constexpr, EXPERTS: tl.constexpr, TOP: tl.constexpr, RENORMALIZE: tl.constexpr, SOFTPLUS: tl.constexpr,
    GATED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Scores are compared as integers, whose maximum over a warp is one instruction."""
    row, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    if favour is not None:
        bonus = tl.load(favour + expert, expert < EXPERTS, 0.0)  # no kernel writes it
    pdl_begin()
    mask = (row < rows) & (expert < EXPERTS)
    count = tl.load(live)
    values, gate = tl.full((ROWS, BLOCK), 0, tl.float32), tl.full((ROWS, 1), 0, tl.float32)
    for part in tl.static_range(PARTS):
        values += tl.load(scores + (part * rows + row) * stride + expert, mask, -float("inf"))
        if GATED:
            gate += tl.load(scores + (part * rows + row) * stride + EXPERTS, row < rows)
    values = tl.where(values == values, values, -float("inf"))
    if SOFTPLUS:
        values = tl.sqrt(softplus(values))
    pair = tl.full((ROWS, BLOCK), -1, tl.int32)
    if table is None:
        keys = tl.where(expert < EXPERTS, to_sort_key(values if favour is None else values + bonus), MIN_SORT_KEY)
        for rank in range(TOP):
            best = keys == tl.max(keys, 1, keep_dims=True)
            chosen = expert == tl.min(tl.where(best, expert, BLOCK), 1, keep_dims=True)
            pair, keys = tl.where(chosen, row * TOP + rank, pair), tl.where(chosen, MIN_SORT_KEY, keys)
    else:
        token, times = tl.load(table[1] + row, row < count, 0), tl.full((ROWS, BLOCK), 0, tl.float32)
        ranks = tl.arange(0, triton.next_power_of_2(TOP))[None, :]
        row_of_table = tl.load(table[0] + token * TOP + ranks, ranks < TOP, 0)
        for rank in range(TOP):
            named = tl.sum(tl.where(ranks == rank, row_of_table, 0), 1, keep_dims=True)
            chosen = expert == named
            again = (tl.max(tl.where(chosen, pair, -1), 1, keep_dims=True) >= 0) & (row < rows)
            tl.store(weights + row * TOP + rank, 0.0, again)
            tl.store(taken + row * TOP + rank, named, again)
            pair, times = tl.where(chosen & (pair < 0), row * TOP + rank, pair), times + chosen
        values = tl.where(pair >= 0, values * times, 0)
    tl.store(pairs + row * EXPERTS + expert, tl.where(row < count, pair, -1), mask)

    odds = values if SOFTPLUS else tl.exp(values - tl.max(values, 1, keep_dims=True))
    if RENORMALIZE:
        odds = tl.where(pair >= 0, odds, 0)
    if not SOFTPLUS:
        odds /= tl.sum(odds, 1, keep_dims=True)
    elif RENORMALIZE:
        odds /= tl.sum(odds, 1, keep_dims=True) + 1e-20
    tl.store(weights + pair, odds, mask & (pair >= 0))
    tl.store(taken + pair, expert, mask & (pair >= 0))
    if gates is not None:
        tl.store(gates + row, sigmoid(gate) if GATED else 1.0, row < rows)


@triton.jit
def _close_gaps(pairs, live, lists, counts, EXPERTS: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr):
    pdl_begin()
    expert = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    count, length = tl.load(live), tl.full((TILE, 1), 0, tl.int32)
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS)[None, :]
        pair = tl.load(pairs + row * EXPERTS + expert, (row < count) & (expert < EXPERTS), -1)
        listed = (pair >= 0).to(tl.int32)
        tl.store(lists + (length + tl.cumsum(listed, 1) - 1) * EXPERTS + expert, pair, pair >= 0)
        length += tl.sum(listed, 1, keep_dims=True)
    tl.store(counts + expert, length, expert < EXPERTS)
