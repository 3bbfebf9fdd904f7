"""Under speculation a response is that of plain decoding, and /server_info counts the verify steps."""

import json
import signal
from collections import defaultdict
from dataclasses import dataclass, field

import httpx
import pytest

from longstride import LLM, SamplingParams
from tests.server.running import LONGSTRIDE, TIMEOUT_SECONDS, server_process, server_thread
from tests.speculation.drafters import replace_proposals, write_target_and_drafter

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"

TOKENS_PER_STEP = 6
NUM_VERIFY_STEPS = 3
MAX_TOKENS = 1 + NUM_VERIFY_STEPS * TOKENS_PER_STEP  # prefill gives the first

SAMPLING = {"seed": 1, "max_tokens": MAX_TOKENS, "ignore_eos": True, "return_token_ids": True}
BODIES = {
    COMPLETIONS: SAMPLING | {"prompt": "the fox", "logprobs": 2},
    CHAT: SAMPLING | {"messages": [{"role": "user", "content": "a"}], "logprobs": True},
}


@dataclass
class Output:
    """A response with its chunks joined. Two are equal however they were divided into chunks."""

    usage: dict
    text: str = ""
    token_ids: list = field(default_factory=list)
    logprobs: dict = field(default_factory=lambda: defaultdict(list))
    finish_reasons: list = field(default_factory=list)
    chunk_sizes: list = field(default_factory=list, compare=False)

    def add(self, choice):
        if "text" in choice:
            self.text += choice["text"]
        else:
            message = choice.get("delta") or choice["message"]
            self.text += message["content"]

        self.token_ids += choice["token_ids"]
        self.chunk_sizes.append(len(choice["token_ids"]))
        for name, values in (choice["logprobs"] or {}).items():
            self.logprobs[name] += values or []
        if choice["finish_reason"]:
            self.finish_reasons.append(choice["finish_reason"])


def generate(http, route, *, stream=False, **fields):
    body = BODIES[route] | fields | {"stream": stream, "stream_options": {"include_usage": True}}
    response = http.post(route, json=body).raise_for_status()
    events = response.text.split("\n\n")[:-2] if stream else [response.text]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]

    output = Output(usage=chunks[-1]["usage"])
    for chunk in chunks:
        for choice in chunk["choices"]:
            if "token_ids" in choice:  # a chat's first chunk has only the role
                output.add(choice)
    return output


@pytest.fixture(scope="module")
def plain(folder):
    with server_thread(folder, context_length=128, speculative_algorithm="NONE") as running:
        yield running


@pytest.fixture(scope="module")
def speculative(folder, plain):
    """A server whose draft tokens for `BODIES` are all right."""
    prompt_ids = {
        COMPLETIONS: plain.front_end.tokenizer.encode(BODIES[COMPLETIONS]["prompt"]),
        CHAT: plain.front_end.inputs.encode_chat(BODIES[CHAT]["messages"]),
    }
    sequences = [prompt_ids[route] + generate(plain.http, route).token_ids for route in BODIES]

    options = {"speculative_num_draft_tokens": TOKENS_PER_STEP, "speculative_verify": "fixed"}
    with server_thread(folder, context_length=128, **options) as running:
        replace_proposals(running.engine, sequences, accuracy=1)
        yield running


@pytest.mark.parametrize("route", BODIES)
def test_a_stop_string_among_accepted_tokens_ends_the_output_as_in_plain_decoding(plain, speculative, route):
    unstopped = generate(speculative.http, route, stream=True)
    assert unstopped.chunk_sizes == [1, TOKENS_PER_STEP, TOKENS_PER_STEP, TOKENS_PER_STEP]

    last_chunk_sizes = set()
    for start in range(len(unstopped.text) - 1):
        stop = unstopped.text[start : start + 2]
        expected = generate(plain.http, route, stop=stop)
        assert expected.finish_reasons == ["stop"]
        assert generate(speculative.http, route, stop=stop) == expected

        streamed = generate(speculative.http, route, stream=True, stop=stop)
        assert streamed == expected
        last_chunk_sizes.add(streamed.chunk_sizes[-1])
    assert last_chunk_sizes == set(range(1, TOKENS_PER_STEP + 1))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("num_tokens_to_stop", "finish_reason"), [(4, "stop"), (7, "length")])
def test_of_a_limit_and_a_stop_string_in_one_step_the_earlier_wins(
    plain, speculative, stream, num_tokens_to_stop, finish_reason
):
    max_tokens = 6
    stop = generate(plain.http, COMPLETIONS, max_tokens=num_tokens_to_stop).text
    expected = generate(plain.http, COMPLETIONS, stop=stop, max_tokens=max_tokens)
    output = generate(speculative.http, COMPLETIONS, stream=stream, stop=stop, max_tokens=max_tokens)

    assert output == expected
    assert output.usage["completion_tokens"] == min(num_tokens_to_stop, max_tokens)
    assert output.finish_reasons == [finish_reason]


def test_server_info_without_speculation_has_no_counts(plain):
    capacity = plain.engine.capacity
    expected = {
        "max_total_num_tokens": capacity.num_pages * capacity.page_size,
        "context_length": 128,
        "speculative_algorithm": None,
        "internal_states": [{}],
    }
    assert plain.http.get("/get_server_info").json().items() >= expected.items()


def test_server_info_counts_the_verify_steps_and_their_tokens(speculative):
    (before,) = speculative.http.get("/server_info").json()["internal_states"]
    generate(speculative.http, COMPLETIONS)
    info = speculative.http.get("/server_info").json()

    num_steps = before["spec_rounds"] + NUM_VERIFY_STEPS
    num_tokens = before["spec_tokens"] + NUM_VERIFY_STEPS * TOKENS_PER_STEP
    assert info["speculative_algorithm"] == "NGRAM"
    assert info["internal_states"] == [
        {"spec_rounds": num_steps, "spec_tokens": num_tokens, "avg_spec_accept_length": num_tokens / num_steps}
    ]


def test_the_command_serves_with_a_draft_model_and_saves_its_costs_when_stopped(tmp_path, monkeypatch):
    write_target_and_drafter(tmp_path, "dflash-early")
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path / "cache"))
    prompt = [1, 2, 3]
    llm = LLM(tmp_path, context_length=64, threads=1, speculative_algorithm="NONE")
    (expected,) = llm.generate(prompt, SamplingParams(seed=1, max_tokens=MAX_TOKENS))

    flags = ["--speculative-draft-model-path", tmp_path / "drafter", "--context-length", "64", "--threads", "1"]
    with (
        server_process([*LONGSTRIDE, "serve", tmp_path, *flags]) as (process, url, _),
        httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS) as http,
    ):
        info = http.get("/server_info").json()
        assert info["speculative_algorithm"] == "DFLASH"
        assert info["internal_states"] == [{"spec_rounds": 0, "spec_tokens": 0}]

        output = generate(http, COMPLETIONS, prompt=prompt, logprobs=None)
        assert output.token_ids == expected.outputs[0].token_ids

        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    assert len(list(tmp_path.glob("cache/costs/*.npy"))) == 1
