import queue
import socket

import pytest

from longstride.parallel.links import Channel, Link
from longstride.parallel.watchdog import Watchdog


@pytest.mark.parametrize(("exchanges", "blamed"), [([8, 8, 7], "rank 2"), ([7, 8, 8], "rank 0"), ([8, 8, 8], "a step")])
def test_a_rank_that_answers_but_is_stuck_is_the_one_behind_the_others(exchanges, blamed):
    ends, pairs = queue.SimpleQueue(), [[Channel(end) for end in socket.socketpair()] for _ in range(2)]
    links = [[Link(rank, ours, ours) for rank, (ours, _) in enumerate(pairs, 1)], *([Link(0, b, b)] for _, b in pairs)]
    dogs = [Watchdog(own, 1, lambda n=n: [3, n], ends.put) for own, n in zip(links, exchanges, strict=True)]
    dogs[0].stepping = True
    failure = ends.get(timeout=60)
    assert failure == f"{blamed} has made no progress for 1 s"
    dogs[0].stop(failure)
    assert [ends.get(timeout=60) for _ in pairs] == [failure] * 2
    for pair in pairs:
        for channel in pair:
            channel.close()
