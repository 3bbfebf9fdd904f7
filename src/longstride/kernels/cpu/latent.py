"""Latent attention on the CPU."""

from dataclasses import replace

import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.recording import ELEMENTS, NO_INDICES, Recording, require
from longstride.kernels.layout import Layout
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, CompressedKV, SlidingWindow, SparseMlaOps
from longstride.kernels.weights import RMSNorm

_NO_ENTRIES = _native.Entries(0, 0, 1, 0, _native.Format.FLOAT32)


def _require_size(size: int, frequencies: int = 0) -> None:
    fits = 0 < size <= _native.MAX_LATENT and size % 16 == 0
    require(fits, f"latent sizes that are multiples of 16, up to {_native.MAX_LATENT}")
    require(2 * frequencies <= size, "at most one frequency for two dimensions of a head")


def _rotary(r: Recording, rotary: Tensor, tokens: int, size: int) -> _native.Tensor:
    _require_size(size, rotary.shape[-1])
    return r.tensor(rotary, tokens, 2, rotary.shape[-1])


def _ring(r: Recording, ring: Tensor, reach: int, width: int, layout: Layout) -> _native.Tensor:
    return r.tensor(ring, max(len(ring), layout.sequences.slots), max(ring.shape[1], reach, 1), width)


def _entries(r: Recording, entries: CompressedKV, size: int, layout: Layout) -> _native.Entries:
    pages, dtype, ratio = len(entries.data), entries.data.dtype, entries.ratio
    require(pages > 0 and ratio > 0 and dtype in ELEMENTS, "entries from new_compressed_kv")
    require(layout.sequences.dcp_size == 1, "all of a request's entries on one rank")
    data = r.dense(entries.data, dtype, pages, -(-_native.PAGE // ratio), size)
    return _native.Entries(data, pages, ratio, size, ELEMENTS[dtype])


class CpuLatent(CpuBase, SparseMlaOps):
    def new_compressed_kv(self, pages: int, ratio: int, size: int) -> CompressedKV:
        _require_size(size)
        require(ratio > 0, "at least one token for an entry")
        return CompressedKV(self._arena.tensor([pages, -(-self.page_size // ratio), size], self.dtype), ratio, size)

    def rms_norm_rope(self, x: Tensor, norm: RMSNorm, rotary: Tensor, live: Tensor) -> Tensor:
        tokens, size = x.shape
        with self._record() as r:
            out, angles = r.result(tokens, size), _rotary(r, rotary, tokens, size)
            source, target = r.tensor(x, tokens, size), r.tensor(out, tokens, size)
            r.program.turn(source, r.norm(norm, size), angles, r.live(live, tokens), target)
        return out

    def write_window_cache(self, x: Tensor, ring: Tensor, layout: Layout) -> None:
        width = x.shape[-1]
        with self._record() as r:
            source = r.tensor(x, layout.max_tokens, width)
            r.program.remember(source, _ring(r, ring, 1, width, layout), r.layout(layout))

    def compress_kv(self, x: Tensor, ring: Tensor, bias: Tensor, size: int, layout: Layout) -> Tensor:
        ratio, values = bias.shape
        _require_size(size)
        require(ratio > 0 and values in (size, 2 * size), "a bias for each place in a group, of one or two halves")
        with self._record() as r:
            out = r.result(layout.max_tokens, size)
            r.program.compress_kv(
                r.tensor(x, layout.max_tokens, 2 * values),
                _ring(r, ring, values // size * ratio - 1, 2 * values, layout),
                r.tensor(bias, ratio, values),
                ratio,
                r.layout(layout),
                r.tensor(out, *out.shape),
            )
        return out

    def store_compressed_kv(
        self, x: Tensor, norm: RMSNorm, frequencies: Tensor, entries: CompressedKV, layout: Layout
    ) -> None:
        size, count = entries.size, len(frequencies)
        _require_size(size, count)
        with self._record() as r:
            r.program.store_compressed_kv(
                r.tensor(x, layout.max_tokens, size),
                r.norm(norm, size),
                r.dense(frequencies, torch.float32, count),
                count,
                _entries(r, entries, size, layout),
                r.layout(layout),
            )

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
        tokens, (_, heads, size) = layout.max_tokens, q.shape
        require(heads > 0 and top > 0, "at least one head and one pick")
        with self._record() as r:
            out, shortlist = r.result(tokens, top).view(torch.int32), _native.Blocks(NO_INDICES, 1, False)
            if blocks:
                require(blocks.size > 0 and blocks.count > 0, "at least one block, of at least one entry")
                listed = r.result(tokens, blocks.count).view(torch.int32) if blocks.listed is None else blocks.listed
                shortlist = _native.Blocks(r.indices(listed, tokens, blocks.count), blocks.size, blocks.listed is None)
                blocks = replace(blocks, listed=listed)
            r.program.indexer_top_k(
                r.tensor(q, tokens, heads, size),
                r.tensor(weights, tokens, heads),
                _rotary(r, rotary, tokens, size),
                _entries(r, keys, size, layout),
                shortlist,
                r.layout(layout),
                r.indices(out, tokens, top),
            )
        return out, blocks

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
        tokens, (_, heads, size) = layout.max_tokens, q.shape
        require(heads > 0 and window.span > 0, "at least one head, and a window that holds a token")
        require(picks is None or entries is not None, "entries to go with picks")
        with self._record() as r:
            out = r.result(tokens, heads, size)
            ring = _ring(r, window.cache, window.span - (not window.block), size, layout)
            r.program.sparse_mla(
                r.tensor(q, tokens, heads, size),
                eps is not None,
                eps or 0.0,
                _rotary(r, rotary, tokens, size),
                r.tensor(keys, tokens, size),
                _native.Window(ring, window.span, window.block),
                r.dense(sinks, torch.float32, heads),
                _entries(r, entries, size, layout) if entries else _NO_ENTRIES,
                NO_INDICES if picks is None else r.indices(picks, tokens, picks.shape[-1]),
                r.layout(layout),
                r.tensor(out, *out.shape),
            )
        return out.flatten(1)
