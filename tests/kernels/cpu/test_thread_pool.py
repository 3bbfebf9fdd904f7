"""The thread pool: its life, its effect on the process, and results that do not depend on its size."""

import os
import subprocess
import sys
import time

import psutil
import pytest
import torch

from longstride.errors import LongstrideError
from longstride.kernels.cpu import CpuKernels, available_isas
from longstride.kernels.weights import WeightFormat
from tests.kernels.cpu.gemm_chain import GemmChain
from tests.kernels.harness import device_count, one_row_per_step, rows_of, same_bits
from tests.kernels.matrices import random_weight
from tests.kernels.ops.test_attention import AttentionCase
from tests.kernels.ops.test_linear import run_linear

every_isa = pytest.mark.parametrize("isa", available_isas())


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def is_sleeping(thread_id):
    return psutil.Process(thread_id).status() == psutil.STATUS_SLEEPING


def becomes_true(condition):
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.01)
    return False


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs an affinity mask")
def test_threads_keep_to_the_affinity_mask_sleep_when_idle_and_end_with_their_back_end():
    all_cpus = os.sched_getaffinity(0)
    one_cpu = {max(all_cpus)}
    threads_before = thread_ids()
    os.sched_setaffinity(0, one_cpu)
    try:
        default_kernels = CpuKernels(torch.float32)
        kernels = CpuKernels(torch.float32, num_threads=3)
    finally:
        os.sched_setaffinity(0, all_cpus)

    pool_threads = thread_ids() - threads_before
    assert default_kernels.num_threads == 1
    assert len(pool_threads) == 2  # the caller is the third
    assert all(os.sched_getaffinity(thread) == one_cpu for thread in pool_threads)

    assert becomes_true(lambda: all(is_sleeping(thread) for thread in pool_threads))
    chain = GemmChain(kernels)
    chain.check(chain.step)

    del chain, kernels
    assert becomes_true(lambda: pool_threads.isdisjoint(thread_ids()))


def test_a_forked_child_is_told_that_it_has_no_threads_and_can_exit():
    code = """
import os, time, torch
from longstride.kernels.cpu import CpuKernels
from longstride.kernels.weights import WeightFormat
kernels = CpuKernels(torch.float32, 2)
weight = kernels.new_weight(8, 8, WeightFormat.FLOAT32)
time.sleep(0.1)
if os.fork():
    os.wait()
kernels.unpack(weight)
"""
    parent = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert parent.returncode == 0
    assert "do not survive a fork" in parent.stderr


def test_the_caller_keeps_its_subnormal_numbers_after_a_kernel():
    GemmChain(CpuKernels(torch.float32, num_threads=2)).step()
    assert torch.tensor(1e-38) / 100 > 0


def run_gemms_and_attention(kernels):
    torch.manual_seed(0)
    outputs = []
    for format in WeightFormat:
        weight, _ = random_weight(kernels, 2 * 77, 96, format, gated=True)
        for num_tokens in (1, 9, 61):
            outputs.append(run_linear(kernels, torch.randn(num_tokens, 96), weight))

    attention = AttentionCase(
        kernels,
        num_heads=6,
        num_kv_heads=2,
        head_dim=48,
        rotary_dim=16,
        gated=True,
        num_slots=1,
        max_model_len=400,
    )
    steps = one_row_per_step(rows_of(0, 380, [380, 381, 400]))
    outputs.append(attention.run(steps)[0])
    return outputs


@every_isa
def test_any_number_of_threads_gives_the_same_bits(isa):
    expected_outputs = run_gemms_and_attention(CpuKernels(torch.bfloat16, 1, isa))
    for num_threads in (3, 13):
        outputs = run_gemms_and_attention(CpuKernels(torch.bfloat16, num_threads, isa))
        for output, expected in zip(outputs, expected_outputs, strict=True):
            assert same_bits(output, expected)


@every_isa
@pytest.mark.parametrize("num_threads", [2, 3, 13])
def test_work_stealing_adds_every_column_once(isa, num_threads):
    kernels = CpuKernels(torch.float32, num_threads, isa)
    num_tokens = device_count(kernels, 1)
    num_repeats = 50

    for out_features in (31, 32 * 7, 32 * 101 + 5):
        weight, exact = random_weight(kernels, out_features, 64, WeightFormat.FLOAT32)
        x = torch.randn(1, 64)
        total = torch.zeros(1, out_features)
        for _ in range(num_repeats):
            kernels.linear(x, weight, num_tokens, residual=total)

        expected = num_repeats * x.double() @ exact.T
        assert torch.allclose(total.double(), expected, rtol=1e-3, atol=1e-3)


def test_the_best_instruction_set_is_the_default_and_a_missing_one_is_refused():
    assert CpuKernels(torch.float32).isa == available_isas()[0]
    with pytest.raises(LongstrideError, match=r"instruction set mmx; choose from .*portable"):
        CpuKernels(torch.float32, isa="mmx")
