"""The sampling ops of the Triton back end."""

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.ops.sharded_sampling import ShardedSamplingOps
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.sampling.bias_and_bitmask import apply_bias_and_bitmask
from longstride.kernels.triton.sampling.owned_outputs import adopt_samples, place_own_logits
from longstride.kernels.triton.sampling.sample import sample
from longstride.kernels.triton.sampling.winners import find_winners, merge_winners, pad_logits


class TritonSamplingOps(TritonBase, ShardedSamplingOps):
    """Implements the ops that turn logits into tokens."""

    def apply_bias_and_bitmask(self, logits: Tensor, bias_and_bitmask: BiasAndBitmask, num_rows: Tensor) -> None:
        apply_bias_and_bitmask(self.gpu, logits, bias_and_bitmask, num_rows)

    def sample(self, logits: Tensor, sampling_records: Tensor, samples: Tensor, layout: Layout) -> None:
        sample(self.gpu, logits, sampling_records, samples, layout)

    def pad_logits(self, shard: Tensor, vocab_start: int, vocab_size: int, num_rows: Tensor) -> Tensor:
        return pad_logits(self.gpu, shard, vocab_start, vocab_size, num_rows)

    def find_winners(self, logits: Tensor, sampling_records: Tensor, layout: Layout) -> Tensor:
        return find_winners(self.gpu, logits, sampling_records, layout)

    def merge_winners(self, winners: Tensor, samples: Tensor, layout: Layout) -> None:
        merge_winners(self.gpu, winners, samples, layout)

    def place_own_logits(self, shards: Tensor, first_output: int, vocab_size: int, layout: Layout) -> Tensor:
        return place_own_logits(self.gpu, shards, first_output, vocab_size, layout)

    def adopt_samples(self, records: Tensor, samples: Tensor, layout: Layout) -> None:
        adopt_samples(self.gpu, records, samples, layout)
