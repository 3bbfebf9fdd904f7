"""What holds for all the APIs alike: refusals, hidden reasoning, and that no body fails the server."""

import copy
import json
import random

import pytest

from tests.frontend.agents import tool, xml_call
from tests.server.raw_requests import (
    GENERATION_BODIES,
    USER_MESSAGE,
    assert_refused,
    post,
    post_for_json,
    walk_values,
)

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"anyOf": [{"type": "string", "pattern": "^a", "maxLength": 3}, {"type": "null"}]},
        "b": {"$ref": "#/$defs/b"},
        "c": {"allOf": [{"enum": ["x", None]}]},
    },
    "required": ["a"],
    "$defs": {"b": {"type": "array", "items": {"type": "integer"}}},
}
TEXT = [{"type": "text", "text": "a"}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
RICH_BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "reasoning": "a", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "a"},
        ],
        "tools": [tool("f", strict=True, **SCHEMA), tool("g", **SCHEMA)],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("f"), tool("g")]}},
        "chat_template_kwargs": {"enable_thinking": False},
        "logit_bias": {"1": 1},
        "thinking_token_budget": 1,
        "stop": ["z"],
        "n": 1,
    },
    "/v1/messages": {
        "system": TEXT,
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "name": "f"}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]},
        ],
        "tools": [{"name": "g", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "g"},
        "thinking": {"type": "disabled", "budget_tokens": 1},
    },
    "/v1/responses": {
        "input": [
            {"type": "message", "role": "user", "content": TEXT},
            {"type": "reasoning", "summary": TEXT},
            {"type": "function_call", "call_id": "1", "name": "g", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "custom", "name": "g"}, {"type": "namespace", "name": "n", "tools": [CALL | {"name": "g"}]}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "none"},
    },
}
ODD_SCALARS = [None, True, False, -1, 10**400, float("nan"), "", "\ud800", "#", "(/\n"]
ODD_VALUES = [*ODD_SCALARS, [], [[]], [None], {}, {"type": {}}, SCHEMA]
URL_DOCUMENT = {"type": "document", "title": "T", "source": {"type": "url"}}


@pytest.mark.parametrize("route", GENERATION_BODIES)
@pytest.mark.parametrize("field", ["lora_id", "custom_logit_processor", "prompt_embeds", "token_ids_logprob"])
def test_a_field_that_would_change_the_response_is_refused_unless_it_is_null(agent, route, field):
    assert_refused(post(agent, route, **{field: "x"}), f"{field} is not supported: ")
    assert post(agent, route, **{field: None}).status_code == 200


@pytest.mark.parametrize(
    ("route", "fields", "reason"),
    [
        ("/v1/responses", {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "is encrypted"),
        ("/v1/responses", {"input": [{"type": "daydream_call"}]}, "input[0] has the unknown type 'daydream_call'"),
        ("/v1/responses", {"tools": [{"type": "file_search"}]}, "runs no tools"),
        ("/v1/messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "describe it as a function"),
        ("/v1/messages", {"messages": [USER_MESSAGE | {"content": [URL_DOCUMENT]}]}, "only text"),
        ("/v1/chat/completions", {"messages": [{"role": "function", "content": ""}]}, "older form"),
        ("/v1/chat/completions", {"stop_regex": "a"}, "only at a stop string"),
    ],
)
def test_a_refusal_gives_its_real_reason(agent, route, fields, reason):
    assert_refused(post(agent, route, **fields), reason)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_reasoning_can_be_left_out_of_a_response(agent, route, stream):
    script = "é</think>1"
    escaped_reasoning = "\\u00e9"
    fields = {"thinking": {"type": "adaptive"}, "stream": stream}
    assert escaped_reasoning in post(agent, route, script, **fields).text

    without_reasoning = post_for_json(agent, route, script, include_reasoning=False, **fields)
    assert escaped_reasoning not in json.dumps(without_reasoning)


@pytest.mark.parametrize("route", RICH_BODIES)
def test_no_odd_value_in_any_place_fails_the_server(agent, route):
    """It starts from rich bodies, and so reaches deeper than a fuzzer that knows only the OpenAPI spec."""
    agent.director.set_output(xml_call("g", a="a", b=[1], c="x"))
    rng = random.Random(0)
    statuses = set()
    for _ in range(50):
        body = json.loads(json.dumps(RICH_BODIES[route]))  # a copy in which no object is shared
        parent, key = rng.choice(list(walk_values(body)))
        parent[key] = copy.deepcopy(rng.choice(ODD_VALUES))
        body["max_tokens"] = rng.choice([1, 1, 90])
        body["stream"] = rng.random() < 0.5

        # httpx's own encoder refuses NaN and lone surrogates.
        response = agent.http.post(route, content=json.dumps(body), headers={"content-type": "application/json"})
        assert response.status_code in (200, 400), body
        statuses.add(response.status_code)
    assert statuses == {200, 400}
