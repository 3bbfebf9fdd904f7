"""A bad request to OpenAI's routes gets a 400 that names the cause, and disturbs no other request."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.frontend.vocabularies import VOCAB_SIZE
from tests.server.openai.seeded import complete_token_ids, seeded_params

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word for /v1/completions

MESSAGES = [{"role": "user", "content": "the quick fox"}]


def completion(**fields):
    """Returns the route and the body of a completion."""
    return "/v1/completions", json.dumps({"prompt": "the", **fields})


def chat(**fields):
    """Returns the route and the body of a chat completion."""
    return "/v1/chat/completions", json.dumps({"messages": MESSAGES, **fields})


# Each has a part of the error's message, the route and the body.
BAD_REQUESTS = [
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


def test_bad_requests_get_a_400_and_disturb_no_other(server, llm):
    good_requests = []
    with ThreadPoolExecutor(4) as pool:
        for reason, route, body in BAD_REQUESTS:
            good_requests.append(pool.submit(complete_token_ids, server))
            response = server.http.post(route, content=body, headers={"content-type": "application/json"})
            assert response.status_code == 400, body[:200]

            error = response.json()["error"]
            assert reason in error["message"]
            assert error["type"] == "invalid_request_error"

    (expected,) = llm.generate("the", seeded_params())
    for future in good_requests:
        assert future.result() == expected.outputs[0].token_ids
