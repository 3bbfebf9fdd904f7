"""DeepSeek-V4's sparse attention, one token at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.layout import Layout, Row
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, CompressedKV, Queries, SlidingWindow, SparseMlaOps
from longstride.kernels.reference.common import iterate_rows, rms_norm, unweighted_rms_norm
from longstride.kernels.weights import FP8_MAX, RMSNorm


class _Token(NamedTuple):
    row: Row
    step_index: int
    position: int


class _RankedItem(NamedTuple):
    """An item of a rank's top-k. These sort from the best to the worst."""

    negated_key: int
    turn: int  # the ranks take turns at holding `interleave` items each
    owner: int
    own_index: int


class ReferenceSparseMlaOps(SparseMlaOps):
    def rms_norm_rope(self, x: Tensor, norm: RMSNorm, cos_sin: Tensor, num_tokens: Tensor) -> Tensor:
        cos, sin = cos_sin.unbind(1)
        return _apply_rope(rms_norm(x, norm), cos, sin)

    def write_window_cache(self, x: Tensor, window_cache: Tensor, layout: Layout) -> None:
        length = window_cache.shape[1]
        for token in iterate_tokens(layout):
            window_cache[token.row.slot, token.position % length] = x[token.step_index]

    def compress_kv(
        self, x: Tensor, window_cache: Tensor, position_bias: Tensor, head_dim: int, layout: Layout
    ) -> Tensor:
        ratio, num_values = position_bias.shape
        overlaps = num_values > head_dim
        output = torch.zeros(len(x), head_dim)

        for token in iterate_tokens(layout):
            end = token.position + 1
            if end % ratio:
                continue

            own_group = read_window(x, window_cache, token, range(end - ratio, end))
            values, scores = own_group.chunk(2, dim=1)
            values = values[:, -head_dim:]
            scores = (scores + position_bias)[:, -head_dim:]

            if overlaps and end > ratio:
                previous_group = read_window(x, window_cache, token, range(end - 2 * ratio, end - ratio))
                previous_values, previous_scores = previous_group.chunk(2, dim=1)
                previous_scores = previous_scores + position_bias
                values = torch.cat([values, previous_values[:, :head_dim]])
                scores = torch.cat([scores, previous_scores[:, :head_dim]])

            output[token.step_index] = (values * scores.softmax(0)).sum(0)
        return output

    def store_compressed_kv(
        self, x: Tensor, norm: RMSNorm, inv_freq: Tensor, compressed_kv: CompressedKV, layout: Layout
    ) -> None:
        ratio = compressed_kv.ratio
        for token in iterate_tokens(layout):
            end = token.position + 1
            if end % ratio:
                continue

            entries = _visible_entries(compressed_kv, layout, token)
            if token.position // ratio not in entries:  # another rank holds it
                continue

            angles = (end - ratio) * inv_freq
            entry = _apply_rope(rms_norm(x[token.step_index], norm), angles.cos(), angles.sin())
            if compressed_kv.scale is not None:
                entry = (entry / compressed_kv.scale).clamp(-FP8_MAX, FP8_MAX)
            pages, offsets = locate_entries(compressed_kv, layout, token, entries)
            compressed_kv.data[pages[-1], offsets[-1]] = entry.to(compressed_kv.data.dtype)

    def indexer_top_k(
        self,
        queries: Queries,
        head_weights: Tensor,
        cos_sin: Tensor,
        compressed_k: CompressedKV,
        top_k: int,
        layout: Layout,
        candidates: CandidateBlocks | None = None,
    ) -> tuple[Tensor, CandidateBlocks | None]:
        q = queries.heads
        sequences = layout.sequences
        keeps_scores = sequences.dcp_size > compressed_k.num_replicas
        topk_indices = _new_lists(len(q), top_k, keeps_scores=keeps_scores)
        chosen_blocks = None
        if candidates and candidates.indices is None:
            chosen_blocks = _new_lists(len(q), candidates.num_blocks, keeps_scores=keeps_scores)

        for token in iterate_tokens(layout):
            index = token.step_index
            entries = _visible_entries(compressed_k, layout, token)
            indices = torch.arange(len(entries))
            if candidates and candidates.indices is not None:
                indices = indices[torch.isin(indices // candidates.block_size, candidates.indices[index])]

            k = _read_entries(compressed_k, layout, token, entries[indices])
            cos, sin = cos_sin[index]
            scores = head_weights[index] @ (_apply_rope(q[index], cos, sin) @ k.T).relu()
            _write_best(topk_indices[index], indices, scores, top_k)

            if candidates and chosen_blocks is not None and len(entries):
                block_scores = torch.stack([block.max() for block in torch.split(scores, candidates.block_size)])
                newest_entry = (token.position + 1) // compressed_k.ratio - 1
                if newest_entry in entries:  # its block is always a candidate
                    block_scores[-1] = torch.inf
                _write_best(chosen_blocks[index], torch.arange(len(block_scores)), block_scores, candidates.num_blocks)

        if candidates and chosen_blocks is not None:
            candidates = replace(candidates, indices=chosen_blocks)
        return topk_indices, candidates

    def merge_top_k(self, best: Tensor, rank: int, interleave: int, num_tokens: Tensor) -> Tensor:
        all_indices, all_keys = best.chunk(2, dim=2)
        max_tokens, _, top_k = all_indices.shape
        own_indices = _new_lists(max_tokens, top_k, keeps_scores=False)

        for token in range(int(num_tokens)):
            items = []
            for owner, column in (all_indices[token] >= 0).nonzero().tolist():
                index = int(all_indices[token, owner, column])
                key = int(all_keys[token, owner, column])
                items.append(_RankedItem(-key, index // interleave, owner, index))
            kept = sorted(item.own_index for item in sorted(items)[:top_k] if item.owner == rank)
            own_indices[token, : len(kept)] = torch.tensor(kept)
        return own_indices

    def sparse_mla(
        self,
        queries: Queries,
        cos_sin: Tensor,
        kv: Tensor,
        window: SlidingWindow,
        sinks: Tensor,
        layout: Layout,
        compressed_kv: CompressedKV | None = None,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        output, _ = _attend(queries, cos_sin, kv, window, sinks, layout, compressed_kv, topk_indices)
        return output.flatten(1)

    def partial_sparse_mla(
        self,
        queries: Queries,
        cos_sin: Tensor,
        kv: Tensor,
        window: SlidingWindow,
        sinks: Tensor,
        layout: Layout,
        compressed_kv: CompressedKV,
        topk_indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return _attend(queries, cos_sin, kv, window, sinks, layout, compressed_kv, topk_indices)


def _attend(
    queries: Queries,
    cos_sin: Tensor,
    kv: Tensor,
    window: SlidingWindow,
    sinks: Tensor,
    layout: Layout,
    compressed_kv: CompressedKV | None,
    topk_indices: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the output and its LSE. A layer without a compressed KV has all its keys on every rank."""
    sequences = layout.sequences
    q = queries.heads
    head_dim = q.shape[2]
    if queries.norm_eps is not None:
        q = unweighted_rms_norm(q, queries.norm_eps)

    output = torch.zeros(q.shape)
    lse = torch.zeros(q.shape[:2])
    for token in iterate_tokens(layout):
        index = token.step_index
        latents = read_window(kv, window.cache, token, _window_positions(window, token))
        sink_scores = sinks[:, None]
        if compressed_kv:
            if token.position % sequences.dcp_size != sequences.dcp_rank:
                latents = latents[:0]
                sink_scores = torch.full_like(sink_scores, -torch.inf)
            entries = _visible_entries(compressed_kv, layout, token)
            if topk_indices is not None:
                entries = entries[topk_indices[index][topk_indices[index] >= 0]]
            latents = torch.cat([latents, _read_entries(compressed_kv, layout, token, entries)])

        cos, sin = cos_sin[index]
        scores = _apply_rope(q[index], cos, sin) @ latents.T / head_dim**0.5
        scores = torch.cat([scores, sink_scores], dim=1)
        output[index] = _apply_rope(scores.softmax(1)[:, :-1] @ latents, cos, -sin)
        lse[index] = scores.logsumexp(1)
    return output, lse


def iterate_tokens(layout: Layout) -> Iterator[_Token]:
    for row, tokens in iterate_rows(layout):
        for offset in range(row.length):
            yield _Token(row, tokens.start + offset, row.position + offset)


def _window_positions(window: SlidingWindow, token: _Token) -> range:
    if window.bidirectional:
        start = token.row.position - window.size
        end = token.row.position + token.row.length
    else:
        end = token.position + 1
        start = end - window.size
    return range(max(0, start), end)


def read_window(x: Tensor, window_cache: Tensor, token: _Token, positions: range) -> Tensor:
    """Returns the vectors at these positions: from `x` inside the token's row, and from the window cache before it."""
    vectors = []
    for position in positions:
        if position >= token.row.position:
            vectors.append(x[token.step_index + position - token.position])
        else:
            vectors.append(window_cache[token.row.slot, position % window_cache.shape[1]])
    return torch.stack(vectors)


def _visible_entries(compressed_kv: CompressedKV, layout: Layout, token: _Token) -> Tensor:
    """Returns the entries that a token sees and this rank holds. An op's indices point into this list."""
    sequences = layout.sequences
    entries = torch.arange((token.position + 1) // compressed_kv.ratio)
    if compressed_kv.num_replicas > 1:
        return entries
    return entries[entries // compressed_kv.interleave % sequences.dcp_size == sequences.dcp_rank]


def locate_entries(
    compressed_kv: CompressedKV, layout: Layout, token: _Token, entries: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each entry's page, and its offset in that page."""
    sequences = layout.sequences
    interleave = compressed_kv.interleave
    page_span = sequences.page_size * sequences.dcp_size
    last_positions = (entries + 1) * compressed_kv.ratio - 1
    pages = sequences.page_table[token.row.slot, last_positions // page_span]

    offsets = last_positions % page_span // compressed_kv.ratio  # among all ranks' entries of the page
    num_shards = sequences.dcp_size // compressed_kv.num_replicas
    return pages, offsets // (interleave * num_shards) * interleave + offsets % interleave


def _read_entries(compressed_kv: CompressedKV, layout: Layout, token: _Token, entries: Tensor) -> Tensor:
    pages, offsets = locate_entries(compressed_kv, layout, token, entries)
    return compressed_kv.data[pages, offsets].float() * (compressed_kv.scale or 1)


def _new_lists(max_tokens: int, length: int, *, keeps_scores: bool) -> Tensor:
    return torch.full((max_tokens, 2 * length if keeps_scores else length), -1, dtype=torch.int32)


def _write_best(row: Tensor, indices: Tensor, scores: Tensor, k: int) -> None:
    """Writes the indices of the k best scores in ascending order, and their sort keys if the row has room for them."""
    best = scores.argsort(descending=True, stable=True)[:k].sort().values
    row[: len(best)] = indices[best]
    if len(row) > k:
        magnitudes = scores[best].abs().view(torch.int32)
        row[k : k + len(best)] = torch.where(scores[best] < 0, -magnitudes, magnitudes)


def _apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the adjacent pairs at the end of the last dimension."""
    rope_start = x.shape[-1] - 2 * cos.shape[-1]
    even = x[..., rope_start::2]
    odd = x[..., rope_start + 1 :: 2]
    rotated_even = even * cos - odd * sin
    rotated_odd = odd * cos + even * sin
    rotated = torch.stack([rotated_even, rotated_odd], dim=-1).flatten(-2)
    return torch.cat([x[..., :rope_start], rotated], dim=-1)
