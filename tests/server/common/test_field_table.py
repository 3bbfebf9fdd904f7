"""The field table covers the official SDKs, and refuses what it says. No model runs here."""

from functools import cache
from typing import Literal, TypedDict, get_args, get_origin

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import input_token_count_params, response_create_params
from typing_extensions import get_type_hints, is_typeddict

from longstride.errors import RequestError
from longstride.server.common.field_table import SECTIONS, Handling, check_fields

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
EMPTY_VALUES = [False, 0, "", [], {}]

get_fields = cache(get_type_hints)


def find_typed_dicts(annotation):
    if is_typeddict(annotation):
        yield annotation
        return
    for argument in get_args(annotation):
        yield from find_typed_dicts(argument)


def find_literals(annotation):
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
        return
    for argument in get_args(annotation):
        yield from find_literals(argument)


def needs_section(rule):
    """Says whether the table must describe the objects in this field."""
    return rule.handling is Handling.HONOURED and not rule.is_verbatim


def find_gaps(section_name, sdk_type, tag_field=None):
    """Yields the fields and tags of an SDK's type, at any depth, on which the table is silent."""
    if SECTIONS[section_name].tag_field:
        return find_union_gaps(section_name, sdk_type)
    return find_object_gaps(section_name, sdk_type, tag_field)


def find_union_gaps(section_name, sdk_type):
    section = SECTIONS[section_name]
    fields = get_fields(sdk_type)
    tags = list(find_literals(fields.get(section.tag_field)))

    for tag in tags or [section.default_tag]:
        rule = section.rules.get(tag)
        if rule is None:
            yield f"{section_name}: the {section.tag_field} {tag}"
        elif rule.section:
            yield from find_gaps(rule.section, sdk_type, section.tag_field)
        elif needs_section(rule) and len(fields) > 1:
            yield f"{section_name}: the fields of {tag}"


def find_object_gaps(section_name, sdk_type, tag_field):
    for name, annotation in get_fields(sdk_type).items():
        rule = SECTIONS[section_name].rules.get(name)
        if rule is None:
            if name != tag_field:
                yield f"{section_name}: {name}"
            continue

        for nested_type in find_typed_dicts(annotation):
            if rule.section:
                yield from find_gaps(rule.section, nested_type)
            elif needs_section(rule):
                yield f"{section_name}: the fields inside {name}"


@pytest.mark.parametrize(("section_name", "sdk_type"), SDK_REQUESTS)
def test_the_table_has_every_field_block_and_item_of_the_sdks(section_name, sdk_type):
    assert set(find_gaps(section_name, sdk_type)) == set()


def test_a_new_field_in_an_sdk_is_found_at_any_depth():
    class Part(TypedDict):
        type: Literal["text", "scent"]
        text: str
        font: str

    class Message(TypedDict):
        role: Literal["user"]
        content: list[Part]

    class Request(TypedDict):
        messages: list[Message]
        mood: str

    assert set(find_gaps("chat", Request)) == {"text_part: font", "part: the type scent", "chat: mood"}


@pytest.mark.parametrize("section_name", SECTIONS)
def test_a_refusal_names_the_field_and_its_reason_and_neutral_values_pass(section_name):
    section = SECTIONS[section_name]
    for name, rule in section.rules.items():
        if rule.handling is not Handling.REFUSED:
            continue

        refused = {section.tag_field: name} if section.tag_field else {name: 7}
        with pytest.raises(RequestError) as caught:
            check_fields(section_name, refused)
        assert name in str(caught.value)
        assert rule.reason in str(caught.value)

        neutral_values = EMPTY_VALUES if rule.neutral_values is None else rule.neutral_values
        for value in [None, *neutral_values]:
            check_fields(section_name, {name: value})
