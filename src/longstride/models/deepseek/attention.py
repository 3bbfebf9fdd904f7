"""Attention in which all heads share one vector a token, with narrow projections on both sides."""

import torch
from torch import Tensor

from longstride.kernels.ops.deepseek_v4 import MAX_SIZE, SlidingWindow
from longstride.kernels.weights import RMSNorm
from longstride.models.deepseek.compression import PICKS, Recall
from longstride.models.layers import ForwardContext, Layer, MergedLinear, ModelBuilder, by_head
from longstride.parallel.state import ShardRange

FAR = "rotary of entries"  # in `ForwardContext.shared`


class LatentAttention(Layer):
    """Ranks split the heads, and each keeps the whole cache. A drafter's `block` is never remembered."""

    def __init__(
        self, build: ModelBuilder, layer: str, recall: Recall | None, *, head_norm: bool, block: bool = False
    ) -> None:
        config, loader, name = build.config, build.loader, f"{layer}.attn"
        self.build, self.name, self.recall, self.block = build, name, recall, block
        self.size, self.span = build.head_size("head_dim", most=MAX_SIZE), config.size("sliding_window")
        self.eps = build.eps if head_norm else None
        rank, group_total = config.size("q_lora_rank"), config.size("o_groups")
        head_total = config.size("num_attention_heads", multiple_of=group_total)
        heads, groups = build.parallel.split_heads(head_total, group_total)
        indexer = recall and recall.indexer

        self.norm = build.norm(f"{layer}.attn_norm")
        self.narrow = MergedLinear(build, {f"{name}.wq_a": rank, f"{name}.wkv": self.size})
        self.q_norm, self.kv_norm = build.norm(f"{name}.q_norm", rank), build.norm(f"{name}.kv_norm", self.size)
        queries = {f"{name}.wq_b": heads.times(self.size)} | (indexer.query_parts if indexer else {})
        self.queries = MergedLinear(build, queries, inputs=rank)
        self.sinks = loader.float_tensor(f"{name}.attn_sink", heads)
        self.ring = build.cache_spec.add_window_cache(self.span, self.size, loader.kernels.activation_dtype)

        # One product feeds the compressors and the indexer.
        wanted = [each.parts for each in (*recall.compressors, indexer) if each] if recall else []
        self.widths = [sum(parts.values()) for parts in wanted]
        joined = {part: width for parts in wanted for part, width in parts.items()}
        self.summary = loader.linear(joined, build.hidden_size) if joined else None

        # Where ranks split a group, each gets a part of its sum, and the second projection keeps it a part.
        per_group, middle = head_total // group_total, groups.times(config.size("o_lora_rank"))
        first = heads.ranges[0].start % per_group
        inside = ShardRange(per_group, (range(first, first + heads.size // groups.size),))
        self.by_group = loader.grouped_linear(f"{name}.wo_a", middle, inside.times(self.size), groups.size)
        self.out = loader.linear({f"{name}.wo_b": build.hidden_size}, middle)

    def apply(self, x: Tensor, step: ForwardContext, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        kernels, layout, live, rotary = step.kernels, step.layout, step.layout.num_tokens, self._rotary(step)
        narrow, keys = self.narrow(x, step, norm, out_dtype=torch.float32)
        q, *index_q = self.queries(narrow, step, self.q_norm)
        keys, entries, picks = kernels.rms_norm_rope(keys, self.kv_norm, rotary, live), None, None
        if recall := self.recall:
            if self.summary:
                parts = kernels.linear(x, self.summary, live, norm=norm, out_dtype=torch.float32).split_with_sizes(
                    self.widths, 1
                )
                for compressor, part in zip(recall.compressors, parts, strict=False):
                    compressor(part, step)
                if recall.indexer:
                    recall.indexer(index_q[0], parts[-1], rotary, step)
            entries, picks = step.cache.compressed_kv[recall.entries], step.shared[PICKS] if recall.picked else None
        window = SlidingWindow(step.cache.states[self.ring], self.span, self.block)
        attended = kernels.sparse_mla(
            by_head(q, self.size), self.eps, rotary, keys, window, self.sinks, layout, entries, picks
        )
        if not self.block:
            kernels.write_window_cache(keys, window.cache, layout)
        return self.build.parallel.row_parallel_linear(
            kernels, kernels.linear(attended, self.by_group, live), self.out, live, residual
        )

    def traffic(self, context: int) -> int:
        """The bytes of the cache that a token reads, not counting a shortlist's savings."""
        kernels, recall = self.build.loader.kernels, self.recall
        window = min(context, self.span) * self.size * kernels.activation_dtype.itemsize
        if recall is None:
            return window
        seen = context // self.build.cache_spec.compressed_kv[recall.entries][0]
        attended = min(seen, self.build.config.size("index_topk")) if recall.picked else seen
        return (
            window
            + (attended * self.size + (seen * recall.indexer.size if recall.indexer else 0)) * kernels.dtype.itemsize
        )

    def _rotary(self, step: ForwardContext) -> Tensor:
        if self.recall and FAR not in step.shared:
            step.shared[FAR] = step.kernels.rope_cos_sin(self.recall.rope.frequencies, 1.0, step.layout)
        return step.shared[FAR] if self.recall else step.cos_sin


class LatentContext:
    """Fills the windows of layers from another input than their own."""

    def __init__(self, build: ModelBuilder, layers: list[LatentAttention]) -> None:
        self.layers = layers
        self.project = MergedLinear(build, {f"{layer.name}.wkv": layer.size for layer in layers})

    def store(self, x: Tensor, norm: RMSNorm, step: ForwardContext) -> None:
        for layer, keys in zip(self.layers, self.project(x, step, norm, out_dtype=torch.float32), strict=True):
            turned = step.kernels.rms_norm_rope(keys, layer.kv_norm, step.cos_sin, step.layout.num_tokens)
            step.kernels.write_window_cache(turned, step.cache.states[layer.ring], step.layout)
