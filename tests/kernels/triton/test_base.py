"""Tests graph capture and transfers on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from longstride.config.sampling_params import SamplingParams
from tests.backends import new_kernels, shared_kernels
from tests.checkpoints import write_checkpoint
from tests.engines import completions, new_engine, random_prompt

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]


@pytest.mark.parametrize("eager", [False, True])
def test_another_thread_may_drive_the_engine(tmp_path, eager):
    write_checkpoint(tmp_path, "qwen3_5")
    engine = new_engine(tmp_path, "triton", enforce_eager=eager)
    requests = [(random_prompt(70), SamplingParams(max_tokens=8, seed=1, logprobs=2))]

    with ThreadPoolExecutor(1) as pool:
        from_other_thread = pool.submit(completions, engine, requests).result()

    assert from_other_thread == completions(engine, requests)


def test_transfers_queue_in_order_behind_a_busy_gpu():
    kernels = shared_kernels("triton")
    target = torch.zeros(5, dtype=torch.int32, device=kernels.device)
    values = np.zeros(5, np.int32)
    large_matrix = torch.randn(8192, 8192, device=kernels.device)
    torch.matmul(large_matrix, large_matrix)  # keeps the GPU busy

    downloads = []
    for step in range(20):
        values[:] = step
        kernels.upload(target, values)
        downloads.append(kernels.download(target))

    for step, wait in enumerate(downloads):
        assert wait().tolist() == [step] * 5


@pytest.mark.parametrize("num_rows", [1, 1087])
def test_an_upload_that_was_started_lands_when_it_is_finished(num_rows):
    kernels = shared_kernels("triton")
    target = torch.zeros(num_rows, 1920, 3, dtype=torch.uint8, device=kernels.device)
    values = np.frombuffer(np.random.default_rng(0).bytes(target.numel()), np.uint8).reshape(target.shape)

    finish = kernels.start_upload(target, values)
    assert not target.any()
    finish()
    assert np.array_equal(target.cpu(), values)


@pytest.mark.parametrize("splits_graph", [False, True])
def test_a_branch_follows_earlier_ops_and_keeps_its_inputs_until_it_is_joined(splits_graph):
    kernels = new_kernels("triton")
    x, out = torch.zeros(2, 2**20, device=kernels.device)

    def fork_slow_sum(term):
        return kernels.fork(1, lambda: sum(term for _ in range(50)))

    def step():
        first = fork_slow_sum(x + 1)
        second = kernels.fork(1, lambda: first.join() * 2)
        if splits_graph and kernels.graphs.is_recording:
            kernels.graphs.add_host_call(lambda: None, split_graph=True)
        unrelated = torch.full_like(x, 7)  # it would take the memory of x + 1, if that were free
        out.copy_(second.join() + unrelated)

    replay = kernels.capture(step)
    for value in (1, 2):
        x.fill_(value)
        replay()
        assert (out == 100 * (value + 1) + 7).all()


def test_a_capture_works_after_all_earlier_graphs_were_dropped():
    kernels = new_kernels("triton")
    x, out = torch.zeros(2, 8, device=kernels.device)
    for value in (1, 2):
        replay = kernels.capture(lambda: out.copy_(x * 3))
        x.fill_(value)
        replay()
        assert out.tolist() == [3 * value] * 8
        del replay
