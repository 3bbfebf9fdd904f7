"""The attention ops of the Triton back end."""

import torch
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import CAUSAL, AttentionMask, KVCache, QueryScaling
from longstride.kernels.triton.attention.arguments import AttentionArgs, attention_args
from longstride.kernels.triton.attention.decode import AttentionSplits, decode_attention, merge_attention_splits
from longstride.kernels.triton.attention.prefill import prefill_attention
from longstride.kernels.triton.attention.rope import rope, rope_and_cache, rope_cos_sin
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.weights import RMSNorm


class TritonAttentionOps(TritonBase):
    """Implements the KV cache, RoPE and paged attention."""

    page_size = 64

    def new_kv_cache(
        self, num_pages: int, num_kv_heads: int, head_dim: int, scales: tuple[float, float] | None = None
    ) -> KVCache:
        shape = (num_pages, num_kv_heads, self.page_size, head_dim)
        dtype = torch.float8_e4m3fn if scales else self.dtype
        keys = torch.empty(shape, dtype=dtype, device=self.device)
        values = torch.empty(shape, dtype=dtype, device=self.device)
        return KVCache(keys, values, num_kv_heads, scales)

    def rope_cos_sin(self, inv_freq: Tensor, scale: float, layout: Layout) -> Tensor:
        return rope_cos_sin(self.gpu, inv_freq, scale, layout)

    def rope(self, q: Tensor, norm: RMSNorm | None, cos_sin: Tensor, layout: Layout) -> Tensor:
        return rope(self.gpu, q, norm, cos_sin)

    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        qk_norms: tuple[RMSNorm, RMSNorm] | None,
        cos_sin: Tensor,
        kv_cache: KVCache,
        layout: Layout,
        v_norm: RMSNorm | None = None,
        query_scaling: QueryScaling | None = None,
    ) -> Tensor:
        return rope_and_cache(self.gpu, q, k, v, qk_norms, v_norm, query_scaling, cos_sin, kv_cache, layout)

    def paged_attention(
        self,
        q: Tensor,
        kv_cache: KVCache,
        scale: float,
        layout: Layout,
        gate: Tensor | None = None,
        mask: AttentionMask = CAUSAL,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = q.new_empty(q.shape)
        args = attention_args(self.gpu, q, kv_cache, scale, layout, gate, mask, sinks)
        self._attention(args, layout, out, lse=None)
        return out.flatten(1)

    def partial_attention(
        self,
        q: Tensor,
        kv_cache: KVCache,
        scale: float,
        layout: Layout,
        mask: AttentionMask = CAUSAL,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        out = q.new_empty(q.shape, dtype=torch.float32)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        args = attention_args(self.gpu, q, kv_cache, scale, layout, gate=None, mask=mask, sinks=sinks)
        self._attention(args, layout, out, lse)
        return out, lse

    def _attention(self, args: AttentionArgs, layout: Layout, out: Tensor, lse: Tensor | None) -> None:
        """Launches the kernels for both kinds of token. One whose work list is empty returns at once."""
        if not layout.is_decode_only:
            self._prefill_attention(args, layout, out, lse)
        self._decode_attention(args, layout, out, lse)

    def _decode_attention(self, args: AttentionArgs, layout: Layout, out: Tensor, lse: Tensor | None) -> None:
        splits = AttentionSplits.empty(args, layout)
        decode_attention(self.gpu, args, layout, splits)
        merge_attention_splits(self.gpu, args, layout, splits, out, lse)

    def _prefill_attention(self, args: AttentionArgs, layout: Layout, out: Tensor, lse: Tensor | None) -> None:
        prefill_attention(self.gpu, args, layout, self.gdn_chunk_size, out, lse)
