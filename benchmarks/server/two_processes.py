"""Starts a server whose engine process runs a benchmark's module, and streams from it with a light client."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

_CHECKOUT = Path(__file__).parents[2]
_SERVE = """
import sys
from longstride.engine_process import process
from longstride.platform import gpu_probe

process.MAIN_MODULE = sys.argv.pop(1)
gpu_probe.expects_gpu = lambda device: True

from longstride.cli import main
sys.exit(main())
"""


class Server(NamedTuple):
    port: int
    front_end: psutil.Process

    def cpu_seconds(self) -> float:
        """Returns the processor time of the front end's process so far."""
        times = self.front_end.cpu_times()
        return float(times.user + times.system)


class Stream(NamedTuple):
    """What a finished stream held."""

    num_events: int
    num_tokens: int


@contextmanager
def serve(model: str, flags: Sequence[str], engine_module: str, env: Mapping[str, str]) -> Iterator[Server]:
    """Runs `longstride serve`, with its engine in a process of its own even on a CPU. It must end cleanly."""
    command = [sys.executable, "-c", _SERVE, engine_module, "serve", model, "--port", "0", *flags]
    python_path = os.pathsep.join([str(_CHECKOUT), *filter(None, sys.path)])
    full_env = {**os.environ, **env, "PYTHONPATH": python_path}

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=full_env) as process:
        assert process.stderr
        try:
            port = _read_port(process.stderr)
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield Server(port, psutil.Process(process.pid))

            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def _read_port(log: Iterator[str]) -> int:
    for line in log:
        sys.stderr.write(line)
        announcement = re.search(r"Serving .*:(\d+)$", line)
        if announcement:
            return int(announcement[1])
    raise RuntimeError("the server ended before it was ready")


async def post(port: int, route: str, body: bytes) -> bytes:
    """Returns the raw response, with its headers. It speaks HTTP/1.1, so each event is a chunk, as for real clients."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = (
        f"POST {route} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    with closing(writer):
        writer.write(head.encode() + body)
        return await reader.read()


async def stream(port: int, route: str, fields: Mapping[str, object]) -> Stream:
    """Reads a completion or a chat as it comes, and looks at its bytes only afterwards."""
    body = {**fields, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    response = await post(port, route, json.dumps(body).encode())

    usage = re.search(rb'"completion_tokens":\s*(\d+)', response[-1000:])
    if not usage:
        raise RuntimeError(f"a stream ended with {response[-300:]!r}")
    return Stream(num_events=response.count(b"data: {"), num_tokens=int(usage[1]))
