"""Captured steps, and the memory of their activations."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from longstride.kernels.cpu import CpuKernels
from tests.kernels.cpu.gemm_chain import GemmChain


def test_captures_share_a_few_buffers_and_spare_those_in_use():
    kernels = CpuKernels(torch.float32, num_threads=2)
    large = GemmChain(kernels, num_tokens=60)
    small = GemmChain(kernels, num_tokens=3)
    replay_large = kernels.capture(large.step)
    replay_small = kernels.capture(small.step)
    assert len(large.addresses) == 2
    assert len(large.addresses | small.addresses) <= 3

    for _ in range(2):
        large.check(replay_large)
        small.check(replay_small)


def test_a_capture_outlives_its_back_end_and_inputs():
    chain = GemmChain(CpuKernels(torch.float32, num_threads=2))
    replay = chain.kernels.capture(chain.step)
    del chain.kernels, chain.weight, chain.num_tokens
    gc.collect()
    chain.check(replay)


def test_a_step_that_raises_ends_its_capture():
    chain = GemmChain(CpuKernels(torch.float32, num_threads=2))
    with pytest.raises(ZeroDivisionError):
        chain.kernels.capture(lambda: 1 / 0)
    chain.check(chain.step)


def test_python_threads_may_share_a_back_end():
    """One back end's captures share their activations, so this also needs their replays to take turns."""
    shared = CpuKernels(torch.float32, num_threads=2)
    other = CpuKernels(torch.float32, num_threads=3)
    chains = [GemmChain(kernels) for kernels in (shared, shared, shared, other)]
    steps = [chain.kernels.capture(chain.step) for chain in chains]
    steps[0] = chains[0].step  # one of them runs eagerly

    def check_repeatedly(chain, run_step):
        for _ in range(10):
            chain.check(run_step)

    with ThreadPoolExecutor(len(chains)) as executor:
        list(executor.map(check_repeatedly, chains, steps))
