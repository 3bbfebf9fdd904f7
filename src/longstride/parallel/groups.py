"""The ways in which activations move between ranks."""

import mmap
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.communicator import SHARED_BUFFER_LINE, Communicator
from longstride.platform.gpus import GPUS

MAILBOX_BYTES = 8 << 20  # for each rank, in each of its two groups
NEVER = timedelta(days=30)  # the watchdog notices a hang first, and knows whose it is
_TRIAL_WIDTHS = (1, 2**18)  # floats; small and large messages take different protocols, and either can hang

_REMEDIES = {
    "nccl": "set NCCL_DEBUG=INFO to see why, and try NCCL_P2P_DISABLE=1, NCCL_IB_DISABLE=1, "
    "NCCL_SOCKET_IFNAME with the interface that joins the hosts, or in a container a larger --shm-size",
    "xccl": "set CCL_LOG_LEVEL=info to see why, and try FI_TCP_IFACE with the interface that joins the hosts",
    "gloo": "set GLOO_SOCKET_IFNAME to the interface that joins the hosts, and check their firewalls",
}


class Group(Communicator):
    """Consecutive ranks, joined by shared memory or else by a process group."""

    def __init__(self, rank: int, size: int, means: "Tensor | dist.ProcessGroup", side_stream: bool = True) -> None:
        self.rank, self.size, self._moves = rank % size, size, 0
        self.shared_buffer = means if isinstance(means, Tensor) else None
        self._group = None if isinstance(means, Tensor) else means
        self._gather, self._deal = dist.distributed_c10d.AllgatherOptions(), dist.AllToAllOptions()
        self._gather.asyncOp = self._deal.asyncOp = side_stream

    def move(self, x: Tensor) -> Tensor:
        assert self._group
        self._moves += 1
        received = x.new_empty(self.size, *x.shape[1:])
        if len(x) == 1:
            work = self._group._allgather_base(received, x, self._gather)
        else:
            work = self._group.alltoall_base(received, x, [], [], self._deal)
        if work is not None:
            work.wait()
        return received

    def progress(self) -> int:
        """The exchanges that this rank has entered, but for those in a GPU's graph."""
        return (
            self._moves
            if self.shared_buffer is None
            else int(self.shared_buffer.view(torch.int32)[(1 + self.rank) * SHARED_BUFFER_LINE // 4])
        )

    def interrupt(self) -> None:
        if self.shared_buffer is not None:
            self.shared_buffer[0] = 1

    def close(self) -> None:
        """Needs no other rank. NCCL waits until no CUDA graph holds one of its collectives."""
        if self._group:
            self._group.abort()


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


def distributed_groups(store: dist.Store, device: torch.device, rank: int, size: int, context_size: int) -> list[Group]:
    """The same, in process groups of their own, which leave torch.distributed's default one to the caller."""
    every = _distributed_group(dist.PrefixStore("every", store), device, rank, size)
    if not 1 < context_size < size:
        return [every, every]
    return [every, _distributed_group(dist.PrefixStore(str(rank // context_size), store), device, rank, context_size)]


def cannot_connect(library: str, cause: str) -> LongstrideError:
    """The error for process groups that hang or fail at start-up, with the usual remedies."""
    return LongstrideError(f"{library.upper()} could not connect the ranks ({cause}); {_REMEDIES[library]}")


def _distributed_group(store: dist.Store, device: torch.device, rank: int, size: int) -> Group:
    if gpus := GPUS.get(device.type):
        group = Group(rank, size, gpus.process_group(store, rank % size, size, NEVER), gpus.side_stream)
    else:
        group = Group(rank, size, dist.ProcessGroupGloo(store, rank % size, size, NEVER))
    for rows in (1, size):  # NCCL takes its memory on first use, which must come before the caches are sized
        for width in _TRIAL_WIDTHS:
            group.move(torch.zeros(rows, width, device=device)).cpu()  # the copy waits for a GPU's exchange
    return group
