"""Grouped-query attention over a paged KV cache, with tensor parallelism and decode context parallelism (DCP)."""

from collections.abc import Callable, Sequence

from torch import Tensor

from longstride.cache.storage import KVSpec
from longstride.cache.window import WindowSpec
from longstride.checkpoint.config import ModelConfig
from longstride.kernels.ops.attention import CAUSAL, AttentionMask, QueryScaling
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.base import ForwardContext, Layer, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import MergedLinear, RowParallelLinear
from longstride.models.layers.rope import Rope
from longstride.parallel.state import ShardRange

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"


class Attention(Layer):
    """One attention layer. Ranks split the heads; within a DCP group they split the KV cache by position instead.

    Args:
        qk_norm: Whether each head of q and k has an RMSNorm.
        gated: Whether q_proj gives, after each head's query, a gate for that head's output.
        scale: The factor on the scores. The default is head_dim ** -0.5.
        query_scaling: A further factor that depends on the query's position, in a layer with its own keys and values.
        qkv_bias: Whether q_proj, k_proj and v_proj have biases. The default is the config's attention_bias.
        o_bias: The same for o_proj.
        qk_dim_order: The order in which to load the dimensions of each head of q and k, if not as they are stored.
        num_kv_heads: The default is the config's num_key_value_heads.
        has_sinks: Whether each head has a learned score that takes part in its softmax.
        v_norm: Whether each head of v has an RMSNorm without a weight.
        k_eq_v: Whether k_proj gives the values too, which then differ from the keys by their norm and RoPE.
        kv_source: An earlier layer whose keys and values this one reads, having none of its own.
        recycle_pages: Whether pages that leave a sliding window are used again. The model then needs state snapshots.
        name: The module's name below `prefix`.
        norm_name: The same for the norm before it.
    """

    fuses_norms = True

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
        query_scaling: QueryScaling | None = None,
        qkv_bias: bool | None = None,
        o_bias: bool | None = None,
        qk_dim_order: Sequence[range] = (),
        num_kv_heads: int | None = None,
        has_sinks: bool = False,
        v_norm: bool = False,
        k_eq_v: bool = False,
        kv_source: "Attention | None" = None,
        recycle_pages: bool = True,
        name: str = "self_attn",
        norm_name: str = "input_layernorm",
    ) -> None:
        config = builder.config
        self.name = f"{prefix}.{name}"
        self.parallel = builder.parallel
        self.head_dim = head_dim
        self.q_proj_head_dim = 2 * head_dim if gated else head_dim
        self.gated = gated
        self.mask = mask
        self.scale = head_dim**-0.5 if scale is None else scale
        self.query_scaling = query_scaling
        self.has_own_kv = kv_source is None

        total_kv_heads = num_kv_heads or config.get_size("num_key_value_heads", config.get_size("num_attention_heads"))
        total_heads = config.get_size("num_attention_heads", multiple_of=total_kv_heads)
        heads, kv_heads = self.parallel.split_heads(total_heads, total_kv_heads, is_attention=True)
        self.num_kv_replicas = self.parallel.count_kv_replicas(total_kv_heads)

        if qkv_bias is None:
            qkv_bias = config.get_bool("attention_bias")
        if o_bias is None:
            o_bias = config.get_bool("attention_bias")

        self.norm = builder.load_norm(f"{prefix}.{norm_name}")
        self.qkv_bias = qkv_bias
        self.kv_projections: dict[str, ShardRange] = {}
        if self.has_own_kv:
            self.kv_projections[f"{self.name}.k_proj"] = _head_channels(kv_heads, head_dim, qk_dim_order)
        if self.has_own_kv and not k_eq_v:
            self.kv_projections[f"{self.name}.v_proj"] = kv_heads.scaled(head_dim)
        q_projection = {f"{self.name}.q_proj": _head_channels(heads, self.q_proj_head_dim, qk_dim_order)}
        self.qkv_proj = MergedLinear(builder, q_projection | self.kv_projections, bias=qkv_bias)

        self.q_norm = builder.load_norm(f"{self.name}.q_norm", head_dim) if qk_norm else None
        self.qk_norms: tuple[RMSNorm, RMSNorm] | None = None
        if self.q_norm and self.has_own_kv:
            self.qk_norms = (self.q_norm, builder.load_norm(f"{self.name}.k_norm", head_dim))
        self.v_norm = builder.unweighted_norm(head_dim) if v_norm else None
        self.sinks = self._load_sinks(builder, heads) if has_sinks else None

        self.o_proj = RowParallelLinear(builder, f"{self.name}.o_proj", heads.scaled(head_dim), bias=o_bias)

        self.kv_cache_index: int = (
            kv_source.kv_cache_index if kv_source else self._add_cache(builder, kv_heads, recycle_pages=recycle_pages)
        )

    def _load_sinks(self, builder: ModelBuilder, heads: ShardRange) -> Tensor | None:
        """A sink must count once, so the first rank of a DCP group takes those of all the group's heads."""
        sinks = builder.loader.float_tensor(f"{self.name}.sinks", self.parallel.dcp_group_heads(heads))
        return sinks if self.parallel.rank % self.parallel.dcp_size == 0 else None

    def _add_cache(self, builder: ModelBuilder, kv_heads: ShardRange, *, recycle_pages: bool) -> int:
        # For its own positions, a rank caches every distinct KV head of its DCP group.
        num_cached_heads = kv_heads.size * self.parallel.dcp_size // self.num_kv_replicas
        kv_scales = builder.loader.kv_scales(self.name)
        if not (recycle_pages and self.mask.sliding_window):
            return builder.cache_spec.add_kv(num_cached_heads, self.head_dim, kv_scales)

        kernels = builder.loader.kernels
        window = WindowSpec(self.mask.sliding_window, kernels.page_size * self.parallel.dcp_size)
        return builder.cache_spec.add_windowed_kv(KVSpec(num_cached_heads, self.head_dim, kv_scales, window), kernels)

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        kernels = ctx.kernels
        kv_cache = ctx.cache.kv[self.kv_cache_index]
        q, gate = self._project_and_cache(hidden_states, ctx, norm)

        if self.parallel.dcp_size == 1:
            output = kernels.paged_attention(q, kv_cache, self.scale, ctx.layout, gate, self.mask, self.sinks)
        else:
            partial, lse = kernels.partial_attention(q, kv_cache, self.scale, ctx.layout, self.mask, self.sinks)
            output = self.parallel.merge_dcp_attention(kernels, partial, lse, ctx.num_tokens, gate)
        return self.o_proj(output, ctx, residual)

    def store_kv(self, k: Tensor, v: Tensor, ctx: ForwardContext) -> None:
        """Writes the outputs of k_proj and v_proj to the KV cache, without attending."""
        _, kv = self._gather_dcp_heads([], [k, v], ctx)
        unused_q = kv[0]
        self._rope_and_cache(unused_q, kv, ctx)

    def _project_and_cache(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None
    ) -> tuple[Tensor, Tensor | None]:
        """Caches the step's keys and values. Returns the DCP group's rotated queries, and this rank's gates."""
        q, *kv = self.qkv_proj(hidden_states, ctx, norm)
        gate = None
        if self.gated:
            gate = split_heads(q, self.q_proj_head_dim)[..., self.head_dim :]

        [q], kv = self._gather_dcp_heads([q], kv, ctx)
        q = split_heads(q, self.q_proj_head_dim)[..., : self.head_dim]
        if self.has_own_kv:
            q = self._rope_and_cache(q, kv, ctx)
        else:
            q = ctx.kernels.rope(q, self.q_norm, ctx.cos_sin, ctx.layout)
        return q, gate

    def _rope_and_cache(self, q: Tensor, kv: list[Tensor], ctx: ForwardContext) -> Tensor:
        """`kv` holds the keys and the values, or one tensor that is both."""
        kv_cache = ctx.cache.kv[self.kv_cache_index]
        k = kv[0]
        v = kv[-1]
        return ctx.kernels.rope_and_cache(
            q, k, v, self.qk_norms, ctx.cos_sin, kv_cache, ctx.layout, self.v_norm, self.query_scaling
        )

    def _gather_dcp_heads(
        self, queries: list[Tensor], kv: list[Tensor], ctx: ForwardContext
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the whole DCP group's queries, if there are any, and its distinct keys and values split by head.

        It needs one all-gather at most. Keys and values are not sent if every rank of the group has the same ones.
        """
        has_all_kv_heads = self.num_kv_replicas == self.parallel.dcp_size
        if has_all_kv_heads:
            queries = self._all_gather(queries, ctx)
            return queries, [split_heads(x, self.head_dim) for x in kv]

        gathered = self._all_gather([*queries, *kv], ctx)
        distinct_heads = slice(None, None, self.num_kv_replicas)
        kv = [split_heads(x, self.head_dim)[:, distinct_heads] for x in gathered[len(queries) :]]
        return gathered[: len(queries)], kv

    def _all_gather(self, tensors: list[Tensor], ctx: ForwardContext) -> list[Tensor]:
        """Concatenates each tensor's columns over the DCP group."""
        if self.parallel.dcp_size == 1 or not tensors:
            return tensors
        assert self.parallel.dcp_group
        gathered = ctx.kernels.all_gather(tensors, self.parallel.dcp_group, ctx.num_tokens)
        return [tensor.flatten(1) for tensor in gathered]


class ContextKV:
    """Fills attention layers' KV caches from one input that is not their own, such as a target model's states."""

    def __init__(self, builder: ModelBuilder, layers: list[Attention]) -> None:
        self.layers = layers
        projections: dict[str, ShardRange] = {}
        for layer in layers:
            projections |= layer.kv_projections
        self.kv_proj = MergedLinear(builder, projections, bias=layers[0].qkv_bias)

    def store(self, hidden_states: Tensor, norm: RMSNorm | None, ctx: ForwardContext) -> None:
        outputs = self.kv_proj(hidden_states, ctx, norm)
        for layer, k, v in zip(self.layers, outputs[::2], outputs[1::2], strict=True):
            layer.store_kv(k, v, ctx)


def read_layer_types(config: ModelConfig, slides_by_default: Callable[[int], bool]) -> list[str]:
    """Reads whether each layer has full or sliding attention. Without layer_types, a layer's index decides."""
    layers = range(config.get_size("num_hidden_layers"))
    default = [SLIDING_ATTENTION if slides_by_default(index) else FULL_ATTENTION for index in layers]
    return config.get_layer_types(default, FULL_ATTENTION, SLIDING_ATTENTION)


def read_mask(config: ModelConfig, layer_type: str, rope: Rope) -> AttentionMask:
    """Returns a layer's mask. A window that holds the longest context is dropped, since it changes nothing."""
    config.used_keys.add("sliding_window")
    if layer_type == FULL_ATTENTION:
        return CAUSAL
    window = config.get_size("sliding_window")
    max_length = max(config.get_size("max_position_embeddings"), rope.scaled_max_len)
    return AttentionMask(sliding_window=window) if window < max_length else CAUSAL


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
