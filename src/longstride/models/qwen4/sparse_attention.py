"""Qwen Sparse Attention (QSA): gated attention over the blocks of tokens that an indexer chooses for each token."""

from functools import partial

import torch
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.ops.deepseek_v4 import Queries, SparseMlaOps
from longstride.kernels.ops.qwen4 import Qwen4Ops, RecentTokens
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.attention import Attention
from longstride.models.layers.base import ForwardContext, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import Linear


class BlockIndexer:
    """Scores each block of tokens by one small key, and keeps the top k. Every rank runs all of its heads.

    It is DeepSeek's indexer with equal weights for all heads, and with the mean of a block's keys as the block's key.
    """

    def __init__(self, builder: ModelBuilder, name: str, rotary_dim: int) -> None:
        config = builder.config
        kernels = builder.loader.kernels.require(SparseMlaOps)
        config.expect("indexer_kv_heads", 1)
        num_heads = config.get_size("indexer_n_heads")
        self.head_dim = builder.read_head_dim("indexer_head_dim")
        if self.head_dim < rotary_dim:
            raise config.error_for("indexer_head_dim", f"at least the {rotary_dim} dimensions that RoPE rotates")
        self.block_size = config.get_size("indexer_compress_ratio")
        self.top_k = config.get_size("indexer_budget", multiple_of=self.block_size) // self.block_size

        qk_size = (num_heads + 1) * self.head_dim
        self.qk_proj = Linear.load(builder, f"{name}.index_qk_proj", qk_size, builder.hidden_size)
        self.q_norm = builder.load_norm(f"{name}.q_layernorm", self.head_dim)
        self.k_norm = builder.load_norm(f"{name}.k_layernorm", self.head_dim)
        self.head_weights = torch.ones(1, num_heads, device=kernels.device)

        cache_spec = builder.cache_spec
        self.compressed_k_index = cache_spec.add_compressed_kv(self.block_size, self.head_dim, kernels.page_size)
        self.k_window_index = cache_spec.add_window_cache(self.block_size, self.head_dim, kernels.activation_dtype)
        self.cos_sin_window_index = cache_spec.add_window_cache(self.block_size, rotary_dim, torch.float32)

    def store_keys(self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None = None) -> Tensor:
        """Caches the keys of the blocks that end in this step, and returns the queries."""
        qk = split_heads(self.qk_proj(hidden_states, ctx, norm=norm), self.head_dim)
        k = RecentTokens(qk[:, -1], ctx.cache.states[self.k_window_index])
        cos_sin = RecentTokens(ctx.cos_sin.flatten(1), ctx.cache.states[self.cos_sin_window_index])
        compressed_k = ctx.cache.compressed_kv[self.compressed_k_index]
        ctx.kernels.require(Qwen4Ops).store_index_keys(k, cos_sin, self.k_norm, compressed_k, ctx.layout)

        for recent in (k, cos_sin):
            ctx.kernels.require(SparseMlaOps).write_window_cache(recent.step, recent.window_cache, ctx.layout)
        return qk[:, :-1]

    def __call__(self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None) -> Tensor:
        """Caches the step's keys, and returns each token's blocks."""
        ops = ctx.kernels.require(SparseMlaOps)
        q = self.store_keys(hidden_states, ctx, norm)
        queries = Queries(ops.rope(q, self.q_norm, ctx.cos_sin, ctx.layout), norm_eps=None)
        no_more_rope = ctx.cos_sin[..., :0]
        head_weights = self.head_weights.expand(len(q), -1)
        compressed_k = ctx.cache.compressed_kv[self.compressed_k_index]
        blocks, _ = ops.indexer_top_k(queries, head_weights, no_more_rope, compressed_k, self.top_k, ctx.layout)
        return blocks


class SparseAttention(Attention):
    """Qwen3.5's gated attention, in which a token sees its indexer's blocks and its own unfinished one."""

    def __init__(self, builder: ModelBuilder, prefix: str, head_dim: int, rotary_dim: int, norm_name: str) -> None:
        if builder.parallel.dcp_size > 1:
            raise LongstrideError("Qwen4's sparse attention does not support --dcp-size; use --tp-size alone")
        super().__init__(builder, prefix, head_dim, qk_norm=True, gated=True, norm_name=norm_name)
        self.indexer = BlockIndexer(builder, f"{self.name}.indexer", rotary_dim)

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        ops = ctx.kernels.require(Qwen4Ops)
        selection = ops.fork(len(hidden_states), partial(self.indexer, hidden_states, ctx, norm))

        q_and_gate, *kv = self.qkv_proj(hidden_states, ctx, norm)
        q, gate = split_heads(q_and_gate, self.q_proj_head_dim).chunk(2, dim=2)
        q = self._rope_and_cache(q, [split_heads(x, self.head_dim) for x in kv], ctx)

        kv_cache = ctx.cache.kv[self.kv_cache_index]
        blocks = selection.join()
        output = ops.block_sparse_attention(q, kv_cache, self.scale, blocks, self.indexer.block_size, ctx.layout, gate)
        return self.o_proj(output, ctx, residual)
