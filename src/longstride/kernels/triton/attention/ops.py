"""The attention ops of the Triton back end."""

import torch
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import CAUSAL, AttentionMask, KVCache
from longstride.kernels.triton.attention.paged import attend
from longstride.kernels.triton.attention.rope import rope_and_cache, rotary
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.weights import RMSNorm


class TritonAttentionOps(TritonBase):
    page_size = 64

    def new_kv_cache(
        self, pages: int, heads: int, head_size: int, scales: tuple[float, float] | None = None
    ) -> KVCache:
        shape = (pages, heads, self.page_size, head_size)
        dtype = torch.float8_e4m3fn if scales else self.dtype
        keys, values = (torch.empty(shape, dtype=dtype, device=self.device) for _ in range(2))
        return KVCache(keys, values, heads, scales)

    def rope_cos_sin(self, frequencies: Tensor, scale: float, layout: Layout) -> Tensor:
        return rotary(self.gpu, frequencies, scale, layout)

    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: tuple[RMSNorm, RMSNorm] | None,
        rotary: Tensor,
        cache: KVCache,
        layout: Layout,
    ) -> Tensor:
        return rope_and_cache(self.gpu, q, k, v, norms, rotary, cache, layout)

    def paged_attention(
        self,
        q: Tensor,
        cache: KVCache,
        scale: float,
        layout: Layout,
        gate: Tensor | None = None,
        mask: AttentionMask = CAUSAL,
    ) -> Tensor:
        return attend(self.gpu, q, cache, scale, layout, gate, mask, self.gdn_chunk_size, q.new_empty(q.shape)).flatten(
            1
        )

    def partial_attention(
        self, q: Tensor, cache: KVCache, scale: float, layout: Layout, mask: AttentionMask = CAUSAL
    ) -> tuple[Tensor, Tensor]:
        out, lse = (q.new_empty(shape, dtype=torch.float32) for shape in (q.shape, q.shape[:2]))
        return attend(self.gpu, q, cache, scale, layout, None, mask, self.gdn_chunk_size, out, lse), lse
