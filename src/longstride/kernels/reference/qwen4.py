"""Qwen4's gated residual streams, PLE convolution and sparse attention, one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import KVCache
from longstride.kernels.ops.deepseek_v4 import CompressedKV
from longstride.kernels.ops.qwen4 import Qwen4Ops, RecentTokens
from longstride.kernels.reference.attention import apply_output_gate, apply_rope, compute_slot_mapping, read_pages
from longstride.kernels.reference.common import rms_norm
from longstride.kernels.reference.deepseek_v4 import iterate_tokens, locate_entries, read_window
from longstride.kernels.weights import RMSNorm


class ReferenceQwen4Ops(Qwen4Ops):
    def mix_streams(self, x: Tensor, gate_logits: Tensor, num_tokens: Tensor) -> Tensor:
        return (gate_logits.sigmoid() * x).sum(1)

    def inject_and_norm(
        self, streams: Tensor, layer_output: Tensor, gate_logits: Tensor, norm: RMSNorm, num_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        streams = streams + 2 * gate_logits.sigmoid()[..., None] * layer_output[:, None]
        return streams, self.group_rms_norm(streams, norm, num_tokens)

    def add_dilated_conv1d(
        self, streams: Tensor, values: Tensor, x: RecentTokens, weight: Tensor, dilation: int, layout: Layout
    ) -> Tensor:
        reach = (len(weight) - 1) * dilation
        sums = torch.zeros(x.step.shape)
        for token in iterate_tokens(layout):
            first = max(token.position - reach, token.position % dilation)
            inputs = read_window(x.step, x.window_cache, token, range(first, token.position + 1, dilation))
            sums[token.step_index] = (inputs * weight[-len(inputs) :]).sum(0)
        return streams + values + F.silu(sums).view(streams.shape)

    def store_index_keys(
        self, k: RecentTokens, cos_sin: RecentTokens, norm: RMSNorm, compressed_k: CompressedKV, layout: Layout
    ) -> None:
        ratio = compressed_k.ratio
        for token in iterate_tokens(layout):
            end = token.position + 1
            if end % ratio:
                continue

            group = range(end - ratio, end)
            key = rms_norm(read_window(k.step, k.window_cache, token, group).mean(0), norm)
            first_cos_sin = read_window(cos_sin.step, cos_sin.window_cache, token, group[:1])
            key = apply_rope(key.view(1, 1, -1), first_cos_sin.view(1, 2, -1))
            pages, offsets = locate_entries(compressed_k, layout, token, torch.tensor([token.position // ratio]))
            compressed_k.data[pages, offsets] = key[0].to(compressed_k.data.dtype)

    def block_sparse_attention(
        self, q: Tensor, kv_cache: KVCache, scale: float, blocks: Tensor, block_size: int, layout: Layout, gate: Tensor
    ) -> Tensor:
        output, _ = self.partial_block_sparse_attention(q, kv_cache, scale, blocks, block_size, layout)
        return apply_output_gate(output, gate)

    def partial_block_sparse_attention(
        self, q: Tensor, kv_cache: KVCache, scale: float, blocks: Tensor, block_size: int, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        num_heads = q.shape[1]
        k_scale, v_scale = kv_cache.scales or (1, 1)
        output = torch.zeros(q.shape)
        lse = torch.zeros(q.shape[:2])
        for token in iterate_tokens(layout):
            index = token.step_index
            positions = torch.arange(token.position + 1)
            block_ids = positions // block_size
            is_seen = torch.isin(block_ids, blocks[index]) | (block_ids == len(positions) // block_size)

            slot_mapping = compute_slot_mapping(layout.sequences, token.row.slot, positions[is_seen])
            slot_mapping = slot_mapping[slot_mapping >= 0]
            k = read_pages(kv_cache.keys, slot_mapping, num_heads) * k_scale
            v = read_pages(kv_cache.values, slot_mapping, num_heads) * v_scale
            scores = torch.einsum("hd,khd->hk", q[index], k) * scale
            output[index] = torch.einsum("hk,khd->hd", scores.softmax(-1), v)
            lse[index] = scores.logsumexp(-1)
        return output, lse
