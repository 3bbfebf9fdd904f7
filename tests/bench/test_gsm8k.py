"""`longstride eval gsm8k` against a mock that does sums, and against the real server."""

import hashlib
import json
import re
from decimal import Decimal

import pytest

from longstride import LLM, SamplingParams
from longstride.bench import gsm8k
from longstride.cli import main
from tests.bench.mocks import OpenAiMock, serving
from tests.frontend.vocabularies import write_model
from tests.server.running import server_thread


def problem(n, trait=""):
    return {"question": f"What is twice {n}?{trait}", "answer": f"{n} + {n} = {2 * n}\n#### {2 * n:,}"}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


SHOTS = [problem(n) for n in range(5)]


class Solver(OpenAiMock):
    """A word after the question says how it goes wrong. It reports no usage."""

    def answer(self, body):
        chat = "messages" in body
        n, trait = re.findall(r"twice (\d+)\?(\w*)", body["messages"][-1]["content"] if chat else body["prompt"])[-1]
        if trait == "refused":
            return self.reply(500, '{"error": {"message": "out of memory"}}')
        text = "I do not know." if trait == "mute" else f"{n} twice is {2 * int(n) + (trait == 'wrong')}."
        thought, text = (text, "") if trait == "pensive" else ("Is it #### 1?", text)
        choices = (
            [{"delta": {"reasoning_content": thought}}, {"delta": {"content": text}}] if chat else [{"text": text}]
        )
        end = {"finish_reason": {"pensive": "length", "aborted": "abort"}.get(trait, "stop")}
        self.stream([*({"choices": [choice]} for choice in [*choices, end]), "[DONE]"])


@pytest.fixture
def mock(monkeypatch):
    with serving(Solver) as server:
        monkeypatch.setattr(gsm8k, "PUBLIC_URL", f"{server.url}/test.jsonl")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


@pytest.fixture
def evaluate(mock, tmp_path):
    """Gives the exit status and the report."""

    def run(data, flags="", url=mock.url):
        file, report = tmp_path / "data.jsonl", tmp_path / "report.json"
        report.unlink(missing_ok=True)
        line = ["eval", "gsm8k", "--base-url", url, "--output-file", str(report), *flags.split()]
        if data is not None:
            file.write_bytes(data if isinstance(data, bytes) else lines(data).encode())
            line += ["--dataset-path", str(file)]
        return main(line), json.loads(report.read_text()) if report.exists() else None

    return run


@pytest.mark.parametrize("api", ["completion", "chat"])
def test_answers_are_scored_and_the_gate_sets_the_status(evaluate, capsys, api):
    data = [*SHOTS, problem(600), problem(7, "wrong"), problem(8), problem(9, "mute")]
    status, report = evaluate(data, f"--api {api} --min-accuracy 0.5")
    assert (status, report["accuracy"], report["without_number"]) == (0, 0.5, 1)
    assert [answer["correct"] for answer in report["answers"]] == [True, False, True, False]
    assert "2 of 4" in capsys.readouterr().out
    assert evaluate(data, f"--api {api} --min-accuracy 0.51")[0] == 1
    assert capsys.readouterr().err == "error: the accuracy, 0.5, is below --min-accuracy 0.51\n"


def test_reasoning_is_not_an_answer(evaluate):
    _, report = evaluate([*SHOTS, problem(6, "pensive")], "--api chat")
    assert (report["correct"], report["cut_off"], report["without_number"]) == (0, 1, 1)


def test_shots_are_shown_and_never_scored(evaluate, mock):
    repeat = SHOTS[0] | {"question": " what is  twice 0?"}
    status, report = evaluate([SHOTS[0], repeat, problem(6), problem(7)], "--num-shots 1 --num-questions 1")
    assert (status, report["scored"]) == (0, 1)
    [(route, body)] = mock.seen
    assert (
        body["prompt"] == "Question: What is twice 0?\nAnswer: 0 + 0 = 0\n#### 0\n\nQuestion: What is twice 6?\nAnswer:"
    )
    assert (route, body["stop"], body["temperature"]) == ("/v1/completions", ["Question"], 0)
    evaluate([*SHOTS, problem(6)], "--api chat")
    assert [turn["role"] for turn in mock.seen[-1][1]["messages"]] == ["user", "assistant"] * 5 + ["user"]


def test_a_failed_request_is_an_error_and_not_a_wrong_answer(evaluate, mock, capsys):
    status, report = evaluate([*SHOTS, problem(6), problem(7, "refused"), problem(8, "aborted")])
    assert (status, report["accuracy"], report["scored"], report["failed"]) == (1, 1, 1, 2)
    assert capsys.readouterr().err == "error: 2 of 3 requests failed: HTTP 500: out of memory\n"
    mock.seen.clear()
    assert evaluate([*SHOTS, problem(7, "refused"), problem(6)]) == (1, None)
    assert len(mock.seen) == 1 and "nothing was scored: HTTP 500" in capsys.readouterr().err


def test_an_api_key_is_sent(evaluate, mock):
    mock.authorization = "Bearer sesame"
    assert [evaluate([*SHOTS, problem(6)], flags)[0] for flags in ("", "--api-key sesame")] == [1, 0]


def test_the_public_set_is_downloaded_once_and_verified(evaluate, mock, monkeypatch, tmp_path, capsys):
    text = lines([*SHOTS, problem(6)])
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path))
    monkeypatch.setattr(gsm8k, "PUBLIC_SHA256", hashlib.sha256(text.encode()).hexdigest())
    for mock.files, cause in [({}, "404"), ({"/test.jsonl": "<html>"}, "not the known file")]:
        assert evaluate(None) == (1, None)
        assert re.search(f"{cause}.*--dataset-path", capsys.readouterr().err)
    mock.files, mock.seen = {"/test.jsonl": text}, []
    assert [evaluate(None)[1]["correct"] for _ in range(2)] == [1, 1]
    assert mock.seen.count(("/test.jsonl", None)) == 1
    (tmp_path / "datasets/gsm8k-test.jsonl").write_text(text[:-9])
    assert evaluate(None)[0] == 0 and mock.seen.count(("/test.jsonl", None)) == 2


def test_a_file_is_read_as_people_save_it(evaluate):
    data = [
        *SHOTS,
        {"Question": "What is twice 6?", "answer": 12},
        {"question": "What is twice 600?", "answer": "$1,200"},
    ]
    for saved in (lines(data).replace("\n", "\r\n\r\n").encode("utf-8-sig"), json.dumps(data).encode("utf-16")):
        assert evaluate(saved)[1]["correct"] == 2


@pytest.mark.parametrize(
    ("data", "flags", "complaint"),
    [
        ([SHOTS[0], {"prompt": "?"}], "", "line 2 needs a question and an answer"),
        ([SHOTS[0], {"question": "?", "answer": "#### 1.234,5"}], "", 'line 2 has an answer that ends in "1.234,5"'),
        (SHOTS, "", "no question besides its 5 shots"),
        (SHOTS, "--min-accuracy 85", "from 0 to 1"),
        (SHOTS, "--min-accuracy nan", "from 0 to 1"),
    ],
)
def test_bad_input_is_one_line(evaluate, capsys, data, flags, complaint):
    assert evaluate(data, flags) == (1, None)
    (message,) = capsys.readouterr().err.splitlines()
    assert complaint in message


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7\n#### 7\nThat took 2 steps.", "7"),
        ("#### $1,234.50", "1234.5"),
        ("#### -3", "-3"),
        ("#### 1. Add them\n2 + 3 = 5\n#### Step 2\nSo 10 eggs.", "10"),
        ("So \\boxed{\\$70{,}000} in 2 years", "70000"),
        ("It costs **$18.00**.", "18"),
        ("She has 10-4", "4"),
        ("It falls to \u22125 degrees", "-5"),
        ("The sizes are 1,2,3", "3"),
        ("It is .5", "0.5"),
        ("#### 4</think>It is 6.", "6"),
        ("No idea.", None),
    ],
)
def test_the_final_number(text, number):
    assert gsm8k.final_number(text) == (number and Decimal(number))


def test_the_real_server_gives_the_librarys_answers(evaluate, tmp_path):
    llm = LLM(write_model(tmp_path), context_length=256, threads=1)
    prompt = "Question: What is twice 0?\nAnswer: 0 + 0 = 0\n#### 0\n\nQuestion: What is twice {}?\nAnswer:"
    results = llm.generate([prompt.format(n) for n in (1, 2)], SamplingParams(temperature=0, max_tokens=8))
    with server_thread(tmp_path, context_length=256) as served:
        status, report = evaluate(SHOTS[:3], "--num-shots 1 --max-tokens 8", served.url)
        assert evaluate(SHOTS[:3], "--num-shots 1 --max-tokens 8 --api chat", served.url)[1]["scored"] == 2
    assert status == 0
    assert [answer["text"] for answer in report["answers"]] == [result.outputs[0].text for result in results]
