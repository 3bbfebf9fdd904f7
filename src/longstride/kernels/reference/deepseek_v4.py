"""DeepSeek-V4's sparse attention, one token at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.layout import Layout, Row
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, CompressedKV, Queries, SlidingWindow, SparseMlaOps
from longstride.kernels.reference.common import iterate_rows, rms_norm, unweighted_rms_norm
from longstride.kernels.weights import RMSNorm


class _Token(NamedTuple):
    row: Row
    step_index: int
    position: int


class ReferenceSparseMlaOps(SparseMlaOps):
    def new_compressed_kv(self, num_pages: int, ratio: int, head_dim: int) -> CompressedKV:
        entries_per_page = math.ceil(self.page_size / ratio)
        data = torch.empty(num_pages, entries_per_page, head_dim, dtype=self.dtype)
        return CompressedKV(data, ratio, head_dim)

    def rms_norm_rope(self, x: Tensor, norm: RMSNorm, cos_sin: Tensor, num_tokens: Tensor) -> Tensor:
        cos, sin = cos_sin.unbind(1)
        return _apply_rope(rms_norm(x, norm), cos, sin)

    def write_window_cache(self, x: Tensor, window_cache: Tensor, layout: Layout) -> None:
        length = window_cache.shape[1]
        for token in _iterate_tokens(layout):
            window_cache[token.row.slot, token.position % length] = x[token.step_index]

    def compress_kv(
        self, x: Tensor, window_cache: Tensor, position_bias: Tensor, head_dim: int, layout: Layout
    ) -> Tensor:
        ratio, num_values = position_bias.shape
        overlaps = num_values > head_dim
        output = torch.zeros(len(x), head_dim)

        for token in _iterate_tokens(layout):
            end = token.position + 1
            if end % ratio:
                continue

            own_group = _read_window(x, window_cache, token, range(end - ratio, end))
            values, scores = own_group.chunk(2, dim=1)
            values = values[:, -head_dim:]
            scores = (scores + position_bias)[:, -head_dim:]

            if overlaps and end > ratio:
                previous_group = _read_window(x, window_cache, token, range(end - 2 * ratio, end - ratio))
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
        for token in _iterate_tokens(layout):
            end = token.position + 1
            if end % ratio:
                continue

            angles = (end - ratio) * inv_freq
            entry = _apply_rope(rms_norm(x[token.step_index], norm), angles.cos(), angles.sin())
            pages, offsets = _locate_entries(compressed_kv, layout, token, torch.tensor(token.position // ratio))
            compressed_kv.data[pages, offsets] = entry.to(self.dtype)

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
        topk_indices = torch.full((len(q), top_k), -1, dtype=torch.int32)
        chosen_blocks = None
        if candidates and candidates.indices is None:
            chosen_blocks = torch.full((len(q), candidates.num_blocks), -1, dtype=torch.int32)

        for token in _iterate_tokens(layout):
            index = token.step_index
            entries = _visible_entries(compressed_k, token)
            if candidates and candidates.indices is not None:
                is_candidate = torch.isin(entries // candidates.block_size, candidates.indices[index])
                entries = entries[is_candidate]

            k = _read_entries(compressed_k, layout, token, entries)
            cos, sin = cos_sin[index]
            scores = head_weights[index] @ (_apply_rope(q[index], cos, sin) @ k.T).relu()
            best = entries[_top_k_ascending(scores, top_k)]
            topk_indices[index, : len(best)] = best

            if candidates and chosen_blocks is not None and len(entries):
                blocks = _choose_blocks(scores, candidates)
                chosen_blocks[index, : len(blocks)] = blocks

        if candidates and chosen_blocks is not None:
            candidates = replace(candidates, indices=chosen_blocks)
        return topk_indices, candidates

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
        q, q_norm_eps = queries
        head_dim = q.shape[2]
        if q_norm_eps is not None:
            q = unweighted_rms_norm(q, q_norm_eps)

        output = torch.zeros(q.shape)
        for token in _iterate_tokens(layout):
            index = token.step_index
            latents = _read_window(kv, window.cache, token, _window_positions(window, token))
            if compressed_kv:
                entries = _visible_entries(compressed_kv, token) if topk_indices is None else topk_indices[index]
                compressed = _read_entries(compressed_kv, layout, token, entries[entries >= 0])
                latents = torch.cat([latents, compressed])

            cos, sin = cos_sin[index]
            scores = _apply_rope(q[index], cos, sin) @ latents.T / head_dim**0.5
            probs = torch.cat([scores, sinks[:, None]], dim=1).softmax(1)
            output[index] = _apply_rope(probs[:, :-1] @ latents, cos, -sin)
        return output.flatten(1)


def _iterate_tokens(layout: Layout) -> Iterator[_Token]:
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


def _read_window(x: Tensor, window_cache: Tensor, token: _Token, positions: range) -> Tensor:
    """Returns the vectors at these positions: from `x` inside the token's row, and from the window cache before it."""
    vectors = []
    for position in positions:
        if position >= token.row.position:
            vectors.append(x[token.step_index + position - token.position])
        else:
            vectors.append(window_cache[token.row.slot, position % window_cache.shape[1]])
    return torch.stack(vectors)


def _visible_entries(compressed_kv: CompressedKV, token: _Token) -> Tensor:
    return torch.arange((token.position + 1) // compressed_kv.ratio)


def _locate_entries(
    compressed_kv: CompressedKV, layout: Layout, token: _Token, entries: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each entry's page, and its offset in that page."""
    sequences = layout.sequences
    last_positions = (entries + 1) * compressed_kv.ratio - 1
    pages = sequences.page_table[token.row.slot, last_positions // sequences.page_size]
    offsets = last_positions % sequences.page_size // compressed_kv.ratio
    return pages, offsets


def _read_entries(compressed_kv: CompressedKV, layout: Layout, token: _Token, entries: Tensor) -> Tensor:
    pages, offsets = _locate_entries(compressed_kv, layout, token, entries)
    return compressed_kv.data[pages, offsets].float()


def _top_k_ascending(scores: Tensor, k: int) -> Tensor:
    best = scores.argsort(descending=True, stable=True)[:k]
    return best.sort().values


def _choose_blocks(scores: Tensor, candidates: CandidateBlocks) -> Tensor:
    block_scores = torch.stack([block.max() for block in torch.split(scores, candidates.block_size)])
    block_scores[-1] = torch.inf  # the newest block is always a candidate
    return _top_k_ascending(block_scores, candidates.num_blocks)


def _apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the adjacent pairs at the end of the last dimension."""
    rope_start = x.shape[-1] - 2 * cos.shape[-1]
    even = x[..., rope_start::2]
    odd = x[..., rope_start + 1 :: 2]
    rotated_even = even * cos - odd * sin
    rotated_odd = odd * cos + even * sin
    rotated = torch.stack([rotated_even, rotated_odd], dim=-1).flatten(-2)
    return torch.cat([x[..., :rope_start], rotated], dim=-1)
