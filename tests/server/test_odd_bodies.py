"""Puts odd values at random places in rich requests, which reaches deeper than a fuzzer that knows only the spec."""

import copy
import json
import random

import pytest

from tests.frontend.agents import tool, xml_call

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
BODIES = {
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
ODD = [
    None,
    True,
    False,
    -1,
    10**400,
    float("nan"),
    "",
    "\ud800",
    "#",
    "(/\n",
    [],
    [[]],
    [None],
    {},
    {"type": {}},
    SCHEMA,
]


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.parametrize("path", BODIES)
def test_no_value_in_any_place_fails_the_server(agent, path):
    agent.director.says(xml_call("g", a="a", b=[1], c="x"))
    chance, statuses = random.Random(0), set()
    for _ in range(50):
        body = json.loads(json.dumps(BODIES[path]))
        node, key = chance.choice(list(places(body)))
        node[key] = copy.deepcopy(chance.choice(ODD))
        body |= {"max_tokens": chance.choice([1, 1, 90]), "stream": chance.random() < 0.5}
        response = agent.http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})
        assert response.status_code in (200, 400), body
        statuses.add(response.status_code)
    assert statuses == {200, 400}
