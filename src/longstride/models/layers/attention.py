"""Grouped-query attention over a paged KV cache, with tensor parallelism and decode context parallelism (DCP)."""

from collections.abc import Sequence

from torch import Tensor

from longstride.kernels.ops.attention import CAUSAL, AttentionMask
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.base import ForwardContext, Layer, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import MergedLinear, RowParallelLinear
from longstride.parallel.state import ShardRange


class Attention(Layer):
    """One attention layer. Ranks split the heads; within a DCP group they split the KV cache by position instead.

    Args:
        qk_norm: Whether each head of q and k has an RMSNorm.
        gated: Whether q_proj gives, after each head's query, a gate for that head's output.
        scale: The factor on the scores. The default is head_dim ** -0.5.
        qkv_bias: Whether q_proj, k_proj and v_proj have biases. The default is the config's attention_bias.
        o_bias: The same for o_proj.
        qk_dim_order: The order in which to load the dimensions of each head of q and k, if not as they are stored.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        prefix: str,
        head_dim: int,
        *,
        qk_norm: bool = False,
        gated: bool = False,
        mask: AttentionMask = CAUSAL,
        scale: float | None = None,
        qkv_bias: bool | None = None,
        o_bias: bool | None = None,
        qk_dim_order: Sequence[range] = (),
    ) -> None:
        config = builder.config
        self.name = f"{prefix}.self_attn"
        self.parallel = builder.parallel
        self.head_dim = head_dim
        self.q_proj_head_dim = 2 * head_dim if gated else head_dim
        self.gated = gated
        self.mask = mask
        self.scale = head_dim**-0.5 if scale is None else scale

        total_kv_heads = config.get_size("num_key_value_heads", config.get_size("num_attention_heads"))
        total_heads = config.get_size("num_attention_heads", multiple_of=total_kv_heads)
        heads, kv_heads = self.parallel.split_heads(total_heads, total_kv_heads, is_attention=True)
        self.num_kv_replicas = self.parallel.count_kv_replicas(total_kv_heads)

        if qkv_bias is None:
            qkv_bias = config.get_bool("attention_bias")
        if o_bias is None:
            o_bias = config.get_bool("attention_bias")

        self.norm = builder.load_norm(f"{prefix}.input_layernorm")
        self.qkv_bias = qkv_bias
        self.kv_projections = {
            f"{self.name}.k_proj": _head_channels(kv_heads, head_dim, qk_dim_order),
            f"{self.name}.v_proj": kv_heads.scaled(head_dim),
        }
        q_projection = {f"{self.name}.q_proj": _head_channels(heads, self.q_proj_head_dim, qk_dim_order)}
        self.qkv_proj = MergedLinear(builder, q_projection | self.kv_projections, bias=qkv_bias)

        self.qk_norms: tuple[RMSNorm, RMSNorm] | None = None
        if qk_norm:
            q_norm = builder.load_norm(f"{self.name}.q_norm", head_dim)
            k_norm = builder.load_norm(f"{self.name}.k_norm", head_dim)
            self.qk_norms = (q_norm, k_norm)

        self.o_proj = RowParallelLinear(builder, f"{self.name}.o_proj", heads.scaled(head_dim), bias=o_bias)

        # For its own positions, a rank caches every distinct KV head of its DCP group.
        num_cached_heads = kv_heads.size * self.parallel.dcp_size // self.num_kv_replicas
        kv_scales = builder.loader.kv_scales(self.name)
        self.kv_cache_index = builder.cache_spec.add_kv(num_cached_heads, head_dim, kv_scales)

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        kernels = ctx.kernels
        kv_cache = ctx.cache.kv[self.kv_cache_index]

        q, k, v = self.qkv_proj(hidden_states, ctx, norm)
        gate = None
        if self.gated:
            gate = split_heads(q, self.q_proj_head_dim)[..., self.head_dim :]

        [q], k, v = self._gather_dcp_heads([q], k, v, ctx)
        q = split_heads(q, self.q_proj_head_dim)[..., : self.head_dim]
        q = kernels.rope_and_cache(q, k, v, self.qk_norms, ctx.cos_sin, kv_cache, ctx.layout)

        if self.parallel.dcp_size == 1:
            output = kernels.paged_attention(q, kv_cache, self.scale, ctx.layout, gate, self.mask)
        else:
            partial, lse = kernels.partial_attention(q, kv_cache, self.scale, ctx.layout, self.mask)
            output = self._merge_dcp_outputs(partial, lse, gate, ctx)
        return self.o_proj(output, ctx, residual)

    def store_kv(self, k: Tensor, v: Tensor, ctx: ForwardContext) -> None:
        """Writes the outputs of k_proj and v_proj to the KV cache, without attending."""
        _, k, v = self._gather_dcp_heads([], k, v, ctx)
        kv_cache = ctx.cache.kv[self.kv_cache_index]
        unused_q = k
        ctx.kernels.rope_and_cache(unused_q, k, v, self.qk_norms, ctx.cos_sin, kv_cache, ctx.layout)

    def _gather_dcp_heads(
        self, queries: list[Tensor], k: Tensor, v: Tensor, ctx: ForwardContext
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Returns the whole DCP group's queries, if there are any, and its distinct keys and values split by head.

        It needs one all-gather at most. Keys and values are not sent if every rank of the group has the same ones.
        """
        has_all_kv_heads = self.num_kv_replicas == self.parallel.dcp_size
        if has_all_kv_heads:
            queries = self._all_gather(queries, ctx)
            return queries, split_heads(k, self.head_dim), split_heads(v, self.head_dim)

        *queries, k, v = self._all_gather([*queries, k, v], ctx)
        distinct_heads = slice(None, None, self.num_kv_replicas)
        k = split_heads(k, self.head_dim)[:, distinct_heads]
        v = split_heads(v, self.head_dim)[:, distinct_heads]
        return queries, k, v

    def _all_gather(self, tensors: list[Tensor], ctx: ForwardContext) -> list[Tensor]:
        """Concatenates each tensor's columns over the DCP group."""
        if self.parallel.dcp_size == 1 or not tensors:
            return tensors
        assert self.parallel.dcp_group
        gathered = ctx.kernels.all_gather(tensors, self.parallel.dcp_group, ctx.num_tokens)
        return [tensor.flatten(1) for tensor in gathered]

    def _merge_dcp_outputs(self, partial: Tensor, lse: Tensor, gate: Tensor | None, ctx: ForwardContext) -> Tensor:
        """Collects every rank's partial attention for this rank's heads, and merges them."""
        kernels = ctx.kernels
        group = self.parallel.dcp_group
        assert group

        if self.parallel.dcp_comm_backend == "a2a":
            by_receiver = (len(partial), group.size, -1)
            sent = [partial.view(by_receiver), lse.view(by_receiver)]
            partials, lse = kernels.all_to_all(sent, group, ctx.num_tokens)
        else:
            # A library's reduce-scatter sums in an order that depends on the batch, so "ag_rs" gathers every head and
            # keeps this rank's.
            partials, lse = kernels.all_gather([partial.flatten(1), lse], group, ctx.num_tokens)
            partials = partials.chunk(group.size, 2)[group.rank]
            lse = lse.chunk(group.size, 2)[group.rank]

        return kernels.merge_attention_states(split_heads(partials, self.head_dim), lse, ctx.num_tokens, gate)


class ContextKV:
    """Fills attention layers' KV caches from one input that is not their own, such as a target model's states."""

    def __init__(self, builder: ModelBuilder, layers: list[Attention]) -> None:
        self.layers = layers
        projections: dict[str, ShardRange] = {}
        for layer in layers:
            projections |= layer.kv_projections
        self.kv_proj = MergedLinear(builder, projections, bias=layers[0].qkv_bias)

    def store(self, hidden_states: Tensor, norm: RMSNorm, ctx: ForwardContext) -> None:
        outputs = self.kv_proj(hidden_states, ctx, norm)
        for layer, k, v in zip(self.layers, outputs[::2], outputs[1::2], strict=True):
            layer.store_kv(k, v, ctx)


def _head_channels(heads: ShardRange, head_dim: int, dim_order: Sequence[range]) -> ShardRange:
    """Returns the output channels of these heads, with each head's in `dim_order` if one is given."""
    if not dim_order:
        return heads.scaled(head_dim)

    channels = []
    for head_range in heads.ranges:
        for head in head_range:
            start = head * head_dim
            channels += [range(start + dims.start, start + dims.stop, dims.step) for dims in dim_order if dims]
    return ShardRange(heads.total * head_dim, tuple(channels))
