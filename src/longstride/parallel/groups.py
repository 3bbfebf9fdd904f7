"""The ways in which activations move between ranks."""

import mmap
import os

import torch
import torch.distributed as dist
from torch import Tensor

from longstride.kernels.peers import MAILBOX_LINE, Peers

MAILBOX_BYTES = 8 << 20  # for each rank, in each of its two groups
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13


class Group(Peers):
    """Consecutive ranks, joined by shared memory or else by a process group."""

    def __init__(self, rank: int, size: int, means: "Tensor | dist.ProcessGroup") -> None:
        self.rank, self.size, self._moves = rank % size, size, 0
        self.mailbox = means if isinstance(means, Tensor) else None
        self._group = None if isinstance(means, Tensor) else means

    def move(self, x: Tensor) -> Tensor:
        self._moves += 1
        received = x.new_empty(self.size, *x.shape[1:])
        if len(x) == 1:
            _all_gather(received, x, self._group)
        else:
            dist.all_to_all_single(received, x, group=self._group)
        return received

    def progress(self) -> int:
        """The exchanges that this rank has entered, but for those in a CUDA graph."""
        return (
            self._moves
            if self.mailbox is None
            else int(self.mailbox.view(torch.int32)[(1 + self.rank) * MAILBOX_LINE // 4])
        )

    def interrupt(self) -> None:
        if self.mailbox is not None:
            self.mailbox[0] = 1


def new_mailboxes(size: int) -> int:
    """A file without a name, which no crash can leave behind, and which a small /dev/shm does not limit."""
    descriptor = os.memfd_create("longstride")
    os.ftruncate(descriptor, 2 * size * MAILBOX_BYTES)
    return descriptor


def shared_groups(path: str, rank: int, size: int, context_size: int) -> list[Group]:
    """All ranks, and this one's context group."""
    with open(path, "r+b") as file:
        every, contexts = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8).chunk(2)
    context = contexts.chunk(size // context_size)[rank // context_size]
    return [Group(rank, size, every), Group(rank, context_size, context)]


def distributed_groups(rank: int, size: int, context_size: int) -> list[Group]:
    assert dist.group.WORLD is not None
    context = dist.new_subgroups(context_size)[0] if 1 < context_size < size else dist.group.WORLD
    return [Group(rank, size, dist.group.WORLD), Group(rank, context_size, context)]
