"""Grouped-query attention, on a whole KV cache or on one that ranks split by position."""

from collections.abc import Sequence

from torch import Tensor

from longstride.kernels.ops.attention import CAUSAL, AttentionMask
from longstride.kernels.weights import RMSNorm
from longstride.models.layers import ForwardContext, Layer, MergedLinear, ModelBuilder, by_head
from longstride.parallel.state import ShardRange


class Attention(Layer):
    """In a `gated` one, each head's query is followed by the gate of its output.

    `biases` says whether q, k and v have one, and whether the output has. `order` reorders each head of q and k.
    """

    def __init__(
        self,
        build: ModelBuilder,
        layer: str,
        size: int,
        *,
        qk_norm: bool = False,
        gated: bool = False,
        mask: AttentionMask = CAUSAL,
        biases: tuple[bool, bool] | None = None,
        order: Sequence[range] = (),
    ) -> None:
        config, name, shard = build.config, f"{layer}.self_attn", build.parallel
        kv_total = config.size("num_key_value_heads", config.size("num_attention_heads"))
        heads, kv = shard.split_heads(
            config.size("num_attention_heads", multiple_of=kv_total), kv_total, attention=True
        )
        bias, out_bias = biases or (config.flag("attention_bias"),) * 2
        self.name, self.size, self.gated, self.mask, self.shard = name, size, gated, mask, shard
        self.scale, self.copies = size**-0.5, shard.kv_replicas(kv_total)
        self.rows = [_reordered(heads, size * (2 if gated else 1), order), _reordered(kv, size, order), kv.times(size)]
        parts = {f"{name}.{part}_proj": rows for part, rows in zip("qkv", self.rows, strict=True)}

        self.norm = build.norm(f"{layer}.input_layernorm")
        self.qkv = MergedLinear(build, parts, bias)
        self.qk_norms = (build.norm(f"{name}.q_norm", size), build.norm(f"{name}.k_norm", size)) if qk_norm else None
        self.out = build.loader.linear({f"{name}.o_proj": build.hidden_size}, heads.times(size), bias=out_bias)
        self.kv = build.cache_spec.add_kv(kv.size * shard.dcp_size // self.copies, size, build.loader.kv_scales(name))

    def apply(self, x: Tensor, step: ForwardContext, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        kernels, layout, cache = step.kernels, step.layout, step.cache.kv[self.kv]
        q, k, v = self.qkv(x, step, norm)
        width = self.size * (2 if self.gated else 1)
        gate = by_head(q, width)[..., self.size :] if self.gated else None
        q, k, v = self.gather(step, k, v, q)
        q = kernels.rope_and_cache(
            by_head(q, width)[..., : self.size], k, v, self.qk_norms, step.cos_sin, cache, layout
        )
        if self.shard.dcp_size == 1:
            attended = kernels.paged_attention(q, cache, self.scale, layout, gate, self.mask)
        else:
            attended = self._merge(*kernels.partial_attention(q, cache, self.scale, layout, self.mask), gate, step)
        return self.shard.row_parallel_linear(kernels, attended, self.out, layout.num_tokens, residual)

    def gather(self, step: ForwardContext, k: Tensor, v: Tensor, *q: Tensor) -> list[Tensor]:
        """The whole context group's queries, if given, and then its distinct keys and values, by head."""
        peers, own = self.shard.dcp_group, [by_head(x, self.size) for x in (k, v)]
        sent = [*q] if self.copies == self.shard.dcp_size else [*q, k, v]
        if self.shard.dcp_size == 1 or not sent:
            return [*q, *own]
        assert peers
        received = [part.flatten(1) for part in step.kernels.all_gather(sent, peers, step.layout.num_tokens)]
        return [*received[: len(q)], *([by_head(x, self.size)[:, :: self.copies] for x in received[len(q) :]] or own)]

    def _merge(self, parts: Tensor, lse: Tensor, gate: Tensor | None, step: ForwardContext) -> Tensor:
        """A stock reduce-scatter sums in an order that depends on the batch, so `ag_rs` gathers and keeps a part."""
        kernels, live, peers = step.kernels, step.layout.num_tokens, self.shard.dcp_group
        assert peers
        by_rank = (len(parts), peers.size, -1)
        if self.shard.dcp_comm_backend == "a2a":
            parts, lse = kernels.all_to_all([parts.view(by_rank), lse.view(by_rank)], peers, live)
        else:
            gathered = kernels.all_gather([parts.flatten(1), lse], peers, live)
            parts, lse = (x.chunk(peers.size, 2)[peers.rank] for x in gathered)
        return kernels.merge_attention_states(by_head(parts, self.size), lse, live, gate)


class ContextKV:
    """Gives attention layers keys and values that come from another input than their own."""

    def __init__(self, build: ModelBuilder, layers: list[Attention]) -> None:
        self.layers = layers
        parts = {f"{layer.name}.{part}_proj": layer.rows[1] for layer in layers for part in "kv"}
        self.project = MergedLinear(build, parts, build.config.flag("attention_bias"))

    def store(self, x: Tensor, norm: RMSNorm, step: ForwardContext) -> None:
        projected = self.project(x, step, norm)
        for layer, *own in zip(self.layers, projected[::2], projected[1::2], strict=True):
            k, v = layer.gather(step, *own)
            # It has no queries.
            step.kernels.rope_and_cache(k, k, v, layer.qk_norms, step.cos_sin, step.cache.kv[layer.kv], step.layout)


def _reordered(heads: ShardRange, width: int, order: Sequence[range]) -> ShardRange:
    if not order:
        return heads.times(width)
    rows = [range(head * width, (head + 1) * width) for run in heads.ranges for head in run]
    return ShardRange(heads.total * width, tuple(head[r.start : r.stop : r.step] for head in rows for r in order if r))
