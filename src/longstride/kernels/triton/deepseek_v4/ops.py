"""The DeepSeek-V4 ops of the Triton back end."""

from functools import partial

import torch
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, CompressedKV, Queries, SlidingWindow, SparseMlaOps
from longstride.kernels.ops.hyper_connections import HyperConnection, HyperConnectionOps, NgramHash, SublayerInput
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.deepseek_v4.compressed_kv import store_compressed_kv
from longstride.kernels.triton.deepseek_v4.compressor import compress_kv
from longstride.kernels.triton.deepseek_v4.engram import engram_gate, hash_ngrams
from longstride.kernels.triton.deepseek_v4.indexer import indexer_top_k
from longstride.kernels.triton.deepseek_v4.merge_top_k import merge_top_k
from longstride.kernels.triton.deepseek_v4.mhc import mhc_post, mhc_reduce
from longstride.kernels.triton.deepseek_v4.mhc_gates import PostUpdate, mhc_comb, mhc_gemm
from longstride.kernels.triton.deepseek_v4.rope import rms_norm_rope
from longstride.kernels.triton.deepseek_v4.sparse_mla import sparse_mla
from longstride.kernels.triton.deepseek_v4.window_cache import write_window_cache
from longstride.kernels.weights import RMSNorm


class TritonSparseMlaOps(TritonBase, SparseMlaOps):
    """Implements sparse MLA, with its caches, its compressor and its indexer."""

    def rms_norm_rope(self, x: Tensor, norm: RMSNorm, cos_sin: Tensor, num_tokens: Tensor) -> Tensor:
        single_head = x[:, None]
        out = rms_norm_rope(
            self.gpu, single_head, cos_sin, num_tokens, self.dtype, norm_eps=norm.eps, norm_weight=norm.weight
        )
        return out[:, 0]

    def prepare_queries(self, q: Tensor, norm_eps: float | None, cos_sin: Tensor, num_tokens: Tensor) -> Queries:
        rotated = rms_norm_rope(self.gpu, q, cos_sin, num_tokens, self.dtype, norm_eps=norm_eps)
        return Queries(rotated, norm_eps=None)

    def write_window_cache(self, x: Tensor, window_cache: Tensor, layout: Layout) -> None:
        write_window_cache(self.gpu, x, window_cache, layout)

    def compress_kv(
        self, x: Tensor, window_cache: Tensor, position_bias: Tensor, head_dim: int, layout: Layout
    ) -> Tensor:
        return compress_kv(self.gpu, x, window_cache, position_bias, head_dim, layout)

    def store_compressed_kv(
        self, x: Tensor, norm: RMSNorm, inv_freq: Tensor, compressed_kv: CompressedKV, layout: Layout
    ) -> None:
        store_compressed_kv(self.gpu, x, norm, inv_freq, compressed_kv, layout)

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
        return indexer_top_k(self.gpu, queries.heads, head_weights, compressed_k, top_k, layout, candidates)

    def merge_top_k(self, best: Tensor, rank: int, interleave: int, num_tokens: Tensor) -> Tensor:
        return merge_top_k(self.gpu, best, rank, interleave, num_tokens)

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
        q = queries.heads
        sparse_mla(self.gpu, q, cos_sin, kv, window, sinks, layout, compressed_kv, topk_indices)
        return q.flatten(1)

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
        q = queries.heads.contiguous()
        out = q.new_empty(q.shape, dtype=torch.float32)
        lse = out.new_empty(q.shape[:2])
        sparse_mla(self.gpu, q, cos_sin, kv, window, sinks, layout, compressed_kv, topk_indices, out, lse)
        return out, lse


class TritonHyperConnectionOps(TritonBase, HyperConnectionOps):
    """Implements mHC and Engram."""

    def mhc_reduce(self, streams: Tensor, pre_gates: Tensor, num_tokens: Tensor) -> Tensor:
        return mhc_reduce(self.gpu, streams, num_tokens, pre_gates)

    def mhc_pre(
        self, streams: Tensor, connection: HyperConnection, num_tokens: Tensor, pre_gates: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        gates = mhc_gemm(self.gpu, streams, connection, num_tokens, self.dtype)
        layer_input = mhc_reduce(self.gpu, streams, num_tokens, pre_gates, gates)
        return layer_input, mhc_comb(self.gpu, gates, streams.shape[1], num_tokens)

    def mhc_post(self, streams: Tensor, layer_output: Tensor, gates: Tensor, num_tokens: Tensor) -> Tensor:
        return mhc_post(self.gpu, streams, layer_output, gates, num_tokens)

    def mhc_post_pre(
        self,
        streams: Tensor,
        layer_output: Tensor,
        gates: Tensor,
        connection: HyperConnection,
        norm: RMSNorm,
        num_tokens: Tensor,
        pre_gates: Tensor | None = None,
    ) -> SublayerInput:
        update = PostUpdate(layer_output, gates, new_streams=streams.new_empty(streams.shape))
        new_gates = mhc_gemm(self.gpu, streams, connection, num_tokens, self.dtype, update)
        max_tokens, num_streams, _ = streams.shape
        all_gates = self.fork(max_tokens, partial(mhc_comb, self.gpu, new_gates, num_streams, num_tokens))
        hidden_states = mhc_reduce(self.gpu, update.new_streams, num_tokens, pre_gates, new_gates, norm, self.dtype)
        return SublayerInput(update.new_streams, all_gates, hidden_states, norm=None)

    def hash_ngrams(self, ngram_hash: NgramHash, layout: Layout) -> Tensor:
        return hash_ngrams(self.gpu, ngram_hash, layout)

    def engram_gate(
        self, streams: Tensor, kv: Tensor, weight: Tensor, eps: float, num_tokens: Tensor, *, add_streams: bool = True
    ) -> Tensor:
        return engram_gate(self.gpu, streams, kv, weight, eps, num_tokens, add_streams=add_streams)
