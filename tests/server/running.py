"""Servers on loopback for tests, on a thread of this process or in a process of their own."""

import http.client
import json
import re
import signal
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

import httpx
import openai

from longstride.config.options import EngineOptions
from longstride.engine_process.client import EngineProcessClient
from longstride.engine_process.process import EngineProcess
from longstride.frontend.front_end import FrontEnd
from longstride.server.http_server import open_http_server
from longstride.server.lifecycle import Server
from longstride.server.listener import listen, url_of
from longstride.server.settings import ServerSettings

TIMEOUT_SECONDS = 120  # seconds, so that a hang becomes a failure

# For plain HTTP. It trusts nobody, and spares each client the loading of every certificate.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

_RUN_CLI = "import sys; from longstride.cli import main; sys.exit(main())"
LONGSTRIDE = [sys.executable, "-c", _RUN_CLI]

# With this setup, `serve` gives the engine a process of its own, as it does on a GPU.
AS_ON_A_GPU = "from longstride.platform import gpu_probe; gpu_probe.expects_gpu = lambda device: True"


def longstride_after(setup):
    """Returns the `longstride` command, in a process that first runs some Python."""
    return [sys.executable, "-c", f"{setup}\n{_RUN_CLI}"]


def client_for(address):
    http_client = openai.DefaultHttpxClient(verify=NO_CERTIFICATES, timeout=TIMEOUT_SECONDS)
    return openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0, http_client=http_client)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class StepLimiter:
    """Lets an engine in this process take only the `max_steps` number of steps, until the patch is undone."""

    def __init__(self, engine, patch):
        self.num_steps = 0
        self.max_steps = 0
        self.error = None  # if it is set, the next allowed step raises it
        real_step = engine.step

        def may_step():
            return self.num_steps < self.max_steps or engine.step is not braked_step

        def braked_step():
            wait_until(may_step)
            if self.error:
                raise self.error
            outputs = real_step()
            self.num_steps += 1
            return outputs

        patch.setattr(engine, "step", braked_step)

    def release(self):
        self.max_steps = float("inf")


@dataclass
class RunningServer:
    """A server on a thread of this process, with clients for it."""

    url: str
    client: openai.OpenAI
    http: httpx.Client
    front_end: FrontEnd
    server: Server
    outcome: Future  # of `serve_until_stopped`

    @property
    def engine(self):
        """The engine itself, if it is in this process."""
        return self.front_end.client.engine

    @property
    def output_queues(self):
        """The queue of each output that has been submitted, and whose response has not ended."""
        return self.server.engine._queues

    @property
    def bursts(self):
        return self.server.engine._driver._bursts

    def connect(self):
        return http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=TIMEOUT_SECONDS)

    def start(self, route, body, connection=None, key=""):
        """Sends a request, and returns its connection once its outputs are on their way to the engine."""
        earlier_outputs = set(self.output_queues)
        connection = connection or self.connect()
        connection.request("POST", route, json.dumps(body), {"content-type": "application/json", "x-api-key": key})
        wait_until(lambda: set(self.output_queues) - earlier_outputs)
        return connection

    def wait_for_admitted(self, num_admitted):
        """Waits until the server holds exactly this many outputs."""
        wait_until(lambda: self.server.engine.admission.num_admitted == num_admitted)


@contextmanager
def open_front_end(folder, *, own_process=False, **options):
    """Loads a model on one CPU thread, with its engine in this process or in its own."""
    with ExitStack() as stack:
        connect_engine = None
        if own_process:
            process = stack.enter_context(closing(EngineProcess()))
            connect_engine = partial(EngineProcessClient, process)

        front_end = FrontEnd(str(folder), EngineOptions(threads=1, **options), connect_engine=connect_engine)
        with closing(front_end.client):
            yield front_end


@contextmanager
def server_thread(folder, api_keys=(), model_names=("tiny/model",), settings=None, **options):
    """Yields a `RunningServer`. The options are those of `open_front_end`."""
    settings = ServerSettings(model_names=tuple(model_names), api_keys=tuple(api_keys), **(settings or {}))
    with open_front_end(folder, **options) as front_end, serving(front_end, settings) as running:
        yield running


@contextmanager
def serving(front_end, settings):
    """Serves a front end that is already open, and yields a `RunningServer`."""
    started = Future()

    async def serve(http_server):
        server = Server(front_end, http_server, settings)
        started.set_result(server)
        await server.serve_until_stopped()

    with (
        listen("127.0.0.1", 0) as listener,
        open_http_server(listener, settings) as http_server,
        ThreadPoolExecutor(1) as pool,
    ):
        url = url_of(listener)
        outcome = pool.submit(http_server.take_event_loop().run, serve(http_server))
        server = started.result(TIMEOUT_SECONDS)
        try:
            with (
                client_for(url) as client,
                httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, verify=NO_CERTIFICATES) as plain_client,
            ):
                yield RunningServer(url, client, plain_client, front_end, server, outcome)
        finally:
            server.handle_exit(signal.SIGINT, None)


@contextmanager
def server_process(command, **popen_options):
    """Runs a `serve` command on a free port. Yields the process, its address, and its log until then."""
    command = [*command, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **popen_options) as process:
        watchdog = threading.Timer(TIMEOUT_SECONDS, process.kill)
        watchdog.start()
        try:
            address, log = _read_until_serving(process.stderr)
            yield process, address, log
        finally:
            watchdog.cancel()
            process.kill()


def _read_until_serving(stream):
    log = ""
    for line in iter(stream.readline, ""):
        log += line
        announcement = re.search(r'Serving .* at (http://[^\s"]+)', line)
        if announcement:
            return announcement[1], log
    raise AssertionError(f"the server ended before it was ready:\n{log}")
