"""Latent attention on a GPU: the way from each operation to its kernels."""

import torch
import triton
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, CompressedKV, SlidingWindow, SparseMlaOps
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.deepseek_v4.compressed_kv import store_compressed_kv
from longstride.kernels.triton.deepseek_v4.indexer import indexer_top_k
from longstride.kernels.triton.deepseek_v4.rope import turn
from longstride.kernels.triton.deepseek_v4.sparse_mla import sparse_mla
from longstride.kernels.triton.deepseek_v4.window_cache import compress_kv, remember
from longstride.kernels.weights import RMSNorm


class TritonSparseMlaOps(TritonBase, SparseMlaOps):
    def new_compressed_kv(self, pages: int, ratio: int, size: int) -> CompressedKV:
        shape = (pages, triton.cdiv(self.page_size, ratio), size)
        return CompressedKV(torch.empty(shape, dtype=self.dtype, device=self.device), ratio, size)

    def rms_norm_rope(self, x: Tensor, norm: RMSNorm, rotary: Tensor, live: Tensor) -> Tensor:
        return turn(self.gpu, x[:, None], norm.weight, norm.eps, rotary, live, self.dtype)[:, 0]

    def write_window_cache(self, x: Tensor, ring: Tensor, layout: Layout) -> None:
        remember(self.gpu, x, ring, layout)

    def compress_kv(self, x: Tensor, ring: Tensor, bias: Tensor, size: int, layout: Layout) -> Tensor:
        return compress_kv(self.gpu, x, ring, bias, size, layout)

    def store_compressed_kv(
        self, x: Tensor, norm: RMSNorm, frequencies: Tensor, entries: CompressedKV, layout: Layout
    ) -> None:
        store_compressed_kv(self.gpu, x, norm, frequencies, entries, layout)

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
        turned = turn(self.gpu, q, None, None, rotary, layout.num_tokens, self.dtype)
        return indexer_top_k(self.gpu, turned, weights, keys, top, layout, blocks)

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
        turned = turn(self.gpu, q, None, eps, rotary, layout.num_tokens, self.dtype)
        return sparse_mla(self.gpu, turned, rotary, keys, window, sinks, layout, entries, picks).flatten(1)
