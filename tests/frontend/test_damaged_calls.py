"""A damaged call comes out as the intended call, as broken JSON or as text, and never as another valid call."""

import json
import random
import re
from contextlib import suppress

import pytest

from longstride.engine.protocol import ReasoningState
from longstride.frontend.parsers.parts import text_of, tool_calls
from longstride.frontend.tokenization.markers import DSML
from longstride.frontend.tools import read_tools
from tests.frontend.agents import tool, written_calls, xml_call
from tests.frontend.test_reader import parts_of, read

STRING = {"type": "string"}
PROPERTIES = {"path": STRING, "count": {"type": "integer"}, "mode": {"type": "object"}, "note": {}}
TOOLS = read_tools([tool("edit", PROPERTIES), tool("wait")])
OUTPUTS = [
    [("edit", {"path": "tides.txt", "count": 12, "note": "one\ntwo"}), ("wait", {})],
    [("wait", {}), ("edit", {"mode": {"x": {"y": [[1], [2]]}, "z": 2}, "count": 3})],
]
FORMS = ["xml", "json", "dsml", "spaced_dsml", "granite", "llama3", "generic"]
# A tag, a key of the call's own, or a sign of JSON or a line end.
MARKUP = re.compile(r'<[^<>]*>|"(?:name|arguments|parameters)"|[][{}:,;"\n]')
# What is no markup: names, and values between tags.
NAMES = re.compile(r'edit|wait|path|count|mode|note|one\ntwo|(?<=[>\n]){"x.*2}')


def damaged(text):
    """Each tag and each character of the markup dropped and doubled, and each tag cut from either end."""
    names = {index for found in NAMES.finditer(text) for index in range(*found.span())}
    for found in MARKUP.finditer(text):
        start, end = found.span()
        spans = {(start, end), *((index, index + 1) for index in range(start, end))}
        for first, last in sorted(spans):
            if first not in names:
                yield text[:first] + text[last:]
                yield text[:last] + text[first:]
        for index in range(start + 1, end):
            yield text[:index] + text[end:]
            yield text[:start] + text[index:]


def valid_calls(parts):
    calls = []
    for call in tool_calls(parts):
        with suppress(ValueError):
            calls.append((call.name, json.loads(call.arguments)))
    return calls


def is_written_rightly(call, text, form):
    """Some damage spells another call without a flaw, as when a value gains a line end. No parser can tell."""
    if form not in ("xml", "dsml", "spaced_dsml"):
        return False
    strings = [value for value in call[1].values() if isinstance(value, str)]
    body = "\n".join(written_calls(form, call).split("\n")[1:-1])
    return body in text and all(value.strip("\n<>") in ("tides.txt", "one\ntwo") for value in strings)


@pytest.mark.parametrize("form", FORMS)
def test_no_damage_makes_another_valid_call(form):
    chance = random.Random(0)
    for calls in OUTPUTS:
        whole = written_calls(form, *calls)
        assert valid_calls(parts_of(whole, 1, ReasoningState.CLOSED, TOOLS, form=form)) == calls
        for text in damaged(whole):
            parts = parts_of(text, len(text), ReasoningState.CLOSED, TOOLS, form=form)
            found = valid_calls(parts)
            assert len(found) <= len(calls), text
            assert all(call in calls or is_written_rightly(call, text, form) for call in found), text
            # No call vanishes, unless nothing is left of it or the output was ended before it.
            shows_damage = text_of(parts, "text") or len(found) < len(tool_calls(parts))
            assert len(found) == len(calls) or shows_damage or "wait" not in text or form == "generic", text
            if chance.random() < 0.1:
                assert parts_of(text, chance.randint(1, 7), ReasoningState.CLOSED, TOOLS, form=form) == parts, text


@pytest.mark.parametrize("form", ["xml", "dsml"])
def test_damage_to_a_call_on_one_line_merges_no_values(form):
    whole = written_calls(form, ("edit", {"path": "tides.txt", "count": 12})).replace("\n", "")
    for text in damaged(whole):
        for _, arguments in valid_calls(parts_of(text, len(text), ReasoningState.CLOSED, TOOLS, form=form)):
            # A doubled bracket beside a string is a flawless spelling of another string.
            assert arguments["path"] in ("tides.txt", ">tides.txt", "tides.txt<") and arguments["count"] == 12, text


@pytest.mark.parametrize("form", ["xml", "dsml"])
@pytest.mark.parametrize("tag", ["</parameter>", "<parameter=path>", "<function=edit>", "</function>"])
@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_doubled_tag_is_mended(form, tag, gap):
    in_dsml = {
        "</parameter>": f"</{DSML}parameter>",
        "<parameter=path>": f'<{DSML}parameter name="path" string="true">',
        "<function=edit>": f'<{DSML}invoke name="edit">',
        "</function>": f"</{DSML}invoke>",
    }
    tag = in_dsml[tag] if form == "dsml" else tag
    text = written_calls(form, ("edit", {"path": "tides.txt"})).replace(tag, tag + gap + tag)
    assert read(text, tools=TOOLS, form=form) == ("", "", [("edit", '{"path": "tides.txt"}')])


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
    assert read(xml_call("edit", **arguments), tools=TOOLS) == ("", "", [("edit", json.dumps(arguments))])


def test_a_missing_last_brace_is_added_only_where_the_schema_places_it():
    def arguments(inner):
        text = '<tool_call>{"name": "f", "arguments": {"mode": {"x": 1, "count": 2}}</tool_call>'
        tools = read_tools([tool("f", {"mode": {"properties": {"x": {}, inner: {}}}, "path": {}})])
        return valid_calls(parts_of(text, 1, ReasoningState.CLOSED, tools))

    assert arguments("count") == [("f", {"mode": {"x": 1, "count": 2}})]
    assert arguments("y") == []


def test_a_call_abandoned_before_a_required_parameter_stays_broken():
    tools = read_tools([tool("edit", PROPERTIES, required=["path", "count"])])
    text = xml_call("edit", path="a").partition("</function>")[0]
    assert read(text, tools=tools)[2] == [("edit", '{"path": "a"')]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrapper", ["arguments", "input"])
def test_wrapped_arguments_are_unwrapped_unless_the_tool_has_such_a_parameter(form, wrapper):
    def arguments(written, tools=TOOLS):
        ((_, text),) = read(written_calls(form, ("edit", written)), tools=tools, form=form)[2]
        return json.loads(text)

    inner = {"path": "tides.txt"}
    assert arguments({wrapper: inner}) == arguments({wrapper: json.dumps(inner)}) == inner
    assert arguments({wrapper: inner}, read_tools([tool("edit", {wrapper: {}})])) == {wrapper: inner}
    for other in ({wrapper: inner, "count": 1}, {wrapper: "tides.txt"}):
        assert arguments(other) == other
