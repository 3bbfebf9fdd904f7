"""Starts and ends the engine's process. This imports little, so that a command can start the process first of all."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

from longstride.platform.affinity import select_replica_cpus, thread_bound_to
from longstride.platform.processes import kill_descendants, stop_signals_blocked
from longstride.platform.replica import Replica

MAIN_MODULE = "longstride.engine_process.main"


class EngineProcess:
    """A child that imports torch at once, and then waits for an `EngineProcessClient` to name a model.

    Its standard input is a pipe on which nothing is written. The pipe closes when this process ends, however it ends,
    and the child then ends too.
    """

    def __init__(self, replica: Replica | None = None, cpus: set[int] | None = None) -> None:
        """The child and all that it starts keep to `cpus`, if they are given."""
        self.socket, child_socket = socket.socketpair()
        python_path = os.pathsep.join(filter(None, sys.path))
        environment = os.environ | {"PYTHONPATH": python_path}
        if replica:
            environment |= replica.to_environment()

        with child_socket, stop_signals_blocked(), thread_bound_to(cpus):
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", MAIN_MODULE, str(child_socket.fileno())],
                stdin=subprocess.PIPE,
                env=environment,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        return self._child.pid

    def wait(self, timeout: float | None = None) -> int | None:
        """Returns the exit status, or None if the process is still running after `timeout` seconds."""
        try:
            return self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            return None

    def kill(self) -> None:
        """Kills the process and its TP workers, unless it has ended."""
        if self._child.poll() is None:
            kill_descendants(self.pid)
            self._child.kill()
            self._child.wait()

    def close(self) -> None:
        """Kills what is still running, and closes the socket and the pipe. A client is closed before its process."""
        self.kill()
        assert self._child.stdin
        self._child.stdin.close()
        self.socket.close()


def start_replicas(dp_size: int, cleanup: ExitStack, *, computes_on_cpu: bool) -> list[EngineProcess]:
    """Starts a process for each replica. Those that compute on the CPU get cores of their own."""
    processes = []
    for dp_rank in range(dp_size):
        cpus = select_replica_cpus(dp_rank, dp_size) if computes_on_cpu else None
        process = EngineProcess(Replica(dp_rank, dp_size), cpus)
        processes.append(cleanup.enter_context(closing(process)))
    return processes
