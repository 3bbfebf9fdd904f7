"""The ops of a GPU's all-reduce, which ends in the next layer's RMSNorm, and overlaps with GEMMs in a large step."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.ops.branch import Branch
from longstride.kernels.ops.core import Kernels
from longstride.kernels.peer_memory import MESSAGE_BYTES, PeerMemory
from longstride.kernels.weights import RMSNorm

MAX_PEER_TOKENS = 256  # no collective of a larger tier passes through peer memory


class NextNorm(NamedTuple):
    """The RMSNorm that follows an all-reduce, and the matrix of the activations' type that gets its result."""

    norm: RMSNorm
    out: Tensor


class SumOutput(NamedTuple):
    """Where an all-reduce leaves its result."""

    tensor: Tensor  # [tokens, width], in float32 or, unless it is the residual, in `partial_dtype`
    is_residual: bool  # whether the sum is added to the tensor
    next_norm: NextNorm | None = None  # it reads the tensor's new values

    def rows(self, rows: slice) -> "SumOutput":
        next_norm = NextNorm(self.next_norm.norm, self.next_norm.out[rows]) if self.next_norm else None
        return SumOutput(self.tensor[rows], self.is_residual, next_norm)


class AllReduceOps(Kernels):
    """Without these ops, an all-reduce ends in `Kernels.sum_ranks`, and overlaps with nothing."""

    @property
    def can_fork_exchange(self) -> bool:
        """Whether `fork_exchange` is worth dividing a GEMM for."""
        return True

    @abstractmethod
    def new_matrix(self, max_tokens: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocates unwritten scratch memory, by default of the activations' type."""

    @abstractmethod
    def finish_all_reduce(self, partials: Tensor, num_tokens: Tensor, out: SumOutput) -> None:
        """Computes `sum_ranks`, and then any norm. That norm's last bits may differ from those of `rms_norm`."""

    @abstractmethod
    def split_num_tokens(self, num_tokens: Tensor, chunk_size: int, num_chunks: int) -> list[Tensor]:
        """Returns the `num_tokens` of each chunk of `chunk_size` rows."""

    def fork_exchange(self, run: Callable[[], Tensor]) -> Branch[Tensor]:
        """Is `fork` for a branch with collectives, whose tensors all have more than MAX_PEER_TOKENS rows."""
        return Branch(run())


class PeerMemoryOps(AllReduceOps):
    """Runs small collectives through a group's `peer_memory`. That includes `all_gather` and `all_to_all`."""

    def fits_peer_all_reduce(self, max_tokens: int, width: int) -> bool:
        """Returns whether `peer_all_reduce` takes a matrix of this shape."""
        return max_tokens <= MAX_PEER_TOKENS and width * self.partial_dtype.itemsize <= MESSAGE_BYTES

    @abstractmethod
    def peer_all_reduce(
        self, partial: Tensor, peers: PeerMemory, num_tokens: Tensor, out: SumOutput, *, is_two_shot: bool
    ) -> None:
        """Rounds a float32 matrix to `partial_dtype`, and gives the bits of `finish_all_reduce` for all ranks' parts.

        In one shot, every rank gets all parts. In two, each sums some columns, and then sends the others its sums.
        """
