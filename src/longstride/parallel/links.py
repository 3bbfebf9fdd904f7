"""The sockets between the driver and each TP worker. They carry commands and heartbeats, and never activations."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from longstride.platform.processes import stop_signals_blocked

_LENGTH_BYTES = 4


class Channel:
    """Sends and receives length-prefixed messages over a socket. Receiving from a closed one raises EOFError."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: bytes) -> None:
        length = len(message).to_bytes(_LENGTH_BYTES, "little")
        self._socket.sendall(length + message)

    def receive(self) -> bytearray:
        length = int.from_bytes(self._read_exactly(_LENGTH_BYTES), "little")
        return self._read_exactly(length)

    def send_json(self, value: object) -> None:
        self.send(json.dumps(value, default=str).encode())

    def receive_json(self) -> Any:
        """Receives a value that was sent as JSON."""
        return json.loads(self.receive())

    def interrupt(self) -> None:
        """Ends every wait on this channel, at both ends."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _read_exactly(self, num_bytes: int) -> bytearray:
        buffer = bytearray(num_bytes)
        unfilled = memoryview(buffer)
        while unfilled:
            num_received = self._socket.recv_into(unfilled)
            if num_received == 0:
                raise EOFError
            unfilled = unfilled[num_received:]
        return buffer


class Link(NamedTuple):
    """One end of the connection between the driver and a TP worker."""

    peer_rank: int
    commands: Channel  # for commands, and for the values that are gathered and broadcast during start-up
    heartbeats: Channel
    process: subprocess.Popen[bytes] | None = None  # the peer's, if this rank started it

    def interrupt(self) -> None:
        self.commands.interrupt()
        self.heartbeats.interrupt()

    def close(self) -> None:
        self.commands.close()
        self.heartbeats.close()


def spawn_worker(rank: int, module: str) -> Link:
    """Starts a process that runs `module`, which gets its end of the link from `inherit_link`.

    The process has a session of its own, and never receives `STOP_SIGNALS`.
    """
    commands, worker_commands = socket.socketpair()
    heartbeats, worker_heartbeats = socket.socketpair()
    python_path = os.pathsep.join(entry for entry in sys.path if entry)

    with worker_commands, worker_heartbeats, stop_signals_blocked():
        fds = [worker_commands.fileno(), worker_heartbeats.fileno()]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, fds)],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": python_path},
            pass_fds=fds,
            start_new_session=True,
        )
    return Link(rank, Channel(commands), Channel(heartbeats), process)


def inherit_link() -> Link:
    """Returns the link to the driver, in a process that `spawn_worker` started."""
    commands_fd, heartbeats_fd = map(int, sys.argv[1:3])
    commands = Channel(socket.socket(fileno=commands_fd))
    heartbeats = Channel(socket.socket(fileno=heartbeats_fd))
    return Link(0, commands, heartbeats)
