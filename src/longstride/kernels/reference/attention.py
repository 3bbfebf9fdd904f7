"""RoPE and paged attention, one row at a time. A page is [page_size, num_kv_heads, head_dim]."""

import torch
from torch import Tensor

from longstride.kernels.layout import Layout, Sequences
from longstride.kernels.ops.attention import AttentionMask, KVCache
from longstride.kernels.reference.common import iterate_rows
from longstride.kernels.weights import FP8_MAX


def compute_slot_mapping(
    sequences: Sequences, slot: int, positions: Tensor, own_page_table: Tensor | None = None
) -> Tensor:
    """Returns the place of each position in the KV cache, or -1 where another rank holds it."""
    page_table = sequences.page_table if own_page_table is None else own_page_table
    page_size = sequences.page_size
    local_positions = positions // sequences.dcp_size
    pages = page_table[slot, local_positions // page_size]
    slot_mapping = pages * page_size + local_positions % page_size

    is_local = positions % sequences.dcp_size == sequences.dcp_rank
    return slot_mapping.where(is_local, -1)


def apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].unbind(2)
    half = cos.shape[-1]
    x1, x2, unrotated = x.tensor_split([half, 2 * half], dim=-1)
    rotated1 = x1 * cos - x2 * sin
    rotated2 = x2 * cos + x1 * sin
    return torch.cat([rotated1, rotated2, unrotated], dim=-1)


def write_kv_cache(k: Tensor, v: Tensor, kv_cache: KVCache, layout: Layout) -> None:
    slot_mapping = layout.slot_mapping.clone()
    if kv_cache.page_table is not None:
        for row, tokens in iterate_rows(layout):
            positions = layout.positions[tokens]
            slot_mapping[tokens] = compute_slot_mapping(layout.sequences, row.slot, positions, kv_cache.page_table)

    if kv_cache.scales:
        k_scale, v_scale = kv_cache.scales
        k = (k / k_scale).clamp(-FP8_MAX, FP8_MAX)
        v = (v / v_scale).clamp(-FP8_MAX, FP8_MAX)

    is_stored = slot_mapping >= 0
    for pages, x in ((kv_cache.keys, k), (kv_cache.values, v)):
        pages.flatten(0, 1)[slot_mapping[is_stored]] = x[is_stored].to(pages.dtype)


def attend(
    q: Tensor, kv_cache: KVCache, scale: float, layout: Layout, mask: AttentionMask, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the attention over this rank's keys, and its LSE."""
    sequences = layout.sequences
    num_heads = q.shape[1]
    k_scale, v_scale = kv_cache.scales or (1, 1)
    output = torch.zeros(q.shape)
    lse = torch.zeros(q.shape[:2])

    for row, tokens in iterate_rows(layout):
        positions = torch.arange(row.position + row.length)
        q_positions = positions[row.position :]
        k_positions = positions[sequences.dcp_rank :: sequences.dcp_size]
        if mask.sliding_window:
            k_positions = k_positions[k_positions > row.position - mask.sliding_window]
        slot_mapping = compute_slot_mapping(sequences, row.slot, k_positions, kv_cache.page_table)
        k = read_pages(kv_cache.keys, slot_mapping, num_heads) * k_scale
        v = read_pages(kv_cache.values, slot_mapping, num_heads) * v_scale

        scores = torch.einsum("qhd,khd->hqk", q[tokens], k) * scale
        distance = q_positions[:, None] - k_positions
        if mask.causal:
            scores.masked_fill_(distance < 0, -torch.inf)
        if mask.sliding_window:
            scores.masked_fill_(distance.abs() >= mask.sliding_window, -torch.inf)

        if sinks is not None:  # one more key for each head, whose value is zero
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, row.length, 1)], dim=-1)
            v = torch.cat([v, v.new_zeros(1, *v.shape[1:])])

        output[tokens] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
        lse[tokens] = scores.logsumexp(-1).T
    return output, lse


def apply_output_gate(output: Tensor, gate: Tensor | None) -> Tensor:
    """Gates [tokens, num_heads, head_dim], and flattens the heads."""
    if gate is not None:
        output = output * gate.sigmoid()
    return output.flatten(1)


def read_pages(pages: Tensor, slot_mapping: Tensor, num_heads: int) -> Tensor:
    """Returns keys or values in float32, with each KV head repeated for the query heads that read it."""
    x = pages.flatten(0, 1)[slot_mapping].float()
    num_kv_heads = x.shape[1]
    return x.repeat_interleave(num_heads // num_kv_heads, dim=1)
