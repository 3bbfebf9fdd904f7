"""The race between two servers, on mocks, and the folder that it writes for real ones."""

import json
from itertools import count
from types import SimpleNamespace

import pytest
import transformers

from benchmarks.peers import http_load, race
from longstride import LLM, SamplingParams
from tests.bench.mocks import MockHandler, mock_server

SMALL_LOAD = ["--input-len", "5", "--output-len", "3", "--repeats", "1"]


class HonestHandler(MockHandler):
    """Streams as many tokens as it is asked for, less `num_missing`."""

    num_missing = 0

    def complete(self, body):
        num_tokens = body["max_tokens"] - self.num_missing
        chunks = [{"choices": [{"text": "a"}]}] * num_tokens
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": num_tokens}
        self.stream([*chunks, {"choices": [], "usage": usage}, "[DONE]"])


class LazyHandler(HonestHandler):
    num_missing = 1


def test_two_servers_get_the_same_distinct_prompts_and_a_warm_up(tmp_path, capsys):
    file = tmp_path / "race.json"
    cells = ["decode", "prefill-9", "clients-2"]
    with mock_server(HonestHandler) as first, mock_server(HonestHandler) as second:
        race.main(["load", f"a={first.url}", f"b={second.url}", "-o", str(file), *SMALL_LOAD, "--cells", *cells])
    table = capsys.readouterr().out

    prompts = sorted(tuple(body["prompt"]) for body in first.bodies)
    assert prompts == sorted(tuple(body["prompt"]) for body in second.bodies)
    assert len(set(prompts)) == 2 * (1 + 1 + 4)

    [first_results, second_results] = json.loads(file.read_text())
    [first_decode] = first_results["cells"]["decode"]
    [second_decode] = second_results["cells"]["decode"]
    ratio = first_decode["tokens_per_second"] / second_decode["tokens_per_second"]
    assert list(first_results["cells"]) == cells
    assert f"| {ratio:.2f} |" in table

    race.main(["compare", str(file)])
    assert capsys.readouterr().out == table


def test_a_round_is_the_gap_between_bursts_of_events(tmp_path, capsys, monkeypatch):
    # Three events come together every 10 ms. The clock is read twice before the first.
    readings = count(-2)
    clock = SimpleNamespace(perf_counter=lambda: next(readings) // 3 * 0.01, process_time=lambda: 0)
    monkeypatch.setattr(http_load, "time", clock)
    load = ["--input-len", "5", "--output-len", "29", "--repeats", "1", "--cells", "round"]
    with mock_server(HonestHandler) as server:
        race.main(["load", f"a={server.url}", "-o", str(tmp_path / "race.json"), *load])
    assert "| a | 10.00 | 1.00 | 3.11 |" in capsys.readouterr().out


def test_a_server_that_gives_too_few_tokens_gets_no_figure(tmp_path):
    file = tmp_path / "race.json"
    with mock_server(LazyHandler) as server, pytest.raises(SystemExit, match="was asked for 3 tokens"):
        race.main(["load", server.url, "-o", str(file), *SMALL_LOAD])
    assert not file.exists()


def test_the_folder_loads_in_longstride_and_in_transformers(tmp_path):
    race.main(["write", str(tmp_path), "Qwen3.5-27B-FP8", "--tiny"])
    folder = tmp_path / "Qwen3.5-27B-FP8"
    messages = [{"role": "user", "content": "Hello"}]

    llm = LLM(folder, load_format="dummy", device="cpu", threads=1, context_length=64)
    [result] = llm.chat(messages, SamplingParams(max_tokens=1))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)

    assert result.prompt_token_ids == expected["input_ids"]
    assert len(tokenizer) == transformers.AutoConfig.from_pretrained(folder).text_config.vocab_size
