"""The table of request fields covers the SDKs, and the server does what it says. No model runs here."""

import copy
import json
import typing
from functools import cache
from typing import get_args, get_origin

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import input_token_count_params, response_create_params
from pydantic import ValidationError
from typing_extensions import get_type_hints, is_typeddict

from longstride.errors import RequestError
from longstride.server.anthropic.protocol import MessagesBody, thinking_signature
from longstride.server.common.field_table import SECTIONS, Verdict, check_fields
from longstride.server.native.routes import GenerateBody
from longstride.server.openai.protocol import ChatBody, CompletionBody
from longstride.server.responses.protocol import ResponsesBody

SDK_REQUESTS = [
    ("completions", completion_create_params.CompletionCreateParamsStreaming),
    ("chat", chat_create_params.CompletionCreateParamsStreaming),
    ("responses", response_create_params.ResponseCreateParamsStreaming),
    ("responses", input_token_count_params.InputTokenCountParams),
    ("messages", message_create_params.MessageCreateParamsStreaming),
    ("messages", message_count_tokens_params.MessageCountTokensParams),
    ("messages", beta_create_params.MessageCreateParamsStreaming),
    ("messages", beta_count_params.MessageCountTokensParams),
]
hints = cache(get_type_hints)


def typed_dicts(annotation):
    if is_typeddict(annotation):
        yield annotation
    else:
        for argument in get_args(annotation):
            yield from typed_dicts(argument)


def literals(annotation):
    if get_origin(annotation) is typing.Literal:
        yield from get_args(annotation)
    else:
        for argument in get_args(annotation):
            yield from literals(argument)


def gaps(section_name, sdk_type, tag=None):
    """The fields and tags of an SDK's type, at any depth, on which the table is silent."""
    section = SECTIONS[section_name]
    if section.tag:
        kinds = list(literals(hints(sdk_type).get(section.tag))) or [section.default_tag]
        for kind in kinds:
            rule = section.rules.get(kind)
            if rule is None:
                yield f"{section_name}: the {section.tag} {kind}"
            elif rule.section:
                yield from gaps(rule.section, sdk_type, section.tag)
            elif rule.verdict is Verdict.HONOURED and not rule.verbatim and len(hints(sdk_type)) > 1:
                yield f"{section_name}: the fields of {kind}"
        return
    for name, annotation in hints(sdk_type).items():
        rule = section.rules.get(name)
        if rule is None and name != tag:
            yield f"{section_name}: {name}"
        for inner in typed_dicts(annotation) if rule else ():
            if rule.section:
                yield from gaps(rule.section, inner)
            elif rule.verdict is Verdict.HONOURED and not rule.verbatim:
                yield f"{section_name}: the fields inside {name}"


@pytest.mark.parametrize(("section", "sdk_type"), SDK_REQUESTS)
def test_the_table_has_every_field_block_and_item_of_the_sdks(section, sdk_type):
    assert sorted(set(gaps(section, sdk_type))) == []


def test_the_walk_finds_a_new_field_at_any_depth():
    part = typing.TypedDict("part", {"type": typing.Literal["text", "scent"], "text": str, "font": str})  # noqa: UP013
    message = typing.TypedDict("message", {"role": typing.Literal["user"], "content": list[part]})  # noqa: UP013
    request = typing.TypedDict("request", {"messages": list[message], "mood": str})  # noqa: UP013
    assert set(gaps("chat", request)) == {"text_part: font", "part: the type scent", "chat: mood"}


@pytest.mark.parametrize("name", SECTIONS)
def test_a_refusal_names_the_field_and_its_reason_and_neutral_values_pass(name):
    section = SECTIONS[name]
    for field, rule in section.rules.items():
        if rule.verdict is not Verdict.REFUSED:
            continue
        with pytest.raises(RequestError) as caught:
            check_fields(name, {section.tag: field} if section.tag else {field: 7})
        assert field in str(caught.value) and rule.reason in str(caught.value)
        for value in [None, *([False, 0, "", [], {}] if rule.neutral is None else rule.neutral)]:
            check_fields(name, {field: value})


SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
TEXT = {"type": "text", "text": "a"}
PARTS = [TEXT, {"type": "refusal", "refusal": "no"}]
FORMAT = {"type": "json_schema", "schema": SCHEMA}
FUNCTION = {"name": "f", "parameters": SCHEMA}
USER = {"role": "user", "content": "a"}
SHARED = [
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"response_format": FORMAT},
    {"structured_outputs": {}, "custom_params": {}},
]
CONVERSATION = [*SHARED, {"reasoning": {}, "thinking": {}, "text": {}, "output_config": {}}]
CHAT = {
    "messages": [
        {"role": "user", "content": PARTS},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f"}}]},
        {"role": "tool", "content": [TEXT]},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "stream_options": {},
}
RESPONSES = {
    "input": [
        {"role": "user", "content": PARTS},
        {"type": "reasoning"},
        {"type": "function_call", "name": "f"},
        {"type": "custom_tool_call", "name": "c"},
        {"type": "function_call_output"},
        {"type": "additional_tools", "tools": [{"type": "function", "name": "g"}]},
        {"type": "tool_search_output", "tools": [{"type": "function", "name": "h"}]},
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
        {"type": "current_time_reminder"},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]}],
}
BLOCKS = [
    {"type": "compaction", "content": "a"},
    {"type": "document", "source": {"type": "content", "content": PARTS}},
    {"type": "search_result", "content": [TEXT]},
    {"type": "tool_result", "content": [TEXT]},
    {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}},
]
MESSAGES = {
    "messages": [
        {"role": "user", "content": BLOCKS, "output_config": {}},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "name": "f"}]},
        USER,
    ],
    "tools": [{"name": "f"}, {"name": "x"}],
    "tool_choice": {"type": "auto"},
}
NAMED_CHOICE = {"tool_choice": {"type": "tool", "name": "f"}}
EXAMPLES = {
    CompletionBody: [{"prompt": "a", "stream_options": {}} | extra for extra in [{}, *SHARED]],
    ChatBody: [CHAT, *({"messages": [USER], "logprobs": True} | extra for extra in CONVERSATION)],
    ResponsesBody: [*({"input": "a"} | extra for extra in CONVERSATION), RESPONSES],
    MessagesBody: [*({"messages": [USER]} | extra for extra in CONVERSATION), MESSAGES, MESSAGES | NAMED_CHOICE],
    GenerateBody: [
        {"text": "a", "return_logprob": True, "sampling_params": {}},
        {"input_ids": [1]},
        *({"text": "a", "sampling_params": extra} for extra in SHARED),
    ],
}
VALUES = [
    *(True, False, 2, 0.5, "x", ["x"], [2], {"2": 2}, SCHEMA, FORMAT, [TEXT], [USER], []),
    *("low", "none", "any", "system", "failed", "omitted", "all_turns", "next_user_message", thinking_signature("x")),
    *({"type": "none"}, {"effort": "max"}, {"format": FORMAT}, {"regex": "x"}, {"thinking_budget": 2}, {"n": 2}),
    *({"include_usage": True}, {"schema": {}}, {"name": "x"}, {"type": "text", "data": "x"}),
    *({"syntax": "regex", "definition": "x"}, ["message.output_text.logprobs"]),
]
# What the reply reads from a body. test_fields.py checks what each does to it.
REPLY_SETTINGS = [
    "stream",
    "stream_options",
    "echo",
    "request_id",
    "rid",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "return_meta_info",
    "return_text_in_logprobs",
    "shows_reasoning",
]


def outcome(model, data):
    """All that a request hands on to the engine and to its reply."""
    body = model.model_validate(data)
    settings = [getattr(body, name, None) for name in REPLY_SETTINGS]
    if model is GenerateBody:
        return body.prompts, [body.params(sampling) for sampling in body.samplings], settings
    if model is CompletionBody:
        return body.prompts, body.params(), settings
    return body.chat(), body.sampling_params(), settings


def objects(section_name, value):
    """Each object in a request, with the name of its section."""
    section = SECTIONS[section_name]
    if isinstance(value, list):
        for item in value:
            yield from objects(section_name, item)
    elif isinstance(value, dict) and section.tag:
        rule = section.rules[value.get(section.tag, section.default_tag)]
        yield from objects(rule.section, value) if rule.section else ()
    elif isinstance(value, dict):
        yield section_name, value
        for name, inner in value.items():
            if name in section.rules and section.rules[name].section:
                yield from objects(section.rules[name].section, inner)


def changes_outcome(model, data, expected, holder, field):
    original = dict(holder)
    for value in VALUES:
        holder[field] = value
        try:
            if outcome(model, data) != expected:
                return True
        except ValueError:
            pass
        finally:
            holder.clear()
            holder.update(original)
    return False


@cache
def fields_with_effect(model):
    """For each field that the examples can hold and the table calls honoured, whether some valid value matters."""
    effects = {}
    for example in EXAMPLES[model]:
        data = copy.deepcopy(example)
        expected = outcome(model, copy.deepcopy(example))
        for name, holder in list(objects(model.section, data)):
            for field, rule in SECTIONS[name].rules.items():
                if rule.verdict is Verdict.HONOURED and not effects.get((name, field)):
                    effects[name, field] = changes_outcome(model, data, expected, holder, field)
    return effects


@pytest.mark.parametrize("model", EXAMPLES)
def test_every_honoured_field_changes_what_is_asked_of_the_model(model):
    assert [place for place, matters in fields_with_effect(model).items() if not matters] == []


def test_the_examples_hold_every_kind_of_object():
    reached = {name for model in EXAMPLES for name, _ in fields_with_effect(model)}
    honouring = {
        name
        for name, section in SECTIONS.items()
        if not section.tag and any(rule.verdict is Verdict.HONOURED for rule in section.rules.values())
    }
    only_extended = {"openai_reply", "conversation", "call_item"}
    assert honouring - reached - only_extended == {"tokenize", "detokenize"}  # test_fields.py has those


@pytest.mark.parametrize("model", EXAMPLES)
def test_no_harmless_field_changes_what_is_asked_of_the_model(model):
    data = EXAMPLES[model][0]
    rules = SECTIONS[model.section].rules
    harmless = {name: "x" for name, rule in rules.items() if rule.verdict is Verdict.HARMLESS}
    harmless |= {"metadata": {}, "rid": None, "request_id": None}
    assert outcome(model, data | harmless) == outcome(model, data)


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.parametrize("model", EXAMPLES)
def test_an_odd_value_in_any_place_is_served_or_refused(model):
    refusals = 0
    for data in json.loads(json.dumps(EXAMPLES[model])):
        for node, key in list(places(data)):
            original = node[key]
            for odd in (None, True, -1, "", "\ud800", [], [[]], [None], {}, {"type": {}}, [{"type": []}]):
                node[key] = odd
                try:
                    outcome(model, data)
                except (RequestError, ValidationError):
                    refusals += 1
            node[key] = original
    assert refusals


HISTORIES = {
    "item": lambda record: ResponsesBody.model_validate({"input": [record]}),
    "block": lambda record: MessagesBody.model_validate({"messages": [{"role": "assistant", "content": [record]}]}),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_every_record_of_a_hosted_tool_reaches_the_messages(name):
    kinds = [kind for kind, rule in SECTIONS[name].rules.items() if rule.verbatim]
    assert kinds
    for kind in kinds:
        record = {"type": kind, "content": [{"fact": "high tide", "encrypted_content": "opaque"}]}
        shown = str(HISTORIES[name](record).chat().messages)
        assert "high tide" in shown, kind
        assert name == "item" or "opaque" not in shown, kind
