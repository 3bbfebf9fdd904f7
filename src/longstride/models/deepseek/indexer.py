"""The indexer, which selects the compressed KV entries to which each token attends."""

from dataclasses import replace

from torch import Tensor

from longstride.kernels.ops.deepseek_v4 import MAX_HEAD_DIM, CandidateBlocks, Queries, SparseMlaOps
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.base import ForwardContext, split_heads
from longstride.models.layers.builder import ModelBuilder


class Indexer:
    """Scores entries by small keys of their own, and keeps the top k. Its attention layer runs its `projections`.

    Every rank runs all of its heads, so that all agree without a collective. With DCP a rank scores its own entries,
    and one all-gather of each rank's best finds the exact top k. An indexer with `candidates_to_choose` also chooses
    the blocks to which later indexers limit their search.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        prefix: str,
        compressed_k_index: int,
        candidates_to_choose: CandidateBlocks | None = None,
    ) -> None:
        num_heads = builder.config.get_size("index_n_heads")
        self.parallel = builder.parallel
        self.head_dim = read_index_head_dim(builder)
        self.top_k = builder.config.get_size("index_topk")
        self.compressed_k_index = compressed_k_index
        self.candidates_to_choose = candidates_to_choose

        self.projections = {f"{prefix}.weights_proj": num_heads}  # of the hidden states
        q_lora_rank = builder.config.get_size("q_lora_rank")
        self.q_proj = builder.loader.linear({f"{prefix}.wq_b": num_heads * self.head_dim}, q_lora_rank)

    def project_queries(self, q_low_rank: Tensor, norm: RMSNorm, cos_sin: Tensor, ctx: ForwardContext) -> Queries:
        ops = ctx.kernels.require(SparseMlaOps)
        q = ops.linear(q_low_rank, self.q_proj, ctx.num_tokens, norm=norm)
        return ops.prepare_queries(split_heads(q, self.head_dim), None, cos_sin, ctx.num_tokens)

    def __call__(
        self,
        queries: Queries,
        head_weights: Tensor,
        cos_sin: Tensor,
        candidates: CandidateBlocks | None,
        ctx: ForwardContext,
    ) -> tuple[Tensor, CandidateBlocks | None]:
        """Returns the top-k indices, and the candidates for later indexers: its own, or those that it was given."""
        ops = ctx.kernels.require(SparseMlaOps)
        compressed_k = ctx.cache.compressed_kv[self.compressed_k_index]
        candidates = self.candidates_to_choose or candidates
        indices, candidates = ops.indexer_top_k(
            queries, head_weights, cos_sin, compressed_k, self.top_k, ctx.layout, candidates
        )
        if self.parallel.dcp_size == 1:
            return indices, candidates

        group = self.parallel.dcp_group
        assert group
        if self.candidates_to_choose:
            assert candidates and candidates.indices is not None
            best_entries, best_blocks = ops.all_gather([indices, candidates.indices], group, ctx.num_tokens)
            candidates = replace(candidates, indices=ops.merge_top_k(best_blocks, group.rank, 1, ctx.num_tokens))
        else:
            [best_entries] = ops.all_gather([indices], group, ctx.num_tokens)
        return ops.merge_top_k(best_entries, group.rank, compressed_k.interleave, ctx.num_tokens), candidates


def read_index_head_dim(builder: ModelBuilder) -> int:
    return builder.read_head_dim("index_head_dim", maximum=MAX_HEAD_DIM)
