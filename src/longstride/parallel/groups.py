"""The communicators that move activations between ranks: shared memory on one host's CPUs, or else a process group."""

import mmap
import os
import sys
from abc import abstractmethod
from contextlib import ExitStack
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.communicator import SHARED_BUFFER_LINE, Communicator
from longstride.kernels.peer_memory import PeerMemory
from longstride.platform.gpus import GPU_PLATFORMS

# A process group never times out in practice. The watchdog notices a hang first, and knows which rank is at fault.
PROCESS_GROUP_TIMEOUT = timedelta(days=30)

_SHARED_BYTES_PER_RANK = 8 << 20  # in each of a rank's two groups
_WARMUP_NUMELS = (1, 2**18)  # small and large messages take different protocols, and either can hang
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "CCL_KVS_IFACE", "FI_TCP_IFACE")
_CONNECTION_ADVICE = {
    "nccl": (
        "set NCCL_DEBUG=INFO to see why, and try NCCL_P2P_DISABLE=1, NCCL_IB_DISABLE=1, "
        "NCCL_SOCKET_IFNAME with the interface that joins the hosts, or in a container a larger --shm-size"
    ),
    "xccl": "set CCL_LOG_LEVEL=info to see why, and try FI_TCP_IFACE with the interface that joins the hosts",
    "gloo": "set GLOO_SOCKET_IFNAME to the interface that joins the hosts, and check their firewalls",
}


class Group(Communicator):
    """A communicator of consecutive ranks, which the watchdog can watch and stop. `rank` counts within the group."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size

    @abstractmethod
    def count_collectives(self) -> int:
        """Counts the collectives that this rank has entered, except those in peer memory or in a GPU's graph."""

    def interrupt(self) -> None:
        """Makes every rank's wait for a collective fail, if the transport allows that."""

    def close(self) -> None:
        """Frees the transport, without waiting for any other rank."""


class SharedMemoryGroup(Group):
    """Holds a buffer that all ranks map. The CPU kernels run their collectives through it themselves."""

    shared_buffer: Tensor

    def __init__(self, rank: int, size: int, shared_buffer: Tensor) -> None:
        super().__init__(rank, size)
        self.shared_buffer = shared_buffer

    def send_and_receive(self, x: Tensor) -> Tensor:
        raise TypeError("collectives over shared memory are run by the CPU kernels")

    def count_collectives(self) -> int:
        counter_offset = (1 + self.rank) * SHARED_BUFFER_LINE  # the first line holds the interrupt flag
        return int(self.shared_buffer[counter_offset:].view(torch.int32)[0])

    def interrupt(self) -> None:
        self.shared_buffer[0] = 1


class DistributedGroup(Group):
    """Runs collectives through a process group of torch.distributed."""

    def __init__(self, rank: int, size: int, process_group: "dist.ProcessGroup", *, async_op: bool) -> None:
        super().__init__(rank, size)
        self._process_group = process_group
        self._num_collectives = 0
        self._peer_mappings = ExitStack()

        self._all_gather_options = dist.distributed_c10d.AllgatherOptions()
        self._all_gather_options.asyncOp = async_op
        self._all_to_all_options = dist.AllToAllOptions()
        self._all_to_all_options.asyncOp = async_op

    def send_and_receive(self, x: Tensor) -> Tensor:
        self._num_collectives += 1
        received = x.new_empty(self.size, *x.shape[1:])
        if len(x) == 1:
            work = self._process_group._allgather_base(received, x, self._all_gather_options)
        else:
            work = self._process_group.alltoall_base(received, x, [], [], self._all_to_all_options)
        if work is not None:
            work.wait()
        return received

    def count_collectives(self) -> int:
        return self._num_collectives

    def attach_peer_memory(self, peers: PeerMemory, mappings: ExitStack) -> None:
        """`mappings` frees the memory when the group closes."""
        self.peer_memory = peers
        self._peer_mappings = mappings

    def interrupt(self) -> None:
        if self.peer_memory:
            self.peer_memory.interrupt_flag[0] = 1

    def close(self) -> None:
        """NCCL's abort waits until no CUDA graph holds one of its collectives."""
        self._process_group.abort()
        self._peer_mappings.close()


class Groups(NamedTuple):
    tp: Group  # all ranks
    dcp: Group  # the ranks that share this one's KV cache


def create_shared_memory(world_size: int) -> int:
    """Creates the memory for `open_shared_memory_groups`, and returns its file descriptor.

    The file has no name, so no crash can leave it behind, and a small /dev/shm does not limit it.
    """
    fd = os.memfd_create("longstride")
    os.ftruncate(fd, 2 * world_size * _SHARED_BYTES_PER_RANK)
    return fd


def open_shared_memory_groups(path: str, rank: int, world_size: int, dcp_size: int) -> Groups:
    with open(path, "r+b") as file:
        memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    tp_buffer, dcp_buffers = memory.chunk(2)

    dcp_group_index, dcp_rank = divmod(rank, dcp_size)
    dcp_buffer = dcp_buffers.chunk(world_size // dcp_size)[dcp_group_index]
    return Groups(
        tp=SharedMemoryGroup(rank, world_size, tp_buffer),
        dcp=SharedMemoryGroup(dcp_rank, dcp_size, dcp_buffer),
    )


def create_distributed_groups(
    store: dist.Store, device: torch.device, rank: int, world_size: int, dcp_size: int
) -> Groups:
    """Creates process groups of our own, which leaves torch.distributed's default group to the caller."""
    tp_group = _new_distributed_group(dist.PrefixStore("tp", store), device, rank, world_size)
    if dcp_size in (1, world_size):  # with 1, the DCP group is never used
        return Groups(tp=tp_group, dcp=tp_group)

    dcp_group_index, dcp_rank = divmod(rank, dcp_size)
    dcp_store = dist.PrefixStore(f"dcp{dcp_group_index}", store)
    return Groups(tp=tp_group, dcp=_new_distributed_group(dcp_store, device, dcp_rank, dcp_size))


def default_to_loopback() -> None:
    """Keeps the collective libraries of ranks on one host off the network, unless the user has chosen an interface."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    for variable in _INTERFACE_VARIABLES:
        os.environ.setdefault(variable, interface)


def connection_error(device: torch.device, cause: str) -> LongstrideError:
    """Builds the error for process groups that hang or fail at start-up, with the usual remedies."""
    platform = GPU_PLATFORMS.get(device.type)
    backend = platform.dist_backend if platform else "gloo"
    return LongstrideError(f"{backend.upper()} could not connect the ranks ({cause}); {_CONNECTION_ADVICE[backend]}")


def _new_distributed_group(store: dist.Store, device: torch.device, rank: int, size: int) -> Group:
    platform = GPU_PLATFORMS.get(device.type)
    if platform:
        process_group = platform.new_process_group(store, rank, size, PROCESS_GROUP_TIMEOUT)
        group = DistributedGroup(rank, size, process_group, async_op=platform.has_collective_stream)
    else:
        process_group = dist.ProcessGroupGloo(store, rank, size, PROCESS_GROUP_TIMEOUT)
        group = DistributedGroup(rank, size, process_group, async_op=True)

    # NCCL allocates its memory on first use, which must come before the caches are sized.
    for num_parts in (1, size):  # an all-gather, and an all-to-all
        for numel in _WARMUP_NUMELS:
            received = group.send_and_receive(torch.zeros(num_parts, numel, device=device))
            received.cpu()  # waits for a GPU's collective
    return group
