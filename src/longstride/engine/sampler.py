"""Samples a step's tokens from the LM head's logits, of which each rank has a shard."""

from dataclasses import dataclass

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

    @property
    def can_merge_winners(self) -> bool:
        has_ops = isinstance(self.kernels, ShardedSamplingOps)
        return has_ops and self.parallel.tp_size > 1 and self.vocab_size <= MAX_WINNER_VOCAB_SIZE

    def sample_from_all_logits(self, shard: Tensor, samples: Tensor, layout: Layout) -> None:
        kernels = self.kernels
        logits = self.parallel.gather_logits(kernels, shard, layout.num_outputs, self.vocab_size)
        kernels.apply_bias_and_bitmask(logits, self.bias_and_bitmask, layout.num_outputs)
        kernels.sample(logits, self.sampling_records, samples, layout)

    def sample_from_winners(self, shard: Tensor, samples: Tensor, layout: Layout) -> None:
        """Exchanges three numbers for each output. It serves a step in which no request `needs_all_logits`."""
        ops = self.kernels.require(ShardedSamplingOps)
        group = self.parallel.tp_group
        assert group
        vocab_start = group.rank * shard.shape[1]

        logits = ops.pad_logits(shard, vocab_start, self.vocab_size, layout.num_outputs)
        ops.apply_bias_and_bitmask(logits, self.bias_and_bitmask, layout.num_outputs)
        own_winners = ops.find_winners(logits, self.sampling_records, layout)
        [winners] = ops.all_gather([own_winners], group, layout.num_outputs)
        ops.merge_winners(winners, samples, layout)
