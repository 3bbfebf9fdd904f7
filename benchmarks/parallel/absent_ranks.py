"""Lets rank 0 of a tensor-parallel layout run alone on one GPU. Its tokens mean nothing, and its work is real."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from longstride.kernels.communicator import Communicator
from longstride.kernels.peer_memory import LANE_COUNTER_BYTES, NUM_LANES, PeerMemory, peer_buffer_bytes
from longstride.parallel.launch import RankPlacement
from longstride.parallel.ranks import RankCoordinator
from longstride.parallel.state import ParallelState
from longstride.platform.gpus import GpuPlatform

_NUM_LIBRARY_BLOCKS = 24  # about as many as NCCL takes on NVLink, each of which keeps a GEMM's block off its SM
_MAX_RECEIVED_BYTES = 2**29
_LAST_ROUND = 2**62


class Link(NamedTuple):
    """What is assumed of an interconnect."""

    name: str
    bytes_per_ns: float  # out of one GPU
    library_call_ns: float
    peer_round_ns: float  # what a round takes more than within one GPU


NO_LINK = Link("none", float("inf"), 0, 0)
LINKS = (Link("NVLink", 360, 10_000, 2_500), Link("PCIe", 25, 20_000, 5_000))


class AbsentGroup(Communicator):
    """A library collective returns noise, after a kernel that holds some SMs for as long as a link would need.

    The kernels of peer memory run as they are. They write to buffers on this GPU, where every peer seems to have come.
    """

    def __init__(self, size: int, device_type: str) -> None:
        self.rank = 0
        self.size = size
        self._link = torch.zeros(2, device=device_type)
        self.set_link(NO_LINK)
        if self._link.is_cuda:
            self._stream = torch.cuda.Stream()  # as in NCCL, collectives wait for one another
            self._received = torch.randn(_MAX_RECEIVED_BYTES // 2, dtype=torch.bfloat16, device=device_type)
            self._buffers = torch.zeros(size, peer_buffer_bytes(size), dtype=torch.uint8, device=device_type)
            counters = self._buffers[0, : NUM_LANES * LANE_COUNTER_BYTES].view(torch.int64).view(NUM_LANES, -1)
            counters[:, 1:] = _LAST_ROUND
            addresses = tuple(buffer.data_ptr() for buffer in self._buffers)
            self.peer_memory = PeerMemory(0, addresses, torch.zeros(1, dtype=torch.int32, pin_memory=True))

    def set_link(self, link: Link) -> None:
        """Steps that are already captured follow it too."""
        self._link.copy_(torch.tensor([link.library_call_ns, link.bytes_per_ns]))

    def send_and_receive(self, x: Tensor) -> Tensor:
        if not x.is_cuda:
            return x.expand(self.size, *x.shape[1:]).contiguous()

        num_bytes = float((self.size - 1) * x[0].nbytes)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            hold_sms_kernel[(_NUM_LIBRARY_BLOCKS,)](self._link, num_bytes, num_warps=16)
        torch.cuda.current_stream().wait_stream(self._stream)

        received = self._received.view(x.dtype)[: self.size * x[0].numel()]  # a copy would add to the link's time
        return received.view(self.size, *x.shape[1:])


class LoneRank(RankCoordinator):
    """Is rank 0, and starts no other."""

    def __init__(self, group: AbsentGroup) -> None:
        parallel = ParallelState(tp_size=group.size, tp_group=group, dcp_group=group)
        super().__init__(parallel, RankPlacement(rank=0, local_rank=0, local_world_size=1), timeout_seconds=60)

    def claim_device(self, platform: GpuPlatform | None) -> int:
        return 1

    def connect(self, device: torch.device, worker_module: str, work: object) -> None:
        pass


@triton.jit
def hold_sms_kernel(link_ptr, num_bytes):
    end = globaltimer() + (tl.load(link_ptr) + num_bytes / tl.load(link_ptr + 1)).to(tl.int64)
    while globaltimer() < end:
        pass
