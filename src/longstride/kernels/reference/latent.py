"""Latent attention, one token at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from longstride.kernels.layout import Layout, Row
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, CompressedKV, SlidingWindow, SparseMlaOps
from longstride.kernels.reference.rows import live_rows, normalize
from longstride.kernels.weights import RMSNorm


class ReferenceLatent(SparseMlaOps):
    dtype: torch.dtype
    page_size: int

    def new_compressed_kv(self, pages: int, ratio: int, size: int) -> CompressedKV:
        return CompressedKV(torch.empty(pages, -(-self.page_size // ratio), size, dtype=self.dtype), ratio, size)

    def rms_norm_rope(self, x: Tensor, norm: RMSNorm, rotary: Tensor, live: Tensor) -> Tensor:
        return _turn(normalize(x, norm), rotary[:, 0], rotary[:, 1])

    def write_window_cache(self, x: Tensor, ring: Tensor, layout: Layout) -> None:
        for row, token, position in _tokens(layout):
            ring[row.slot, position % ring.shape[1]] = x[token]

    def compress_kv(self, x: Tensor, ring: Tensor, bias: Tensor, size: int, layout: Layout) -> Tensor:
        result, ratio = torch.zeros(len(x), size), len(bias)
        for row, token, position in _tokens(layout):
            if (position + 1) % ratio:
                continue
            parts = []
            for back, half in enumerate(reversed(range(0, bias.shape[1], size))):
                if (end := position + 1 - back * ratio) > 0:
                    values, scores = _recall(x, ring, row, token - position, range(end - ratio, end)).chunk(2, dim=1)
                    parts.append(torch.stack([values, scores + bias])[..., half : half + size])
            values, scores = torch.cat(parts, dim=1)
            result[token] = (values * scores.softmax(0)).sum(0)
        return result

    def store_compressed_kv(
        self, x: Tensor, norm: RMSNorm, frequencies: Tensor, entries: CompressedKV, layout: Layout
    ) -> None:
        for row, token, position in _tokens(layout):
            if (position + 1) % entries.ratio == 0:
                angles = (position + 1 - entries.ratio) * frequencies
                place = self._places(entries, layout, row, torch.tensor(position // entries.ratio))
                entries.data[place] = _turn(normalize(x[token], norm), angles.cos(), angles.sin()).to(self.dtype)

    def indexer_top_k(
        self,
        q: Tensor,
        weights: Tensor,
        rotary: Tensor,
        keys: CompressedKV,
        top: int,
        layout: Layout,
        blocks: CandidateBlocks | None = None,
    ) -> tuple[Tensor, CandidateBlocks | None]:
        picks, listed = (torch.full((len(q), n), -1, dtype=torch.int32) for n in (top, blocks.count if blocks else 0))
        for row, token, position in _tokens(layout):
            seen = torch.arange((position + 1) // keys.ratio)
            if blocks and blocks.listed is not None:
                seen = seen[torch.isin(seen // blocks.size, blocks.listed[token])]
            held = keys.data[self._places(keys, layout, row, seen)].float()
            scores = weights[token] @ (_turn(q[token], *rotary[token]) @ held.T).relu()
            picks[token, : min(top, len(seen))] = seen[_best(scores, top)]
            if blocks and blocks.listed is None and len(seen):
                best = torch.tensor([*(part.max() for part in torch.split(scores, blocks.size)[:-1]), torch.inf])
                listed[token, : min(blocks.count, len(best))] = _best(best, blocks.count)
        return picks, CandidateBlocks(blocks.size, blocks.count, listed) if blocks and blocks.listed is None else blocks

    def sparse_mla(
        self,
        q: Tensor,
        eps: float | None,
        rotary: Tensor,
        keys: Tensor,
        window: SlidingWindow,
        sinks: Tensor,
        layout: Layout,
        entries: CompressedKV | None = None,
        picks: Tensor | None = None,
    ) -> Tensor:
        result, size = torch.zeros(q.shape), q.shape[2]
        q = q if eps is None else normalize(q, RMSNorm(torch.ones(size), eps))
        for row, token, position in _tokens(layout):
            first, end = (row.position, row.position + row.length) if window.block else (position + 1, position + 1)
            seen = _recall(keys, window.cache, row, token - position, range(max(0, first - window.span), end))
            if entries:
                own = torch.arange((position + 1) // entries.ratio) if picks is None else picks[token]
                seen = torch.cat([seen, entries.data[self._places(entries, layout, row, own[own >= 0])].float()])
            cos, sin = rotary[token]
            scores = torch.cat([_turn(q[token], cos, sin) @ seen.T / size**0.5, sinks[:, None]], dim=1)
            result[token] = _turn(scores.softmax(1)[:, :-1] @ seen, cos, -sin)
        return result.flatten(1)

    def _places(self, entries: CompressedKV, layout: Layout, row: Row, numbers: Tensor) -> tuple[Tensor, Tensor]:
        last = (numbers + 1) * entries.ratio - 1
        return layout.sequences.page_table[row.slot, last // self.page_size], last % self.page_size // entries.ratio


def _tokens(layout: Layout) -> Iterator[tuple[Row, int, int]]:
    """Each live token's row, index in the step and position."""
    for row, span in live_rows(layout):
        for offset in range(row.length):
            yield row, span.start + offset, row.position + offset


def _recall(x: Tensor, ring: Tensor, row: Row, shift: int, positions: range) -> Tensor:
    return torch.stack([x[p + shift] if p >= row.position else ring[row.slot, p % ring.shape[1]] for p in positions])


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(descending=True, stable=True)[:count].sort().values


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    still = x.shape[-1] - 2 * cos.shape[-1]
    even, odd = x[..., still::2], x[..., still + 1 :: 2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)
    return torch.cat([x[..., :still], turned], dim=-1)
