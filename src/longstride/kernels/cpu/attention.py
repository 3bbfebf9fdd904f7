"""RoPE, the KV cache and paged attention on the CPU (csrc/kernels/attention)."""

import math

import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import check_head_dim, check_head_groups, check_rope_freqs, require
from longstride.kernels.cpu.recording import FLOAT_FORMATS, Recording
from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import CAUSAL, AttentionMask, KVCache, QueryScaling
from longstride.kernels.weights import RMSNorm


class CpuAttentionOps(CpuBase):
    def new_kv_cache(
        self,
        num_pages: int,
        num_kv_heads: int,
        head_dim: int,
        scales: tuple[float, float] | None = None,
    ) -> KVCache:
        require(num_kv_heads > 0, "at least one KV head")
        check_head_dim(head_dim, _native.MAX_ATTENTION_HEAD_DIM)
        dtype = self.dtype
        if scales is not None:
            require(all(0 < scale < math.inf for scale in scales), "positive scales for a KV cache")
            dtype = torch.uint8

        keys = self._arena.tensor([num_pages, num_kv_heads, _keys_per_head(head_dim)], dtype)
        values = self._arena.tensor([num_pages, num_kv_heads, _values_per_head(self._native_isa, head_dim)], dtype)
        return KVCache(keys, values, num_kv_heads, scales)

    def rope_cos_sin(self, inv_freq: Tensor, scale: float, layout: Layout) -> Tensor:
        num_freqs = len(inv_freq)
        with self._record() as rec:
            out = rec.new_output(layout.max_tokens, 2, num_freqs)
            rec.program.rope_cos_sin(
                inv_freq=rec.address(inv_freq, torch.float32, num_freqs),
                scale=scale,
                layout=rec.layout(layout),
                out=rec.output(out),
            )
        return out

    def rope(self, q: Tensor, norm: RMSNorm | None, cos_sin: Tensor, layout: Layout) -> Tensor:
        max_tokens = layout.max_tokens
        _, num_heads, head_dim = q.shape
        num_freqs = cos_sin.shape[-1]
        check_head_dim(head_dim, _native.MAX_ATTENTION_HEAD_DIM)
        check_rope_freqs(num_freqs, head_dim)

        with self._record() as rec:
            out = rec.new_output(max_tokens, num_heads, head_dim)
            rec.program.rope(
                q=rec.tensor(q, max_tokens, num_heads, head_dim),
                norm=rec.norm(norm, head_dim),
                cos_sin=rec.tensor(cos_sin, max_tokens, 2, num_freqs),
                layout=rec.layout(layout),
                out=rec.output(out),
            )
        return out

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
        max_tokens = layout.max_tokens
        _, num_heads, head_dim = q.shape
        num_kv_heads = kv_cache.num_kv_heads
        num_freqs = cos_sin.shape[-1]
        q_norm, k_norm = qk_norms or (None, None)
        query_scaling = query_scaling or QueryScaling(beta=0, period=1)
        require(query_scaling.period > 0, "a positive period for the queries' scaling")
        check_head_groups(num_heads, num_kv_heads)
        check_head_dim(head_dim, _native.MAX_ATTENTION_HEAD_DIM)
        check_rope_freqs(num_freqs, head_dim)

        with self._record() as rec:
            out = rec.new_output(max_tokens, num_heads, head_dim)
            rec.program.rope_and_cache(
                q=rec.tensor(q, max_tokens, num_heads, head_dim),
                k=rec.tensor(k, max_tokens, num_kv_heads, head_dim),
                v=rec.tensor(v, max_tokens, num_kv_heads, head_dim),
                q_norm=rec.norm(q_norm, head_dim),
                k_norm=rec.norm(k_norm, head_dim),
                v_norm=rec.norm(v_norm, head_dim),
                query_scaling=_native.QueryScaling(beta=query_scaling.beta, period=query_scaling.period),
                cos_sin=rec.tensor(cos_sin, max_tokens, 2, num_freqs),
                kv_cache=convert_kv_cache(rec, kv_cache, head_dim, layout),
                layout=rec.layout(layout),
                out=rec.output(out),
            )
        return out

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
        require(layout.sequences.dcp_size == 1, "partial_attention on a KV cache that ranks split")
        with self._record() as rec:
            out = _record_attention(rec, q, kv_cache, scale, layout, mask, sinks, gate=gate)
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
        num_heads = q.shape[1]
        with self._record() as rec:
            lse = rec.new_output(layout.max_tokens, num_heads, 1)
            out = _record_attention(rec, q, kv_cache, scale, layout, mask, sinks, lse=lse)
        return out, lse[..., 0]

    def merge_attention_states(
        self,
        partials: Tensor,
        lse: Tensor,
        num_tokens: Tensor,
        gate: Tensor | None = None,
    ) -> Tensor:
        max_tokens, num_ranks, num_heads, head_dim = partials.shape
        require(num_heads > 0, "at least one head")
        check_head_dim(head_dim, _native.MAX_ATTENTION_HEAD_DIM)
        require(num_heads == 1 or partials.stride(2) == head_dim, "each rank's heads side by side")

        with self._record() as rec:
            out = rec.new_output(max_tokens, num_heads, head_dim)
            rec.program.merge_attention_states(
                partials=rec.tensor(partials.flatten(2), max_tokens, num_ranks, num_heads * head_dim),
                lse=rec.tensor(lse, max_tokens, num_ranks, num_heads),
                gate=rec.optional_tensor(gate, max_tokens, num_heads, head_dim),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                out=rec.output(out),
            )
        return out.flatten(1)


def _record_attention(
    rec: Recording,
    q: Tensor,
    kv_cache: KVCache,
    scale: float,
    layout: Layout,
    mask: AttentionMask,
    sinks: Tensor | None,
    *,
    gate: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Records attention over this rank's keys, and returns its output. It also writes `lse`, if that is given."""
    max_tokens = layout.max_tokens
    _, num_heads, head_dim = q.shape
    check_head_groups(num_heads, kv_cache.num_kv_heads)
    check_head_dim(head_dim, _native.MAX_ATTENTION_HEAD_DIM)

    out = rec.new_output(max_tokens, num_heads, head_dim)
    rec.program.paged_attention(
        q=rec.tensor(q, max_tokens, num_heads, head_dim),
        gate=rec.optional_tensor(gate, max_tokens, num_heads, head_dim),
        sinks=rec.optional_address(sinks, torch.float32, num_heads),
        kv_cache=convert_kv_cache(rec, kv_cache, head_dim, layout),
        scale=scale,
        mask=_native.AttentionMask(causal=mask.causal, sliding_window=mask.sliding_window),
        layout=rec.layout(layout),
        out=rec.output(out),
        lse=rec.optional_tensor(lse, max_tokens, num_heads, 1),
    )
    return out


def _keys_per_head(head_dim: int) -> int:
    """Counts the elements of one head's keys in a page. csrc/kernels/attention/kv_cache.h has their order."""
    return _native.KV_PAGE_SIZE * head_dim


def _values_per_head(isa: _native.Isa, head_dim: int) -> int:
    """Counts the elements of one head's values in a page. They are padded to whole panels."""
    num_panels = math.ceil(head_dim / isa.panel_width)
    return _native.KV_PAGE_SIZE * num_panels * isa.panel_width


def convert_kv_cache(rec: Recording, kv_cache: KVCache, head_dim: int, layout: Layout) -> _native.KVCache:
    num_pages = len(kv_cache.keys)
    num_kv_heads = kv_cache.num_kv_heads
    dtype = kv_cache.keys.dtype
    if kv_cache.scales:
        require(dtype == torch.uint8, "a KV cache from new_kv_cache")
        format = _native.Format.FP8
    else:
        require(dtype in FLOAT_FORMATS, "a KV cache from new_kv_cache")
        format = FLOAT_FORMATS[dtype]

    k_scale, v_scale = kv_cache.scales or (1.0, 1.0)
    return _native.KVCache(
        keys=rec.address(kv_cache.keys, dtype, num_pages, num_kv_heads, _keys_per_head(head_dim)),
        values=rec.address(kv_cache.values, dtype, num_pages, num_kv_heads, _values_per_head(rec.isa, head_dim)),
        page_table=rec.optional_address(kv_cache.page_table, torch.int32, *layout.sequences.page_table.shape),
        num_pages=num_pages,
        num_kv_heads=num_kv_heads,
        format=format,
        k_scale=k_scale,
        v_scale=v_scale,
    )
