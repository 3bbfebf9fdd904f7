import json
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import httpx
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from longstride import LLM, SamplingParams
from tests.frontend.vocabularies import VOCAB_SIZE
from tests.server.running import PATIENCE, server_thread

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /v1/completions

MESSAGES = [{"role": "user", "content": "the quick fox"}]
SEEDED = {"model": "any", "seed": 3, "max_tokens": 20, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def served(folder):
    with server_thread(folder, context_length=128) as running:
        yield running


@pytest.fixture(scope="module")
def llm(folder):
    llm = LLM(folder, context_length=128, threads=1)
    yield llm
    llm.close()


@pytest.fixture(scope="module")
def http(served):
    with httpx.Client(base_url=served.url, headers={"content-type": "application/json"}, timeout=PATIENCE) as client:
        yield client


def params(**more):
    return SamplingParams(**{"seed": 3, "max_tokens": 20, "ignore_eos": True} | more)


def test_models_and_health(served, http):
    (card,) = served.client.models.list()
    assert (card.id, card.max_model_len) == ("tiny/model", 128)
    assert served.client.models.retrieve("tiny/model") == card
    assert http.get("/health").status_code == 200
    for path, status in [("/v1/models/other", 404), ("/nowhere", 404), ("/v1/completions", 405)]:
        response = http.get(path)
        assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


@pytest.mark.parametrize("prompt", ["the dog", [0, 7, 9], ["the", "lazy dog"], [[4], [5, 6]]])
def test_completions_match_the_library_whole_and_streamed(served, llm, prompt):
    results = llm.generate(prompt, params(logprobs=2))
    whole = served.client.completions.create(prompt=prompt, logprobs=2, **SEEDED)
    Completion.model_validate(whole.to_dict())
    *chunks, last = served.client.completions.create(prompt=prompt, logprobs=2, **SEEDED, **USAGE)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)
    assert whole.usage.total_tokens - whole.usage.prompt_tokens == whole.usage.completion_tokens == 20 * len(results)
    for index, (choice, result) in enumerate(zip(whole.choices, results, strict=True)):
        output, logprobs = result.outputs[0], choice.logprobs
        assert (choice.index, choice.text, choice.token_ids) == (index, output.text, output.token_ids)
        assert logprobs.token_logprobs == [entry.logprob for entry in output.logprobs]
        for token, top, entry in zip(logprobs.tokens, logprobs.top_logprobs, output.logprobs, strict=True):
            assert top[token] == entry.logprob
            assert list(top.values())[:2] == [logprob for _, logprob in entry.top]
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        for name, values in logprobs.to_dict().items():
            assert [value for part in parts for value in getattr(part.logprobs, name)] == values


@pytest.mark.parametrize("stopped", [False, True])
def test_chat_matches_the_library_whole_and_streamed(served, llm, stopped):
    stop = [llm.chat(MESSAGES, params())[0].outputs[0].text[8:11]] if stopped else None
    output = llm.chat(MESSAGES, params(logprobs=3, stop=stop))[0].outputs[0]
    request = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 3, "stop": stop, **SEEDED}
    whole = served.client.chat.completions.create(**request)
    ChatCompletion.model_validate(whole.to_dict())
    (choice,) = whole.choices
    assert (choice.message.content, choice.token_ids) == (output.text, output.token_ids)
    assert choice.finish_reason == ("stop" if stopped else "length")
    assert whole.usage.completion_tokens == len(output.token_ids)
    for entry, expected in zip(choice.logprobs.content, output.logprobs, strict=True):
        assert (entry.logprob, bytes(entry.bytes)) == (
            expected.logprob,
            served.front_end.tokenizer.token_bytes(expected.token),
        )
        assert [top.logprob for top in entry.top_logprobs] == [logprob for _, logprob in expected.top]

    first, *chunks, last = served.client.chat.completions.create(**request, **USAGE)
    parts = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
    assert (first.choices[0].delta.role, last.usage) == ("assistant", whole.usage)
    assert "".join(part.delta.content for part in parts) == output.text
    assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
    assert parts[-1].finish_reason == choice.finish_reason


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": 0},
        {"top_k": 2},
        {"top_p": 0.05},
        {"min_p": 0.95},
        {"repetition_penalty": 0.1},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"seed": 4},
        {"stop_token_ids": list(range(100))},
    ],
    ids=lambda field: next(iter(field)),
)
def test_each_sampling_field_reaches_the_engine(served, llm, field):
    request = SEEDED | {"max_tokens": 60, "extra_body": SEEDED["extra_body"] | field}
    tokens = served.client.completions.create(prompt="the", **request).choices[0].token_ids
    changed, plain = llm.generate(["the"] * 2, [params(max_tokens=60, **field), params(max_tokens=60)])
    assert tokens == changed.outputs[0].token_ids != plain.outputs[0].token_ids


def test_limits_and_template_variables(http):
    def usage(path, **body):
        return http.post(path, json={"ignore_eos": True} | body).json()["usage"]

    assert usage("/v1/completions", prompt="the")["completion_tokens"] == 16
    plain = usage("/v1/chat/completions", messages=MESSAGES)
    assert plain["total_tokens"] == 128
    variables = {"chat_template_kwargs": {"lead": "!"}}
    led = usage("/v1/chat/completions", messages=MESSAGES, max_tokens=9, max_completion_tokens=2, **variables)
    assert (led["prompt_tokens"], led["completion_tokens"]) == (plain["prompt_tokens"] + 1, 2)


def test_unknown_null_and_neutral_fields_are_accepted(http):
    neutral = {"n": 1, "best_of": 1, "echo": False, "logit_bias": {}, "tools": [], "response_format": {"type": "text"}}
    body = {"messages": MESSAGES, "max_tokens": 1, "stream": True, "stream_options": None, "return_meta_info": True}
    response = http.post("/v1/chat/completions", json=body | neutral)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("\n\ndata: [DONE]\n\n")
    assert "usage" not in response.text


def test_each_of_n_choices_is_reproducible_and_the_prompt_counts_once(served, llm):
    prompts, request = ["the", "lazy dog"], SEEDED | {"n": 3}
    results = llm.generate(prompts, params(n=3))
    expected = [output.token_ids for result in results for output in result.outputs]
    whole = served.client.completions.create(prompt=prompts, **request)
    assert [choice.token_ids for choice in whole.choices] == expected and len(set(map(tuple, expected))) == 6
    assert expected[::3] == [result.outputs[0].token_ids for result in llm.generate(prompts, params())]
    assert llm.generate("the", params(seed=4))[0].outputs[0].token_ids not in expected
    prompt_tokens = sum(len(result.prompt_token_ids) for result in results)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt_tokens, 120)
    with served.client.chat.completions.stream(messages=MESSAGES, **request | {"max_tokens": 5}) as stream:
        choices = [event.snapshot for event in stream if event.type == "chunk"][-1].choices
    outputs = llm.chat(MESSAGES, params(n=3, max_tokens=5))[0].outputs
    assert [choice.message.content for choice in choices] == [output.text for output in outputs]


def test_logit_bias_forces_and_bans(served):
    def tokens(**fields):
        return served.client.completions.create(prompt="the", **SEEDED, **fields).choices[0].token_ids

    assert tokens(logit_bias={"7": 100}) == [7] * 20
    assert not set(plain := tokens()) & set(tokens(logit_bias=dict.fromkeys(map(str, plain), -100)))


@pytest.mark.parametrize("max_tokens", [0, 1, 4])
@pytest.mark.parametrize("prompts", [["the lazy dog", "é"], [[5, 6, 7], [9]]])
def test_echo_scores_the_prompt(served, llm, prompts, max_tokens):
    request = SEEDED | {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    whole, chunks = (
        served.client.completions.create(**request),
        served.client.completions.create(**request, stream=True),
    )
    parts = [chunk.choices[0] for chunk in chunks]
    results = llm.generate(prompts, params(max_tokens=max_tokens or 1, logprobs=1, prompt_logprobs=1))
    assert whole.usage.completion_tokens == 2 * max_tokens
    for prompt, choice, result in zip(prompts, whole.choices, results, strict=True):
        output, logprobs = result.outputs[0], choice.logprobs
        entries = result.prompt_logprobs + output.logprobs[:max_tokens]
        assert logprobs.token_logprobs == [None, *(entry.logprob for entry in entries)]
        assert [top and max(top.values()) for top in logprobs.top_logprobs] == [None, *(e.top[0][1] for e in entries)]
        text = prompt if isinstance(prompt, str) else "".join(logprobs.tokens[: len(prompt)])
        assert choice.text == text + output.text * bool(max_tokens)
        for token, offset in list(zip(logprobs.tokens, logprobs.text_offset, strict=True))[1 : -max_tokens or None]:
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        for name, values in logprobs.to_dict().items():
            assert [value for part in own for value in getattr(part.logprobs, name)] == values


def test_running_usage_cached_tokens_and_meta_info(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    request = SEEDED | {"prompt": list(range(3, 103)), "logit_bias": {"7": 100}}
    request["extra_body"] = SEEDED["extra_body"] | {"return_meta_info": True}
    *chunks, last = served.client.completions.create(**request, stream=True, stream_options=options)
    counts = list(accumulate(len(chunk.choices[0].token_ids) for chunk in chunks))
    assert [chunk.usage.completion_tokens for chunk in chunks] == counts
    assert chunks[-1].choices[0].meta_info["spec_accept_length"] == 20 / (len(chunks) - 1)
    again = served.client.completions.create(**request)
    assert last.usage.prompt_tokens_details.cached_tokens == 0 < again.usage.prompt_tokens_details.cached_tokens


def completion(**fields):
    return "/v1/completions", json.dumps({"prompt": "the"} | fields)


def chat(**fields):
    return "/v1/chat/completions", json.dumps({"messages": MESSAGES} | fields)


BAD = [
    ("not valid JSON", "/v1/completions", '{"prompt": '),
    ("body", "/v1/completions", b"\xff\xfe\xfd"),
    ("body", "/v1/completions", "[" * 100_000),
    ("body", "/v1/completions", ""),
    ("JSON object", "/v1/completions", "[]"),
    ("prompt", "/v1/completions", "{}"),
    ("prompt", *completion(prompt=7)),
    ("prompt", *completion(prompt=[1, "a"])),
    ("prompt", *completion(prompt=[True])),
    ("prompt", *completion(prompt=[])),
    ("token", *completion(prompt=[VOCAB_SIZE])),
    ("token", *completion(prompt=[[1], [-1]], stream=True)),
    ("token", *completion(prompt=[2**70])),
    ("context", *completion(prompt=[1] * 200, stream=True)),
    ("surrogate", *completion(prompt="\ud800")),
    ("temperature", *completion(temperature=float("nan"))),
    ("temperature", *completion(temperature="1")),
    ("temperature", *completion(temperature=10**400)),
    ("top_p", *completion(top_p=2)),
    ("seed", *completion(seed=2**70)),
    ("max_tokens", *completion(max_tokens=0)),
    ("logprobs", *completion(logprobs=21)),
    ("stop", *completion(stop=[""])),
    ("stream_options", *completion(stream_options=[])),
    ("stop", *completion(stop=["a"] * 65)),
    ("stop", *completion(stop="a" * 257)),
    ("n must", *completion(n=0)),
    ("n must", *chat(n=129)),
    ("split the request", *completion(prompt=["a"] * 1025, n=2)),
    ("best_of", *completion(best_of=2)),
    ("grammar", *completion(grammar='start ::= "a"')),
    ("echo", *chat(echo=True)),
    ("logit_bias", *completion(logit_bias={"one": 5})),
    ("logit_bias", *completion(logit_bias={"1": 101})),
    ("logit_bias", *completion(logit_bias={"1": float("nan")})),
    ("logit_bias", *completion(logit_bias={str(VOCAB_SIZE): 1})),
    ("too long: over", *completion(prompt="the dog " * 100_000)),
    ("thinking_budget", *chat(thinking_token_budget=-2)),
    ("chat_template", *chat(chat_template="{{ 1 }}")),
    ("tools[0]", *chat(tools=[{"type": "function"}])),
    ("shorten it", *chat(tools=[{"function": {"name": "f", "parameters": {"const": "a" * 2**18}}}])),
    ("at most 1024 tools", *chat(tools=[{}] * 1025)),
    ("tool_choice", *chat(tool_choice="required")),
    ("tool_choice", *chat(tool_choice={"type": "function", "function": {"name": "absent"}})),
    ("response_format", *chat(response_format={"type": "json_schema"})),
    ("cannot be enforced", *completion(json_schema='{"type": "thing"}')),
    ("can be continued", *chat(continue_final_message=True)),
    ("top_logprobs", *chat(top_logprobs=2)),
    ("messages", *chat(messages=[])),
    ("messages", *chat(messages="the")),
    ("image_url", *chat(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])),
    ("surrogate", *chat(messages=[{"role": "user", "content": "\udfff"}])),
]


def test_bad_requests_get_a_400_and_disturb_no_other(served, http, llm):
    def good():
        return served.client.completions.create(prompt="the", **SEEDED).choices[0].token_ids

    with ThreadPoolExecutor(4) as pool:
        neighbours = []
        for complaint, path, body in BAD:
            neighbours.append(pool.submit(good))
            response = http.post(path, content=body)
            assert response.status_code == 400, body[:200]
            error = response.json()["error"]
            assert complaint in error["message"] and error["type"] == "invalid_request_error", error
    expected = llm.generate("the", params())[0].outputs[0].token_ids
    assert [neighbour.result() for neighbour in neighbours] == [expected] * len(BAD)


def test_a_config_alone_serves_token_ids(folder, tmp_path):
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    with server_thread(tmp_path, load_format="dummy", context_length=64) as served:
        (choice,) = served.client.completions.create(prompt=[1, 2], logprobs=0, **SEEDED).choices
        assert (choice.text, choice.logprobs.tokens) == ("", [f"token_id:{token}" for token in choice.token_ids])
        with pytest.raises(openai.BadRequestError, match=r"no tokenizer\.json"):
            served.client.completions.create(prompt="the", **SEEDED)
