"""The grammars of tool calls in each tool format. Random calls that a grammar allows are judged by pydantic."""

from pathlib import Path
from typing import Literal

import pytest
from pydantic import AnyUrl, BaseModel, Field

from longstride.engine.protocol import ReasoningState
from longstride.errors import RequestError
from longstride.frontend.parsers.parts import tool_calls
from longstride.frontend.tokenization.markers import DSML
from longstride.frontend.tool_calling.formats import TOOL_FORMATS
from longstride.frontend.tool_calling.tools import read_tools
from tests.frontend.agents import dsml_calls, format_calls, tool, xml_call
from tests.frontend.grammar.harness import LOOSE_TOOL, STRICT_TOOL, GrammarHarness, Place, Trip

TRIP_CALL = ("trip", {"note": "a\n<b", "code": "07", "mode": None, "place": {"x": 1, "near": {"x": 2}}})
EMPTY_TRIP_CALL = ("trip", {})
LOOSE_CALL = ("loose", {})
WRONG_LOOSE_CALL = ("loose", {"other": "a"})

DRAFT_7_SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "properties": {"a": {"type": "array", "items": {"type": "integer"}}, "b": {"$ref": "#/properties/a"}},
    "propertyNames": {"type": "string"},
}


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    site: AnyUrl
    home: Path = Path()


def assert_valid_trips(parts):
    calls = tool_calls(parts)
    assert calls
    for call in calls:
        Trip.model_validate_json(call.arguments)


def output_filter(harness, outputs):
    """Returns a function from a `tool_choice` to the names of the outputs that it allows."""

    def allowed(tool_choice, *, parallel=True, **constraint):
        tools = read_tools([STRICT_TOOL, LOOSE_TOOL], tool_choice, parallel)
        return {name for name, text in outputs.items() if harness.allows_output(text, tools=tools, **constraint)}

    return allowed


def only_loose_tool(mode):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [LOOSE_TOOL]}}


@pytest.mark.parametrize("tool_format", ["xml", "json", "dsml", "spaced_dsml"])
@pytest.mark.parametrize(
    ("tool_choice", "start"),
    [
        ("required", "so</think>"),
        ({"type": "function", "function": {"name": "trip"}}, "so</think>"),
        ("auto", "so</think>Free text {marker}"),
        ("auto", "so {marker}"),
    ],
)
def test_whatever_a_strict_tool_allows_is_a_valid_call(any_tokenizer, tool_format, tool_choice, start):
    harness = GrammarHarness(any_tokenizer, tool_format)
    tools = read_tools([STRICT_TOOL], tool_choice)
    start = start.format(marker=TOOL_FORMATS[tool_format].start_marker)
    for seed in range(4):
        assert_valid_trips(harness.random_output(start, seed, state=ReasoningState.OPEN, tools=tools))


@pytest.mark.parametrize(
    ("tool_format", "tool_choice", "start"),
    [
        ("granite", "required", ""),
        ("granite", STRICT_TOOL, ""),
        ("granite", "auto", "Now.<|tool_call|>"),
        ("granite", "auto", "<tool_call>"),
        ("granite", "auto", "<think>so <|tool_call|>"),
        ("llama3", "required", ""),
        ("llama3", STRICT_TOOL, ""),
        ("llama3", "auto", '{"name": "trip"'),
        ("llama3", "auto", ' {\n  "type": "function",\n  "name":"trip"'),
        ("llama3", "auto", "<|python_tag|>"),
    ],
)
def test_whatever_a_strict_tool_allows_in_a_list_is_a_valid_call(special_tokenizer, tool_format, tool_choice, start):
    harness = GrammarHarness(special_tokenizer, tool_format)
    tools = read_tools([STRICT_TOOL], tool_choice)
    state = ReasoningState.UNDECIDED if "<think>" in start else ReasoningState.CLOSED
    for seed in range(2):
        assert_valid_trips(harness.random_output(start, seed, state=state, tools=tools))


@pytest.mark.parametrize("tool_format", ["xml", "json"])
def test_each_tool_choice_allows_its_own_outputs(any_tokenizer, tool_format):
    trip = format_calls(tool_format, TRIP_CALL)
    loose = format_calls(tool_format, ("loose", {"tags": []}))
    outputs = {
        "text": "text",
        "array": "[]",
        "trip": trip,
        "loose": loose,
        "both": f"{trip}\n{loose}",
        "wrong loose": format_calls(tool_format, WRONG_LOOSE_CALL),
        "empty trip": format_calls(tool_format, EMPTY_TRIP_CALL),
        "both in text": f"so {loose} and {trip} then",
    }
    allowed = output_filter(GrammarHarness(any_tokenizer, tool_format), outputs)

    assert allowed("auto") == outputs.keys() - {"empty trip"}
    assert allowed("required") == {"trip", "loose", "both"}
    assert allowed("required", parallel=False) == {"trip", "loose"}
    assert allowed(STRICT_TOOL) == {"trip"}
    assert allowed(only_loose_tool("auto")) == {"text", "array", "loose", "wrong loose"}
    assert allowed(only_loose_tool("required")) == {"loose"}
    assert allowed("auto", json_schema={"type": "array"}) == {"array", "trip", "loose", "both", "wrong loose"}


@pytest.mark.parametrize("tool_format", ["dsml", "spaced_dsml"])
def test_each_tool_choice_allows_its_own_dsml_blocks(any_tokenizer, tool_format):
    trip = format_calls(tool_format, TRIP_CALL)
    outputs = {
        "text": "text",
        "trip": trip,
        "loose": "\n\n" + format_calls(tool_format, LOOSE_CALL),
        "both": format_calls(tool_format, TRIP_CALL, LOOSE_CALL),
        "wrong loose": format_calls(tool_format, WRONG_LOOSE_CALL),
        "empty trip": format_calls(tool_format, EMPTY_TRIP_CALL),
        "two blocks": trip + trip,
    }
    allowed = output_filter(GrammarHarness(any_tokenizer, tool_format), outputs)

    assert allowed("auto") == outputs.keys() - {"empty trip"}
    assert allowed("required") == {"trip", "loose", "both"}
    assert allowed("required", parallel=False) == {"trip", "loose"}
    assert allowed(STRICT_TOOL) == {"trip"}


@pytest.mark.parametrize("tool_format", ["granite", "llama3"])
def test_each_tool_choice_allows_its_own_lists_of_calls(special_tokenizer, tool_format):
    outputs = {
        "text": "text",
        "name": '{"name": "Ann"}',
        "city": '{"city": 1}',
        "trip": format_calls(tool_format, TRIP_CALL),
        "both": format_calls(tool_format, LOOSE_CALL, TRIP_CALL),
        "empty trip": format_calls(tool_format, EMPTY_TRIP_CALL),
        "later empty trip": format_calls(tool_format, LOOSE_CALL, EMPTY_TRIP_CALL),
    }
    allowed = output_filter(GrammarHarness(special_tokenizer, tool_format), outputs)

    assert allowed("auto") == {"text", "name", "city", "trip", "both"}
    assert allowed("required") == {"trip", "both"}
    assert allowed("required", parallel=False) == {"trip"}
    assert allowed(STRICT_TOOL) == {"trip"}
    schema = {"type": "object", "properties": {"name": {}, "city": {}}}
    assert allowed("auto", json_schema=schema) == {"name", "city", "trip", "both"}


@pytest.mark.parametrize(
    ("schema", "good_values", "bad_values"),
    [
        ({"type": "string"}, ["", "1", "a\n</b>"], [1, None, f"<{DSML}"]),
        ({"type": ["integer", "string"], "maxLength": 1}, [12, "a"], ["12", True]),
        ({"enum": ["a", 1, None]}, ["a", 1, None], ["1", "null"]),
        ({}, ["a", [1]], []),
        ({"type": "integer", "anyOf": [{"minimum": 5}]}, [5], [4, "a"]),
    ],
)
def test_a_strict_dsml_parameter_is_bare_only_if_it_is_a_string(tokenizer, schema, good_values, bad_values):
    harness = GrammarHarness(tokenizer, "dsml")
    tools = read_tools([tool("f", {"a": schema}, strict=True)])
    for value in good_values:
        assert harness.allows_start(dsml_calls(("f", {"a": value})), tools=tools)
    for value in bad_values:
        assert not harness.allows_start(dsml_calls(("f", {"a": value})), tools=tools)


@pytest.mark.parametrize("tool_format", ["xml", "json"])
def test_schemas_are_enforced_as_libraries_write_them(tokenizer, tool_format):
    harness = GrammarHarness(tokenizer, tool_format)
    site = '"a://b"' if tool_format == "xml" else "a://b"  # a string with a format is quoted
    for schema, good, bad in [
        (Place.model_json_schema(), {"x": 1, "near": {"x": 2}}, {"x": 1, "near": {"x": 200}}),
        (Owner.model_json_schema(), {"pet": {"kind": "dog"}, "site": site}, {"pet": {"kind": "fox"}, "site": site}),
        (DRAFT_7_SCHEMA, {"b": [1]}, {"b": ["1"]}),
    ]:
        tools = read_tools([{"function": {"name": "f", "parameters": schema, "strict": True}}])
        assert harness.allows_start(format_calls(tool_format, ("f", good)), tools=tools)
        assert not harness.allows_start(format_calls(tool_format, ("f", bad)), tools=tools)


def test_a_strict_xml_call_may_use_pythons_constants_where_they_fit(any_tokenizer):
    harness = GrammarHarness(any_tokenizer, "xml")
    properties = {"flag": {"type": "boolean"}, "count": {"type": ["integer", "null"]}, "yes": {"const": True}}
    tools = read_tools([tool("f", properties, strict=True)])

    assert harness.allows_start(xml_call("f", flag="True", count="None"), tools=tools)
    assert not harness.allows_start(xml_call("f", flag="None"), tools=tools)
    assert not harness.allows_start(xml_call("f", count="False"), tools=tools)
    assert not harness.allows_start(xml_call("f", yes="False"), tools=tools)


def test_a_required_call_survives_a_broken_schema_unless_the_tool_is_strict(any_tokenizer):
    harness = GrammarHarness(any_tokenizer, "xml")
    broken_properties = {"a": {"$ref": "#/nowhere"}}

    loose_tools = read_tools([tool("f", broken_properties)], "required")
    assert harness.allows_start(xml_call("f", a=1), tools=loose_tools)

    strict_tools = read_tools([tool("f", broken_properties, strict=True)], "required")
    with pytest.raises(RequestError, match="cannot be enforced"):
        harness.compile(tools=strict_tools)
