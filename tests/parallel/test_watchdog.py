"""How the watchdog tells a stuck rank from a paused or dead one."""

import queue
import time

import pytest

from longstride.parallel import watchdog
from longstride.parallel.watchdog import Failure, Progress, Watchdog


@pytest.mark.parametrize(
    ("num_collectives_by_rank", "culprit"),
    [([8, 8, 7], "rank 2"), ([7, 8, 8], "rank 0"), ([8, 8, 8], "a step")],
)
def test_the_rank_that_is_behind_is_blamed_for_a_stuck_step(link_to_worker, num_collectives_by_rank, culprit):
    failures = queue.SimpleQueue()

    def start_watchdog(rank, links):
        progress = Progress(num_commands=3, num_collectives=num_collectives_by_rank[rank])
        return Watchdog(links, 1, lambda: progress, failures.put)

    driver_links = []
    for rank in (1, 2):
        driver_end, worker_end = link_to_worker(rank)
        driver_links.append(driver_end)
        start_watchdog(rank, [worker_end])
    driver = start_watchdog(0, driver_links)
    driver.expects_progress = True

    failure = failures.get(timeout=60)
    assert failure == Failure(f"{culprit} has made no progress for 1 s")

    driver.stop(failure.message)
    for _ in driver_links:
        assert failures.get(timeout=60) == failure


def test_a_spawned_worker_waits_for_a_paused_driver_but_not_for_a_dead_one(link_to_worker, monkeypatch):
    monkeypatch.setattr(watchdog, "IMPORT_SECONDS", 0)
    driver_end, worker_end = link_to_worker(1)
    failures = queue.SimpleQueue()
    Watchdog([worker_end], 0.02, lambda: Progress(0, 0), failures.put, allows_silence=True)

    time.sleep(0.2)
    driver_end.interrupt()

    assert failures.get(timeout=60) == Failure("rank 0 has died or lost its connection", is_peer_lost=True)
