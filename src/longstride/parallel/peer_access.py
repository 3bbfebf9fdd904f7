"""Gives a group of NVIDIA GPUs on one host its `PeerMemory`, if a trial shows that it works.

A driver may report peer access that silently loses writes, as behind some PCIe switches and IOMMUs. So the ranks run
real all-reduces through the new memory, under a deadline, and compare them with NCCL's.
"""

import os
import socket
import time
from contextlib import ExitStack
from typing import Any

import torch
from msgspec import msgpack
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.ops.all_reduce import MAX_PEER_TOKENS, PeerMemoryOps, SumOutput
from longstride.kernels.peer_memory import MAX_PEERS, PeerMemory, peer_buffer_bytes
from longstride.parallel.groups import DistributedGroup
from longstride.parallel.watchdog import AwakeClock
from longstride.platform import cuda_driver

TRIAL_SECONDS = 10
_TRIAL_WIDTH = 512
_NUM_TRIAL_ALL_REDUCES = 3  # so that every inbox is used again
_POLL_SECONDS = 0.002
_MAX_OBJECT_BYTES = 512


def connect_peers(kernels: PeerMemoryOps, group: DistributedGroup) -> str | None:
    """Sets the group's `peer_memory` on all ranks or on none. Returns the cause if ranks on one host go without."""
    is_disabled = os.environ.get("NCCL_P2P_DISABLE", "0") != "0"  # users set it where peer access hangs
    hosts = set(_all_gather_object(group, kernels.device, None if is_disabled else socket.gethostname()))
    if len(hosts) > 1 or None in hosts:
        return None
    if group.size > MAX_PEERS:
        return f"it joins at most {MAX_PEERS} GPUs"

    with ExitStack() as mappings:
        try:
            peers = _map_buffers(group, kernels.device, mappings)
            _raise_any_fault(group, kernels.device, _run_trial(kernels, group, peers))
        except LongstrideError as error:
            return str(error)
        mappings.callback(cuda_driver.set_context, cuda_driver.current_context())  # another thread closes the group
        group.attach_peer_memory(peers, mappings.pop_all())
    return None


def _map_buffers(group: DistributedGroup, device: torch.device, mappings: ExitStack) -> PeerMemory:
    """Every rank takes part in each collective here, even after a failure of its own."""
    fault = None
    own_address = 0
    own_handle = b""
    try:
        own_address = cuda_driver.allocate_zeros(peer_buffer_bytes(group.size))
        mappings.callback(cuda_driver.free, own_address)
        own_handle = cuda_driver.export_handle(own_address)
    except LongstrideError as error:
        fault = f"cannot share its memory: {error}"
    _raise_any_fault(group, device, fault)

    addresses = [own_address] * group.size
    for rank, handle in enumerate(_all_gather_object(group, device, own_handle)):
        try:
            if rank != group.rank:
                addresses[rank] = cuda_driver.open_handle(handle)
                mappings.callback(cuda_driver.close_handle, addresses[rank])
        except LongstrideError as error:
            fault = f"cannot map rank {rank}'s memory: {error}"
    _raise_any_fault(group, device, fault)

    interrupt_flag = torch.zeros(1, dtype=torch.int32, pin_memory=True)
    return PeerMemory(group.rank, tuple(addresses), interrupt_flag)


def _run_trial(kernels: PeerMemoryOps, group: DistributedGroup, peers: PeerMemory) -> str | None:
    """Returns what went wrong on this rank, if anything did."""
    device = kernels.device
    generator = torch.Generator().manual_seed(group.rank)
    shape = (_NUM_TRIAL_ALL_REDUCES, MAX_PEER_TOKENS, _TRIAL_WIDTH)
    partials = torch.randint(8, shape, generator=generator).float().to(device)  # no sum of these is rounded
    sums = torch.zeros_like(partials)

    def launch(num_tokens: int) -> None:
        count = torch.tensor([num_tokens], dtype=torch.int32, device=device)
        for partial, out in zip(partials, sums, strict=True):
            kernels.peer_all_reduce(partial, peers, count, SumOutput(out, is_residual=False), is_two_shot=False)

    launch(num_tokens=0)  # compiles the kernel, and NCCL's collective then lets all ranks start together
    expected = group.send_and_receive(partials[None]).cpu().sum(0)
    launch(MAX_PEER_TOKENS)
    if not _ends_in_time(peers.interrupt_flag):
        return f"received nothing from a peer in {TRIAL_SECONDS} s"
    return None if torch.equal(sums.cpu(), expected) else "received wrong values"


def _ends_in_time(interrupt_flag: Tensor) -> bool:
    """Waits for the kernels that have been launched, and interrupts them at the deadline."""
    stream = torch.cuda.current_stream()
    clock = AwakeClock(1)
    while not stream.query():
        if clock.now() > TRIAL_SECONDS:
            interrupt_flag[0] = 1
            stream.synchronize()
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _raise_any_fault(group: DistributedGroup, device: torch.device, own_fault: str | None) -> None:
    """Raises on every rank if any has a fault."""
    for rank, fault in enumerate(_all_gather_object(group, device, own_fault)):
        if fault:
            raise LongstrideError(f"rank {rank} {fault}")


def _all_gather_object(group: DistributedGroup, device: torch.device, value: object) -> list[Any]:
    encoded = msgpack.encode(value)
    message = torch.zeros(1, 1 + _MAX_OBJECT_BYTES, dtype=torch.int32)
    message[0, : 1 + len(encoded)] = torch.tensor([len(encoded), *encoded])
    received = group.send_and_receive(message.to(device)).tolist()
    return [msgpack.decode(bytes(padded[:length])) for length, *padded in received]
