"""Tests look-ups in tables that stay on the host, and through them the host callbacks that split a graph."""

import gc
from functools import partial

import numpy as np
import pytest
import torch

from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.ops.hyper_connections import HostTable

pytestmark = pytest.mark.gpu


def int32_tensor(gpu, values):
    return torch.tensor(values, dtype=torch.int32, device=gpu.kernels.device)


@pytest.mark.parametrize("eager", [False, True])
def test_consecutive_look_ups_share_their_buffers_in_every_tier(gpu, eager):
    """The second look-up's buffers lie over the first one's, and nothing waits between the steps."""
    kernels = gpu.kernels
    fp8_values = torch.randn(50, 64).to(torch.float8_e4m3fn)
    exponents = torch.randint(120, 130, (50, 2), dtype=torch.uint8)
    fp8_table = HostTable(fp8_values, exponents)
    float_table = HostTable(torch.randn(50, 64).bfloat16())
    scales = (2.0 ** (exponents - 127.0)).repeat_interleave(32, dim=1)
    products = fp8_values.float() * scales * float_table.values.float()

    num_tokens = int32_tensor(gpu, [0])
    indices = torch.zeros(9, 3, dtype=torch.int32, device=kernels.device)
    out = torch.zeros(9, 192, device=kernels.device)

    def step(tier):
        first = kernels.host_embedding(fp8_table, indices[:tier], num_tokens)
        second = kernels.host_embedding(float_table, indices[:tier], num_tokens)
        kernels.elementwise(ElementwiseOp.PRODUCT, (first, second), num_tokens, out[:tier])

    steps = {}
    for tier in (4, 9, 1):  # in this order the shared block has to grow
        steps[tier] = partial(step, tier) if eager else kernels.capture(partial(step, tier))

    results = []

    def run(tier, count):
        """Launches a step of `count` tokens, and returns what its result should be."""
        chosen = torch.randint(50, (9, 3), dtype=torch.int32)
        expected = products[chosen[:count]].flatten(1)
        chosen[count:] = 2**30

        gpu.enqueue(lambda: kernels.upload(indices, chosen.numpy()))
        gpu.enqueue(lambda: kernels.upload(num_tokens, np.array([count], np.int32)))
        steps[tier]()
        gpu.enqueue(lambda: results.append(out[:count].clone()))
        return expected

    expected_results = [run(tier, count) for tier, count in [(9, 7), (1, 1), (4, 0), (4, 4), (9, 9)]]
    gpu.synchronize()
    for result, expected in zip(results, expected_results, strict=True):
        assert torch.equal(result.cpu(), expected)


def test_threads_share_a_large_look_up(gpu, monkeypatch):
    monkeypatch.setattr("longstride.kernels.triton.offload.host_embedding._MIN_ROWS_PER_THREAD", 7)
    table = HostTable(torch.randn(500, 16))
    indices = torch.randint(500, (40, 3), dtype=torch.int32)

    result = gpu.kernels.host_embedding(table, indices.to(gpu.kernels.device), int32_tensor(gpu, [37]))
    gpu.synchronize()

    assert torch.equal(result[:37].cpu(), table.values[indices[:37]].flatten(1))


def test_a_capture_that_fails_after_a_host_callback_does_not_spoil_the_next_one(gpu):
    kernels = gpu.kernels
    table = HostTable(torch.randn(5, 16))
    num_tokens = int32_tensor(gpu, [1])
    indices = int32_tensor(gpu, [[3]])
    out = torch.zeros(1, 16, device=kernels.device)
    gc_was_enabled = []

    def step():
        embedding = kernels.host_embedding(table, indices, num_tokens)
        kernels.elementwise(ElementwiseOp.COPY, (embedding,), num_tokens, out)
        gc_was_enabled.append(gc.isenabled())
        if len(gc_was_enabled) == 3:  # the first capture has compiled and loaded the kernels, and is recording
            raise MemoryError

    with pytest.raises(MemoryError):
        kernels.capture(step)
    assert gc_was_enabled == [True, True, False]
    assert gc.isenabled()

    replay = kernels.capture(step)
    out.zero_()
    replay()
    gpu.synchronize()
    assert torch.equal(out[0].cpu(), table.values[3])
