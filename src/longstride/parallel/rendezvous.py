"""Links the driver and the TP workers when torchrun has started them, perhaps on several hosts.

The driver listens on a free port, and puts the port and a random secret in torchrun's store. Each worker opens two
connections, and greets on each with the channel's id and the secret.
"""

import hmac
import os
import secrets
import socket
import time
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from longstride.errors import LongstrideError
from longstride.parallel.launch import RankPlacement
from longstride.parallel.links import Channel, Link

_LOOPBACK = "127.0.0.1"
_STORE_KEY = "driver"
_MIN_TIMEOUT_SECONDS = 600  # a host may still be downloading the model
_GREETING_TIMEOUT_SECONDS = 5
_CHANNEL_ID_BYTES = 4


class Rendezvous(NamedTuple):
    store: dist.Store
    links: list[Link]  # to every worker on the driver, and to the driver on a worker


def join_torchrun_ranks(placement: RankPlacement, world_size: int, timeout_seconds: int) -> Rendezvous:
    rank = placement.rank
    timeout_seconds = max(timeout_seconds, _MIN_TIMEOUT_SECONDS)
    is_one_host = placement.local_world_size == world_size
    use_loopback = is_one_host or os.environ["MASTER_ADDR"] in ("localhost", _LOOPBACK)

    try:
        store = _open_store(timeout_seconds)
        if rank == 0:
            links = _accept_workers(store, world_size, timeout_seconds, use_loopback=use_loopback)
        else:
            driver_host = _LOOPBACK if use_loopback else os.environ["MASTER_ADDR"]
            links = [_connect_to_driver(store, rank, driver_host, timeout_seconds)]
    except (OSError, RuntimeError, ValueError) as error:
        raise LongstrideError(f"rank {rank} cannot reach the others ({error}); check torchrun's addresses") from None
    return Rendezvous(store, links)


def _open_store(timeout_seconds: int) -> dist.Store:
    """Opens torchrun's store, under a prefix that hides the keys from before any restart."""
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_seconds)))
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"longstride/{restart_count}", store)


def _channel_ids(rank: int) -> tuple[int, int]:
    """Returns the ids of a worker's channels for commands and for heartbeats."""
    return 2 * rank, 2 * rank + 1


def _accept_workers(store: dist.Store, world_size: int, timeout_seconds: int, *, use_loopback: bool) -> list[Link]:
    """Listens only until every worker has shown the secret."""
    secret = secrets.token_hex(16).encode()
    deadline = time.monotonic() + timeout_seconds
    channels: dict[int, Channel] = {}
    links = []

    with _listen(use_loopback=use_loopback) as listener:
        port = listener.getsockname()[1]
        store.set(_STORE_KEY, b"%d %s" % (port, secret))

        # Workers arrive in any order, so a wait for one may collect the channels of others.
        for rank in range(1, world_size):
            commands_id, heartbeats_id = _channel_ids(rank)
            while commands_id not in channels or heartbeats_id not in channels:
                listener.settimeout(max(0.01, deadline - time.monotonic()))
                try:
                    connection, _ = listener.accept()
                except TimeoutError:
                    raise LongstrideError(f"rank {rank} did not join in {timeout_seconds} s; see its log") from None

                channel_id = _read_greeting(connection, secret)
                if channel_id is None:
                    connection.close()
                else:
                    channels[channel_id] = Channel(connection)
            links.append(Link(rank, channels[commands_id], channels[heartbeats_id]))
    return links


def _listen(*, use_loopback: bool) -> socket.socket:
    if use_loopback:
        return socket.create_server((_LOOPBACK, 0))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))


def _read_greeting(connection: socket.socket, secret: bytes) -> int | None:
    """Returns the channel's id, or None if the peer does not show the secret in time."""
    connection.settimeout(_GREETING_TIMEOUT_SECONDS)
    try:
        greeting = connection.recv(_CHANNEL_ID_BYTES + len(secret), socket.MSG_WAITALL)
    except OSError:
        return None
    if not hmac.compare_digest(greeting[_CHANNEL_ID_BYTES:], secret):
        return None
    return int.from_bytes(greeting[:_CHANNEL_ID_BYTES], "little")


def _connect_to_driver(store: dist.Store, rank: int, host: str, timeout_seconds: int) -> Link:
    port, secret = store.get(_STORE_KEY).split()

    def open_channel(channel_id: int) -> Channel:
        connection = socket.create_connection((host, int(port)), timeout_seconds)
        connection.sendall(channel_id.to_bytes(_CHANNEL_ID_BYTES, "little") + secret)
        return Channel(connection)

    commands_id, heartbeats_id = _channel_ids(rank)
    return Link(0, open_channel(commands_id), open_channel(heartbeats_id))
