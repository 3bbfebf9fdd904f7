"""Servers on loopback for tests, in this process or in one of their own."""

import asyncio
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass

import openai

from longstride.engine.options import EngineOptions
from longstride.server.lifecycle import Server
from longstride.server.listener import listen, url
from longstride.text.pipeline import Pipeline

PATIENCE = 120  # seconds, so that a hang becomes a failure
LONGSTRIDE = [sys.executable, "-c", "import sys; from longstride.cli import main; sys.exit(main())"]


def client_for(address):
    return openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0, timeout=PATIENCE)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@dataclass
class Running:
    url: str
    client: openai.OpenAI
    pipeline: Pipeline
    server: Server
    outcome: Future


@contextmanager
def server_thread(folder, api_key=None, **options):
    pipeline, made = Pipeline(str(folder), EngineOptions(threads=1, **options)), Future()

    async def main():
        made.set_result(Server(pipeline, "tiny/model", api_key))
        await made.result().serve_until_stopped(listener)

    with closing(pipeline.engine), listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as pool:
        address, outcome = url(listener), pool.submit(asyncio.run, main())
        server = made.result(PATIENCE)
        try:
            with client_for(address) as client:
                yield Running(address, client, pipeline, server, outcome)
        finally:
            server.handle_exit(signal.SIGINT, None)


@contextmanager
def server_process(command, **popen):
    """Gives the process, its address, and its log until then."""
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True, **popen) as process:
        watchdog = threading.Timer(PATIENCE, process.kill)
        watchdog.start()
        try:
            log = ""
            while not (address := re.search(r"Serving .* at (http://\S+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            yield process, address[1], log
        finally:
            watchdog.cancel()
            process.kill()
