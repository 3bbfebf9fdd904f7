"""`longstride bench serve` against a mock whose chunks and usage are known, and against the real server."""

import json
import socket
import subprocess
import sys
import threading

import pytest

from longstride import LLM, SamplingParams
from longstride.cli import main
from tests.bench.mocks import OpenAiMock, serving
from tests.frontend.vocabularies import write_model
from tests.server.running import PATIENCE, server_thread
from tests.speculation.drafters import steer

CHUNKS = [
    {"choices": [{"text": "one two three"}]},
    {"choices": [{"text": " four\u2028", "finish_reason": "length"}]},
    {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 11}},
    "[DONE]",
]
STREAMS = {
    "ids": [{"choices": [{"text": "a", "token_ids": [1, 2, 3]}]}, "[DONE]"],
    "uncounted": [*CHUNKS[:2], "[DONE]"],
    "cut": CHUNKS[:1],
    "error": [CHUNKS[0], {"error": {"message": "out of\nmemory"}}, "[DONE]"],
    "garbled": ["<html>"],
}


class Mock(OpenAiMock):
    """A prompt names what becomes of it."""

    def answer(self, body):
        if (prompt := str(body.get("prompt"))) == "refused":
            return self.reply(400, '{"error": {"message": "too long"}}')
        self.stream(STREAMS.get(prompt, CHUNKS))


@pytest.fixture
def mock():
    with serving(Mock) as server:
        yield server


@pytest.fixture
def bench(tmp_path):
    """Gives the exit status and the report."""

    def run(url, flags="", records=()):
        data, report = tmp_path / "data.jsonl", tmp_path / "report.json"
        data.write_text("\n".join(json.dumps({"prompt": each} if isinstance(each, str) else each) for each in records))
        report.unlink(missing_ok=True)
        line = ["bench", "serve", "--base-url", url, "--output-file", str(report), *flags.split()]
        status = main(line + ["--dataset-path", str(data)] * bool(records))
        return status, json.loads(report.read_text()) if report.exists() else None

    return run


def test_tokens_come_from_usage_and_the_warm_up_is_not_measured(mock, bench, capsys):
    flags = "--dataset-name random --num-prompts 3 --random-input-len 7 --random-output-len 40 --warmup-requests 2"
    status, report = bench(mock.url + "/v1/", flags + " --request-rate 1000")
    assert (status, report["completed"], report["total_input_tokens"], report["total_output_tokens"]) == (0, 3, 15, 33)
    assert [answer["text"] for answer in report["answers"]] == ["one two three four\u2028"] * 3
    assert "accept_length" not in report and "Output tokens/s" in capsys.readouterr().out
    bodies = [body for _, body in mock.seen]
    assert [body["max_tokens"] for body in bodies] == [32, 32, 40, 40, 40]
    assert len({tuple(body["prompt"]) for body in bodies}) == 5
    assert {(b["model"], b["temperature"], b["ignore_eos"], len(b["prompt"])) for b in bodies} == {("mock", 0, True, 7)}


def test_a_file_goes_in_order_by_each_lines_route(mock, bench, caplog):
    flags = '--num-prompts 3 --max-concurrency 1 --model m --temperature 0.5 --seed 4 --extra-request-body {"top_k":2}'
    assert bench(mock.url, flags + " --warmup-requests 0", ["a", {"question": "b"}])[0] == 0
    assert [(path, body["seed"]) for path, body in mock.seen] == [
        ("/v1/completions", 4),
        ("/v1/chat/completions", 5),
        ("/v1/completions", 6),
    ]
    assert {(b["model"], b["temperature"], b["top_k"], "ignore_eos" in b) for _, b in mock.seen} == {("m", 0.5, 2, 0)}
    assert "repeat" in caplog.text


def test_the_concurrency_is_reached_and_never_passed(mock, bench):
    arrived = []
    mock.on_request = threading.Barrier(3, lambda: arrived.append(len(mock.seen)), PATIENCE).wait
    assert bench(mock.url, "--num-prompts 9 --max-concurrency 3 --warmup-requests 0")[0] == 0
    assert arrived == [3, 6, 9]


def test_failures_are_reported_with_their_causes(mock, bench, capsys):
    status, report = bench(mock.url, "--max-concurrency 2", ["refused", *STREAMS, "fine"])
    assert (status, report["completed"], report["failed"], report["total_output_tokens"]) == (1, 2, 5, 14)
    causes = ["HTTP 400: too long", "None", "neither usage", "ended before", "out of memory", "OpenAI's form", "None"]
    for answer, cause in zip(report["answers"], causes, strict=True):
        assert cause in str(answer["error"])
    assert capsys.readouterr().err == "error: 5 of 7 requests failed: HTTP 400: too long\n"
    assert bench(mock.url, records=["fine", "refused"]) == (1, None)
    assert "the warm-up failed" in capsys.readouterr().err


def test_an_api_key_is_sent_and_not_reported(mock, bench, capsys):
    mock.authorization = "Bearer sesame"
    assert bench(mock.url) == (1, None)
    assert "check --api-key" in capsys.readouterr().err
    status, report = bench(mock.url, "--api-key sesame --num-prompts 1")
    assert status == 0 and "sesame" not in str(report)


@pytest.mark.parametrize(
    ("flags", "complaint"),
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
def test_a_bad_line_or_an_absent_server_is_one_line(bench, capsys, flags, complaint):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, report = bench(f"127.0.0.1:{deaf.getsockname()[1]}", flags)
    (message,) = capsys.readouterr().err.splitlines()
    assert status and report is None and complaint in message


def test_it_imports_nothing_heavy(mock):
    line = ["bench", "serve", "--port", str(mock.server_port), "--num-prompts", "1"]
    code = f"import sys; from longstride.cli import main; assert main({line}) == 0; print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "longstride.bench.client" in words
    assert not {"torch", "numpy", "fastapi", "tokenizers"} & set(words)


def test_the_real_server_gives_plain_answers_and_the_accept_length_of_the_run(tmp_path, bench):
    llm = LLM(write_model(tmp_path), context_length=128, threads=1, speculative_algorithm="NONE")
    params = SamplingParams(temperature=0, max_tokens=13, ignore_eos=True)
    results = llm.generate("the fox", params) + llm.chat([{"role": "user", "content": "a dog"}], params)
    fixed = {"speculative_num_draft_tokens": 4, "speculative_verify": "fixed"}
    with server_thread(tmp_path, context_length=128, **fixed) as served:
        steer(
            served.front_end.client.engine, [each.prompt_token_ids + each.outputs[0].token_ids for each in results], 1
        )
        records = ["the fox", {"question": "a dog"}, "only the warm-up, whose drafts are wrong"]
        status, report = bench(served.url, "--num-prompts 2 --max-tokens 13 --ignore-eos", records)
        speculator = served.front_end.client.engine.speculator
        assert (status, report["accept_length"]) == (0, 4) and speculator.tokens / speculator.rounds < 3
    assert [(answer["text"], answer["input_tokens"], answer["output_tokens"]) for answer in report["answers"]] == [
        (each.outputs[0].text, len(each.prompt_token_ids), 13) for each in results
    ]
