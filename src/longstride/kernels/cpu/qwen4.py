"""Qwen4's gated residual streams, PLE convolution and sparse attention on the CPU (csrc/kernels/qwen4)."""

import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.attention import convert_kv_cache
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import check_head_dim, check_head_groups, check_rope_freqs, require
from longstride.kernels.cpu.deepseek_v4 import convert_compressed_kv, convert_window_cache
from longstride.kernels.cpu.hyper_connections import convert_streams
from longstride.kernels.cpu.recording import Recording
from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import KVCache
from longstride.kernels.ops.deepseek_v4 import CompressedKV
from longstride.kernels.ops.qwen4 import Qwen4Ops, RecentTokens
from longstride.kernels.weights import RMSNorm


class CpuQwen4Ops(CpuBase, Qwen4Ops):
    def mix_streams(self, x: Tensor, gate_logits: Tensor, num_tokens: Tensor) -> Tensor:
        max_tokens, _, width = x.shape
        with self._record() as rec:
            out = rec.new_output(max_tokens, width)
            rec.program.mix_streams(
                x=convert_streams(rec, x),
                gate_logits=rec.tensor(gate_logits, *x.shape),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                out=rec.output(out),
            )
        return out

    def inject_and_norm(
        self, streams: Tensor, layer_output: Tensor, gate_logits: Tensor, norm: RMSNorm, num_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        max_tokens, num_streams, width = streams.shape
        with self._record() as rec:
            new_streams = rec.new_output(*streams.shape)
            out = rec.new_output(*streams.shape)
            rec.program.inject_and_norm(
                streams=convert_streams(rec, streams),
                layer_output=rec.tensor(layer_output, max_tokens, width),
                gate_logits=rec.tensor(gate_logits, max_tokens, num_streams),
                norm=rec.norm(norm, num_streams * width),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                new_streams=rec.output(new_streams),
                out=rec.output(out),
            )
        return new_streams, out.flatten(1)

    def add_dilated_conv1d(
        self, streams: Tensor, values: Tensor, x: RecentTokens, weight: Tensor, dilation: int, layout: Layout
    ) -> Tensor:
        _, num_streams, width = streams.shape
        num_channels = num_streams * width
        kernel_size = len(weight)
        require(dilation > 0, "a positive dilation")
        require(len(streams) == layout.max_tokens, "streams for each token of the layout")
        reach = (kernel_size - 1) * dilation

        with self._record() as rec:
            out = rec.new_output(*streams.shape)
            rec.program.add_dilated_conv1d(
                streams=convert_streams(rec, streams),
                values=rec.tensor(values, *streams.shape),
                x=rec.tensor(x.step, layout.max_tokens, num_channels),
                weight=rec.address(weight, torch.float32, kernel_size, num_channels),
                kernel_size=kernel_size,
                dilation=dilation,
                window_cache=convert_window_cache(rec, x.window_cache, layout, num_channels, lookback=reach),
                layout=rec.layout(layout),
                out=rec.output(out),
            )
        return out

    def store_index_keys(
        self, k: RecentTokens, cos_sin: RecentTokens, norm: RMSNorm, compressed_k: CompressedKV, layout: Layout
    ) -> None:
        head_dim = compressed_k.head_dim
        num_freqs = cos_sin.step.shape[1] // 2
        lookback = compressed_k.ratio - 1
        check_head_dim(head_dim, _native.MAX_MLA_HEAD_DIM)
        check_rope_freqs(num_freqs, head_dim)
        require(compressed_k.data.dtype == self.dtype, "index keys of the model's type")
        require(layout.sequences.dcp_size == compressed_k.num_replicas, "all index keys on every rank")

        with self._record() as rec:
            rec.program.store_index_keys(
                k=rec.tensor(k.step, layout.max_tokens, head_dim),
                k_window=convert_window_cache(rec, k.window_cache, layout, head_dim, lookback),
                cos_sin=rec.tensor(cos_sin.step, layout.max_tokens, 2 * num_freqs),
                cos_sin_window=convert_window_cache(rec, cos_sin.window_cache, layout, 2 * num_freqs, lookback),
                norm=rec.norm(norm, head_dim),
                compressed_k=convert_compressed_kv(rec, compressed_k, layout, head_dim),
                layout=rec.layout(layout),
            )

    def block_sparse_attention(
        self, q: Tensor, kv_cache: KVCache, scale: float, blocks: Tensor, block_size: int, layout: Layout, gate: Tensor
    ) -> Tensor:
        require(layout.sequences.dcp_size == 1, "partial_block_sparse_attention on a KV cache that ranks split")
        with self._record() as rec:
            out = _record_attention(rec, q, kv_cache, scale, blocks, block_size, layout, gate=gate)
        return out.flatten(1)

    def partial_block_sparse_attention(
        self, q: Tensor, kv_cache: KVCache, scale: float, blocks: Tensor, block_size: int, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        with self._record() as rec:
            lse = rec.new_output(layout.max_tokens, q.shape[1])
            out = _record_attention(rec, q, kv_cache, scale, blocks, block_size, layout, lse=lse)
        return out, lse


def _record_attention(
    rec: Recording,
    q: Tensor,
    kv_cache: KVCache,
    scale: float,
    blocks: Tensor,
    block_size: int,
    layout: Layout,
    gate: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Records attention over this rank's keys, and returns its output. It writes `lse`, if that is given."""
    max_tokens = layout.max_tokens
    _, num_heads, head_dim = q.shape
    check_head_groups(num_heads, kv_cache.num_kv_heads)
    check_head_dim(head_dim)
    require(block_size > 0, "blocks of at least one token")
    require(kv_cache.page_table is None, "a KV cache without a sliding window")

    out = rec.new_output(max_tokens, num_heads, head_dim)
    rec.program.block_sparse_attention(
        q=rec.tensor(q, max_tokens, num_heads, head_dim),
        gate=rec.optional_tensor(gate, max_tokens, num_heads, head_dim),
        kv_cache=convert_kv_cache(rec, kv_cache, head_dim, layout),
        scale=scale,
        blocks=rec.index_matrix(blocks, max_tokens, blocks.shape[1]),
        block_size=block_size,
        layout=rec.layout(layout),
        out=rec.output(out),
        lse=rec.optional_tensor(lse, max_tokens, num_heads),
    )
    return out
