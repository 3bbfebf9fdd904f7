"""Reasoning, and Qwen's tool calls as XML and as JSON."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride.engine.protocol import ReasoningState
from longstride.frontend.parsers.parts import text_of
from longstride.frontend.tokenization.markers import MARKERS
from longstride.frontend.tool_calling.tools import Tools, read_tools
from tests.frontend.agents import json_call, tool, xml_call
from tests.frontend.parsers.harness import (
    SINGLE_CALL_TOOLS,
    TOOL_DEFINITIONS,
    Parsed,
    assert_chunks_add_up,
    assert_truncated_call_stays_open,
    new_parser,
    parse,
    parse_arguments,
)

OPEN = ReasoningState.OPEN
F_CALL = ("f", '{"count": 1}')
G_CALL = ("g", "{}")

in_both_syntaxes = pytest.mark.parametrize("format_call", [xml_call, json_call])


@pytest.mark.parametrize(
    ("state", "text", "reasoning", "content"),
    [
        (ReasoningState.OPEN, "so \n then\n</think>\n\nyes </think> ", "so \n then", "yes </think> "),
        (ReasoningState.OPEN, " so </thi", " so </thi", ""),
        (ReasoningState.OPEN, "the <tool_call> tag\n", "the <tool_call> tag\n", ""),
        (ReasoningState.UNDECIDED, "\n<think>\nso\n</think>\n\nyes", "so", "yes"),
        (ReasoningState.UNDECIDED, " <thin> and <think>", "", " <thin> and <think>"),
        (ReasoningState.CLOSED, " <think>so</think>\n", "", " <think>so</think>\n"),
    ],
)
def test_reasoning_is_split_from_content(state, text, reasoning, content):
    assert parse(text, state=state) == Parsed(reasoning, content)
    assert parse(text, state=state, tools=Tools()) == Parsed(reasoning, content)


@in_both_syntaxes
def test_parallel_calls_may_follow_text(format_call):
    arguments = {"text": 'a "b" \\ {é}\n\n</parameter>, </function></tool_call>\n', "count": 2}
    text = f"hm\n</think>\n\nOne moment.\n\n{format_call('f', **arguments)}\n{format_call('g')}\n"
    first_call = ("f", json.dumps(arguments, ensure_ascii=False))

    assert parse(text, state=OPEN) == Parsed("hm", "One moment.", [first_call, G_CALL])
    assert parse(text, state=OPEN, tools=SINGLE_CALL_TOOLS).calls == [first_call]


@in_both_syntaxes
def test_a_call_is_text_under_tool_choice_none(format_call):
    text = format_call("g")
    assert parse(text, tools=read_tools(TOOL_DEFINITIONS, "none")) == Parsed(content=text)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "12", "12"),
        ("text", '{"a": 1}', '{"a": 1}'),
        ("text", "null", "null"),
        ("text", "", ""),
        ("text", "  indented\n", "  indented\n"),
        ("count", " 12", 12),
        ("count", "many", "many"),
        ("ratio", "1", 1),
        ("ratio", "NaN", "NaN"),
        ("flag", "True", True),
        ("items", "['a', None]", ["a", None]),
        ("items", "[1, 2", "[1, 2"),
        ("maybe", "None", None),
        ("maybe", "7", "7"),
        ("maybe", "nullify", "nullify"),
        ("nullable", "null", None),
        ("either", "7", 7),
        ("either", "true", "true"),
        ("code", "1", "1"),
        ("place", '{"x": [1]}', {"x": [1]}),
        ("loop", "3", "3"),
        ("day", "2020", "2020"),
        ("day", '"2020-01-01"', "2020-01-01"),
        ("unknown", "[1]", [1]),
    ],
)
def test_the_schema_types_an_xml_value(key, written, value):
    arguments = parse_arguments(xml_call("f", **{key: written}))
    assert repr(arguments) == repr({key: value})  # 1 == True and 1 == 1.0


@pytest.mark.parametrize(
    "written",
    [
        "<function=f><parameter=text>a</parameter> <parameter=count>1</parameter></function></tool_call>",
        "<function=f>\n<parameter=text>\na\n<parameter=count>\n1\n</function>\n</tool_call>",
        "<function=f>\n<parameter=text>\na\n</parameter>\n<parameter=count>\n1\n</parameter>\n</tool_call>",
        "<function=f>\n<parameter=text>\na\n</parameter>\n<parameter=count>\n1\n</parameter>",
        '{"arguments": {"text": "a", "count": 1}, "name": "f"}</tool_call>',
        '{"name": "f", "parameters": {"text": "a", "count": 1}}',
        "<function=f>\n<parameter=text>\na\n</parameter>\n<parameter=count>\n1\n</tool_call>\n",
        "<function=f>\n<parameter=text>\na\n</parameter>\n<parameter=count>1</function>\n</tool_call>",
        "<function=f><parameter=text>a</parameter><parameter=count>1</parameter></function></function></tool_call>",
        '{"name": "f", "arguments": {"text": "a", "count": 1, }}</tool_call>',
        '{"name": "f", "arguments": {"text": "a", "count": 1</tool_call>',
        '{"name": "f", "arguments": {"text": "a", "count": 1}}}\n</tool_call>',
        '{"name": "f", "arguments": {"text": "a", "count": 1}, "id": 7}\n</tool_call>',
        r'{"name": "f", "arguments": "{\"text\": \"a\", \"count\": 1}"}</tool_call>',
    ],
)
def test_careless_calls_are_understood(written):
    assert parse("<tool_call>" + written) == Parsed(calls=[("f", '{"text": "a", "count": 1}')])


def test_json_is_mended_only_where_its_meaning_is_plain():
    head = '<tool_call>{"name": "f", "arguments": '
    assert parse_arguments(head + '{"text": "if a,]:\n\tb\\n"}}') == {"text": "if a,]:\n\tb\n"}
    assert parse_arguments(head + '{"items": [[1,], {"a": [2\n</tool_call>') == {"items": [[1], {"a": [2]}]}
    for unclear in ('{"text": "a', '{"count": 1', r'{"text": "C:\dir"}', '{"text": "a \\\nb"}'):
        assert parse(head + unclear).calls == [("f", unclear)]


@in_both_syntaxes
def test_calls_may_share_their_markers_or_lack_the_end_marker(format_call):
    unclosed = format_call("g").removesuffix("</tool_call>")
    second = format_call("f", count=1)

    assert parse(unclosed + second.removeprefix("<tool_call>")) == Parsed(calls=[G_CALL, F_CALL])
    assert parse(unclosed + second) == Parsed(calls=[G_CALL, F_CALL])
    assert parse(unclosed + "Done.") == Parsed(content="Done.", calls=[G_CALL])


def test_an_xml_call_without_its_start_marker_counts_if_it_is_surely_one():
    text = "Now.\n\n" + xml_call("f", count=1).removeprefix("<tool_call>\n")
    assert parse(text) == Parsed(content="Now.", calls=[F_CALL])
    assert parse(text, tools=read_tools([tool("f", strict=True)])) == Parsed(content=text)
    for other_text in (text.replace("=f>", "=h>"), "Write <function=f> and <function="):
        assert parse(other_text) == Parsed(content=other_text)


@pytest.mark.parametrize("body", ["", " is a tag", "\n<function=>", "<function=a b>", "{oops}", '{"name": 1}', "{}"])
def test_what_is_no_call_stays_as_text(body):
    text = f"See \n<tool_call>{body}</tool_call> "
    assert parse(text) == Parsed(content=text)
    assert parse(text + xml_call("g")) == Parsed(content=text.rstrip(), calls=[G_CALL])


@in_both_syntaxes
def test_arguments_are_streamed_and_a_truncated_call_stays_open(format_call):
    text = format_call("f", text="a long string", count=12)
    parser = new_parser()
    parser.add(text[: text.index("string")])
    assert text_of(parser.parts, "arguments") == '{"text": "a long '

    for end in range(text.index("text"), text.index("12") + 2):
        assert_truncated_call_stays_open(text[:end], '{"text": "a long string", "count": 12}')


@in_both_syntaxes
def test_a_call_made_while_reasoning_counts_once(format_call):
    call = format_call("f", count=1)
    reasoning = f"so\n{call}\n"
    assert parse(reasoning, state=OPEN) == Parsed("so", "", [F_CALL])
    assert parse(f"{reasoning}</think>\n\nDone.", state=OPEN) == Parsed("so", "Done.", [F_CALL])
    assert parse(f"{reasoning}</think>{call}", state=OPEN) == Parsed("so", "", [F_CALL])
    assert parse(f"{reasoning}no</think>{format_call('g')}", state=OPEN) == Parsed("so\n\nno", "", [G_CALL])
    assert parse(reasoning, state=OPEN, is_truncated=True).calls == []

    unfinished = reasoning[: reasoning.index("1")]
    assert parse(f"{unfinished}</think>no", state=OPEN) == Parsed(unfinished.rstrip(), "no")


FRAGMENTS = [
    *MARKERS,
    *["<tool_call>\n<function=f>", "<function=", "</function>", "<parameter=", "</parameter>", "<", "</", ">"],
    *(f"<parameter={key}>" for key in ("text", "maybe", "items")),
    *['<tool_call>{"name": "f", "arguments": {', '"name"', *'{}[]":,\\ \n1é', "null", "f"],
    "<function=f>\n",
    xml_call("f", count=1),
    json_call("g"),
]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=14), st.sampled_from(ReasoningState), st.booleans())
def test_chunks_of_any_size_add_up_to_the_whole(fragments, state, is_truncated):
    assert_chunks_add_up("".join(fragments), state=state, is_truncated=is_truncated)


@pytest.mark.parametrize("start", ["", "<tool_call>", "<tool_call>{", "<tool_call><function=f><parameter=items>"])
@pytest.mark.parametrize("filler", [" ", "\n", "a", "<"])
def test_nothing_is_scanned_twice(start, filler):
    for state in ReasoningState:
        parser = new_parser(state=state)
        parser.add(start)
        for _ in range(100):
            parser.add(filler)
            assert len(parser._scanner._buffer) <= 2
