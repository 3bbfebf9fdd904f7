import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride.engine.protocol import ReasoningState
from longstride.frontend.parsers.output_parser import OutputParser
from longstride.frontend.parsers.parts import merged, text_of, tool_calls
from longstride.frontend.parsers.tool_formats import TOOL_FORMATS
from longstride.frontend.tokenization.markers import MARKERS
from longstride.frontend.tools import Tools, read_tools
from tests.frontend.agents import json_call, tool, xml_call

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "nullable": {"type": "string", "nullable": True},
    "either": {"type": ["integer", "string"]},
    "code": {"$ref": "#/$defs/code"},
    "place": {"allOf": [{"$ref": "#/$defs/place"}]},
    "loop": {"$ref": "#/$defs/loop"},
    "day": {"type": "string", "format": "date"},
}
DEFINITIONS = {
    "code": {"enum": ["1", "2"]},
    "place": {"type": "object"},
    "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "string"}]},
}
OFFERED = [tool("f", PROPERTIES, **{"$defs": DEFINITIONS}), tool("g")]
TOOLS = read_tools(OFFERED)
CALLS = pytest.mark.parametrize("call", [xml_call, json_call])


def parts_of(text, size, thinking, tools=TOOLS, cut=False, form="xml"):
    reader = OutputParser(thinking, tools, TOOL_FORMATS[form])
    for start in range(0, len(text), size):
        reader.add(text[start : start + size])
    reader.add("", last=True, cut=cut)
    return merged(reader.parts)


def read(text, thinking=ReasoningState.CLOSED, tools=TOOLS, cut=False, form="xml"):
    """The reasoning, text and calls, which pieces of every size agree on."""
    parts = parts_of(text, len(text), thinking, tools, cut, form)
    for size in range(1, len(text)):
        assert parts_of(text, size, thinking, tools, cut, form) == parts
    return text_of(parts, "reasoning"), text_of(parts, "text"), [(c.name, c.arguments) for c in tool_calls(parts)]


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "answer"),
    [
        (ReasoningState.OPEN, "so \n then\n</think>\n\nyes </think> ", "so \n then", "yes </think> "),
        (ReasoningState.OPEN, " so </thi", " so </thi", ""),
        (ReasoningState.OPEN, "the <tool_call> tag\n", "the <tool_call> tag\n", ""),
        (ReasoningState.UNDECIDED, "\n<think>\nso\n</think>\n\nyes", "so", "yes"),
        (ReasoningState.UNDECIDED, " <thin> and <think>", "", " <thin> and <think>"),
        (ReasoningState.CLOSED, " <think>so</think>\n", "", " <think>so</think>\n"),
    ],
)
def test_reasoning(thinking, text, reasoning, answer):
    assert read(text, thinking) == read(text, thinking, Tools()) == (reasoning, answer, [])


@CALLS
def test_parallel_calls_after_text(call):
    tricky = 'a "b" \\ {é}\n\n</parameter>, </function></tool_call>\n'
    text = f"hm\n</think>\n\nOne moment.\n\n{call('f', text=tricky, count=2)}\n{call('g')}\n"
    first = json.dumps({"text": tricky, "count": 2}, ensure_ascii=False)
    assert read(text, ReasoningState.OPEN) == ("hm", "One moment.", [("f", first), ("g", "{}")])
    assert read(text, ReasoningState.OPEN, read_tools(OFFERED, parallel=False))[2] == [("f", first)]
    assert read(call("g"), tools=read_tools(OFFERED, "none")) == ("", call("g"), [])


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
    ((_, arguments),) = read(xml_call("f", **{key: written}))[2]
    assert repr(json.loads(arguments)) == repr({key: value})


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
    assert read("<tool_call>" + written) == ("", "", [("f", '{"text": "a", "count": 1}')])


def test_json_is_mended_only_where_its_meaning_is_plain():
    def arguments(written):
        return read('<tool_call>{"name": "f", "arguments": ' + written)[2][0][1]

    assert json.loads(arguments('{"text": "if a,]:\n\tb\\n"}}')) == {"text": "if a,]:\n\tb\n"}
    assert json.loads(arguments('{"items": [[1,], {"a": [2\n</tool_call>')) == {"items": [[1], {"a": [2]}]}
    for unclear in ('{"text": "a', '{"count": 1', r'{"text": "C:\dir"}', '{"text": "a \\\nb"}'):
        assert arguments(unclear) == unclear


@CALLS
def test_calls_may_share_their_markers_or_lack_the_closing_one(call):
    unclosed, calls = call("g").removesuffix("</tool_call>"), [("g", "{}"), ("f", '{"count": 1}')]
    assert read(unclosed + call("f", count=1).removeprefix("<tool_call>")) == ("", "", calls)
    assert read(unclosed + call("f", count=1)) == ("", "", calls)
    assert read(f"{unclosed}Done.") == ("", "Done.", calls[:1])


def test_an_xml_call_without_its_opening_marker_counts_if_it_is_surely_one():
    text = "Now.\n\n" + xml_call("f", count=1).removeprefix("<tool_call>\n")
    assert read(text) == ("", "Now.", [("f", '{"count": 1}')])
    assert read(text, tools=read_tools([tool("f", strict=True)])) == ("", text, [])
    for prose in (text.replace("=f>", "=h>"), "Write <function=f> and <function="):
        assert read(prose) == ("", prose, [])


@pytest.mark.parametrize("body", ["", " is a tag", "\n<function=>", "<function=a b>", "{oops}", '{"name": 1}', "{}"])
def test_what_is_no_call_stays_as_text(body):
    text = f"See \n<tool_call>{body}</tool_call> "
    assert read(text) == ("", text, [])
    assert read(text + xml_call("g")) == ("", text.rstrip(), [("g", "{}")])


@CALLS
def test_arguments_come_as_they_are_written_and_a_cut_call_is_left_open(call):
    text = call("f", text="a long string", count=12)
    whole = '{"text": "a long string", "count": 12}'
    reader = OutputParser(ReasoningState.CLOSED, TOOLS, TOOL_FORMATS["xml"])
    reader.add(text[: text.index("string")])
    assert text_of(reader.parts, "arguments") == '{"text": "a long '
    for end in range(text.index("text"), text.index("12") + 2):
        parts = parts_of(text[:end], 3, ReasoningState.CLOSED, cut=True)
        arguments = text_of(parts, "arguments")
        assert whole.startswith(arguments) and arguments != whole and not text_of(parts, "text")


@CALLS
def test_a_call_made_while_thinking_counts_once(call):
    drafted, calls = f"so\n{call('f', count=1)}\n", [("f", '{"count": 1}')]
    assert read(drafted, ReasoningState.OPEN) == ("so", "", calls)
    assert read(f"{drafted}</think>\n\nDone.", ReasoningState.OPEN) == ("so", "Done.", calls)
    assert read(f"{drafted}</think>{call('f', count=1)}", ReasoningState.OPEN) == ("so", "", calls)
    assert read(f"{drafted}no</think>{call('g')}", ReasoningState.OPEN) == ("so\n\nno", "", [("g", "{}")])
    assert read(drafted, ReasoningState.OPEN, cut=True)[2] == []
    half = drafted[: drafted.index("1")]
    assert read(f"{half}</think>no", ReasoningState.OPEN) == (half.rstrip(), "no", [])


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
def test_pieces_of_any_size_add_up_to_the_whole(fragments, thinking, cut):
    text = "".join(fragments)
    whole = OutputParser(thinking, TOOLS, TOOL_FORMATS["xml"])
    whole.add(text, last=True, cut=cut)
    for size in (1, 2, 3, 5, 8, 13):
        assert parts_of(text, size, thinking, cut=cut) == merged(whole.parts)


@pytest.mark.parametrize("start", ["", "<tool_call>", "<tool_call>{", "<tool_call><function=f><parameter=items>"])
@pytest.mark.parametrize("filler", [" ", "\n", "a", "<"])
def test_nothing_is_scanned_twice(start, filler):
    for thinking in ReasoningState:
        reader = OutputParser(thinking, TOOLS, TOOL_FORMATS["xml"])
        reader.add(start)
        for _ in range(100):
            reader.add(filler)
            assert len(reader._scan._text) <= 2
