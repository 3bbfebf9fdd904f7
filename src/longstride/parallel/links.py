"""The sockets between rank 0 and each other rank. They carry orders and signs of life, and never activations."""

import hmac
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from torch.distributed import Store

from longstride.errors import LongstrideError

_GREETING_SECONDS = 5
# A supervisor sends these to every process. Rank 0 alone acts on them, since it needs the others while it drains.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Channel:
    """Whole messages. Reading one that is closed raises EOFError."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: bytes) -> None:
        self._socket.sendall(len(message).to_bytes(4, "little") + message)

    def receive(self) -> bytearray:
        return self._read(int.from_bytes(self._read(4), "little"))

    def tell(self, value: object) -> None:
        self.send(json.dumps(value, default=str).encode())

    def hear(self) -> Any:
        return json.loads(self.receive())

    def interrupt(self) -> None:
        """Ends every wait on either side."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _read(self, count: int) -> bytearray:
        rest = memoryview(buffer := bytearray(count))
        while rest:
            if not (received := self._socket.recv_into(rest)):
                raise EOFError
            rest = rest[received:]
        return buffer


class Link(NamedTuple):
    rank: int  # at the other end
    orders: Channel
    pulse: Channel
    process: subprocess.Popen[bytes] | None = None  # if this rank started it


def spawn(rank: int, module: str) -> Link:
    """Runs a module that calls `inherit`. It has a session of its own, and never gets `STOP_SIGNALS`."""
    ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
    with theirs[0], theirs[1], _blocking_stop_signals():
        descriptors = [end.fileno() for end in theirs]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            pass_fds=descriptors,
            start_new_session=True,
        )
    return Link(rank, Channel(ours[0]), Channel(ours[1]), process)


@contextmanager
def _blocking_stop_signals() -> Iterator[None]:
    """Blocks them on this thread. A child inherits that, so it holds from its first instruction."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def inherit() -> Link:
    orders, pulse = (Channel(socket.socket(fileno=int(word))) for word in sys.argv[1:3])
    return Link(0, orders, pulse)


def accept(store: Store, size: int, loopback: bool, seconds: int) -> list[Link]:
    """Listens only until every rank has shown the secret, which they get from torchrun's store."""
    secret, deadline = secrets.token_hex(16).encode(), time.monotonic() + seconds
    both = not loopback and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    found: dict[int, Channel] = {}
    with socket.create_server(("127.0.0.1" if loopback else "", 0), family=family, dualstack_ipv6=both) as listener:
        store.set("door", b"%d %s" % (listener.getsockname()[1], secret))
        while missing := [index // 2 for index in range(2, 2 * size) if index not in found]:
            listener.settimeout(max(0.01, deadline - time.monotonic()))
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                raise LongstrideError(f"rank {missing[0]} did not join in {seconds} s; see its log") from None
            connection.settimeout(_GREETING_SECONDS)
            greeting = b""
            with suppress(OSError):
                greeting = connection.recv(len(secret) + 4, socket.MSG_WAITALL)
            if hmac.compare_digest(greeting[4:], secret):
                found[int.from_bytes(greeting[:4], "little")] = Channel(connection)
            else:
                connection.close()
    return [Link(rank, found[2 * rank], found[2 * rank + 1]) for rank in range(1, size)]


def connect(store: Store, rank: int, loopback: bool, seconds: int) -> Link:
    port, secret = store.get("door").split()
    channels = []
    for index in (2 * rank, 2 * rank + 1):
        connection = socket.create_connection(
            ("127.0.0.1" if loopback else os.environ["MASTER_ADDR"], int(port)), seconds
        )
        connection.sendall(index.to_bytes(4, "little") + secret)
        channels.append(Channel(connection))
    return Link(0, channels[0], channels[1])
