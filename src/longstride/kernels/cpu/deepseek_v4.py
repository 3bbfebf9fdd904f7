"""DeepSeek-V4's sparse attention on the CPU (csrc/kernels/deepseek_v4)."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import check_head_dim, check_rope_freqs, require
from longstride.kernels.cpu.recording import FLOAT_FORMATS, NO_INDICES, NULL, Recording
from longstride.kernels.layout import Layout
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, CompressedKV, Queries, SlidingWindow, SparseMlaOps
from longstride.kernels.weights import RMSNorm

_CACHE_FORMATS = FLOAT_FORMATS | {torch.float8_e4m3fn: _native.Format.FP8}
_NO_COMPRESSED_KV = _native.CompressedKV(
    data=NULL, num_pages=0, ratio=1, head_dim=0, format=_native.Format.FLOAT32, scale=1, interleave=1, num_replicas=1
)
_NO_CANDIDATES = _native.CandidateBlocks(indices=NO_INDICES, block_size=1, is_output=False)


class CpuSparseMlaOps(CpuBase, SparseMlaOps):
    def _new_pages(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arena.tensor(shape, dtype)

    def rms_norm_rope(self, x: Tensor, norm: RMSNorm, cos_sin: Tensor, num_tokens: Tensor) -> Tensor:
        max_tokens, head_dim = x.shape
        _check_mla_head_dim(head_dim)
        with self._record() as rec:
            out = rec.new_output(max_tokens, head_dim)
            rec.program.rms_norm_rope(
                x=rec.tensor(x, max_tokens, head_dim),
                norm=rec.norm(norm, head_dim),
                cos_sin=_convert_cos_sin(rec, cos_sin, max_tokens, head_dim),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                out=rec.output(out),
            )
        return out

    def write_window_cache(self, x: Tensor, window_cache: Tensor, layout: Layout) -> None:
        width = x.shape[-1]
        with self._record() as rec:
            rec.program.write_window_cache(
                x=rec.tensor(x, layout.max_tokens, width),
                window_cache=convert_window_cache(rec, window_cache, layout, width, lookback=0),
                layout=rec.layout(layout),
            )

    def compress_kv(
        self,
        x: Tensor,
        window_cache: Tensor,
        position_bias: Tensor,
        head_dim: int,
        layout: Layout,
    ) -> Tensor:
        ratio, num_values = position_bias.shape
        _check_mla_head_dim(head_dim)
        require(ratio > 0, "a positive compression ratio")
        require(num_values in (head_dim, 2 * head_dim), "a position bias as wide as one head or two")
        width = 2 * num_values  # the values, and then their scores
        num_pooled_tokens = num_values // head_dim * ratio

        with self._record() as rec:
            out = rec.new_output(layout.max_tokens, head_dim)
            rec.program.compress_kv(
                x=rec.tensor(x, layout.max_tokens, width),
                window_cache=convert_window_cache(rec, window_cache, layout, width, lookback=num_pooled_tokens - 1),
                position_bias=rec.tensor(position_bias, ratio, num_values),
                ratio=ratio,
                layout=rec.layout(layout),
                out=rec.output(out),
            )
        return out

    def store_compressed_kv(
        self,
        x: Tensor,
        norm: RMSNorm,
        inv_freq: Tensor,
        compressed_kv: CompressedKV,
        layout: Layout,
    ) -> None:
        head_dim = compressed_kv.head_dim
        num_freqs = len(inv_freq)
        _check_mla_head_dim(head_dim)
        check_rope_freqs(num_freqs, head_dim)

        with self._record() as rec:
            rec.program.store_compressed_kv(
                x=rec.tensor(x, layout.max_tokens, head_dim),
                norm=rec.norm(norm, head_dim),
                inv_freq=rec.address(inv_freq, torch.float32, num_freqs),
                num_freqs=num_freqs,
                compressed_kv=convert_compressed_kv(rec, compressed_kv, layout, head_dim),
                layout=rec.layout(layout),
            )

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
        max_tokens = layout.max_tokens
        q = queries.heads
        _, num_heads, head_dim = q.shape
        _check_mla_head_dim(head_dim)
        require(num_heads > 0 and top_k > 0, "at least one head, and a positive top_k")
        is_sharded = layout.sequences.dcp_size > compressed_k.num_replicas
        words_per_index = 2 if is_sharded else 1  # an index then has its score too

        with self._record() as rec:
            topk_indices = rec.new_output(max_tokens, words_per_index * top_k).view(torch.int32)

            native_candidates = _NO_CANDIDATES
            if candidates is not None:
                require(
                    candidates.block_size > 0 and candidates.num_blocks > 0, "at least one block, of at least one entry"
                )
                block_indices = candidates.indices
                width = candidates.num_blocks
                if block_indices is None:
                    width *= words_per_index
                    block_indices = rec.new_output(max_tokens, width).view(torch.int32)
                native_candidates = _native.CandidateBlocks(
                    indices=rec.index_matrix(block_indices, max_tokens, width),
                    block_size=candidates.block_size,
                    is_output=candidates.indices is None,
                )
                candidates = replace(candidates, indices=block_indices)

            rec.program.indexer_top_k(
                q=rec.tensor(q, max_tokens, num_heads, head_dim),
                head_weights=rec.tensor(head_weights, max_tokens, num_heads),
                cos_sin=_convert_cos_sin(rec, cos_sin, max_tokens, head_dim),
                compressed_k=convert_compressed_kv(rec, compressed_k, layout, head_dim),
                candidates=native_candidates,
                layout=rec.layout(layout),
                out=rec.index_matrix(topk_indices, *topk_indices.shape),
            )
        return topk_indices, candidates

    def merge_top_k(self, best: Tensor, rank: int, interleave: int, num_tokens: Tensor) -> Tensor:
        max_tokens, num_ranks, width = best.shape
        top_k = width // 2
        require(0 <= rank < num_ranks and interleave > 0, "a rank of the group, and a positive interleave")
        require(top_k > 0 and width % 2 == 0, "a score for each index")
        require(best.stride(1) == width, "the ranks' lists side by side")

        with self._record() as rec:
            out = rec.new_output(max_tokens, top_k).view(torch.int32)
            rec.program.merge_top_k(
                best=rec.index_matrix(best.flatten(1), max_tokens, num_ranks * width),
                rank=rank,
                interleave=interleave,
                num_tokens=rec.row_count(num_tokens, max_tokens),
                out=rec.index_matrix(out, max_tokens, top_k),
            )
        return out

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
        require(compressed_kv is None or layout.sequences.dcp_size == 1, "all of a compressed KV on one rank")
        with self._record() as rec:
            out = _record_attention(rec, queries, cos_sin, kv, window, sinks, layout, compressed_kv, topk_indices)
        return out.flatten(1)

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
        with self._record() as rec:
            lse = rec.new_output(layout.max_tokens, queries.heads.shape[1])
            out = _record_attention(rec, queries, cos_sin, kv, window, sinks, layout, compressed_kv, topk_indices, lse)
        return out, lse


def _record_attention(
    rec: Recording,
    queries: Queries,
    cos_sin: Tensor,
    kv: Tensor,
    window: SlidingWindow,
    sinks: Tensor,
    layout: Layout,
    compressed_kv: CompressedKV | None,
    topk_indices: Tensor | None,
    lse: Tensor | None = None,
) -> Tensor:
    """Records attention, and returns its output. With `lse`, which it writes, it is over this rank's keys alone."""
    max_tokens = layout.max_tokens
    _, num_heads, head_dim = queries.heads.shape
    _check_mla_head_dim(head_dim)
    require(num_heads > 0, "at least one head")
    require(topk_indices is None or compressed_kv is not None, "a compressed KV to go with top-k indices")

    native_compressed_kv = _NO_COMPRESSED_KV
    if compressed_kv is not None:
        native_compressed_kv = convert_compressed_kv(rec, compressed_kv, layout, head_dim)
    native_indices = NO_INDICES
    if topk_indices is not None:
        native_indices = rec.index_matrix(topk_indices, max_tokens, topk_indices.shape[-1])

    out = rec.new_output(max_tokens, num_heads, head_dim)
    rec.program.sparse_mla(
        q=rec.tensor(queries.heads, max_tokens, num_heads, head_dim),
        normalize_q=queries.norm_eps is not None,
        q_norm_eps=queries.norm_eps or 0.0,
        cos_sin=_convert_cos_sin(rec, cos_sin, max_tokens, head_dim),
        kv=rec.tensor(kv, max_tokens, head_dim),
        window=_convert_window(rec, window, layout, head_dim),
        sinks=rec.address(sinks, torch.float32, num_heads),
        compressed_kv=native_compressed_kv,
        topk_indices=native_indices,
        layout=rec.layout(layout),
        out=rec.output(out),
        lse=rec.optional_tensor(lse, max_tokens, num_heads),
    )
    return out


def _check_mla_head_dim(head_dim: int) -> None:
    check_head_dim(head_dim, _native.MAX_MLA_HEAD_DIM)


def _entries_per_page(cache: CompressedKV) -> int:
    return math.ceil(cache.num_replicas * _native.KV_PAGE_SIZE / cache.ratio)


def _convert_cos_sin(rec: Recording, cos_sin: Tensor, max_tokens: int, head_dim: int) -> _native.Tensor:
    num_freqs = cos_sin.shape[-1]
    check_rope_freqs(num_freqs, head_dim)
    return rec.tensor(cos_sin, max_tokens, 2, num_freqs)


def convert_window_cache(rec: Recording, cache: Tensor, layout: Layout, width: int, lookback: int) -> _native.Tensor:
    """Converts a window cache from which the op reads up to `lookback` tokens before a row."""
    num_slots = max(len(cache), layout.sequences.num_slots)
    capacity = max(cache.shape[1], lookback, 1)
    return rec.tensor(cache, num_slots, capacity, width)


def _convert_window(rec: Recording, window: SlidingWindow, layout: Layout, head_dim: int) -> _native.SlidingWindow:
    require(window.size > 0, "a sliding window that holds a token")
    lookback = window.size if window.bidirectional else window.size - 1  # a causal window counts the token itself
    return _native.SlidingWindow(
        cache=convert_window_cache(rec, window.cache, layout, head_dim, lookback),
        size=window.size,
        bidirectional=window.bidirectional,
    )


def convert_compressed_kv(rec: Recording, cache: CompressedKV, layout: Layout, head_dim: int) -> _native.CompressedKV:
    num_pages = len(cache.data)
    dtype = cache.data.dtype
    require(num_pages > 0 and cache.ratio > 0 and dtype in _CACHE_FORMATS, "a compressed KV from new_compressed_kv")
    fills_whole_pages = cache.interleave > 1 and _native.KV_PAGE_SIZE % (cache.ratio * cache.interleave) == 0
    require(cache.interleave == 1 or fills_whole_pages, "an interleave that divides the entries of a page")
    require(cache.num_replicas in (1, layout.sequences.dcp_size), "a compressed KV that is sharded, or on every rank")

    return _native.CompressedKV(
        data=rec.address(cache.data, dtype, num_pages, _entries_per_page(cache), head_dim),
        num_pages=num_pages,
        ratio=cache.ratio,
        head_dim=head_dim,
        format=_CACHE_FORMATS[dtype],
        scale=cache.scale or 1,
        interleave=cache.interleave,
        num_replicas=cache.num_replicas,
    )
