import http.client
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from longstride import LongstrideError
from longstride.kernels.cpu import available_isas
from tests.checkpoints import SMOLLM
from tests.server.running import LONGSTRIDE, PATIENCE, client_for, server_process, server_thread, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /v1/completions

LONG = {"model": "any", "prompt": [5] * 400, "max_tokens": 100, "seed": 0}
PAST_EOS = {"extra_body": {"ignore_eos": True}}


class Gate:
    """Lets the engine take a set number of steps."""

    def __init__(self, engine, patch):
        self.steps = 0
        self.allowed = 0
        self.error = None
        step = engine.step

        def gated():
            wait_until(lambda: self.steps < self.allowed)
            if self.error:
                raise self.error
            updates = step()
            self.steps += 1
            return updates

        patch.setattr(engine, "step", gated)

    def open(self):
        self.allowed = float("inf")


@pytest.fixture(scope="module")
def one_slot(folder):
    """It has room for one long request, so the next runs only if pages and state came back."""
    options = {"max_running_requests": 1, "context_length": 512, "max_total_tokens": 512, "chunked_prefill_size": 64}
    with server_thread(folder, **options) as served:
        yield served, served.client.completions.create(**LONG | {"max_tokens": 3}).choices[0]


def post_and_wait_until_open(served, count, **fields):
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
    body = json.dumps(LONG | {"ignore_eos": True} | fields)
    connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
    wait_until(lambda: len(served.server.engine._mailboxes) == count)
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("phase", "steps"), [("queued", 2), ("prefill", 2), ("decode", 12)])
def test_a_client_that_leaves_frees_its_request(one_slot, monkeypatch, phase, steps, stream):
    served, expected = one_slot
    engine, open_requests = served.pipeline.engine, served.server.engine._mailboxes
    wait_until(lambda: not open_requests)
    gate = Gate(engine, monkeypatch)
    connections = [post_and_wait_until_open(served, n + 1, stream=stream) for n in range(1 + (phase == "queued"))]
    gate.allowed = steps
    wait_until(lambda: gate.steps == steps)
    while connections:
        connections.pop().close()
        wait_until(lambda: len(open_requests) == len(connections))
    gate.open()
    wait_until(lambda: not engine.busy)
    assert gate.steps <= steps + 2
    assert served.client.completions.create(**LONG | {"max_tokens": 3}).choices[0] == expected


def test_tokenising_does_not_hold_up_other_requests(one_slot, monkeypatch):
    served, expected = one_slot
    entered, release = threading.Event(), threading.Event()

    def slow_encode(text):
        entered.set()
        assert release.wait(PATIENCE)
        return LONG["prompt"]

    monkeypatch.setattr(served.pipeline.tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(served.client.completions.create, **LONG | {"max_tokens": 3, "prompt": "text"})
        assert entered.wait(PATIENCE)
        assert served.client.completions.create(**LONG | {"max_tokens": 3}).choices[0] == expected
        release.set()
        assert slow.result().choices[0] == expected


def test_a_failed_engine_fails_open_requests_health_and_the_server(folder, monkeypatch):
    with server_thread(folder, context_length=512) as served, ThreadPoolExecutor(2) as pool:
        gate = Gate(served.pipeline.engine, monkeypatch)
        stop_serving = served.server.engine._on_stopped
        monkeypatch.setattr(served.server.engine, "_on_stopped", lambda: None)  # stay up to be asked
        whole = pool.submit(served.client.completions.create, **LONG)
        streamed = pool.submit(lambda: list(served.client.completions.create(**LONG, stream=True)))
        wait_until(lambda: len(served.server.engine._mailboxes) == 2)
        gate.error = MemoryError("no room")
        gate.open()
        for request in (whole, streamed, pool.submit(served.client.completions.create, **LONG)):
            with pytest.raises(openai.APIError, match="the engine has failed"):
                request.result()
        assert httpx.get(f"{served.url}/health").status_code == 503
        stop_serving()
        with pytest.raises(LongstrideError, match="no room"):
            served.outcome.result(PATIENCE)


def test_sigterm_lets_open_requests_finish(folder, monkeypatch):
    with server_thread(folder, context_length=512) as served:
        gate = Gate(served.pipeline.engine, monkeypatch)
        stream = served.client.completions.create(**LONG, **PAST_EOS, stream=True)
        served.server.handle_exit(signal.SIGTERM, None)
        assert httpx.get(f"{served.url}/health").status_code == 503
        gate.open()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert served.outcome.result(PATIENCE) is None


def test_the_process_exits_non_zero_when_its_engine_fails(folder):
    broken = "from longstride.engine.engine import Engine; Engine.submit = None; "
    command = [*LONGSTRIDE[:2], broken + LONGSTRIDE[2], "serve", folder, "--max-model-len", "512"]
    with server_process(command) as (process, address, _):
        with pytest.raises(openai.InternalServerError):
            client_for(address).completions.create(**LONG)
        assert process.stderr.readlines()[-1].startswith("error: the engine failed")
        assert process.wait() == 1


@pytest.mark.hub
def test_the_real_model_streams_a_correct_answer_and_ctrl_c_is_clean():
    with server_process([*LONGSTRIDE, "serve", SMOLLM, "--device", "cpu"]) as (process, address, log):
        assert f"on cpu ({available_isas()[0]}, " in log
        assert "compile and capture" in log
        create = client_for(address).chat.completions.create
        question = {"model": SMOLLM, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
        choices = [chunk.choices[0] for chunk in create(**question, temperature=0, max_tokens=200, stream=True)]
        assert "".join(choice.delta.content for choice in choices).startswith("The capital of France is Paris.")
        assert len(choices) > 5
        assert choices[-1].finish_reason == "stop"

        endless = create(**question, **PAST_EOS, stream=True)
        next(endless)
        process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert (process.stderr.read(), process.wait()) == ("", 0)
