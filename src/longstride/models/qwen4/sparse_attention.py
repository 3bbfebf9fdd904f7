"""Qwen Sparse Attention (QSA): gated attention over the blocks of tokens that an indexer chooses for each token."""

from functools import partial

from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.ops.qwen4 import Qwen4Ops
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.attention import Attention
from longstride.models.layers.base import ForwardContext, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.qwen4.indexer import BlockIndexer


class SparseAttention(Attention):
    """Qwen3.5's gated attention, in which a token sees its indexer's blocks and its own unfinished one."""

    def __init__(self, builder: ModelBuilder, prefix: str, head_dim: int, rotary_dim: int, norm_name: str) -> None:
        # DCP deals the KV cache out by token, so every block would lie on several ranks, and its index key on one.
        if builder.parallel.dcp_size > 1:
            raise LongstrideError("Qwen4's sparse attention does not support --dcp-size; use --tp-size alone")

        super().__init__(builder, prefix, head_dim, qk_norm=True, gated=True, norm_name=norm_name)
        self.indexer = BlockIndexer(builder, f"{self.name}.indexer", rotary_dim)

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        ops = ctx.kernels.require(Qwen4Ops)
        choose_blocks = partial(self.indexer, hidden_states, ctx, norm)
        selection = ops.fork(len(hidden_states), choose_blocks)

        q_and_gate, *kv = self.qkv_proj(hidden_states, ctx, norm)
        q, gate = split_heads(q_and_gate, self.q_proj_head_dim).chunk(2, dim=2)
        kv = [split_heads(x, self.head_dim) for x in kv]
        q = self._rope_and_cache(q, kv, ctx)

        output = ops.block_sparse_attention(
            q,
            ctx.cache.kv[self.kv_cache_index],
            self.scale,
            blocks=selection.join(),
            block_size=self.indexer.block_size,
            layout=ctx.layout,
            gate=gate,
        )
        return self.o_proj(output, ctx, residual)
