"""What is particular to an exchange between CPU ranks."""

import threading

import pytest
import torch

from longstride.kernels.communicator import SHARED_BUFFER_LINE
from longstride.kernels.cpu import CpuKernels
from tests.ranks import new_group, on_each


def one_row():
    return torch.ones(1, dtype=torch.int32)


@pytest.mark.parametrize("mailbox", [0, 1 << 12])
def test_a_row_of_integers_larger_than_the_mailbox_arrives_whole(mailbox):
    sent = torch.randint(-(2**31), 2**31, (2, 1, 5000), dtype=torch.int32)
    received = on_each(
        lambda peers: CpuKernels(torch.float32, 3).all_gather([sent[peers.rank]], peers, one_row())[0],
        new_group(2, mailbox),
    )
    assert all(torch.equal(each, sent.transpose(0, 1)) for each in received)


def test_the_first_word_of_the_mailbox_ends_every_wait():
    kernels, peers, x = CpuKernels(torch.float32, 2), new_group(2, 1 << 12)[0], torch.zeros(1, 2000)
    header = peers.shared_buffer.view(torch.int32)[:: SHARED_BUFFER_LINE // 4][:3]
    replay = kernels.capture(lambda: [kernels.all_gather([x], peers, one_row()) for _ in range(3)])

    def stop_once_it_waits():
        while not header[1]:
            pass
        header[0] = 1

    threading.Thread(target=stop_once_it_waits, daemon=True).start()
    with pytest.raises(ValueError, match="told to stop"):
        replay()
    assert header.tolist() == [1, 1, 0]


def test_a_capture_that_is_cut_for_exchanges_reuses_its_scratch_and_passes_errors_on():
    kernels, (peers,), live = CpuKernels(torch.float32, 2), new_group(1), one_row()
    x, total, addresses = torch.randn(2, 50), torch.zeros(2, 50), set()

    def step():
        part = x
        for _ in range(10):
            part = kernels.sum_ranks(*kernels.all_gather([part], peers, live), live)
            addresses.add(part.data_ptr())
        kernels.sum_ranks(part[:, None], live, total)

    replay = kernels.capture(step)
    replay()
    assert torch.equal(total[0], x[0]) and len(addresses) <= 3
    peers.move = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        replay()
