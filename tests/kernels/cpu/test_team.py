"""Threads, captures and their memory."""

import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from longstride.errors import LongstrideError
from longstride.kernels.cpu import CpuKernels, available_isas
from longstride.kernels.layout import Row
from longstride.kernels.weights import WeightFormat
from tests.kernels.harness import same_bits
from tests.kernels.test_attention import Attention
from tests.kernels.test_linear import product, random_weight


class Chain:
    """Twenty products, each reading a view of the one before, summed into `total`."""

    def __init__(self, kernels, rows=5):
        self.kernels, self.addresses = kernels, set()
        self.weight, self.exact = random_weight(kernels, 96, 64, WeightFormat.FLOAT32)
        self.x, self.total = torch.randn(rows, 64), torch.zeros(rows, 96)
        self.live = torch.tensor([rows], dtype=torch.int32)

    def step(self):
        x = first = self.kernels.linear(self.x, self.weight, self.live)[:, 32:]
        for _ in range(18):
            x = self.kernels.linear(x, self.weight, self.live)[:, 32:]
            self.addresses.add(x.data_ptr())
        for last in (x, first):
            self.kernels.linear(last, self.weight, self.live, residual=self.total)

    def gives_the_right_total(self, run):
        self.total.zero_()
        run()
        rows, exact = self.x.double(), self.exact
        expected = rows @ (exact[32:].T + torch.linalg.matrix_power(exact[32:].T, 19)) @ exact.T
        return torch.allclose(self.total.double(), expected, atol=1e-4 * expected.abs().max())


def test_captures_share_a_few_buffers_and_spare_those_in_use():
    kernels = CpuKernels(torch.float32, 2)
    large, small = Chain(kernels, 60), Chain(kernels, 3)
    replays = [kernels.capture(chain.step) for chain in (large, small)]
    assert len(large.addresses) == 2
    assert len(large.addresses | small.addresses) <= 3
    for chain, replay in zip((large, small) * 2, replays * 2, strict=True):
        assert chain.gives_the_right_total(replay)


def test_a_capture_outlives_its_back_end_and_inputs():
    chain = Chain(CpuKernels(torch.float32, 2))
    replay = chain.kernels.capture(chain.step)
    del chain.kernels, chain.weight, chain.live
    gc.collect()
    assert chain.gives_the_right_total(replay)


def test_a_step_that_raises_ends_its_capture():
    chain = Chain(CpuKernels(torch.float32, 2))
    with pytest.raises(ZeroDivisionError):
        chain.kernels.capture(lambda: 1 / 0)
    assert chain.gives_the_right_total(chain.step)


def test_python_threads_share_back_ends():
    shared = CpuKernels(torch.float32, 2)
    chains = [Chain(kernels) for kernels in (shared, shared, shared, CpuKernels(torch.float32, 3))]
    # Captures of one back end share scratch, so this also needs replays to take turns.
    runs = [chain.kernels.capture(chain.step) for chain in chains]
    runs[0] = chains[0].step
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda c, run: all(c.gives_the_right_total(run) for _ in range(10)), chains, runs))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs an affinity mask")
def test_threads_keep_to_the_mask_sleep_when_idle_and_end_with_their_back_end():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def soon(condition):
        return any(condition() or time.sleep(0.01) for _ in range(1000))

    mask, before = os.sched_getaffinity(0), threads()
    os.sched_setaffinity(0, {max(mask)})
    try:
        default, kernels = CpuKernels(torch.float32), CpuKernels(torch.float32, 3)
    finally:
        os.sched_setaffinity(0, mask)
    started = threads() - before
    assert default.threads == 1 and len(started) == 2
    assert all(os.sched_getaffinity(thread) == {max(mask)} for thread in started)

    assert soon(lambda: all(psutil.Process(thread).status() == psutil.STATUS_SLEEPING for thread in started))
    chain = Chain(kernels)
    assert chain.gives_the_right_total(chain.step)
    del chain, kernels
    assert soon(lambda: not started & threads())


def test_a_forked_child_is_told_that_it_has_no_threads_and_can_exit():
    code = """
import os, time, torch
from longstride.kernels.cpu import CpuKernels
from longstride.kernels.weights import Format
kernels = CpuKernels(torch.float32, 2)
weight = kernels.new_weight(8, 8, Format.FLOAT32)
time.sleep(0.1)
if os.fork():
    os.wait()
kernels.unpack(weight)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "do not survive a fork" in done.stderr


def test_the_callers_subnormal_numbers_survive_a_kernel():
    Chain(CpuKernels(torch.float32, 2)).step()
    assert torch.tensor(1e-38) / 100 > 0


@pytest.mark.parametrize("isa", available_isas())
def test_any_number_of_threads_gives_the_same_bits(isa):
    def results(threads):
        torch.manual_seed(0)
        kernels = CpuKernels(torch.bfloat16, threads, isa)
        for format in WeightFormat:
            weight, _ = random_weight(kernels, 2 * 77, 96, format, gated=True)
            yield from (product(kernels, torch.randn(rows, 96), weight) for rows in (1, 9, 61))
        attention = Attention(kernels, 6, 2, 48, 16, True, slots=1, context=400)
        yield attention.run([[Row(0, 0, 380, 380, 0)], [Row(0, 380, 1, 380, 0)], [Row(0, 381, 19, 380, 0)]])[0]

    alone = list(results(1))
    for threads in (3, 13):
        assert all(same_bits(a, b) for a, b in zip(alone, results(threads), strict=True))


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("threads", [2, 3, 13])
def test_threads_that_help_each_other_add_every_column_once(isa, threads):
    kernels = CpuKernels(torch.float32, threads, isa)
    for outputs in (31, 32 * 7, 32 * 101 + 5):
        weight, exact = random_weight(kernels, outputs, 64, WeightFormat.FLOAT32)
        x, total, live = torch.randn(1, 64), torch.zeros(1, outputs), torch.ones(1, dtype=torch.int32)
        for _ in range(50):
            kernels.linear(x, weight, live, residual=total)
        assert torch.allclose(total.double(), 50 * x.double() @ exact.double().T, rtol=1e-3, atol=1e-3)


def test_an_instruction_set_that_the_machine_lacks_is_refused():
    assert CpuKernels(torch.float32).isa == available_isas()[0]
    with pytest.raises(LongstrideError, match=r"instruction set mmx; choose from .*portable"):
        CpuKernels(torch.float32, isa="mmx")
