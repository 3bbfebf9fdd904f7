"""Feeds texts to an `OutputParser` in chunks of every size."""

import json
from typing import NamedTuple

from longstride.engine.protocol import ReasoningState
from longstride.frontend.parsers.output_parser import OutputParser
from longstride.frontend.parsers.parts import merge_parts, text_of, tool_calls
from longstride.frontend.tool_calling.formats import TOOL_FORMATS
from longstride.frontend.tool_calling.tools import read_tools
from tests.frontend.agents import tool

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
TOOL_DEFINITIONS = [tool("f", PROPERTIES, **{"$defs": DEFINITIONS}), tool("g")]
TOOLS = read_tools(TOOL_DEFINITIONS)
SINGLE_CALL_TOOLS = read_tools(TOOL_DEFINITIONS, parallel=False)


class Parsed(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: list[tuple[str, str]] = []  # noqa: RUF012  (each is a name, and its arguments as text)


def new_parser(*, state=ReasoningState.CLOSED, tools=TOOLS, tool_format="xml"):
    return OutputParser(state, tools, TOOL_FORMATS[tool_format])


def parse_in_chunks(text, chunk_size, *, is_truncated=False, **options):
    """Returns the merged parts of a text. The options are those of `new_parser`."""
    parser = new_parser(**options)
    for start in range(0, len(text), chunk_size):
        parser.add(text[start : start + chunk_size])
    parser.add("", is_last=True, is_truncated=is_truncated)
    return merge_parts(parser.parts)


def parse(text, **options):
    """Parses a text in chunks of every size, which must all give the same result."""
    parts = parse_in_chunks(text, len(text), **options)
    for chunk_size in range(1, len(text)):
        assert parse_in_chunks(text, chunk_size, **options) == parts

    calls = [(call.name, call.arguments) for call in tool_calls(parts)]
    return Parsed(text_of(parts, "reasoning"), text_of(parts, "text"), calls)


def parse_arguments(text, **options):
    """Returns the arguments of a text's only call."""
    [(_, arguments)] = parse(text, **options).calls
    return json.loads(arguments)


def assert_chunks_add_up(text, *, is_truncated, **options):
    """Checks that a few sizes of chunks give the parts of a text that arrives at once, with its end."""
    parser = new_parser(**options)
    parser.add(text, is_last=True, is_truncated=is_truncated)
    for chunk_size in (1, 2, 3, 5, 8, 13):
        assert parse_in_chunks(text, chunk_size, is_truncated=is_truncated, **options) == merge_parts(parser.parts)


def assert_truncated_call_stays_open(text, whole_arguments, **options):
    parts = parse_in_chunks(text, chunk_size=3, is_truncated=True, **options)
    arguments = text_of(parts, "arguments")
    assert whole_arguments.startswith(arguments)
    assert arguments != whole_arguments
    assert not text_of(parts, "text")
