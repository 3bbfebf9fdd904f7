"""The optional op set with which ranks sample from their own shards of the vocabulary, and exchange only winners."""

from abc import abstractmethod

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels

# A winner is a row of three floats: its sum of score and noise, its token id and its logit.
WINNER_WIDTH = 3
MAX_WINNER_VOCAB_SIZE = 2**24  # float32 holds every id below this


class ShardedSamplingOps(Kernels):
    """A back end that can run `sample` in two halves, with the same result.

    That holds for outputs after the prompt whose slots ask for no log-probabilities, and are greedy or have no top-k,
    top-p or min-p. The sample is then an argmax, of numbers that each depend on one logit.
    """

    @abstractmethod
    def pad_logits(self, shard: Tensor, vocab_start: int, vocab_size: int, num_rows: Tensor) -> Tensor:
        """Returns [rows, vocab_size] logits: those of the shard that fit from `vocab_start` on, and -inf elsewhere."""

    @abstractmethod
    def find_winners(self, logits: Tensor, sampling_records: Tensor, layout: Layout) -> Tensor:
        """Returns the token that `sample` would choose for each output, as float32 [outputs, WINNER_WIDTH].

        A logit that is NaN or +inf wins, with +inf as its sum.
        """

    @abstractmethod
    def merge_winners(self, winners: Tensor, samples: Tensor, layout: Layout) -> None:
        """Chooses the best of [outputs, ranks, WINNER_WIDTH], and writes what `sample` writes."""
