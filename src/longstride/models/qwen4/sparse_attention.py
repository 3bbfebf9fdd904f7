"""Qwen Sparse Attention (QSA): gated attention over the blocks of tokens that an indexer chooses for each token."""

from functools import partial

from torch import Tensor

from longstride.kernels.ops.qwen4 import Qwen4Ops
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.attention import Attention
from longstride.models.layers.base import ForwardContext
from longstride.models.layers.builder import ModelBuilder
from longstride.models.qwen4.indexer import BlockIndexer


class SparseAttention(Attention):
    """Qwen3.5's gated attention, in which a token sees its indexer's blocks and its own unfinished one."""

    def __init__(self, builder: ModelBuilder, prefix: str, head_dim: int, rotary_dim: int, norm_name: str) -> None:
        super().__init__(builder, prefix, head_dim, qk_norm=True, gated=True, norm_name=norm_name)
        self.indexer = BlockIndexer(builder, f"{self.name}.indexer", rotary_dim)

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        ops = ctx.kernels.require(Qwen4Ops)
        choose_blocks = partial(self.indexer, hidden_states, ctx, norm)
        selection = ops.fork(len(hidden_states), choose_blocks)

        q, gate = self._project_and_cache(hidden_states, ctx, norm)
        assert gate is not None
        kv_cache = ctx.cache.kv[self.kv_cache_index]
        blocks = selection.join()
        block_size = self.indexer.block_size

        if self.parallel.dcp_size == 1:
            output = ops.block_sparse_attention(q, kv_cache, self.scale, blocks, block_size, ctx.layout, gate)
        else:
            output, lse = ops.partial_block_sparse_attention(q, kv_cache, self.scale, blocks, block_size, ctx.layout)
            output = self.parallel.merge_dcp_attention(ops, output, lse, ctx.num_tokens, gate)
        return self.o_proj(output, ctx, residual)
