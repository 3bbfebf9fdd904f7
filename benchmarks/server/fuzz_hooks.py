"""Hooks that make most of Schemathesis's bodies valid enough to reach the model. Its own Python runs this for fuzz.py.

A body drawn from the spec alone has dozens of random fields, and one of them is nearly always refused. So three in four
are replaced by a well-formed request that holds the drawn strings and up to three of the drawn fields.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any

import schemathesis  # type: ignore[import-not-found]

Json = dict[str, Any]
NewText = Callable[[], str]

UNCHANGED_SHARE = 0.25
MAX_DRAWN_FIELDS = 3
MAX_TOKENS = 8
AWKWARD_TEXTS = ["", " ", "the fox", "猫\n", "<|im_end|><|im_start|>", "<think>", "</tool_call>", "{{ 1 }}", "\x00"]
TOOL_NAME = "tide"
TOOL_SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)


def chat_body(new_text: NewText, has_tools: bool) -> Json:
    messages: list[Json] = [{"role": "system", "content": new_text()}, {"role": "user", "content": new_text()}]
    body: Json = {"messages": messages, "max_tokens": MAX_TOKENS}
    if has_tools:
        function = {"name": TOOL_NAME, "description": new_text(), "parameters": TOOL_SCHEMA}
        body["tools"] = [{"type": "function", "function": function}]

        call = {"id": "1", "type": "function", "function": {"name": TOOL_NAME, "arguments": "{}"}}
        messages.append({"role": "assistant", "content": new_text(), "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "1", "content": new_text()})
    return body


def anthropic_body(new_text: NewText, has_tools: bool) -> Json:
    messages: list[Json] = [{"role": "user", "content": [{"type": "text", "text": new_text()}]}]
    body: Json = {"system": new_text(), "messages": messages, "max_tokens": MAX_TOKENS}
    if has_tools:
        body["tools"] = [{"name": TOOL_NAME, "description": new_text(), "input_schema": TOOL_SCHEMA}]

        call = {"type": "tool_use", "id": "1", "name": TOOL_NAME, "input": {"port": new_text()}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": new_text()}
        messages.append({"role": "assistant", "content": [call]})
        messages.append({"role": "user", "content": [result]})
    return body


def responses_body(new_text: NewText, has_tools: bool) -> Json:
    items = [{"role": "user", "content": new_text()}]
    body: Json = {"instructions": new_text(), "input": items, "max_output_tokens": MAX_TOKENS}
    if has_tools:
        body["tools"] = [{"type": "function", "name": TOOL_NAME, "description": new_text(), "parameters": TOOL_SCHEMA}]

        items.append({"type": "function_call", "call_id": "1", "name": TOOL_NAME, "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": "1", "output": new_text()})
    return body


def completion_body(new_text: NewText, has_tools: bool) -> Json:
    return {"prompt": new_text()}


def generate_body(new_text: NewText, has_tools: bool) -> Json:
    return {"text": new_text(), "sampling_params": {"max_new_tokens": MAX_TOKENS}}


BODY_BUILDERS = {
    "/v1/chat/completions": chat_body,
    "/v1/completions": completion_body,
    "/v1/messages": anthropic_body,
    "/v1/messages/count_tokens": anthropic_body,
    "/v1/responses": responses_body,
    "/generate": generate_body,
    "/tokenize": chat_body,
}


@schemathesis.hook  # type: ignore[untyped-decorator]
def before_call(context: object, case: Any, kwargs: object) -> None:
    drawn_body = case.body
    if case.path not in BODY_BUILDERS or not isinstance(drawn_body, dict):
        return
    rng = random.Random(ascii(drawn_body))
    if rng.random() < UNCHANGED_SHARE:
        return

    texts = [*AWKWARD_TEXTS, *strings_in(drawn_body)]
    build_body = BODY_BUILDERS[case.path]
    body = build_body(lambda: rng.choice(texts), has_tools=rng.random() < 0.5)
    body["stream"] = rng.random() < 0.5

    num_drawn_fields = min(len(drawn_body), rng.randint(1, MAX_DRAWN_FIELDS))
    body.update(rng.sample(list(drawn_body.items()), num_drawn_fields))
    case.body = body
