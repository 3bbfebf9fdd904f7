"""Samples a step's tokens from the LM head's logits, of which each rank has a shard."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from longstride.engine.protocol import SamplingSpec
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.ops.sharded_sampling import MAX_WINNER_VOCAB_SIZE, ShardedSamplingOps
from longstride.parallel.state import ParallelState


def needs_all_logits(sampling: SamplingSpec) -> bool:
    """Whether a request's samples depend on more than the winner of each shard."""
    if sampling.logprobs is not None or sampling.prompt_logprobs is not None:
        return True
    has_filter = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
    return has_filter and sampling.temperature > 0


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Has two ways to sample, which give the same tokens on every rank."""

    kernels: Kernels
    parallel: ParallelState
    vocab_size: int
    bias_and_bitmask: BiasAndBitmask
    sampling_records: Tensor
    suppression: BiasAndBitmask | None = None  # of the tokens that the model must never generate

    @property
    def can_merge_winners(self) -> bool:
        has_ops = isinstance(self.kernels, ShardedSamplingOps)
        return has_ops and self.parallel.tp_size > 1 and self.vocab_size <= MAX_WINNER_VOCAB_SIZE

    def sample_from_all_logits(self, shard: Tensor, samples: Tensor, layout: Layout) -> None:
        """Serves any step. If the tier has an output for each rank, only one rank gets an output's logits."""
        kernels = self.kernels
        can_divide = self.parallel.allows_all_to_all and 1 < self.parallel.tp_size <= layout.max_outputs
        if can_divide and isinstance(kernels, ShardedSamplingOps):
            self._sample_own_outputs(kernels, shard, samples, layout)
        else:
            logits = self.parallel.gather_logits(kernels, shard, layout.num_outputs, self.vocab_size)
            self._sample(logits, samples, layout)

    def _sample_own_outputs(self, ops: ShardedSamplingOps, shard: Tensor, samples: Tensor, layout: Layout) -> None:
        group = self.parallel.tp_group
        assert group
        num_owned = math.ceil(layout.max_outputs / group.size)
        num_padding_rows = group.size * num_owned - layout.max_outputs
        if num_padding_rows:
            shard = torch.nn.functional.pad(shard, (0, 0, 0, num_padding_rows))

        [num_rows] = ops.split_num_tokens(layout.num_outputs, num_owned, num_chunks=1)  # rank 0's, which has the most
        by_owner = shard.view(group.size, num_owned, -1).transpose(0, 1)
        [shards] = ops.all_to_all([by_owner], group, num_rows)
        logits = ops.place_own_logits(shards, group.rank * num_owned, self.vocab_size, layout)

        records = samples.new_empty(group.size, num_owned, samples.shape[1])
        self._sample(logits, records.flatten(0, 1)[: layout.max_outputs], layout)
        [all_records] = ops.all_gather([records[group.rank]], group, num_rows)
        ops.adopt_samples(all_records, samples, layout)

    def _sample(self, logits: Tensor, samples: Tensor, layout: Layout) -> None:
        self._apply_bias_and_bitmask(logits, layout)
        self.kernels.sample(logits, self.sampling_records, samples, layout)

    def _apply_bias_and_bitmask(self, logits: Tensor, layout: Layout) -> None:
        if self.suppression:
            self.kernels.apply_bias_and_bitmask(logits, self.suppression, layout.num_outputs)
        self.kernels.apply_bias_and_bitmask(logits, self.bias_and_bitmask, layout.num_outputs)

    def sample_from_winners(self, shard: Tensor, samples: Tensor, layout: Layout) -> None:
        """Exchanges three numbers for each output. It serves a step in which no request `needs_all_logits`."""
        ops = self.kernels.require(ShardedSamplingOps)
        group = self.parallel.tp_group
        assert group
        vocab_start = group.rank * shard.shape[1]

        logits = ops.pad_logits(shard, vocab_start, self.vocab_size, layout.num_outputs)
        self._apply_bias_and_bitmask(logits, layout)
        own_winners = ops.find_winners(logits, self.sampling_records, layout)
        [winners] = ops.all_gather([own_winners], group, layout.num_outputs)
        ops.merge_winners(winners, samples, layout)
