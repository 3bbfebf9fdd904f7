"""The transport through which a step's collectives reach other ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from longstride.kernels.peer_memory import PeerMemory

# A shared buffer starts as zeros. Its header is made of lines of this many bytes, each of which holds one int32. The
# first is a flag that makes every wait fail. Then each rank has one that counts the exchange rounds it has entered.
SHARED_BUFFER_LINE = 128


class Communicator(ABC):
    """A group of ranks, all of which run the same collectives in the same order."""

    rank: int
    size: int
    shared_buffer: Tensor | None = None  # uint8 memory that every rank maps, if all are on one host's CPUs
    peer_memory: PeerMemory | None = None  # the same for one host's GPUs, if they can write to one another

    @abstractmethod
    def send_and_receive(self, x: Tensor) -> Tensor:
        """Sends a contiguous tensor, and returns what was received: [sender, ...].

        A tensor of [1, ...] goes to every rank (all-gather). Of [size, ...], each rank gets its own part (all-to-all).
        """

    def exchange(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Runs `Kernels.all_gather` or `Kernels.all_to_all`, as the shapes say, on all rows and in one message."""
        by_receiver = [_receiver_first(tensor) for tensor in tensors]
        message = torch.cat(by_receiver, 2) if len(tensors) > 1 else by_receiver[0].contiguous()
        received = self.send_and_receive(message).transpose(0, 1)

        widths = [tensor.shape[-1] for tensor in tensors]
        return list(received.split_with_sizes(widths, 2))


def _receiver_first(tensor: Tensor) -> Tensor:
    """Views [rows, width] as [1, rows, width], and [rows, receiver, width] as [receiver, rows, width]."""
    if tensor.dim() == 2:
        return tensor[None]
    return tensor.transpose(0, 1)
