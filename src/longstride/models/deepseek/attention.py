"""DeepSeek-V4's attention, in which one latent vector for each token is the key and the value of all heads.

A token attends to a sliding window and, in most layers, to a compressed KV. The query and the output each go through a
low-rank projection.

A small step is a chain of short kernels, so a layer forks what does not depend on each other:

    input --+-- qkv_a_proj --+-- q_b_proj, RoPE ---------------------+-- attention -- o_a_proj -- o_b_proj
            |                +-- the indexer's queries --+-- top-k --+
            +-- compression_proj --+-- index keys -------+           |
                                   +-- compressed KV ----------------+
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from longstride.kernels.ops.deepseek_v4 import MAX_HEAD_DIM, CandidateBlocks, Queries, SlidingWindow, SparseMlaOps
from longstride.kernels.weights import RMSNorm, Weight
from longstride.models.deepseek.compression import Compression, CompressorBranches, load_compression_proj
from longstride.models.layers.base import ForwardContext, Layer, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import MergedLinear
from longstride.parallel.state import ShardRange


@dataclass(frozen=True)
class CrossLayerState:
    """What one attention layer hands to the next within a forward pass. It starts empty."""

    compress_cos_sin: Tensor | None = None  # all layers with a compressed KV have the same RoPE
    topk_indices: Tensor | None = None
    candidates: CandidateBlocks | None = None


class SparseMla(Layer):
    """One sparse multi-head latent attention layer. Ranks split the heads, and each keeps the whole window cache.

    Within a DCP group they split the compressed KV by entry, so each attends for all the group's heads.

    Args:
        compression: None for a layer that has only its sliding window.
        q_head_norm: Whether each query head gets an RMSNorm without a weight.
        bidirectional: Whether the layer is a drafter's, whose tokens see their whole row and are never cached.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        prefix: str,
        compression: Compression | None,
        *,
        q_head_norm: bool,
        bidirectional: bool = False,
    ) -> None:
        config = builder.config
        loader = builder.loader
        ops = loader.kernels.require(SparseMlaOps)
        self.name = f"{prefix}.attn"
        self.parallel = builder.parallel
        self.compression = compression
        self.bidirectional = bidirectional
        self.head_dim = builder.read_head_dim("head_dim", maximum=MAX_HEAD_DIM)
        self.window_size = config.get_size("sliding_window")
        self.q_head_norm_eps = builder.eps if q_head_norm else None

        q_lora_rank = config.get_size("q_lora_rank")
        total_groups = config.get_size("o_groups")
        total_heads = config.get_size("num_attention_heads", multiple_of=total_groups)
        heads, groups = self.parallel.split_heads(total_heads, total_groups, is_attention=True)

        self.norm = builder.load_norm(f"{prefix}.attn_norm")
        self.qkv_a_proj = MergedLinear(builder, {f"{self.name}.wq_a": q_lora_rank, f"{self.name}.wkv": self.head_dim})
        self.q_norm = builder.load_norm(f"{self.name}.q_norm", q_lora_rank)
        self.kv_norm = builder.load_norm(f"{self.name}.kv_norm", self.head_dim)
        self.q_b_proj = loader.linear({f"{self.name}.wq_b": heads.scaled(self.head_dim)}, q_lora_rank)

        attended_heads = self.parallel.dcp_group_heads(heads) if compression else heads
        self.sinks = loader.float_tensor(f"{self.name}.attn_sink", attended_heads)
        self.window_cache_index = builder.cache_spec.add_window_cache(
            self.window_size, self.head_dim, ops.activation_dtype
        )
        self.compression_proj = load_compression_proj(builder, compression)
        self.o_a_proj, self.o_b_proj = self._load_output_projections(builder, heads, groups)

    def _load_output_projections(
        self, builder: ModelBuilder, heads: ShardRange, groups: ShardRange
    ) -> tuple[Weight, Weight]:
        """Loads the grouped projection of each group of heads to a low rank, and the projection from there.

        Where ranks split a group, each gets a partial sum from the first, and the second keeps it a partial sum.
        """
        heads_per_group = heads.total // groups.total
        start = heads.ranges[0].start % heads_per_group
        stop = start + heads.size // groups.size
        heads_in_group = ShardRange(heads_per_group, (range(start, stop),))
        in_channels = heads_in_group.scaled(self.head_dim)
        low_rank_channels = groups.scaled(builder.config.get_size("o_lora_rank"))

        o_a_proj = builder.loader.grouped_linear(f"{self.name}.wo_a", low_rank_channels, in_channels, groups.size)
        o_b_proj = builder.loader.linear({f"{self.name}.wo_b": builder.hidden_size}, low_rank_channels)
        return o_a_proj, o_b_proj

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        """Runs a layer that needs no earlier layer's indexer."""
        output, _ = self.forward_with_state(hidden_states, ctx, norm, residual, CrossLayerState())
        return output

    def forward_with_state(
        self,
        hidden_states: Tensor,
        ctx: ForwardContext,
        norm: RMSNorm | None,
        residual: Tensor | None,
        state: CrossLayerState,
    ) -> tuple[Tensor, CrossLayerState]:
        """Returns the layer's output, and the state to hand to the next attention layer."""
        ops = ctx.kernels.require(SparseMlaOps)
        layout = ctx.layout
        compression = self.compression

        cos_sin = ctx.cos_sin
        if compression:
            if state.compress_cos_sin is None:
                cos_sin = ops.rope_cos_sin(compression.rope.inv_freq, compression.rope.scale, layout)
                state = replace(state, compress_cos_sin=cos_sin)
            else:
                cos_sin = state.compress_cos_sin

        compressing = CompressorBranches()
        if self.compression_proj:
            compressing = self.compression_proj.fork_compressors(hidden_states, ctx, norm)
        q_low_rank, kv = self.qkv_a_proj(hidden_states, ctx, norm, out_dtype=torch.float32)

        prepare = partial(self._prepare_queries_and_kv, q_low_rank, kv, cos_sin, ctx)
        if compression and compression.indexer:
            preparing = ops.fork(layout.max_tokens, prepare)
            index_queries = compression.indexer.project_queries(q_low_rank, self.q_norm, cos_sin, ctx)
            head_weights = compressing.join_for_indexer()
            indices, candidates = compression.indexer(index_queries, head_weights, cos_sin, state.candidates, ctx)
            state = replace(state, topk_indices=indices, candidates=candidates)
            queries, kv = preparing.join()
        else:
            queries, kv = prepare()
        compressing.join()

        output = self._attend(queries, cos_sin, kv, state, ctx)
        low_rank = ops.linear(output, self.o_a_proj, layout.num_tokens)
        if not self.bidirectional:  # it comes here, while a GPU's next GEMM is loading its first weights
            ops.write_window_cache(kv, ctx.cache.states[self.window_cache_index], layout)
        output = self.parallel.row_parallel_linear(ops, low_rank, self.o_b_proj, layout.num_tokens, residual)
        return output, state

    def _attend(
        self, queries: Queries, cos_sin: Tensor, kv: Tensor, state: CrossLayerState, ctx: ForwardContext
    ) -> Tensor:
        ops = ctx.kernels.require(SparseMlaOps)
        layout = ctx.layout
        window = SlidingWindow(ctx.cache.states[self.window_cache_index], self.window_size, self.bidirectional)
        if self.compression is None:
            return ops.sparse_mla(queries, cos_sin, kv, window, self.sinks, layout)

        compressed_kv = ctx.cache.compressed_kv[self.compression.kv_source.compressed_kv_index]
        topk_indices = None
        if self.compression.is_sparse:
            topk_indices = state.topk_indices
            assert topk_indices is not None, f"no indexer has run before {self.name}"
        if self.parallel.dcp_size == 1:
            return ops.sparse_mla(queries, cos_sin, kv, window, self.sinks, layout, compressed_kv, topk_indices)

        assert self.parallel.dcp_group
        [q] = ops.all_gather([queries.heads.flatten(1)], self.parallel.dcp_group, ctx.num_tokens)
        queries = queries._replace(heads=split_heads(q.flatten(1), self.head_dim))
        output, lse = ops.partial_sparse_mla(
            queries, cos_sin, kv, window, self.sinks, layout, compressed_kv, topk_indices
        )
        return self.parallel.merge_dcp_attention(ops, output, lse, ctx.num_tokens)

    def _prepare_queries_and_kv(
        self, q_low_rank: Tensor, kv: Tensor, cos_sin: Tensor, ctx: ForwardContext
    ) -> tuple[Queries, Tensor]:
        ops = ctx.kernels.require(SparseMlaOps)
        kv = ops.rms_norm_rope(kv, self.kv_norm, cos_sin, ctx.num_tokens)
        q = ops.linear(q_low_rank, self.q_b_proj, ctx.num_tokens, norm=self.q_norm)
        queries = ops.prepare_queries(split_heads(q, self.head_dim), self.q_head_norm_eps, cos_sin, ctx.num_tokens)
        return queries, kv


class ContextWindowKV:
    """Fills attention layers' window caches from one input that is not their own, such as a target model's states."""

    def __init__(self, builder: ModelBuilder, layers: list[SparseMla]) -> None:
        self.layers = layers
        self.kv_proj = MergedLinear(builder, {f"{layer.name}.wkv": layer.head_dim for layer in layers})

    def store(self, hidden_states: Tensor, norm: RMSNorm, ctx: ForwardContext) -> None:
        ops = ctx.kernels.require(SparseMlaOps)
        outputs = self.kv_proj(hidden_states, ctx, norm, out_dtype=torch.float32)
        for layer, projected in zip(self.layers, outputs, strict=True):
            kv = ops.rms_norm_rope(projected, layer.kv_norm, ctx.cos_sin, ctx.num_tokens)
            window_cache = ctx.cache.states[layer.window_cache_index]
            ops.write_window_cache(kv, window_cache, ctx.layout)
