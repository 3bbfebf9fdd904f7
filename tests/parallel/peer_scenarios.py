"""What each rank does in `test_peer_memory`. In Triton's interpreter, a mapped file stands in for the GPUs' memory."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import copy
from unittest import mock

import torch
import torch.distributed as dist

from longstride.kernels.ops.all_reduce import MAX_PEER_TOKENS, NextNorm
from longstride.kernels.peer_memory import PeerMemory, peer_buffer_bytes
from longstride.kernels.weights import RMSNorm, WeightFormat
from longstride.parallel import all_reduce
from longstride.parallel.groups import create_distributed_groups
from longstride.parallel.state import ParallelState
from tests.backends import GPU, new_kernels

WIDTH = 5120 if GPU else 80  # neither is a power of two
MAX_TOKENS = MAX_PEER_TOKENS if GPU else 2
TOKEN_COUNTS = [1, MAX_TOKENS, 0, 131, 2] if GPU else [2, 1]  # lanes get unequal numbers of rounds


class Rank:
    """Runs collectives through peer memory, and through the library."""

    def __init__(self, dtype):
        self.kernels = new_kernels("triton", dtype)
        store, self.index, self.size = next(dist.rendezvous("env://"))
        self.group = create_distributed_groups(store, self.kernels.device, self.index, self.size, dcp_size=1).tp
        self.library_group = copy(self.group)
        self.num_tokens = torch.zeros(1, dtype=torch.int32, device=self.kernels.device)

    def connect(self, folder):
        if GPU:
            from longstride.parallel.peer_access import connect_peers

            assert connect_peers(self.kernels, self.group) is None
            return

        num_bytes = peer_buffer_bytes(self.size)
        self.memory = torch.from_file(str(folder / "buffers"), True, self.size * num_bytes, dtype=torch.uint8)
        addresses = tuple(buffer.data_ptr() for buffer in self.memory.split(num_bytes))
        self.group.attach_peer_memory(PeerMemory(self.index, addresses, torch.zeros_like(self.num_tokens)), ExitStack())

    def parallel(self, group):
        return ParallelState(self.index, self.size, self.size, tp_group=group, dcp_group=group)

    def random(self, *shape):
        """All ranks draw the same numbers."""
        return torch.randn(shape).to(self.kernels.device)

    def compare(self, collective, inputs):
        """Replays `collective(parallel)` on new inputs, and yields its results, which both transports must agree on."""
        results = {}

        def capture(group):
            def step():
                results[group] = collective(self.parallel(group))

            return self.kernels.capture(step)

        self.num_tokens.zero_()
        replays = {group: capture(group) for group in (self.group, self.library_group)}
        for index, count in enumerate(TOKEN_COUNTS):
            self.num_tokens.fill_(count)
            for tensor in inputs:
                tensor.copy_(self.random(*tensor.shape))
            if index % self.size == self.index:
                time.sleep(0.02)  # the others wait for this rank

            copies = []
            for group, replay in replays.items():
                replay()
                copies.append([tensor[:count].to("cpu", copy=True) for tensor in results[group]])
            torch.testing.assert_close(*copies, rtol=0, atol=0)
            yield copies[0]


def check_all_reduce(rank):
    kernels = rank.kernels
    partials = rank.random(rank.size, MAX_TOKENS, WIDTH)
    before = rank.random(MAX_TOKENS, WIDTH)
    norm = RMSNorm(rank.random(WIDTH), 1e-6)

    def twice(parallel):
        """With no library call between the two, a fast rank sends the second while a slow one reads the first."""
        next_norm = NextNorm(norm, kernels.new_matrix(MAX_TOKENS, WIDTH))
        with mock.patch.object(all_reduce, "prefers_two_shots", return_value=False):
            total = parallel.all_reduce(kernels, partials[rank.index], rank.num_tokens)
        with mock.patch.object(all_reduce, "prefers_two_shots", return_value=True):
            residual = parallel.all_reduce(
                kernels, partials[-1 - rank.index], rank.num_tokens, before.clone(), next_norm
            )
        return total, residual, next_norm.out

    for total, residual, normalized in rank.compare(twice, [partials, before]):
        count = len(total)
        parts = partials[:, :count].cpu().to(kernels.partial_dtype).float()
        assert torch.equal(total, sum(parts).to(kernels.partial_dtype).float())
        assert torch.equal(residual, before[:count].cpu() + sum(parts.flip(0)).to(kernels.partial_dtype))
        expected = torch.rms_norm(residual, [WIDTH], norm.weight.cpu(), norm.eps)
        torch.testing.assert_close(normalized, expected.to(kernels.dtype))


def check_dcp_collectives(rank):
    kernels = rank.kernels
    wide = rank.random(rank.size, MAX_TOKENS, 1100)  # more than one tile
    attention = rank.random(rank.size, MAX_TOKENS, 3 * rank.size, 32)
    lse = rank.random(rank.size, MAX_TOKENS, 3 * rank.size)

    def gather_and_merge(parallel):
        gathered = kernels.all_gather(wide[rank.index].split([1090, 3, 7], 1), parallel.dcp_group, rank.num_tokens)
        merged = parallel.merge_dcp_attention(kernels, attention[rank.index], lse[rank.index], rank.num_tokens)
        return merged, *gathered

    for merged, *gathered in rank.compare(gather_and_merge, [wide, attention, lse]):
        count = len(merged)
        assert torch.equal(torch.cat(gathered, 2), wide[:, :count].transpose(0, 1).cpu())
        all_heads = (attention.to(kernels.partial_dtype) * lse.softmax(0)[..., None]).sum(0)
        expected = all_heads.chunk(rank.size, 1)[rank.index].flatten(1)[:count]
        torch.testing.assert_close(merged, expected.cpu().to(kernels.dtype))


def check_overlap(rank):
    """The second half of the rows is multiplied while NCCL sends the first."""
    kernels = rank.kernels
    weight = kernels.new_weight(WIDTH, 256, WeightFormat(str(kernels.dtype).removeprefix("torch.")))
    kernels.pack(weight, 0, rank.random(WIDTH, 256).to(kernels.dtype))
    x = rank.random(rank.size, 1024, 256).to(kernels.dtype)[rank.index]
    norm = RMSNorm(rank.random(WIDTH), 1e-6)
    parallel = rank.parallel(rank.group)
    residuals = torch.zeros(2, 1024, WIDTH, device=kernels.device)
    normalized = torch.zeros_like(residuals, dtype=kernels.dtype)

    def both_ways():
        parallel.row_parallel_linear(kernels, x, weight, rank.num_tokens, residuals[0], NextNorm(norm, normalized[0]))
        partial = kernels.linear(x, weight, rank.num_tokens, out_dtype=torch.float32)
        parallel.all_reduce(kernels, partial, rank.num_tokens, residuals[1], NextNorm(norm, normalized[1]))

    rank.num_tokens.zero_()
    replay = kernels.capture(both_ways)
    for count in (900, 300):
        rank.num_tokens.fill_(count)
        replay()
        assert torch.equal(*residuals)
        assert torch.equal(*normalized)
    assert normalized[:, :900].any(2).all()
    assert not residuals[:, 900:].any()


def check_interrupt(rank):
    """Rank 0 waits for ranks that never come."""
    if rank.index == 0:
        rank.num_tokens.fill_(1)
        partial = rank.random(MAX_TOKENS, WIDTH)
        threading.Timer(0.3, rank.group.interrupt).start()
        rank.parallel(rank.group).all_reduce(rank.kernels, partial, rank.num_tokens).cpu()
        assert rank.group.peer_memory.interrupt_flag[0] == 1
    rank.group.send_and_receive(rank.num_tokens[None]).cpu()


def check_failed_trials(rank):
    from longstride.parallel import peer_access
    from longstride.platform import cuda_driver

    def fault_when_rank_1_opens_with(open_handle):
        with mock.patch.object(cuda_driver, "open_handle", open_handle if rank.index == 1 else cuda_driver.open_handle):
            return peer_access.connect_peers(rank.kernels, rank.group)

    open_handle = cuda_driver.open_handle
    assert fault_when_rank_1_opens_with(lambda handle: open_handle(bytes(len(handle)))).startswith("rank 1 cannot map")

    elsewhere = cuda_driver.allocate_zeros(peer_buffer_bytes(rank.size))  # rank 1's writes get lost
    with mock.patch.object(peer_access, "TRIAL_SECONDS", 1):
        assert fault_when_rank_1_opens_with(lambda handle: elsewhere).startswith("rank 0 received nothing")
    assert rank.group.peer_memory is None


def check_closing_frees_memory(rank):
    """An engine closes its groups on a new thread."""
    from cuda.bindings import driver

    from longstride.parallel.peer_access import connect_peers

    group = copy(rank.group)
    assert connect_peers(rank.kernels, group) is None

    def count_mapped_buffers():
        statuses = [driver.cuMemGetAddressRange(address)[0] for address in group.peer_memory.addresses]
        return statuses.count(driver.CUresult.CUDA_SUCCESS)

    assert count_mapped_buffers() == rank.size
    with mock.patch.object(group, "_process_group"), ThreadPoolExecutor(1) as executor:
        executor.submit(group.close).result()
    assert count_mapped_buffers() == 0


def check_everything(folder, dtype):
    torch.manual_seed(0)
    rank = Rank(dtype)
    if GPU:
        check_failed_trials(rank)
        check_closing_frees_memory(rank)
    rank.connect(folder)

    check_all_reduce(rank)
    check_dcp_collectives(rank)
    if GPU:
        check_overlap(rank)
    check_interrupt(rank)
    os._exit(0)  # NCCL cannot close while a graph holds one of its collectives
