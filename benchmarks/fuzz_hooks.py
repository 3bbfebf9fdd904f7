"""Schemathesis hooks for fuzz.py, which make most bodies valid enough to reach the model.

A body drawn from the spec alone has dozens of random fields, and one of them is nearly always refused. So three in four
are replaced by a well-formed request that holds the drawn strings and up to three of the drawn fields.
"""

import random

import schemathesis

TEXTS = ["", " ", "the quick fox", "猫\n", "</s><s>", "<think>", "</tool_call>", "{{ 1 }}", "\x00"]
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}


def strings_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)


def chat_body(text, with_tools):
    body = {"messages": [{"role": "system", "content": text()}, {"role": "user", "content": text()}], "max_tokens": 8}
    if with_tools:
        call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
        function = {"name": "tide", "description": text(), "parameters": PARAMETERS}
        body["tools"] = [{"type": "function", "function": function}]
        body["messages"].append({"role": "assistant", "content": text(), "tool_calls": [call]})
        body["messages"].append({"role": "tool", "tool_call_id": "1", "content": text()})
    return body


def messages_body(text, with_tools):
    turn = {"role": "user", "content": [{"type": "text", "text": text()}]}
    body = {"system": text(), "messages": [turn], "max_tokens": 8}
    if with_tools:
        call = {"type": "tool_use", "id": "1", "name": "tide", "input": {"port": text()}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": text()}
        body["tools"] = [{"name": "tide", "description": text(), "input_schema": PARAMETERS}]
        body["messages"] += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return body


def responses_body(text, with_tools):
    body = {"instructions": text(), "input": [{"role": "user", "content": text()}], "max_output_tokens": 8}
    if with_tools:
        body["tools"] = [{"type": "function", "name": "tide", "description": text(), "parameters": PARAMETERS}]
        body["input"].append({"type": "function_call", "call_id": "1", "name": "tide", "arguments": "{}"})
        body["input"].append({"type": "function_call_output", "call_id": "1", "output": text()})
    return body


BODIES = {
    "/v1/chat/completions": chat_body,
    "/v1/messages": messages_body,
    "/v1/messages/count_tokens": messages_body,
    "/v1/responses": responses_body,
    "/tokenize": chat_body,
    "/v1/completions": lambda text, _: {"prompt": text()},
    "/generate": lambda text, _: {"text": text(), "sampling_params": {"max_new_tokens": 8}},
}


@schemathesis.hook
def before_call(context, case, kwargs):
    if case.path not in BODIES or not isinstance(case.body, dict):
        return
    chance = random.Random(ascii(case.body))
    if chance.random() < 0.25:
        return
    texts = [*TEXTS, *strings_in(case.body)]
    body = BODIES[case.path](lambda: chance.choice(texts), chance.random() < 0.5)
    body["stream"] = chance.random() < 0.5
    drawn = list(case.body.items())
    case.body = body | dict(chance.sample(drawn, min(len(drawn), chance.randint(1, 3))))
