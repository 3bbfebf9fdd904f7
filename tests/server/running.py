"""Servers on loopback for tests, in this process or in one of their own."""

import http.client
import json
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass

import httpx
import openai
import uvloop

from longstride.config.options import EngineOptions
from longstride.frontend.front_end import FrontEnd
from longstride.server.lifecycle import Server
from longstride.server.listener import listen, url
from longstride.server.settings import ServerSettings

PATIENCE = 120  # seconds, so that a hang becomes a failure
LONGSTRIDE = [sys.executable, "-c", "import sys; from longstride.cli import main; sys.exit(main())"]


def client_for(address):
    return openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0, timeout=PATIENCE)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Brake:
    """Lets the engine take a set number of steps, until the patch is undone."""

    def __init__(self, engine, patch):
        self.steps = 0
        self.allowed = 0
        self.error = None
        step = engine.step

        def braked():
            wait_until(lambda: self.steps < self.allowed or engine.step is not braked)
            if self.error:
                raise self.error
            updates = step()
            self.steps += 1
            return updates

        patch.setattr(engine, "step", braked)

    def release(self):
        self.allowed = float("inf")


@dataclass
class Running:
    url: str
    client: openai.OpenAI
    pipeline: FrontEnd
    server: Server
    outcome: Future
    http: httpx.Client

    def connect(self):
        return http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE)

    def start(self, route, body, connection=None, key=""):
        """Sends a request, and gives its connection once its answers are on their way to the engine."""
        before, connection = set(self.server.engine._mailboxes), connection or self.connect()
        connection.request("POST", route, json.dumps(body), {"content-type": "application/json", "x-api-key": key})
        wait_until(lambda: set(self.server.engine._mailboxes) - before)
        return connection

    def wait_for_places(self, taken):
        wait_until(lambda: self.server.engine.places_taken == taken)


@contextmanager
def server_thread(folder, api_keys=(), model_names=("tiny/model",), settings=None, **options):
    settings = ServerSettings(model_names=tuple(model_names), api_keys=tuple(api_keys), **(settings or {}))
    pipeline, made = FrontEnd(str(folder), EngineOptions(threads=1, **options)), Future()

    async def main():
        made.set_result(Server(pipeline, listener, settings))
        await made.result().serve_until_stopped()

    with closing(pipeline.client.engine), listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as pool:
        address, outcome = url(listener), pool.submit(uvloop.run, main())
        server = made.result(PATIENCE)
        try:
            with client_for(address) as client, httpx.Client(base_url=address, timeout=PATIENCE) as plain:
                yield Running(address, client, pipeline, server, outcome, plain)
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
