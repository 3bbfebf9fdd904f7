"""The optional op set with which ranks sample without each gathering all logits."""

from abc import abstractmethod

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.all_reduce import AllReduceOps

# A winner is a row of three floats: its sum of score and noise, its token id and its logit.
WINNER_WIDTH = 3
MAX_WINNER_VOCAB_SIZE = 2**24  # float32 holds every id below this


class ShardedSamplingOps(AllReduceOps):
    """A back end that can split `sample` among ranks in two ways, with the same result.

    *By vocabulary*, ranks exchange only winners. That serves outputs after the prompt whose slots ask for no
    log-probabilities, and are greedy or have no top-k, top-p or min-p. The sample is then an argmax, of numbers that
    each depend on one logit. *By output*, rank r owns the r-th run of n outputs, and gets only their logits.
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

    @abstractmethod
    def place_own_logits(self, shards: Tensor, first_output: int, vocab_size: int, layout: Layout) -> Tensor:
        """Returns [outputs, vocab_size] logits: [n, ranks, shard_size] from `first_output` on, and -inf elsewhere."""

    @abstractmethod
    def adopt_samples(self, records: Tensor, samples: Tensor, layout: Layout) -> None:
        """Writes what `sample` writes, from the owners' [n, ranks, SAMPLE_RECORD_WORDS]."""
