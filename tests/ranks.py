"""Runs the ranks of a communicator as threads of this process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from longstride.kernels.communicator import Communicator


class ThreadCommunicator(Communicator):
    """Moves tensors through `sent_by_rank`, a list that all ranks share."""

    def __init__(self, rank, sent_by_rank, barrier, shared_buffer):
        self.rank = rank
        self.size = len(sent_by_rank)
        self.shared_buffer = shared_buffer
        self._sent_by_rank = sent_by_rank
        self._barrier = barrier

    def send_and_receive(self, x):
        self._sent_by_rank[self.rank] = x
        self._barrier.wait()
        is_all_gather = len(x) == 1
        index = 0 if is_all_gather else self.rank
        received = torch.stack([sent[index] for sent in self._sent_by_rank])
        self._barrier.wait()
        return received


def new_thread_communicators(size, shared_buffer_bytes=0):
    """Returns each rank's communicator. With a shared buffer, the CPU kernels run collectives through that."""
    sent_by_rank = [None] * size
    barrier = threading.Barrier(size, timeout=60)
    shared_buffer = None
    if shared_buffer_bytes:
        shared_buffer = torch.zeros(shared_buffer_bytes, dtype=torch.uint8)
    return [ThreadCommunicator(rank, sent_by_rank, barrier, shared_buffer) for rank in range(size)]


def map_on_threads(function, items):
    """Calls a function on all items at the same time, each on a thread of its own, and returns the results."""
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))
