"""How ranks start and end, tested without processes."""

import threading

import pytest
import torch

from longstride.errors import LongstrideError
from longstride.parallel import groups
from longstride.parallel.launch import RankPlacement
from longstride.parallel.ranks import RankCoordinator
from longstride.parallel.state import ParallelState


def new_driver(timeout_seconds, link=None):
    return RankCoordinator(ParallelState(rank=0, tp_size=2), RankPlacement(0, 0, 2), timeout_seconds, link)


@pytest.mark.parametrize(("hangs", "cause"), [(True, "no connection in 0.2 s"), (False, "unhandled system error")])
def test_nccl_that_hangs_or_fails_at_start_up_gets_the_usual_remedies(monkeypatch, hangs, cause):
    test_is_over = threading.Event()

    def failing_distributed_groups(*args):
        if hangs:
            test_is_over.wait()
        raise RuntimeError("unhandled system error")

    monkeypatch.setattr(groups, "create_distributed_groups", failing_distributed_groups)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr("longstride.parallel.ranks.ROOT_CAUSE_WAIT_SECONDS", 0)
    driver = new_driver(timeout_seconds=0.2 if hangs else 60)

    with pytest.raises(LongstrideError, match=f"NCCL could not connect .*{cause}.*NCCL_DEBUG.*NCCL_P2P_DISABLE=1"):
        driver._create_process_groups(None, torch.device("cuda"))
    test_is_over.set()


def test_an_exit_during_start_up_is_not_reported_to_the_workers_as_a_failure(link_to_worker):
    driver_end, worker_end = link_to_worker(1)
    driver = new_driver(timeout_seconds=60, link=driver_end)

    with pytest.raises(SystemExit), driver.collective_work(is_step=False):
        raise SystemExit(0)

    message = worker_end.heartbeats.receive_json()
    while "progress" in message:
        message = worker_end.heartbeats.receive_json()
    assert message == {"end": None}
    driver.close()
