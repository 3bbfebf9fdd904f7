"""`longstride eval gsm8k`, against a mock that can double a number, and against the real server."""

import hashlib
import json
import re

import pytest

from longstride import LLM, SamplingParams
from longstride.bench import gsm8k
from tests.bench.commands import FAILED_WITHOUT_REPORT, run_for_report, to_jsonl
from tests.bench.mocks import MockHandler, SeenRequest, mock_server
from tests.frontend.vocabularies import write_model
from tests.server.running import server_thread


def problem(number, fault=""):
    """Returns a record that asks for twice a number. A `fault` tells the mock how to go wrong."""
    return {
        "question": f"What is twice {number}?{fault}",
        "answer": f"{number} + {number} = {2 * number}\n#### {2 * number:,}",
    }


def one_shot_prompt(number):
    return f"Question: What is twice 0?\nAnswer: 0 + 0 = 0\n#### 0\n\nQuestion: What is twice {number}?\nAnswer:"


SHOTS = [problem(number) for number in range(5)]
FINISH_REASONS = {"only_reasoning": "length", "aborted": "abort"}


class Doubler(MockHandler):
    """Solves the prompt's last problem, or commits its fault. It reports no usage."""

    def complete(self, body):
        is_chat = "messages" in body
        prompt = body["messages"][-1]["content"] if is_chat else body["prompt"]
        number, fault = re.findall(r"twice (\d+)\?(\w*)", prompt)[-1]
        if fault == "refused":
            self.reply(500, '{"error": {"message": "out of memory"}}')
            return

        reasoning = "Is it #### 1?"
        content = f"{number} twice is {2 * int(number)}."
        if fault == "wrong":
            content = f"{number} twice is {2 * int(number) + 1}."
        elif fault == "no_number":
            content = "I do not know."
        elif fault == "only_reasoning":
            reasoning = content
            content = ""

        if is_chat:
            choices = [{"delta": {"reasoning_content": reasoning}}, {"delta": {"content": content}}]
        else:
            choices = [{"text": content}]
        choices.append({"finish_reason": FINISH_REASONS.get(fault, "stop")})
        chunks = [{"choices": [choice]} for choice in choices]
        self.stream([*chunks, "[DONE]"])


@pytest.fixture
def mock(monkeypatch):
    with mock_server(Doubler) as server:
        monkeypatch.setattr(gsm8k, "PUBLIC_URL", f"{server.url}/test.jsonl")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


@pytest.fixture
def evaluate(mock, tmp_path):
    """Runs the command on some records, on a file's bytes, or with None on the public test set."""

    def run(dataset, flags="", url=mock.url):
        all_flags = ["--base-url", url, *flags.split()]
        if dataset is not None:
            file = tmp_path / "data.jsonl"
            file.write_bytes(dataset if isinstance(dataset, bytes) else to_jsonl(dataset).encode())
            all_flags += ["--dataset-path", str(file)]
        return run_for_report("eval gsm8k", tmp_path / "report.json", all_flags)

    return run


@pytest.mark.parametrize("api", ["completion", "chat"])
def test_completions_are_scored_and_min_accuracy_sets_the_status(evaluate, capsys, api):
    dataset = [*SHOTS, problem(600), problem(7, "wrong"), problem(8), problem(9, "no_number")]

    status, report = evaluate(dataset, f"--api {api} --min-accuracy 0.5")
    assert status == 0
    assert report["accuracy"] == 0.5
    assert report["without_number"] == 1
    assert [entry["correct"] for entry in report["answers"]] == [True, False, True, False]
    assert "2 of 4" in capsys.readouterr().out

    assert evaluate(dataset, f"--api {api} --min-accuracy 0.51").status == 1
    assert capsys.readouterr().err == "error: the accuracy, 0.5, is below --min-accuracy 0.51\n"


def test_reasoning_is_not_scored(evaluate):
    report = evaluate([*SHOTS, problem(6, "only_reasoning")], "--api chat").report
    assert report["correct"] == 0
    assert report["cut_off"] == 1
    assert report["without_number"] == 1


def test_shots_are_shown_and_never_scored(evaluate, mock):
    repeated_shot = SHOTS[0] | {"question": " what is  twice 0?"}
    dataset = [SHOTS[0], repeated_shot, problem(6), problem(7)]

    status, report = evaluate(dataset, "--num-shots 1 --num-questions 1")
    assert status == 0
    assert report["scored"] == 1

    [request] = mock.requests
    assert request.path == "/v1/completions"
    assert request.body["prompt"] == one_shot_prompt(6)
    assert request.body["stop"] == ["Question"]
    assert request.body["temperature"] == 0


def test_a_chat_shows_the_shots_as_turns(evaluate, mock):
    evaluate([*SHOTS, problem(6)], "--api chat")

    [body] = mock.bodies
    roles = [message["role"] for message in body["messages"]]
    assert roles == ["user", "assistant"] * 5 + ["user"]


def test_a_failed_request_is_an_error_and_is_not_scored(evaluate, capsys):
    status, report = evaluate([*SHOTS, problem(6), problem(7, "refused"), problem(8, "aborted")])
    assert status == 1
    assert report["accuracy"] == 1
    assert report["scored"] == 1
    assert report["failed"] == 2
    assert capsys.readouterr().err == "error: 2 of 3 requests failed: HTTP 500: out of memory\n"


def test_nothing_follows_a_failed_first_request(evaluate, mock, capsys):
    assert evaluate([*SHOTS, problem(7, "refused"), problem(6)]) == FAILED_WITHOUT_REPORT
    assert len(mock.requests) == 1
    assert "nothing was scored: HTTP 500" in capsys.readouterr().err


def test_an_api_key_is_sent(evaluate, mock):
    mock.authorization = "Bearer sesame"
    dataset = [*SHOTS, problem(6)]
    assert evaluate(dataset).status == 1
    assert evaluate(dataset, "--api-key sesame").status == 0


@pytest.fixture
def public_set(monkeypatch, tmp_path):
    """Makes a small dataset the known public one, and returns its text."""
    text = to_jsonl([*SHOTS, problem(6)])
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path))
    monkeypatch.setattr(gsm8k, "PUBLIC_SHA256", hashlib.sha256(text.encode()).hexdigest())
    return text


@pytest.mark.parametrize(("files", "cause"), [({}, "404"), ({"/test.jsonl": "<html>"}, "not the known file")])
def test_a_failed_download_names_its_cause(evaluate, mock, public_set, capsys, files, cause):
    mock.files = files
    assert evaluate(None) == FAILED_WITHOUT_REPORT
    assert re.search(f"{cause}.*--dataset-path", capsys.readouterr().err)


def test_the_public_set_is_downloaded_again_only_if_it_is_damaged(evaluate, mock, public_set, tmp_path):
    mock.files = {"/test.jsonl": public_set}
    download = SeenRequest("/test.jsonl")
    for _ in range(2):
        assert evaluate(None).report["correct"] == 1
    assert mock.requests.count(download) == 1

    (tmp_path / "datasets/gsm8k-test.jsonl").write_text(public_set[:-9])
    assert evaluate(None).status == 0
    assert mock.requests.count(download) == 2


def test_a_file_is_read_as_people_save_it(evaluate):
    dataset = [
        *SHOTS,
        {"Question": "What is twice 6?", "answer": 12},
        {"question": "What is twice 600?", "answer": "$1,200"},
    ]
    windows_lines = to_jsonl(dataset).replace("\n", "\r\n\r\n").encode("utf-8-sig")
    utf16_array = json.dumps(dataset).encode("utf-16")

    assert evaluate(windows_lines).report["correct"] == 2
    assert evaluate(utf16_array).report["correct"] == 2


@pytest.mark.parametrize(
    ("dataset", "flags", "cause"),
    [
        ([SHOTS[0], {"prompt": "?"}], "", "line 2 needs a question and an answer"),
        ([SHOTS[0], {"question": "?", "answer": "#### 1.234,5"}], "", 'line 2 has an answer that ends in "1.234,5"'),
        (SHOTS, "", "no question besides its 5 shots"),
        (SHOTS, "--min-accuracy 85", "from 0 to 1"),
        (SHOTS, "--min-accuracy nan", "from 0 to 1"),
    ],
)
def test_bad_input_gets_an_error_of_one_line(evaluate, capsys, dataset, flags, cause):
    assert evaluate(dataset, flags) == FAILED_WITHOUT_REPORT
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message


def test_the_real_server_gives_the_librarys_completions(evaluate, tmp_path):
    llm = LLM(write_model(tmp_path), context_length=256, threads=1)
    expected = llm.generate([one_shot_prompt(1), one_shot_prompt(2)], SamplingParams(temperature=0, max_tokens=8))

    flags = "--num-shots 1 --max-tokens 8"
    with server_thread(tmp_path, context_length=256) as server:
        status, report = evaluate(SHOTS[:3], flags, server.url)
        chat_report = evaluate(SHOTS[:3], f"{flags} --api chat", server.url).report

    assert status == 0
    texts = [entry["text"] for entry in report["answers"]]
    assert texts == [result.outputs[0].text for result in expected]
    assert chat_report["scored"] == 2
