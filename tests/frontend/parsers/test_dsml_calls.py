"""DeepSeek's tool calls. In these tests' texts, "@" stands for the DSML token."""

import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride.engine.protocol import ReasoningState
from longstride.frontend.parsers.parts import text_of
from longstride.frontend.tokenization.markers import DSML
from tests.frontend.agents import dsml_calls, format_calls, xml_call
from tests.frontend.parsers.harness import (
    SINGLE_CALL_TOOLS,
    Parsed,
    assert_chunks_add_up,
    assert_truncated_call_stays_open,
    new_parser,
    parse,
    parse_arguments,
)

OPEN = ReasoningState.OPEN
F_CALL = ("f", {"count": 1})
G_CALL = ("g", {})

parse_dsml = partial(parse, tool_format="dsml")


def as_parsed(*calls):
    return [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]


def with_dsml(text):
    return text.replace("@", DSML)


def without_start_marker(block):
    _, _, rest = block.partition("\n")
    return rest


@pytest.mark.parametrize("tool_format", ["dsml", "spaced_dsml"])
def test_parallel_calls_may_hold_strings_and_json(tool_format):
    tricky_text = with_dsml(' a "b" \\ {é}\n</@parameter>, </@ parameter> <\n')
    first_call = ("f", {"text": tricky_text, "items": [1, {"é": None}], "maybe": "null", "either": "7"})
    text = "hm</think>One moment.\n\n" + format_calls(tool_format, first_call, G_CALL)

    parallel = parse(text, state=OPEN, tool_format=tool_format)
    assert parallel == Parsed("hm", "One moment.", as_parsed(first_call, G_CALL))
    single = parse(text, state=OPEN, tools=SINGLE_CALL_TOOLS, tool_format=tool_format)
    assert single == Parsed("hm", "One moment.", as_parsed(first_call))


@pytest.mark.parametrize(
    ("tag", "written", "value"),
    [
        ('"unknown" string="true"', "12", "12"),
        ('"unknown" string="false"', "12", 12),
        ('"unknown"', "a b", "a b"),
        ('"text" string="true"', "", ""),
        ('"text" string="false"', "12", "12"),
        ('"count" string="true"', "12", 12),
        ('"count" string="false"', "many", "many"),
        ('"maybe" string="false"', "null", None),
        ('"day" string="false"', '"2020-01-01"', "2020-01-01"),
    ],
)
def test_the_tag_types_a_value_unless_the_schema_forbids_that(tag, written, value):
    text = f'<@tool_calls><@invoke name="f"><@parameter name={tag}>{written}</@parameter></@invoke></@tool_calls>'
    [parsed_value] = parse_arguments(with_dsml(text), tool_format="dsml").values()
    assert repr(parsed_value) == repr(value)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("</@parameter>", ""),
        ("\n</@invoke>", ""),
        ("\n</@tool_calls>", ""),
        ("\n</@invoke>\n</@tool_calls>", ""),
        ("<@tool_calls>\n", ""),
        ("<@tool_calls>", "<@toolcalls>"),
        ("<@tool_calls>", "<@tool>"),
        ('"f">', '"f" >'),
    ],
)
def test_careless_calls_are_understood(right, wrong):
    call = ("f", {"text": "a", "count": 1})
    block = dsml_calls(call, call).replace(with_dsml(right), with_dsml(wrong))
    assert parse_dsml(f"Now.\n\n{block}") == Parsed(content="Now.", calls=as_parsed(call, call))


@pytest.mark.parametrize("start_marker", ["<@tool_calls>\n", ""])
@pytest.mark.parametrize("tag_end", ["/>", " />"])
def test_a_call_without_parameters_may_close_its_own_tag(start_marker, tag_end):
    first_call = with_dsml(f'{start_marker}<@invoke name="g"{tag_end}\n')
    text = first_call + without_start_marker(dsml_calls(F_CALL))
    assert parse_dsml(text) == Parsed(calls=as_parsed(G_CALL, F_CALL))


def test_arguments_may_be_json_and_garbled_ones_stay_broken():
    def parse_body(body):
        return parse_dsml(with_dsml(f'<@tool_calls>\n<@invoke name="f">\n{body}\n</@invoke>\n</@tool_calls>'))

    assert parse_body('{"count": 1}') == Parsed(calls=as_parsed(F_CALL))
    assert parse_body("count is 1") == Parsed(calls=[("f", "{")])
    text_after_tag = '<@parameter name="count" string="false">1</@parameter> or 2'
    assert parse_body(text_after_tag) == Parsed(calls=[("f", '{"count": ')])


def test_what_is_no_call_stays_as_text():
    unmarked_unknown_call = without_start_marker(dsml_calls(("h", {"count": 1})))
    for text in (with_dsml("See \n<@tool_calls> and <@tool> "), xml_call("g"), unmarked_unknown_call):
        assert parse_dsml(text) == Parsed(content=text)


def test_arguments_are_streamed_and_a_truncated_call_stays_open():
    arguments = {"text": "a long string", "count": 12}
    text = dsml_calls(("f", arguments))
    parser = new_parser(tool_format="dsml")
    parser.add(text[: text.index("ong")])
    assert text_of(parser.parts, "arguments") == '{"text": "a l'

    opening_tag_end = text.index('"f">') + len('"f">')
    for end in range(opening_tag_end, text.rindex("invoke>")):
        assert_truncated_call_stays_open(text[:end], json.dumps(arguments), tool_format="dsml")


def test_truncation_inside_the_next_calls_tag_leaves_no_text():
    text = dsml_calls(F_CALL, F_CALL)
    truncated = text[: text.rindex("voke name")]
    assert parse_dsml(truncated, is_truncated=True) == Parsed(calls=as_parsed(F_CALL))


def test_calls_made_while_reasoning_count_once():
    reasoning = "so\n\n" + dsml_calls(F_CALL, G_CALL)
    both_calls = as_parsed(F_CALL, G_CALL)
    assert parse_dsml(reasoning, state=OPEN) == Parsed("so", "", both_calls)
    assert parse_dsml(f"{reasoning}</think>Done.", state=OPEN) == Parsed("so", "Done.", both_calls)
    assert parse_dsml(f"{reasoning}</think>{dsml_calls(F_CALL)}", state=OPEN) == Parsed("so", "", as_parsed(F_CALL))
    assert parse_dsml(reasoning, state=OPEN, is_truncated=True).calls == []


FRAGMENTS = [
    *["<@tool_calls>", "</@tool_calls>", "<@tool>", '<@invoke name="', '<@invoke name="f">', "</@invoke>"],
    *['<@parameter name="text" string="true">', '<@parameter name="items"', "</@parameter>", "</think>", "</"],
    '<@tool_calls><@invoke name="f"><@parameter name="text" string="true">',
    *'<>/@{}"\\ \n1é',
    dsml_calls(F_CALL),
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=14), st.sampled_from(ReasoningState), st.booleans())
def test_chunks_of_any_size_add_up_to_the_whole(fragments, state, is_truncated):
    text = with_dsml("".join(fragments))
    assert_chunks_add_up(text, state=state, is_truncated=is_truncated, tool_format="dsml")
