"""How ranks start and end, without processes."""

import queue
import socket
import threading
import time

import pytest
import torch

from longstride.errors import LongstrideError
from longstride.parallel import groups
from longstride.parallel.launch import Place
from longstride.parallel.links import Channel, Link
from longstride.parallel.ranks import Ranks
from longstride.parallel.state import ParallelState
from longstride.parallel.watchdog import Watchdog


@pytest.fixture
def ends():
    """The link as rank 0 has it, and as rank 1 has it."""
    orders, pulse = ([Channel(end) for end in socket.socketpair()] for _ in range(2))
    yield Link(1, orders[0], pulse[0]), Link(0, orders[1], pulse[1])
    for channel in (*orders, *pulse):
        channel.close()


@pytest.mark.parametrize("cause", ["no connection in 0.2 s", "unhandled system error"])
def test_nccl_that_hangs_or_fails_at_start_up_gives_the_usual_remedies(monkeypatch, cause):
    release = threading.Event()

    def join(*_):
        if "error" not in cause:
            release.wait()
        raise RuntimeError(cause)

    monkeypatch.setattr(groups, "distributed_groups", join)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr("longstride.parallel.ranks.ECHO_SECONDS", 0)
    with pytest.raises(LongstrideError, match=f"NCCL could not connect .*{cause}.*NCCL_DEBUG.*NCCL_P2P_DISABLE=1"):
        Ranks(ParallelState(0, 2), Place(0, 0, 2), 0.2)._join_groups(None, torch.device("cuda"))
    release.set()


def test_an_exit_while_loading_tells_the_other_ranks_of_no_failure(ends):
    ranks = Ranks(ParallelState(0, 2), Place(0, 0, 2), 60, ends[0])
    with pytest.raises(SystemExit), ranks.working(stepping=False):
        raise SystemExit(0)
    while isinstance(message := ends[1].pulse.hear(), list):
        pass
    assert message == {"end": None}
    ranks.close()


def test_a_child_waits_for_a_paused_rank_0_but_not_for_a_dead_one(ends, monkeypatch):
    monkeypatch.setattr("longstride.parallel.watchdog.IMPORT_SECONDS", 0)
    failures = queue.SimpleQueue()
    Watchdog([ends[1]], 0.02, list, failures.put, allows_silence=True)
    time.sleep(0.2)
    ends[0].pulse.interrupt()
    assert failures.get(timeout=60) == "rank 0 has died or lost its connection"
