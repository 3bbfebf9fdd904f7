"""How a step reaches other ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

# A mailbox starts as zeros. It begins with lines of this many bytes, of which only the first int32 is used: one that
# is set to make every wait fail, and then for each rank the number of rounds of exchanges that it has entered.
SHARED_BUFFER_LINE = 128


class Communicator(ABC):
    """The ranks of a group, which make the same exchanges in the same order."""

    rank: int
    size: int
    shared_buffer: Tensor | None = None  # uint8 memory that they all map, if they are on one host's CPUs

    @abstractmethod
    def move(self, x: Tensor) -> Tensor:
        """Dense [1, ...] goes to all ranks, and of dense [size, ...] each gets its own. Gives [size, ...] by sender."""

    def exchange(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """`Kernels.exchange` of all rows, in one `move`."""
        by_rank = [part[None] if part.dim() == 2 else part.transpose(0, 1) for part in parts]
        received = self.move(torch.cat(by_rank, 2) if len(parts) > 1 else by_rank[0].contiguous())
        return list(received.transpose(0, 1).split_with_sizes([part.shape[-1] for part in parts], 2))
