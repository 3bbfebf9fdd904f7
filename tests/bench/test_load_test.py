"""`longstride bench serve`, against a mock whose chunks and usage are known, and against the real server."""

import math
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

from longstride import LLM, SamplingParams
from longstride.bench.load_test import poisson_arrival_times
from longstride.engine.in_process_client import engine_of
from tests.bench.commands import FAILED_WITHOUT_REPORT, run_for_report, to_jsonl
from tests.bench.mocks import MockHandler, mock_server
from tests.frontend.vocabularies import write_model
from tests.server.running import TIMEOUT_SECONDS, server_thread
from tests.speculation.drafters import replace_proposals

FIRST_CHUNK = {"choices": [{"text": "one two three"}]}
LAST_CHUNK = {"choices": [{"text": " four\u2028", "finish_reason": "length"}]}
USAGE_CHUNK = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 11}}
USUAL_STREAM = [FIRST_CHUNK, LAST_CHUNK, USAGE_CHUNK, "[DONE]"]

STREAMS_BY_PROMPT = {
    "token ids": [{"choices": [{"text": "a", "token_ids": [1, 2, 3]}]}, "[DONE]"],
    "uncounted": [FIRST_CHUNK, LAST_CHUNK, "[DONE]"],
    "cut short": [FIRST_CHUNK],
    "error": [FIRST_CHUNK, {"error": {"message": "out of\nmemory"}}, "[DONE]"],
    "garbled": ["<html>"],
}


class ScriptedHandler(MockHandler):
    """Replies as the prompt says."""

    def complete(self, body):
        prompt = str(body.get("prompt"))
        if prompt == "refused":
            self.reply(400, '{"error": {"message": "too long"}}')
        else:
            self.stream(STREAMS_BY_PROMPT.get(prompt, USUAL_STREAM))


@pytest.fixture
def mock():
    with mock_server(ScriptedHandler) as server:
        yield server


@pytest.fixture
def bench(tmp_path):
    """Runs the command on a dataset, in which a string is a prompt, or on random prompts."""

    def run(url, flags="", dataset=()):
        all_flags = ["--base-url", url, *flags.split()]
        if dataset:
            records = [{"prompt": record} if isinstance(record, str) else record for record in dataset]
            file = tmp_path / "data.jsonl"
            file.write_text(to_jsonl(records))
            all_flags += ["--dataset-path", str(file)]
        return run_for_report("bench serve", tmp_path / "report.json", all_flags)

    return run


def test_tokens_come_from_usage_and_the_warm_up_is_not_measured(mock, bench, capsys):
    flags = (
        "--dataset-name random --num-prompts 3 --random-input-len 7 --random-output-len 40 "
        "--warmup-requests 2 --request-rate 1000"
    )
    status, report = bench(mock.url + "/v1/", flags)

    assert status == 0
    assert report["completed"] == 3
    assert report["total_input_tokens"] == 15
    assert report["total_output_tokens"] == 33
    assert [entry["text"] for entry in report["answers"]] == ["one two three four\u2028"] * 3
    assert "accept_length" not in report
    assert "Output tokens/s" in capsys.readouterr().out

    assert [body["max_tokens"] for body in mock.bodies] == [32, 32, 40, 40, 40]
    assert len({tuple(body["prompt"]) for body in mock.bodies}) == 5
    for body in mock.bodies:
        assert body["model"] == "mock"
        assert body["temperature"] == 0
        assert body["ignore_eos"] is True
        assert len(body["prompt"]) == 7


def test_a_files_prompts_go_in_order_and_each_to_its_own_route(mock, bench, caplog):
    flags = (
        "--num-prompts 3 --max-concurrency 1 --warmup-requests 0 "
        '--model m --temperature 0.5 --seed 4 --extra-request-body {"top_k":2}'
    )
    assert bench(mock.url, flags, ["a", {"question": "b"}]).status == 0
    assert "repeat" in caplog.text

    paths = [request.path for request in mock.requests]
    assert paths == ["/v1/completions", "/v1/chat/completions", "/v1/completions"]
    assert [body["seed"] for body in mock.bodies] == [4, 5, 6]
    for body in mock.bodies:
        assert body["model"] == "m"
        assert body["temperature"] == 0.5
        assert body["top_k"] == 2
        assert "ignore_eos" not in body


def test_the_concurrency_is_reached_and_never_passed(mock, bench):
    counts_at_release = []
    barrier = threading.Barrier(3, action=lambda: counts_at_release.append(len(mock.requests)), timeout=TIMEOUT_SECONDS)
    mock.on_request = barrier.wait

    assert bench(mock.url, "--num-prompts 9 --max-concurrency 3 --warmup-requests 0").status == 0
    assert counts_at_release == [3, 6, 9]


def test_arrivals_are_a_seeded_poisson_process():
    times = poisson_arrival_times(5000, rate=4, seed=0)
    gaps = np.diff(times)
    assert times[0] == 0
    assert gaps.mean() == pytest.approx(0.25, rel=0.05)
    assert gaps.std() == pytest.approx(0.25, rel=0.05)

    assert times == poisson_arrival_times(5000, rate=4, seed=0)
    assert times != poisson_arrival_times(5000, rate=4, seed=1)
    assert poisson_arrival_times(3, rate=math.inf, seed=0) == [0, 0, 0]


def test_failures_are_reported_with_their_causes(mock, bench, capsys):
    causes_by_prompt = {
        "refused": "HTTP 400: too long",
        "token ids": None,
        "uncounted": "neither usage",
        "cut short": "ended before",
        "error": "out of memory",
        "garbled": "OpenAI's form",
        "fine": None,
    }
    status, report = bench(mock.url, "--max-concurrency 2", list(causes_by_prompt))

    assert status == 1
    assert report["completed"] == 2
    assert report["failed"] == 5
    assert report["total_output_tokens"] == 14
    assert capsys.readouterr().err == "error: 5 of 7 requests failed: HTTP 400: too long\n"
    for entry, cause in zip(report["answers"], causes_by_prompt.values(), strict=True):
        if cause is None:
            assert entry["error"] is None
        else:
            assert cause in entry["error"]


def test_nothing_is_measured_after_a_failed_warm_up(mock, bench, capsys):
    assert bench(mock.url, dataset=["fine", "refused"]) == FAILED_WITHOUT_REPORT
    assert "the warm-up failed" in capsys.readouterr().err


def test_an_api_key_is_sent_and_not_reported(mock, bench, capsys):
    mock.authorization = "Bearer sesame"
    assert bench(mock.url) == FAILED_WITHOUT_REPORT
    assert "check --api-key" in capsys.readouterr().err

    status, report = bench(mock.url, "--api-key sesame --num-prompts 1")
    assert status == 0
    assert "sesame" not in str(report)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "cannot reach"),
        ("--model m", "cannot reach"),
        ("--base-url http://127.0.0.1:port", "is not a URL"),
        ("--request-rate 0", "--request-rate"),
        ("--dataset-name custom", "needs --dataset-path"),
        ("--dataset-name sharegpt", "random"),
        ("--extra-request-body [1]", "JSON object"),
        ("--output-file absent/report.json", "cannot write in absent"),
        ("--num-promts 1", "--num-prompts"),
    ],
)
def test_a_bad_flag_or_an_absent_server_gets_an_error_of_one_line(bench, capsys, flags, cause):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        _, port = not_listening.getsockname()
        status, report = bench(f"127.0.0.1:{port}", flags)

    assert status != 0
    assert report is None
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message


def test_the_command_imports_nothing_heavy(mock):
    argv = ["bench", "serve", "--port", str(mock.server_port), "--num-prompts", "1"]
    code = f"import sys; from longstride.cli import main; assert main({argv}) == 0; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert "longstride.bench.client" in modules
    assert {"torch", "numpy", "fastapi", "tokenizers"}.isdisjoint(modules)


def test_the_real_server_gives_plain_completions_and_the_accept_length_of_the_run(tmp_path, bench):
    llm = LLM(write_model(tmp_path), context_length=128, threads=1, speculative_algorithm="NONE")
    params = SamplingParams(temperature=0, max_tokens=13, ignore_eos=True)
    expected = llm.generate("the fox", params) + llm.chat([{"role": "user", "content": "a dog"}], params)
    sequences = [result.prompt_token_ids + result.outputs[0].token_ids for result in expected]

    dataset = ["the fox", {"question": "a dog"}, "only the warm-up, whose drafts are wrong"]
    options = {"context_length": 128, "speculative_num_draft_tokens": 4, "speculative_verify": "fixed"}
    with server_thread(tmp_path, **options) as server:
        engine = engine_of(server.front_end.client)
        replace_proposals(engine, sequences, 1)
        status, report = bench(server.url, "--num-prompts 2 --max-tokens 13 --ignore-eos", dataset)
        lifetime_stats = engine.stats()

    assert status == 0
    assert report["accept_length"] == 4
    assert lifetime_stats.num_spec_tokens / lifetime_stats.num_spec_rounds < 3
    for entry, result in zip(report["answers"], expected, strict=True):
        assert entry["text"] == result.outputs[0].text
        assert entry["input_tokens"] == len(result.prompt_token_ids)
        assert entry["output_tokens"] == 13
