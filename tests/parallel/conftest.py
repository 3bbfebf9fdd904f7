import socket

import pytest

from longstride.parallel.links import Channel, Link


@pytest.fixture
def link_to_worker():
    """Links the driver to the worker of a rank, and returns the driver's end and the worker's."""
    links = []

    def link_to_worker(rank):
        driver_commands, worker_commands = map(Channel, socket.socketpair())
        driver_heartbeats, worker_heartbeats = map(Channel, socket.socketpair())
        driver_end = Link(rank, driver_commands, driver_heartbeats)
        worker_end = Link(0, worker_commands, worker_heartbeats)
        links.extend([driver_end, worker_end])
        return driver_end, worker_end

    yield link_to_worker
    for link in links:
        link.close()
