"""The request models do what the field table says of each field. No model runs here."""

import copy
import json
from contextlib import suppress
from functools import cache

import pytest
from pydantic import ValidationError

from longstride.errors import RequestError
from longstride.server.anthropic.protocol import AnthropicMessagesRequest
from longstride.server.common.field_table import SECTIONS, Handling
from longstride.server.native.protocol import GenerateRequest
from longstride.server.native.tokens import TokensRequest
from longstride.server.openai.protocol import CompletionRequest
from longstride.server.responses.protocol import ResponsesRequest
from tests.server.common.example_bodies import EXAMPLE_BODIES, TRIAL_VALUES
from tests.server.raw_requests import walk_values

ODD_VALUES = [None, True, -1, "", "\ud800", [], [[]], [None], {}, {"type": {}}, [{"type": []}]]

# The attributes of a request that the routes and formatters read. Other tests check what they do to a response.
RESPONSE_SETTINGS = [
    "model",
    "lora_path",
    "stream",
    "stream_options",
    "echo",
    "request_id",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "return_meta_info",
    "return_text_in_logprobs",
    "returns_reasoning",
]


def interpret(request_type, body):
    """Returns all that a request hands on to the front end and to its formatter."""
    request = request_type.model_validate(body)
    settings = [getattr(request, name, None) for name in RESPONSE_SETTINGS]
    if request_type is GenerateRequest:
        return request.split(), settings
    if request_type is TokensRequest:
        return request.token_ids, request.to_sampling_params(), settings
    if request_type is CompletionRequest:
        return request.list_prompts(), request.to_sampling_params(), settings
    return request.to_chat(), request.to_sampling_params(), settings


def list_fields(section_name, handling):
    rules = SECTIONS[section_name].rules
    return [name for name, rule in rules.items() if rule.handling is handling]


def walk_objects(section_name, value):
    """Yields each object in a body, after the name of the section that describes it."""
    if section_name is None:
        return
    section = SECTIONS[section_name]

    if isinstance(value, list):
        for item in value:
            yield from walk_objects(section_name, item)
    elif isinstance(value, dict) and section.tag_field:
        tag = value.get(section.tag_field, section.default_tag)
        yield from walk_objects(section.rules[tag].section, value)
    elif isinstance(value, dict):
        yield section_name, value
        for name in value:
            if name in section.rules:
                yield from walk_objects(section.rules[name].section, value[name])


def has_effect(request_type, body, expected, parent, field):
    """Says whether some valid value of one field changes how a body is read. `parent` is an object in that body."""
    original = dict(parent)
    try:
        for value in TRIAL_VALUES:
            parent[field] = value
            with suppress(ValueError):
                if interpret(request_type, body) != expected:
                    return True
        return False
    finally:
        parent.clear()
        parent.update(original)


@cache
def measure_effects(request_type):
    """Maps each section and honoured field that the examples can hold to whether it has an effect."""
    effects = {}
    for example in EXAMPLE_BODIES[request_type]:
        body = copy.deepcopy(example)
        expected = interpret(request_type, copy.deepcopy(example))
        objects = list(walk_objects(request_type.field_table_section, body))

        for section_name, parent in objects:
            for field in list_fields(section_name, Handling.HONOURED):
                if not effects.get((section_name, field)):
                    effects[section_name, field] = has_effect(request_type, body, expected, parent, field)
    return effects


@pytest.mark.parametrize("request_type", EXAMPLE_BODIES)
def test_every_honoured_field_has_an_effect(request_type):
    effects = measure_effects(request_type)
    assert [field for field in effects if not effects[field]] == []


def test_the_examples_hold_every_kind_of_object():
    missed_sections = set()
    for name, section in SECTIONS.items():
        if not section.tag_field and list_fields(name, Handling.HONOURED):
            missed_sections.add(name)
    for request_type in EXAMPLE_BODIES:
        missed_sections -= {name for name, _ in measure_effects(request_type)}

    only_extended = {"request", "sampling", "openai_response_options", "conversation", "call_item"}
    tested_elsewhere = {"tokenize", "detokenize", "embeddings", "rerank"}  # with their routes
    assert missed_sections - only_extended == tested_elsewhere


@pytest.mark.parametrize("request_type", EXAMPLE_BODIES)
def test_no_harmless_field_has_an_effect(request_type):
    body = EXAMPLE_BODIES[request_type][0]
    harmless_fields = list_fields(request_type.field_table_section, Handling.HARMLESS)
    additions = dict.fromkeys(harmless_fields, "x")
    additions |= {"metadata": {}, "rid": None, "request_id": None}
    assert interpret(request_type, body | additions) == interpret(request_type, body)


@pytest.mark.parametrize("request_type", EXAMPLE_BODIES)
def test_an_odd_value_in_any_place_is_accepted_or_refused(request_type):
    bodies = json.loads(json.dumps(EXAMPLE_BODIES[request_type]))  # a copy in which no object is shared
    num_refusals = 0
    for body in bodies:
        for parent, key in list(walk_values(body)):
            original = parent[key]
            for odd_value in ODD_VALUES:
                parent[key] = odd_value
                try:
                    interpret(request_type, body)
                except (RequestError, ValidationError):
                    num_refusals += 1
            parent[key] = original
    assert num_refusals > 0


def list_hosted_tool_records(section_name):
    """Returns a record of each type that a union takes verbatim, images aside."""
    content = [{"fact": "high tide", "encrypted_content": "opaque"}]
    records = []
    for tag, rule in SECTIONS[section_name].rules.items():
        if rule.is_verbatim and tag not in SECTIONS["part"].rules:
            records.append({"type": tag, "content": content})
    assert records
    return records


def test_every_item_of_a_hosted_tool_reaches_the_messages():
    for item in list_hosted_tool_records("item"):
        request = ResponsesRequest.model_validate({"input": [item]})
        assert "high tide" in str(request.to_chat().messages), item


def test_every_block_of_a_hosted_tool_reaches_the_messages_without_its_encrypted_parts():
    for block in list_hosted_tool_records("block"):
        message = {"role": "assistant", "content": [block]}
        request = AnthropicMessagesRequest.model_validate({"messages": [message]})
        messages = str(request.to_chat().messages)
        assert "high tide" in messages, block
        assert "opaque" not in messages, block
