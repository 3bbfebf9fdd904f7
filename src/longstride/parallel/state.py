"""Says which shard of each layer a rank holds, and runs the collectives that combine the shards.

The sharding is Megatron-LM's tensor parallelism (Shoeybi et al., 2019): heads and MLP channels are column-parallel,
their output projections are row-parallel, and the embedding and the LM head are split by vocabulary.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.communicator import Communicator
from longstride.kernels.ops.all_reduce import NextNorm
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import GROUP_SIZE, GROUP_SIZES, RMSNorm, Weight
from longstride.parallel.all_reduce import AllReduce, Projection, round_partial
from longstride.platform.partition import even_split

_SHARD_ALIGNMENT = 16  # of a rank's rows of the vocabulary


class ShardRange(NamedTuple):
    """One rank's part of a dimension of size `total`, as ranges in the order in which the rank holds them."""

    total: int
    ranges: tuple[range, ...]

    @classmethod
    def of(cls, size: "Size") -> "ShardRange":
        """Turns the size of an unsharded dimension into the shard that covers it. A shard is returned as it is."""
        if isinstance(size, ShardRange):
            return size
        return cls(size, (range(size),))

    @property
    def size(self) -> int:
        return sum(len(part) for part in self.ranges)

    def scaled(self, width: int) -> "ShardRange":
        """Turns a shard of heads into the shard of their elements, for heads of this width."""
        ranges = tuple(range(part.start * width, part.stop * width) for part in self.ranges)
        return ShardRange(self.total * width, ranges)

    def concat(self, other: "ShardRange") -> "ShardRange":
        """Returns the shard of two matrices that are stored one below the other."""
        offset = self.total
        shifted = tuple(range(offset + part.start, offset + part.stop, part.step) for part in other.ranges)
        return ShardRange(self.total + other.total, self.ranges + shifted)


Size = int | ShardRange  # the size of an unsharded dimension, or this rank's shard of one


class _HeadCounts(NamedTuple):
    num_heads: int
    num_kv_heads: int

    def splits_evenly(self, tp_size: int) -> bool:
        if self.num_heads % tp_size:
            return False
        return self.num_kv_heads % tp_size == 0 or tp_size % self.num_kv_heads == 0


@dataclass
class ParallelState:
    """All `tp_size` ranks split the heads and channels. Each `dcp_size` consecutive ranks split the KV cache by token.

    Routed experts are divided among `ep_size` groups of consecutive ranks, and each group splits its experts' channels.

    The `split_*` methods never fail. They record each layer's shape, so that `check` can refuse an impossible layout
    after the dry run, and suggest one that suits the whole model.
    """

    rank: int = 0
    tp_size: int = 1
    dcp_size: int = 1
    dcp_comm_backend: str = "a2a"
    tp_group: Communicator | None = None  # None until the ranks are connected
    dcp_group: Communicator | None = None
    ep_size: int = 1  # it divides tp_size
    allows_all_to_all: bool = True  # whether a step may use all-to-all
    _max_tp_size: int = 2**31  # the width of the narrowest layer so far
    _max_ep_size: int = 2**31  # the fewest experts of any layer so far
    _attention_heads: set[_HeadCounts] = field(default_factory=set)

    # Sharding.

    def split_heads(
        self, num_heads: int, num_kv_heads: int, *, is_attention: bool = False
    ) -> tuple[ShardRange, ShardRange]:
        """Returns this rank's query heads and the KV heads that they read.

        KV heads are replicated if there are fewer of them than ranks. `is_attention` marks a layer that DCP applies to.
        """
        self._max_tp_size = min(self._max_tp_size, num_heads)
        if is_attention:
            self._attention_heads.add(_HeadCounts(num_heads, num_kv_heads))

        heads_per_kv_head = num_heads // num_kv_heads
        if num_kv_heads >= self.tp_size:
            kv_heads = _contiguous_shard(num_kv_heads, even_split(num_kv_heads, self.tp_size, self.rank))
            return kv_heads.scaled(heads_per_kv_head), kv_heads

        # Consecutive ranks share a KV head, and split its query heads.
        kv_head = ((self.rank + 1) * num_kv_heads - 1) // self.tp_size
        first_rank = kv_head * self.tp_size // num_kv_heads
        end_rank = (kv_head + 1) * self.tp_size // num_kv_heads
        own = _nonempty_split(heads_per_kv_head, end_rank - first_rank, self.rank - first_rank)

        first_head = kv_head * heads_per_kv_head
        heads = _contiguous_shard(num_heads, range(first_head + own.start, first_head + own.stop))
        kv_heads = _contiguous_shard(num_kv_heads, range(kv_head, kv_head + 1))
        return heads, kv_heads

    def dcp_group_heads(self, heads: ShardRange) -> ShardRange:
        """Returns the heads of all ranks in this rank's DCP group, given its own."""
        first_head = heads.ranges[0].start - self.rank % self.dcp_size * heads.size
        return _contiguous_shard(heads.total, range(first_head, first_head + self.dcp_size * heads.size))

    def count_kv_replicas(self, num_kv_heads: int) -> int:
        """Returns the number of consecutive ranks in a DCP group that project the same KV heads."""
        ranks_per_kv_head = max(1, self.tp_size // num_kv_heads)
        return math.gcd(ranks_per_kv_head, self.dcp_size)

    def split_channels(self, intermediate_size: int) -> ShardRange:
        """Returns this rank's channels of an MLP. If possible, it cuts between the groups that share a scale."""
        self._max_tp_size = min(self._max_tp_size, intermediate_size)
        return _channel_shard(intermediate_size, self.tp_size, self.rank)

    def split_experts(self, num_experts: int) -> ShardRange:
        """Returns the routed experts of which this rank holds some channels."""
        self._max_ep_size = min(self._max_ep_size, num_experts)
        group_index = self.rank * self.ep_size // self.tp_size
        return _contiguous_shard(num_experts, _nonempty_split(num_experts, self.ep_size, group_index))

    def split_expert_channels(self, intermediate_size: int) -> ShardRange:
        """Returns this rank's channels of each of those experts."""
        self._max_tp_size = min(self._max_tp_size, intermediate_size * self.ep_size)
        group_size = self.tp_size // self.ep_size
        return _channel_shard(intermediate_size, group_size, self.rank % group_size)

    def split_vocab(self, vocab_size: int) -> ShardRange:
        """Returns this rank's rows of an embedding or LM head.

        All ranks hold the same, aligned number of rows, so the last ranks are padded with the table's first rows.
        """
        if self.tp_size == 1:
            return ShardRange.of(vocab_size)

        rows_per_rank = math.ceil(vocab_size / (_SHARD_ALIGNMENT * self.tp_size)) * _SHARD_ALIGNMENT
        start = self.rank * rows_per_rank
        own_rows = range(vocab_size)[start : start + rows_per_rank]
        padding_rows = range(rows_per_rank - len(own_rows))
        return ShardRange(vocab_size, tuple(rows for rows in (own_rows, padding_rows) if rows))

    def check(self) -> None:
        """Raises unless every layer that has been built so far can be split."""
        max_tp_size = self._max_tp_size
        if self.tp_size > max_tp_size:
            raise LongstrideError(
                f"--tp-size {self.tp_size} is more than the {max_tp_size} heads of the narrowest layer; "
                f"use at most {max_tp_size}"
            )
        if self.ep_size > self._max_ep_size:
            raise LongstrideError(
                f"--ep-size {self.ep_size} is more than a layer's {self._max_ep_size} experts; lower it"
            )
        if self.dcp_size == 1:
            return

        for counts in sorted(self._attention_heads):
            if not counts.splits_evenly(self.tp_size):
                raise LongstrideError(
                    f"--dcp-size needs equal shards, which --tp-size {self.tp_size} cannot make of {counts.num_heads} "
                    f"heads and {counts.num_kv_heads} KV heads; {self._suggest_even_layouts()}"
                )

    def _suggest_even_layouts(self) -> str:
        tp_sizes = []
        for tp_size in range(2, self._max_tp_size + 1):
            if all(counts.splits_evenly(tp_size) for counts in self._attention_heads):
                tp_sizes.append(str(tp_size))
        if tp_sizes:
            return f"use --dcp-size 1, or --tp-size {' or '.join(tp_sizes)}"
        return "use --dcp-size 1"

    # Collectives inside a step.

    def all_reduce(
        self,
        kernels: Kernels,
        partial: Tensor,
        num_tokens: Tensor,
        residual: Tensor | None = None,
        next_norm: NextNorm | None = None,
    ) -> Tensor:
        """Sums a float32 tensor over all ranks, and adds it to `residual` if there is one."""
        return self._all_reduce(kernels).run(partial, num_tokens, residual, next_norm)

    def project_and_all_reduce(
        self,
        kernels: Kernels,
        project: Projection,
        x: Tensor,
        num_tokens: Tensor,
        residual: Tensor | None,
        next_norm: NextNorm | None,
    ) -> Tensor:
        """Is `all_reduce` of `project(x, num_tokens)`. In a large step on a GPU, the two overlap."""
        return self._all_reduce(kernels).run_overlapped(project, x, num_tokens, residual, next_norm)

    def _all_reduce(self, kernels: Kernels) -> AllReduce:
        assert self.tp_group
        return AllReduce(kernels, self.tp_group, self.allows_all_to_all)

    def merge_dcp_attention(
        self, kernels: Kernels, partial: Tensor, lse: Tensor, num_tokens: Tensor, gate: Tensor | None = None
    ) -> Tensor:
        """Collects every rank's partial attention for this rank's heads, and merges them."""
        group = self.dcp_group
        assert group
        max_tokens, _, head_dim = partial.shape

        # It shares a message with the float32 LSE, so two 16-bit numbers travel as one word.
        words = round_partial(kernels, partial.flatten(1), num_tokens).view(torch.float32)
        if self.dcp_comm_backend == "a2a":
            by_receiver = (max_tokens, group.size, -1)
            partials, lse = kernels.all_to_all([words.view(by_receiver), lse.view(by_receiver)], group, num_tokens)
        else:
            # A library's reduce-scatter sums in an order that depends on the batch, so "ag_rs" gathers every head and
            # keeps this rank's.
            partials, lse = kernels.all_gather([words, lse], group, num_tokens)
            partials = partials.chunk(group.size, 2)[group.rank]
            lse = lse.chunk(group.size, 2)[group.rank]

        by_head = partials.view(kernels.partial_dtype).view(max_tokens, group.size, -1, head_dim)
        return kernels.merge_attention_states(by_head, lse, num_tokens, gate)

    def row_parallel_linear(
        self,
        kernels: Kernels,
        x: Tensor,
        weight: Weight,
        num_tokens: Tensor,
        residual: Tensor | None,
        next_norm: NextNorm | None = None,
    ) -> Tensor:
        """Runs a linear layer whose inputs are sharded, with a float32 result."""
        if self.tp_size == 1:
            return kernels.linear(x, weight, num_tokens, residual=residual, out_dtype=torch.float32)

        def project(rows: Tensor, num_rows: Tensor) -> Tensor:
            return kernels.linear(rows, weight, num_rows, out_dtype=torch.float32)

        return self.project_and_all_reduce(kernels, project, x, num_tokens, residual, next_norm)

    def vocab_parallel_embed(self, kernels: Kernels, weight: Weight, token_ids: Tensor, num_tokens: Tensor) -> Tensor:
        """Looks tokens up in a sharded embedding. A rank contributes zeros for the tokens that it does not hold."""
        if self.tp_size == 1:
            return kernels.embed(weight, token_ids, num_tokens)
        vocab_start = self.rank * weight.out_features
        partial = kernels.embed(weight, token_ids, num_tokens, vocab_start)
        return self.all_reduce(kernels, partial, num_tokens)

    def vocab_parallel_logits(
        self,
        kernels: Kernels,
        hidden_states: Tensor,
        lm_head: Weight,
        num_rows: Tensor,
        norm: RMSNorm | None,
        vocab_size: int,
    ) -> Tensor:
        """Runs a sharded LM head, and gathers its logits."""
        shard = kernels.linear(hidden_states, lm_head, num_rows, norm=norm, out_dtype=torch.float32)
        return self.gather_logits(kernels, shard, num_rows, vocab_size)

    def gather_logits(self, kernels: Kernels, shard: Tensor, num_rows: Tensor, vocab_size: int) -> Tensor:
        """Gives every rank all the logits, so that each samples the same tokens."""
        if self.tp_group is None:
            return shard
        [shards] = kernels.all_gather([shard], self.tp_group, num_rows)
        return shards.flatten(1)[:, :vocab_size]


def _channel_shard(intermediate_size: int, num_ranks: int, rank: int) -> ShardRange:
    block_size = _channel_block_size(intermediate_size, num_ranks)
    num_blocks = intermediate_size // block_size
    blocks = _nonempty_split(num_blocks, num_ranks, rank)
    return _contiguous_shard(num_blocks, blocks).scaled(block_size)


def _channel_block_size(intermediate_size: int, num_ranks: int) -> int:
    even_group_sizes = [size for size in GROUP_SIZES if intermediate_size % (size * num_ranks) == 0]
    if even_group_sizes:
        return max(even_group_sizes)
    has_group_for_each_rank = intermediate_size % GROUP_SIZE == 0 and intermediate_size >= GROUP_SIZE * num_ranks
    return GROUP_SIZE if has_group_for_each_rank else 1


def _contiguous_shard(total: int, part: range) -> ShardRange:
    return ShardRange(total, (part,))


def _nonempty_split(num_items: int, num_parts: int, index: int) -> range:
    """A part is empty only in a layout that `check` refuses. It then gets one item, so that the dry run can finish."""
    return even_split(num_items, num_parts, index) or range(1)
