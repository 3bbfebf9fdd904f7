"""Ranks as threads of this process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from longstride.kernels.communicator import Communicator


class ThreadPeers(Communicator):
    def __init__(self, rank, board, barrier, mailbox):
        self.rank, self.size, self.shared_buffer = rank, len(board), mailbox
        self._board, self._barrier = board, barrier

    def move(self, x):
        self._board[self.rank] = x
        self._barrier.wait()
        received = torch.stack([sent[self.rank % len(sent)] for sent in self._board])
        self._barrier.wait()
        return received


def new_group(size, mailbox_bytes=0):
    board, barrier = [None] * size, threading.Barrier(size, timeout=60)
    mailbox = torch.zeros(mailbox_bytes, dtype=torch.uint8) if mailbox_bytes else None
    return [ThreadPeers(rank, board, barrier, mailbox) for rank in range(size)]


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))
