import json
import signal

import httpx
import pytest

from longstride import LLM, SamplingParams
from tests.server.running import LONGSTRIDE, PATIENCE, server_process, server_thread
from tests.speculation.drafters import steer, write_pair

WIDTH = 6
ASKED = {"seed": 1, "max_tokens": 1 + 3 * WIDTH, "ignore_eos": True, "return_token_ids": True}
BODIES = {
    "/v1/completions": ASKED | {"prompt": "the fox", "logprobs": 2},
    "/v1/chat/completions": ASKED | {"messages": [{"role": "user", "content": "a"}], "logprobs": True},
}


@pytest.fixture(scope="module")
def servers(folder):
    """A plain server, and one whose drafts are all right."""
    fixed = {"speculative_num_draft_tokens": WIDTH, "speculative_verify": "fixed"}
    with (
        server_thread(folder, context_length=128, speculative_algorithm="NONE") as plain,
        server_thread(folder, context_length=128, **fixed) as drafting,
    ):
        completion, chat = BODIES.values()
        prompts = (
            plain.front_end.tokenizer.encode(completion["prompt"]),
            plain.front_end.inputs.encode_chat(chat["messages"]),
        )
        answers = [ask(plain.url, route, body)["token_ids"] for route, body in BODIES.items()]
        steer(
            drafting.front_end.client.engine,
            [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)],
            1,
        )
        yield plain, drafting


HTTP = httpx.Client(timeout=PATIENCE, headers={"connection": "close"})


def ask(url, route, body, stream=False):
    """A reply with its chunks joined, and the number of tokens in each."""
    response = HTTP.post(url + route, json=body | {"stream": stream, "stream_options": {"include_usage": True}})
    events = response.raise_for_status().text.split("\n\n")[:-2] if stream else [response.text]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    choices = [choice for chunk in chunks for choice in chunk["choices"] if "token_ids" in choice]
    scores = [choice["logprobs"] or {} for choice in choices]
    return {
        "text": "".join(c["text"] if "text" in c else (c.get("delta") or c["message"])["content"] for c in choices),
        "token_ids": [token for choice in choices for token in choice["token_ids"]],
        "logprobs": {key: [item for score in scores for item in score[key] or ()] for key in scores[0]},
        "finish_reasons": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        "usage": chunks[-1]["usage"],
        "sizes": [len(choice["token_ids"]) for choice in choices],
    }


@pytest.mark.parametrize("route", BODIES)
def test_a_stop_string_inside_an_accepted_block_ends_the_answer_as_in_plain_decoding(servers, route):
    plain, drafting = servers
    whole = ask(drafting.url, route, BODIES[route], stream=True)
    assert whole["sizes"] == [1, WIDTH, WIDTH, WIDTH]
    last_sizes = set()
    for start in range(len(whole["text"]) - 1):
        body = BODIES[route] | {"stop": whole["text"][start : start + 2]}
        expected = ask(plain.url, route, body)
        assert expected["finish_reasons"] == ["stop"]
        assert ask(drafting.url, route, body) == expected
        streamed = ask(drafting.url, route, body, stream=True)
        last_sizes.add(streamed["sizes"][-1])
        assert streamed | {"sizes": expected["sizes"]} == expected
    assert last_sizes == set(range(1, WIDTH + 1))


@pytest.mark.parametrize("stream", [False, True])
def test_the_limit_and_a_stop_string_in_one_block_are_met_in_order(servers, stream):
    plain, drafting = servers
    route, body = "/v1/completions", BODIES["/v1/completions"]
    for stop_at, count, reason in [(3, 3, "stop"), (6, 5, "length")]:
        stop = ask(plain.url, route, body | {"max_tokens": 1 + stop_at})["text"]
        limited = body | {"stop": stop, "max_tokens": 1 + 5}
        reply, expected = ask(drafting.url, route, limited, stream), ask(plain.url, route, limited)
        assert (reply["usage"]["completion_tokens"], reply["finish_reasons"]) == (1 + count, [reason])
        assert reply | {"sizes": expected["sizes"]} == expected


def test_server_info(servers):
    plain, drafting = servers
    capacity = plain.front_end.client.engine.capacity
    expected = {
        "max_total_num_tokens": capacity.num_pages * capacity.page_size,
        "context_length": 128,
        "speculative_algorithm": None,
        "internal_states": [{}],
    }
    assert HTTP.get(f"{plain.url}/get_server_info").json().items() >= expected.items()
    (before,) = HTTP.get(f"{drafting.url}/server_info").json()["internal_states"]
    ask(drafting.url, "/v1/completions", BODIES["/v1/completions"])
    info = HTTP.get(f"{drafting.url}/server_info").json()
    rounds, tokens = before["spec_rounds"] + 3, before["spec_tokens"] + 3 * WIDTH
    assert info["speculative_algorithm"] == "NGRAM"
    assert info["internal_states"] == [
        {"spec_rounds": rounds, "spec_tokens": tokens, "avg_spec_accept_length": tokens / rounds}
    ]


def test_the_command_serves_with_a_drafter_and_saves_its_costs_when_stopped(tmp_path, monkeypatch):
    write_pair(tmp_path, "dflash-early")
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path / "cache"))
    llm = LLM(tmp_path, context_length=64, threads=1, speculative_algorithm="NONE")
    (expected,) = llm.generate([1, 2, 3], SamplingParams(seed=1, max_tokens=ASKED["max_tokens"]))
    flags = ["--speculative-draft-model-path", tmp_path / "drafter", "--context-length", "64", "--threads", "1"]
    with server_process([*LONGSTRIDE, "serve", tmp_path, *flags]) as (process, url, _):
        info = HTTP.get(f"{url}/server_info").json()
        assert info["speculative_algorithm"] == "DFLASH"
        assert info["internal_states"] == [{"spec_rounds": 0, "spec_tokens": 0}]
        assert ask(url, "/v1/completions", ASKED | {"prompt": [1, 2, 3]})["token_ids"] == expected.outputs[0].token_ids
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    assert len(list(tmp_path.glob("cache/costs/*.npy"))) == 1
