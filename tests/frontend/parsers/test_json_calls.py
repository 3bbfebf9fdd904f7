"""Granite's and Llama 3's tool formats, and the generic one."""

import json

import pytest

from longstride.frontend.parsers.parts import text_of, tool_calls
from longstride.frontend.tool_calling.tools import read_tools
from tests.frontend.agents import format_calls, json_call, tool
from tests.frontend.parsers.harness import Parsed, new_parser, parse

TOOLS = read_tools([tool("next_tide", {"port": {"type": "string"}})])
PARSED_CALL = ("next_tide", '{"port": "Cork"}')
CALL = '{"name": "next_tide", "arguments": {"port": "Cork"}}'
LLAMA_CALL = CALL.replace("arguments", "parameters")


@pytest.mark.parametrize(
    ("tool_format", "text", "content", "num_calls"),
    [
        ("granite", f"<|tool_call|>[{CALL}]", "", 1),
        ("granite", f"Now.\n<|tool_call|> [\n  {CALL},\n  {CALL}\n]", "Now.", 2),
        ("granite", '<tool_call>[{"arguments": {"port": "Cork"}, "name": "next_tide"}]', "", 1),
        ("granite", f"<tool_call>[{CALL}]", "", 1),
        ("granite", f"<|tool_call|>{CALL}", "", 1),
        ("granite", f"[{CALL}]", "", 1),
        ("llama3", LLAMA_CALL, "", 1),
        ("llama3", f"<|python_tag|>{LLAMA_CALL}; {CALL}", "", 2),
        ("llama3", "\n" + json.dumps({"type": "function"} | json.loads(LLAMA_CALL), separators=(", ", ": ")), "", 1),
        ("llama3", '{"parameters": {"port": "Cork"}, "name": "next_tide"}', "", 1),
        ("llama3", f'{{"type": "function", "function": {LLAMA_CALL}}}', "", 1),
        ("llama3", f"{LLAMA_CALL}\nOne moment.", "One moment.", 1),
    ],
)
def test_calls_are_parsed(tool_format, text, content, num_calls):
    parsed = parse(text, tools=TOOLS, tool_format=tool_format)
    assert parsed == Parsed(content=content, calls=[PARSED_CALL] * num_calls)


@pytest.mark.parametrize("tool_format", ["granite", "llama3", "generic"])
@pytest.mark.parametrize(
    "text", ['{"name": "Ann", "parameters": {}}', ' {"name": "next_tide"}', "[1, 2]", "{x} ", f"Write {LLAMA_CALL}"]
)
def test_other_json_is_text(tool_format, text):
    assert parse(text, tools=TOOLS, tool_format=tool_format) == Parsed(content=text)


@pytest.mark.parametrize("tool_format", ["granite", "llama3"])
def test_arguments_are_streamed(tool_format):
    text = format_calls(tool_format, ("next_tide", {"port": "Cork"}))
    parser = new_parser(tools=TOOLS, tool_format=tool_format)
    parser.add(text[: text.index("rk")])
    assert text_of(parser.parts, "arguments") == '{"port": "Co'


@pytest.mark.parametrize("tool_format", ["granite", "llama3"])
def test_other_json_is_streamed(tool_format):
    parser = new_parser(tools=TOOLS, tool_format=tool_format)
    parser.add('{"city": "Co')
    assert text_of(parser.parts, "text") == '{"city": "Co'


@pytest.mark.parametrize("end_marker", ["</tool_call>", ""])
def test_in_the_generic_format_the_output_ends_with_its_calls(end_marker):
    parser = new_parser(tools=TOOLS, tool_format="generic")
    parser.add(f"{json_call('next_tide', port='Cork')}\n<tool_call>\n{CALL}\n{end_marker}\n")
    assert not parser.is_finished

    parser.add("<tool_response>")
    assert parser.is_finished
    assert len(tool_calls(parser.parts)) == 2
    assert not text_of(parser.parts, "text")
