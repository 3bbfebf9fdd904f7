"""Runs `longstride serve` in a process of its own, on loopback."""

import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from benchmarks.common.model_folder import write_model_folder
from benchmarks.shapes import SHAPES, shrink

LONGSTRIDE = [sys.executable, "-m", "longstride"]
TINY_MODEL = shrink(SHAPES["Qwen3.6-35B-A3B"])

_READY_LINE = re.compile(r"Serving .*:(\d+)$")
_EXIT_TIMEOUT_SECONDS = 30


class Server(NamedTuple):
    port: int
    process: psutil.Process
    log: list[str]  # its lines so far; all of them once it has stopped

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def resident_bytes(self) -> int:
        """Returns the memory of all its processes. On a GPU, the engine has one of its own."""
        processes = [self.process, *self.process.children(recursive=True)]
        return sum(process.memory_info().rss for process in processes)

    def check_no_traceback(self) -> None:
        own_lines = [line for line in self.log if not line.startswith("Request ")]  # a logged prompt may say anything
        assert not any("Traceback" in line for line in own_lines), "".join(own_lines)


@contextmanager
def run_server(model: str, *flags: str, exit_status: int = 0) -> Iterator[Server]:
    """Yields a server that is ready, and has learnt no step costs. After SIGTERM it must have that status."""
    command = [*LONGSTRIDE, "serve", model, "--port", "0", *flags]
    with tempfile.TemporaryDirectory() as cache_folder:
        environment = os.environ | {"LONGSTRIDE_CACHE": cache_folder}
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert process.stderr
                log: list[str] = []
                port = _read_port(process.stderr, log)
                log_reader = threading.Thread(target=log.extend, args=[process.stderr])
                log_reader.start()
                yield Server(port, psutil.Process(process.pid), log)

                process.terminate()
                status = process.wait(_EXIT_TIMEOUT_SECONDS)
                log_reader.join()
                assert status == exit_status, "".join(log)
            finally:
                process.kill()


@contextmanager
def run_tiny_server(*flags: str, exit_status: int = 0) -> Iterator[Server]:
    """Serves a tiny hybrid MoE model on the CPU. Its random weights are the same on every run."""
    with tempfile.TemporaryDirectory() as folder:
        write_model_folder(TINY_MODEL, Path(folder))
        with run_server(folder, "--load-format=dummy", "--device=cpu", *flags, exit_status=exit_status) as server:
            yield server


def _read_port(stderr: IO[str], log: list[str]) -> int:
    for line in stderr:
        log.append(line)
        match = _READY_LINE.search(line)
        if match:
            return int(match[1])
    raise RuntimeError("the server did not start:\n" + "".join(log))
