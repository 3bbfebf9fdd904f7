import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from longstride import LongstrideError
from longstride.errors import RequestError
from longstride.frontend.grammar.matcher import StructuredOutputMatcher
from longstride.kernels.cpu import available_isas
from longstride.server import lifecycle
from tests.checkpoints import SMOLLM
from tests.server.running import LONGSTRIDE, PATIENCE, Brake, client_for, server_process, server_thread, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /v1/completions

LONG = {"model": "any", "prompt": [5] * 400, "max_tokens": 100, "seed": 0}
SHORT = LONG | {"max_tokens": 3}
PAST_EOS = {"extra_body": {"ignore_eos": True}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("phase", "steps"), [("queued", 2), ("prefill", 2), ("decode", 12)])
def test_a_client_that_leaves_frees_its_request(one_slot, monkeypatch, phase, steps, stream):
    served, engine = one_slot, one_slot.front_end.client.engine
    expected = served.client.completions.create(**SHORT).choices[0]
    served.http.post("/flush_cache")
    brake, body = Brake(engine, monkeypatch), LONG | {"ignore_eos": True, "stream": stream}
    connections = [served.start("/v1/completions", body) for _ in range(1 + (phase == "queued"))]
    brake.allowed = steps
    wait_until(lambda: brake.steps == steps)
    (request,) = engine.scheduler.running
    assert (len(request.tokens) > request.prompt_length) == (phase == "decode")
    while connections:
        connections.pop().close()
        served.wait_for_places(len(connections))
    brake.release()
    wait_until(lambda: not engine.busy)
    assert brake.steps <= steps + 2
    wait_until(
        lambda: (
            engine.scheduler.kv_cache.tree.available == engine.capacity.num_pages and engine.scheduler.slots.available
        )
    )
    assert served.client.completions.create(**SHORT).choices[0] == expected


def test_tokenising_does_not_hold_up_other_requests(one_slot, monkeypatch):
    served, expected = one_slot, one_slot.client.completions.create(**SHORT).choices[0]
    entered, release = threading.Event(), threading.Event()

    def slow_encode(text, **options):
        entered.set()
        assert release.wait(PATIENCE)
        return LONG["prompt"]

    monkeypatch.setattr(served.front_end.tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(served.client.completions.create, **SHORT | {"prompt": "text"})
        assert entered.wait(PATIENCE)
        assert served.client.completions.create(**SHORT).choices[0] == expected
        release.set()
        assert slow.result().choices[0] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_whose_guide_fails_ends_only_its_own_request(one_slot, monkeypatch, stream):
    def fail(guide, token):
        raise RequestError("the grammar is too complex")

    expected = one_slot.client.completions.create(**SHORT).choices[0]
    monkeypatch.setattr(StructuredOutputMatcher, "advance", fail)
    with pytest.raises(openai.APIError if stream else openai.BadRequestError, match="too complex"):
        list(one_slot.client.completions.create(**SHORT, stream=stream, extra_body={"json_schema": {"type": "object"}}))
    assert one_slot.client.completions.create(**SHORT).choices[0] == expected


def test_a_failed_engine_fails_open_requests_health_and_the_server(folder, monkeypatch):
    with server_thread(folder, context_length=512) as served, ThreadPoolExecutor(2) as pool:
        brake = Brake(served.front_end.client.engine, monkeypatch)
        stop_serving = served.server.engine._on_stopped
        monkeypatch.setattr(served.server.engine, "_on_stopped", lambda: None)  # stay up to be asked
        whole = pool.submit(served.client.completions.create, **LONG)
        streamed = pool.submit(lambda: list(served.client.completions.create(**LONG, stream=True)))
        wait_until(lambda: len(served.server.engine._mailboxes) == 2)
        brake.error = MemoryError("no room")
        brake.release()
        for request in (whole, streamed, pool.submit(served.client.completions.create, **LONG)):
            with pytest.raises(openai.APIError, match="the engine has failed"):
                request.result()
        assert served.http.get("/health").status_code == 503
        stop_serving()
        with pytest.raises(LongstrideError, match="no room"):
            served.outcome.result(PATIENCE)


@pytest.mark.parametrize("signals", [1, 2])
def test_sigterm_drains_and_a_second_signal_ends_the_drain(folder, monkeypatch, signals):
    with server_thread(folder, context_length=512) as served:
        brake = Brake(served.front_end.client.engine, monkeypatch)
        stream = served.client.completions.create(**LONG, **PAST_EOS, stream=True)
        monkeypatch.setattr(lifecycle, "_ECHO_SECONDS", PATIENCE)
        for _ in ("from the supervisor", "passed on by a launcher"):
            served.server.handle_exit(signal.SIGTERM, None)
        with pytest.raises(openai.InternalServerError, match=r"503.*shutting down"):
            served.client.completions.create(**SHORT)
        assert [served.http.get(route).status_code for route in ("/health", "/metrics")] == [503, 200]
        if signals == 2:
            monkeypatch.setattr(lifecycle, "_ECHO_SECONDS", 0)
            served.server.handle_exit(signal.SIGTERM, None)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        brake.release()
        if signals == 1:
            assert list(stream)[-1].choices[0].finish_reason == "length"
        assert served.outcome.result(PATIENCE) is None


STUCK_LOADING = """
import subprocess, sys, time
from longstride.cli import main

class StuckImport:
    def find_spec(self, name, *_):
        if name == "torch":
            worker = subprocess.Popen(["sleep", "120"])
            print(worker.pid, flush=True)
            try:
                time.sleep(120)
            except BaseException:
                time.sleep(120)

sys.meta_path.insert(0, StuckImport())
sys.exit(main())
"""


def test_sigterm_while_loading_ends_the_process_and_its_workers_with_status_0(folder):
    command = [*LONGSTRIDE[:2], STUCK_LOADING, "serve", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        worker = psutil.Process(int(process.stdout.readline()))
        assert worker.ppid() == process.pid
        process.terminate()
        assert process.communicate(timeout=PATIENCE / 2) == (b"", b"")  # the worker holds these pipes too
        assert process.returncode == 0


def test_the_process_exits_non_zero_when_its_engine_fails(folder):
    broken = "from longstride.engine.engine import Engine; Engine.add = None; "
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
