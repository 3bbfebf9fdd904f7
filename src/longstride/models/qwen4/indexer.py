"""The indexer of Qwen Sparse Attention (QSA), which chooses the blocks of tokens that each token attends to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longstride.kernels.ops.deepseek_v4 import CompressedKV, Queries, SparseMlaOps
from longstride.kernels.ops.qwen4 import Qwen4Ops, RecentTokens
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.base import ForwardContext, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import MergedLinear


class BlockIndexer:
    """Scores each block of tokens by one small key, and keeps the top k. Every rank runs all of its heads.

    It is DeepSeek's indexer with equal weights for all heads, and with the mean of a block's keys as the block's key.
    With DCP every rank holds all these keys, so all choose the same blocks without a collective.
    """

    def __init__(self, builder: ModelBuilder, name: str, rotary_dim: int) -> None:
        config = builder.config
        kernels = builder.loader.kernels.require(SparseMlaOps)
        config.expect("indexer_kv_heads", 1)

        num_heads = config.get_size("indexer_n_heads")
        head_dim = _read_head_dim(builder, rotary_dim)
        self.head_dim = head_dim

        self.block_size = config.get_size("indexer_compress_ratio")
        budget = config.get_size("indexer_budget", multiple_of=self.block_size)
        self.top_k = budget // self.block_size

        self.qk_proj = _load_qk_proj(builder, name, num_heads, head_dim)
        self.q_norm = builder.load_norm(f"{name}.q_layernorm", head_dim)
        self.head_weights = torch.ones(1, num_heads, device=kernels.device)
        self.keys = _BlockKeys(builder, f"{name}.k_layernorm", self.block_size, head_dim, rotary_dim)

    def store_keys(self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None = None) -> Tensor:
        """Caches the keys of the blocks that end in this step, and returns the queries."""
        outputs: Sequence[Tensor] = self.qk_proj(hidden_states, ctx, norm)
        if len(outputs) == 1:
            outputs = outputs[0].tensor_split([-self.head_dim], dim=1)
        q, k = outputs

        self.keys.store(k, ctx)
        return split_heads(q, self.head_dim)

    def __call__(self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None) -> Tensor:
        """Caches the step's keys, and returns each token's blocks.

        They are int32 [tokens, top_k], ascending, and padded with -1 while fewer than top_k blocks have ended.
        """
        ops = ctx.kernels.require(SparseMlaOps)
        q = self.store_keys(hidden_states, ctx, norm)
        q = ops.rope(q, self.q_norm, ctx.cos_sin, ctx.layout)

        blocks, _ = ops.indexer_top_k(
            Queries(q, norm_eps=None),
            head_weights=self.head_weights.expand(len(q), -1),
            cos_sin=ctx.cos_sin[..., :0],  # RoPE has been applied
            compressed_k=self.keys.cache(ctx),
            top_k=self.top_k,
            layout=ctx.layout,
        )
        return blocks


class _BlockKeys:
    """Caches one key for each block. Until a block ends, window caches hold its tokens' keys and RoPE angles."""

    def __init__(self, builder: ModelBuilder, norm_name: str, block_size: int, head_dim: int, rotary_dim: int) -> None:
        kernels = builder.loader.kernels
        spec = builder.cache_spec
        dcp_size = builder.parallel.dcp_size
        self.norm = builder.load_norm(norm_name, head_dim)

        self.cache_index = spec.add_compressed_kv(block_size, head_dim, kernels.page_size, num_replicas=dcp_size)
        self.k_window_index = spec.add_window_cache(block_size, head_dim, kernels.activation_dtype)
        self.cos_sin_window_index = spec.add_window_cache(block_size, rotary_dim, torch.float32)

    def cache(self, ctx: ForwardContext) -> CompressedKV:
        return ctx.cache.compressed_kv[self.cache_index]

    def store(self, k: Tensor, ctx: ForwardContext) -> None:
        """Takes each token's own key, before its norm and RoPE."""
        ops = ctx.kernels.require(Qwen4Ops)
        states = ctx.cache.states
        recent_k = RecentTokens(k, states[self.k_window_index])
        recent_cos_sin = RecentTokens(ctx.cos_sin.flatten(1), states[self.cos_sin_window_index])
        ops.store_index_keys(
            k=recent_k,
            cos_sin=recent_cos_sin,
            norm=self.norm,
            compressed_k=self.cache(ctx),
            layout=ctx.layout,
        )

        window_ops = ctx.kernels.require(SparseMlaOps)
        for recent in (recent_k, recent_cos_sin):
            window_ops.write_window_cache(recent.step, recent.window_cache, ctx.layout)


def _read_head_dim(builder: ModelBuilder, rotary_dim: int) -> int:
    """The indexer shares the attention's RoPE, so its heads must be wide enough for that."""
    key = "indexer_head_dim"
    head_dim = builder.read_head_dim(key)
    if head_dim < rotary_dim:
        raise builder.config.error_for(key, f"at least the {rotary_dim} dimensions that RoPE rotates")
    return head_dim


def _load_qk_proj(builder: ModelBuilder, name: str, num_heads: int, head_dim: int) -> MergedLinear:
    """A checkpoint has one matrix for the queries and the key, and a GGUF file has two."""
    q_size = num_heads * head_dim
    if not builder.loader.checkpoint.has(f"{name}.q_proj.weight"):
        return MergedLinear(builder, {f"{name}.index_qk_proj": q_size + head_dim})

    projections = {
        f"{name}.q_proj": q_size,
        f"{name}.k_proj": head_dim,
    }
    return MergedLinear(builder, projections)
