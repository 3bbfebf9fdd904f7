"""A damaged call comes out as the intended call, as broken JSON or as text, and never as another valid call."""

import json
import random
import re
from contextlib import suppress

import pytest

from longstride.frontend.parsers.parts import text_of, tool_calls
from longstride.frontend.tokenization.markers import DSML
from longstride.frontend.tool_calling.tools import read_tools
from tests.frontend.agents import format_calls, tool, xml_call
from tests.frontend.parsers.harness import Parsed, parse, parse_arguments, parse_in_chunks

PROPERTIES = {"path": {"type": "string"}, "count": {"type": "integer"}, "mode": {"type": "object"}, "note": {}}
TOOLS = read_tools([tool("edit", PROPERTIES), tool("wait")])
OUTPUTS = [
    [("edit", {"path": "tides.txt", "count": 12, "note": "one\ntwo"}), ("wait", {})],
    [("wait", {}), ("edit", {"mode": {"x": {"y": [[1], [2]]}, "z": 2}, "count": 3})],
]
TOOL_FORMATS = ["xml", "json", "dsml", "spaced_dsml", "granite", "llama3", "generic"]
DSML_TAGS = {
    "</parameter>": f"</{DSML}parameter>",
    "<parameter=path>": f'<{DSML}parameter name="path" string="true">',
    "<function=edit>": f'<{DSML}invoke name="edit">',
    "</function>": f"</{DSML}invoke>",
}

# A tag, a key of the call's own, JSON's punctuation or a newline.
MARKUP = re.compile(r'<[^<>]*>|"(?:name|arguments|parameters)"|[][{}:,;"\n]')
# What is no markup: names, and values between tags.
NOT_MARKUP = re.compile(r'edit|wait|path|count|mode|note|one\ntwo|(?<=[>\n]){"x.*2}')


def damaged_texts(text):
    """Yields the text with each tag and each character of markup dropped or doubled, and each tag cut at either end."""
    protected = set()
    for match in NOT_MARKUP.finditer(text):
        protected.update(range(match.start(), match.end()))

    for match in MARKUP.finditer(text):
        start, end = match.span()
        spans = {(index, index + 1) for index in range(start, end)}
        spans.add((start, end))
        for span_start, span_end in sorted(spans):
            if span_start not in protected:
                yield text[:span_start] + text[span_end:]
                yield text[:span_end] + text[span_start:]
        for index in range(start + 1, end):
            yield text[:index] + text[end:]
            yield text[:start] + text[index:]


def valid_calls(parts):
    calls = []
    for call in tool_calls(parts):
        with suppress(ValueError):
            calls.append((call.name, json.loads(call.arguments)))
    return calls


def is_flawless_in(text, call, tool_format):
    """Some damage spells another call without a flaw, as when a value gains a newline. No parser can tell."""
    if tool_format not in ("xml", "dsml", "spaced_dsml"):
        return False
    _, arguments = call
    for value in arguments.values():
        if isinstance(value, str) and value.strip("\n<>") not in ("tides.txt", "one\ntwo"):
            return False
    lines = format_calls(tool_format, call).split("\n")
    between_markers = "\n".join(lines[1:-1])
    return between_markers in text


@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
@pytest.mark.parametrize("calls", OUTPUTS)
def test_no_damage_makes_another_valid_call(tool_format, calls):
    rng = random.Random(0)
    options = {"tools": TOOLS, "tool_format": tool_format}
    undamaged = format_calls(tool_format, *calls)
    assert valid_calls(parse_in_chunks(undamaged, 1, **options)) == calls

    for text in damaged_texts(undamaged):
        parts = parse_in_chunks(text, len(text), **options)
        found = valid_calls(parts)
        assert len(found) <= len(calls), text
        for call in found:
            assert call in calls or is_flawless_in(text, call, tool_format), text

        # No call vanishes, unless nothing is left of it or the output was ended before it.
        may_vanish = "wait" not in text or tool_format == "generic"
        if len(found) < len(calls) and not may_vanish:
            has_broken_call = len(found) < len(tool_calls(parts))
            assert has_broken_call or text_of(parts, "text"), text

        if rng.random() < 0.1:
            assert parse_in_chunks(text, rng.randint(1, 7), **options) == parts, text


@pytest.mark.parametrize("tool_format", ["xml", "dsml"])
def test_damage_to_a_call_on_one_line_merges_no_values(tool_format):
    undamaged = format_calls(tool_format, ("edit", {"path": "tides.txt", "count": 12}))
    for text in damaged_texts(undamaged.replace("\n", "")):
        parts = parse_in_chunks(text, len(text), tools=TOOLS, tool_format=tool_format)
        for _, arguments in valid_calls(parts):
            # A doubled bracket beside a string is a flawless spelling of another string.
            assert arguments["path"] in ("tides.txt", ">tides.txt", "tides.txt<"), text
            assert arguments["count"] == 12, text


@pytest.mark.parametrize("tool_format", ["xml", "dsml"])
@pytest.mark.parametrize("xml_tag", DSML_TAGS)
@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_doubled_tag_is_mended(tool_format, xml_tag, gap):
    tag = DSML_TAGS[xml_tag] if tool_format == "dsml" else xml_tag
    text = format_calls(tool_format, ("edit", {"path": "tides.txt"}))
    doubled = text.replace(tag, tag + gap + tag)
    assert parse(doubled, tools=TOOLS, tool_format=tool_format) == Parsed(calls=[("edit", '{"path": "tides.txt"}')])


@pytest.mark.parametrize(
    "content",
    [
        "<parameter>\n1\n</parameter>\n<b/>\n",
        '<a>\n  <parameter name="x">1</parameter>\n  <parameter>\n  </parameter>\n</a>',
        "<parameter>1</parameter>",
        "End with\n</function>\nand stop.",
        "Write <parameter=x>1</parameter>\nor <",
        "> quoted\n<p>",
    ],
)
def test_a_file_may_hold_tags(content):
    arguments = {"path": content, "count": 1}
    assert parse(xml_call("edit", **arguments), tools=TOOLS) == Parsed(calls=[("edit", json.dumps(arguments))])


def test_a_missing_last_brace_is_added_only_where_the_schema_places_it():
    text = '<tool_call>{"name": "f", "arguments": {"mode": {"x": 1, "count": 2}}</tool_call>'

    def calls_if_mode_has(key):
        mode = {"properties": {"x": {}, key: {}}}
        tools = read_tools([tool("f", {"mode": mode, "path": {}})])
        return valid_calls(parse_in_chunks(text, 1, tools=tools))

    assert calls_if_mode_has("count") == [("f", {"mode": {"x": 1, "count": 2}})]
    assert calls_if_mode_has("y") == []


def test_a_call_abandoned_before_a_required_parameter_stays_broken():
    tools = read_tools([tool("edit", PROPERTIES, required=["path", "count"])])
    abandoned, _, _ = xml_call("edit", path="a").partition("</function>")
    assert parse(abandoned, tools=tools).calls == [("edit", '{"path": "a"')]


@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
@pytest.mark.parametrize("wrapper", ["arguments", "input"])
def test_wrapped_arguments_are_unwrapped_unless_the_tool_has_such_a_parameter(tool_format, wrapper):
    def parsed(arguments, tools=TOOLS):
        text = format_calls(tool_format, ("edit", arguments))
        return parse_arguments(text, tools=tools, tool_format=tool_format)

    inner = {"path": "tides.txt"}
    assert parsed({wrapper: inner}) == inner
    assert parsed({wrapper: json.dumps(inner)}) == inner

    tools_with_wrapper = read_tools([tool("edit", {wrapper: {}})])
    assert parsed({wrapper: inner}, tools_with_wrapper) == {wrapper: inner}
    for not_wrapped in ({wrapper: inner, "count": 1}, {wrapper: "tides.txt"}):
        assert parsed(not_wrapped) == not_wrapped
