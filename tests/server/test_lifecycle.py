"""How requests and the server end: clients that leave, an engine that fails, and signals."""

import json
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from longstride import LongstrideError
from longstride.engine_process.busy_loop import COMMAND_SECONDS
from longstride.errors import RequestError
from longstride.frontend.grammar.matcher import StructuredOutputMatcher
from longstride.kernels.cpu import available_isas
from longstride.server import lifecycle
from tests.checkpoints import SMOLLM
from tests.server.running import (
    LONGSTRIDE,
    TIMEOUT_SECONDS,
    StepLimiter,
    client_for,
    longstride_after,
    server_process,
    server_thread,
    wait_until,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the OpenAI client's word for /v1/completions

LONG = {"model": "any", "prompt": [5] * 400, "max_tokens": 100, "seed": 0}
SHORT = LONG | {"max_tokens": 3}
IGNORE_EOS = {"extra_body": {"ignore_eos": True}}

# Importing torch starts a child, prints its id, and then hangs whatever is raised in it.
STUCK_IMPORT = """
import subprocess, sys, time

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
"""


def complete_short(served):
    return served.client.completions.create(**SHORT).choices[0]


def is_empty(engine):
    """Returns whether every page and slot is free."""
    scheduler = engine.scheduler
    has_all_pages = scheduler.kv_cache.tree.available == engine.capacity.num_pages
    return has_all_pages and scheduler.slots.available == engine.capacity.num_slots


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("phase", "num_steps"), [("queued", 2), ("prefill", 2), ("decode", 12)])
def test_a_client_that_leaves_frees_its_request(one_slot, monkeypatch, phase, num_steps, stream):
    engine = one_slot.engine
    expected = complete_short(one_slot)
    one_slot.http.post("/flush_cache")

    brake = StepLimiter(engine, monkeypatch)
    body = LONG | {"ignore_eos": True, "stream": stream}
    num_clients = 2 if phase == "queued" else 1
    connections = [one_slot.start("/v1/completions", body) for _ in range(num_clients)]
    brake.max_steps = num_steps
    wait_until(lambda: brake.num_steps == num_steps)

    (request,) = engine.scheduler.running
    has_output = len(request.tokens) > len(LONG["prompt"])
    assert has_output == (phase == "decode")

    while connections:
        connections.pop().close()
        one_slot.wait_for_admitted(len(connections))
    brake.release()
    wait_until(lambda: not engine.busy)

    assert brake.num_steps <= num_steps + 2
    wait_until(lambda: is_empty(engine))
    assert complete_short(one_slot) == expected


def test_tokenizing_does_not_hold_up_other_requests(one_slot, monkeypatch):
    expected = complete_short(one_slot)
    has_entered = threading.Event()
    may_return = threading.Event()

    def slow_encode(text, **options):
        has_entered.set()
        assert may_return.wait(TIMEOUT_SECONDS)
        return LONG["prompt"]

    monkeypatch.setattr(one_slot.front_end.tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(one_slot.client.completions.create, **SHORT | {"prompt": "text"})
        assert has_entered.wait(TIMEOUT_SECONDS)
        assert complete_short(one_slot) == expected

        may_return.set()
        assert slow.result().choices[0] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_matcher_that_fails_ends_only_its_own_request(one_slot, monkeypatch, stream):
    def fail(matcher, token):
        raise RequestError("the grammar is too complex")

    expected = complete_short(one_slot)
    monkeypatch.setattr(StructuredOutputMatcher, "advance", fail)
    error_type = openai.APIError if stream else openai.BadRequestError
    schema = {"json_schema": {"type": "object"}}

    with pytest.raises(error_type, match="too complex"):
        list(one_slot.client.completions.create(**SHORT, stream=stream, extra_body=schema))
    assert complete_short(one_slot) == expected


def test_a_failed_engine_fails_open_requests_health_and_the_server(folder, monkeypatch):
    async def keep_serving(counter):
        return False

    with server_thread(folder, context_length=512) as served, ThreadPoolExecutor(2) as pool:
        create = served.client.completions.create
        brake = StepLimiter(served.engine, monkeypatch)
        whole = pool.submit(create, **LONG)
        streamed = pool.submit(lambda: list(create(**LONG, stream=True)))
        wait_until(lambda: len(served.output_queues) == 2)

        with monkeypatch.context() as patch:
            patch.setattr(served.server.http_server, "on_tick", keep_serving)
            brake.error = MemoryError("no room")
            brake.release()
            late = pool.submit(create, **LONG)
            for request in (whole, streamed, late):
                with pytest.raises(openai.APIError, match="the engine has failed"):
                    request.result()
            assert served.http.get("/health").status_code == 503

        with pytest.raises(LongstrideError, match="no room"):
            served.outcome.result(TIMEOUT_SECONDS)


@pytest.mark.parametrize("has_second_signal", [False, True])
def test_sigterm_drains_and_a_second_signal_ends_the_drain(folder, monkeypatch, has_second_signal):
    with server_thread(folder, context_length=512) as served:
        brake = StepLimiter(served.engine, monkeypatch)
        stream = served.client.completions.create(**LONG, **IGNORE_EOS, stream=True)

        monkeypatch.setattr(lifecycle, "DUPLICATE_SIGNAL_SECONDS", TIMEOUT_SECONDS)
        served.server.handle_exit(signal.SIGTERM, None)  # from the supervisor
        served.server.handle_exit(signal.SIGTERM, None)  # passed on by a launcher
        with pytest.raises(openai.InternalServerError, match=r"503.*shutting down"):
            complete_short(served)
        assert served.http.get("/health").status_code == 503
        assert served.http.get("/liveness").status_code == 200
        assert served.http.get("/metrics").status_code == 200

        if has_second_signal:
            monkeypatch.setattr(lifecycle, "DUPLICATE_SIGNAL_SECONDS", 0)
            served.server.handle_exit(signal.SIGTERM, None)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            brake.release()
        else:
            brake.release()
            assert list(stream)[-1].choices[0].finish_reason == "length"
        assert served.outcome.result(TIMEOUT_SECONDS) is None


def test_sigterm_while_loading_ends_the_process_and_its_workers_with_status_0(folder):
    command = [*longstride_after(STUCK_IMPORT), "serve", folder, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        worker = psutil.Process(int(process.stdout.readline()))
        assert worker.ppid() == process.pid

        process.terminate()
        assert process.communicate(timeout=TIMEOUT_SECONDS / 2) == (b"", b"")  # the worker holds these pipes too
        assert process.returncode == 0


def test_the_process_logs_json_and_exits_with_status_1_when_its_engine_fails(folder):
    break_engine = "from longstride.engine.engine import Engine; Engine.add = None"
    command = [*longstride_after(break_engine), "serve", folder, "--max-model-len", "512", "--device", "cpu"]
    with server_process([*command, "--log-format", "json"]) as (process, address, log):
        with pytest.raises(openai.InternalServerError):
            client_for(address).completions.create(**LONG)
        *lines, last_line = (log + process.stderr.read()).splitlines()
        assert last_line.startswith("error: the engine failed")
        assert process.wait() == 1

    entries = [json.loads(line) for line in lines]
    assert [entry["status"] for entry in entries if "status" in entry] == [503]
    assert any("TypeError" in entry.get("exception", "") for entry in entries)


@pytest.mark.hub
def test_a_real_model_streams_a_correct_completion_and_ctrl_c_is_clean():
    with server_process([*LONGSTRIDE, "serve", SMOLLM, "--device", "cpu"]) as (process, address, log):
        assert f"on cpu ({available_isas()[0]}, " in log
        assert "compile and capture" in log

        create = client_for(address).chat.completions.create
        question = {"model": SMOLLM, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
        choices = [chunk.choices[0] for chunk in create(**question, temperature=0, max_tokens=200, stream=True)]
        text = "".join(choice.delta.content for choice in choices)
        assert text.startswith("The capital of France is Paris.")
        assert len(choices) > 5
        assert choices[-1].finish_reason == "stop"

        endless = create(**question, **IGNORE_EOS, stream=True)
        next(endless)
        process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert process.wait() == 0
        assert [" status=200 " in line for line in process.stderr] == [True, True]


def test_steps_go_on_while_a_batch_is_added_to_an_engine_in_this_process(one_slot, monkeypatch):
    engine = one_slot.engine
    real_add = engine.add
    num_tokens_at_adds = []

    def slow_add(request):
        num_tokens_at_adds.append(engine.stats().num_generated_tokens)
        real_add(request)
        time.sleep(2 * COMMAND_SECONDS)

    monkeypatch.setattr(engine, "add", slow_add)
    completion = one_slot.client.completions.create(**SHORT | {"prompt": [[5], [6], [7]]})
    assert len(completion.choices) == 3
    assert num_tokens_at_adds[0] < num_tokens_at_adds[-1]
