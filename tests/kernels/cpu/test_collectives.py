"""What is particular to collectives between CPU ranks."""

import threading
from unittest import mock

import pytest
import torch

from longstride.kernels.communicator import SHARED_BUFFER_LINE
from longstride.kernels.cpu import CpuKernels
from tests.kernels.harness import device_count
from tests.ranks import map_on_threads, new_thread_communicators


@pytest.mark.parametrize("shared_buffer_bytes", [0, 4096])
def test_a_row_of_integers_larger_than_the_shared_buffer_arrives_whole(shared_buffer_bytes):
    sent = torch.randint(-(2**31), 2**31, (2, 1, 5000), dtype=torch.int32)

    def all_gather(group):
        kernels = CpuKernels(torch.float32, num_threads=3)
        (received,) = kernels.all_gather([sent[group.rank]], group, device_count(kernels, 1))
        return received

    for received in map_on_threads(all_gather, new_thread_communicators(2, shared_buffer_bytes)):
        assert torch.equal(received, sent.transpose(0, 1))


def test_the_stop_flag_ends_every_wait():
    kernels = CpuKernels(torch.float32, num_threads=2)
    group = new_thread_communicators(2, 4096)[0]  # the other rank never comes
    header = group.shared_buffer.view(torch.int32)[:: SHARED_BUFFER_LINE // 4]
    stop_flag, own_rounds, other_rounds = header[:3]
    x = torch.zeros(1, 2000)

    def step():
        for _ in range(3):
            kernels.all_gather([x], group, device_count(kernels, 1))

    def stop_once_it_waits():
        while own_rounds == 0:
            pass
        stop_flag.fill_(1)

    replay = kernels.capture(step)
    threading.Thread(target=stop_once_it_waits, daemon=True).start()
    with pytest.raises(ValueError, match="told to stop"):
        replay()
    assert stop_flag == 1
    assert own_rounds == 1
    assert other_rounds == 0


def test_a_capture_that_calls_python_reuses_its_activations_and_passes_errors_on():
    kernels = CpuKernels(torch.float32, num_threads=2)
    (group,) = new_thread_communicators(1)
    num_tokens = device_count(kernels, 1)
    x = torch.randn(2, 50)
    total = torch.zeros(2, 50)
    addresses = set()

    def all_reduce(partial):
        (partials,) = kernels.all_gather([partial], group, num_tokens)
        return kernels.sum_ranks(partials, num_tokens)

    def step():
        hidden_states = x
        for _ in range(10):
            hidden_states = all_reduce(hidden_states)
            addresses.add(hidden_states.data_ptr())
        kernels.sum_ranks(hidden_states[:, None], num_tokens, total)

    replay = kernels.capture(step)
    replay()
    assert torch.equal(total[0], x[0])
    assert len(addresses) <= 3

    with mock.patch.object(group, "exchange", side_effect=ConnectionError), pytest.raises(ConnectionError):
        replay()
