"""JSON schemas and regular expressions. Random outputs that a grammar allows are judged by pydantic and `re`."""

import json
import re

import pytest

from longstride.engine.protocol import ReasoningState
from longstride.errors import RequestError
from longstride.frontend.parsers.parts import text_of
from longstride.frontend.tool_calling.tools import read_tools
from tests.frontend.grammar.harness import LOOSE_TOOL, GrammarHarness, Trip

OBJECT_WITH_A = {"type": "object", "properties": {"a": {}}}


def nested_arrays(depth, innermost):
    schema = innermost
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def reference_chain(num_links, depth):
    definitions = {}
    for link in range(num_links):
        definitions[str(link)] = nested_arrays(depth, {"$ref": f"#/$defs/{link + 1}"})
    definitions[str(num_links)] = {}
    return {"$ref": "#/$defs/0", "$defs": definitions}


def wide_object(num_properties):
    return {"properties": {str(index): True for index in range(num_properties)}}


@pytest.mark.parametrize(
    ("state", "start"),
    [
        (ReasoningState.CLOSED, ""),
        (ReasoningState.OPEN, "{ so </think>"),
        (ReasoningState.UNDECIDED, "<think> so\n</think>\n"),
        (ReasoningState.UNDECIDED, "{"),
    ],
)
def test_whatever_a_schema_allows_after_reasoning_satisfies_it(any_tokenizer, state, start):
    harness = GrammarHarness(any_tokenizer)
    for seed in range(4):
        parts = harness.random_output(start, seed, state=state, json_schema=Trip.model_json_schema())
        Trip.model_validate_json(text_of(parts, "text"))


@pytest.mark.parametrize(("state", "start"), [(ReasoningState.CLOSED, ""), (ReasoningState.OPEN, "so</think>")])
@pytest.mark.parametrize("pattern", [r"^\d{2}/(é|[a-c]+)$", r'"\w\."\n-', "(yes|no)?"])
def test_whatever_a_regex_allows_matches_it(any_tokenizer, state, start, pattern):
    harness = GrammarHarness(any_tokenizer)
    for seed in range(4):
        parts = harness.random_output(start, seed, state=state, regex=pattern)
        assert re.fullmatch(pattern, text_of(parts, "text"))


def test_an_output_that_nothing_constrains_gets_no_spec(tokenizer):
    harness = GrammarHarness(tokenizer)
    assert harness.compile(state=ReasoningState.OPEN) is None
    assert harness.compile(tools=read_tools([LOOSE_TOOL])) is None
    assert harness.compile(state=ReasoningState.CLOSED, budget=3) is None


@pytest.mark.parametrize(
    ("schema", "is_open"),
    [
        (OBJECT_WITH_A, False),
        (OBJECT_WITH_A | {"additionalProperties": True}, True),
        (OBJECT_WITH_A | {"required": ["b"]}, True),
        ({"allOf": [OBJECT_WITH_A, {"properties": {"b": {}}}]}, True),
    ],
)
def test_objects_are_closed_unless_the_schema_needs_them_open(any_tokenizer, schema, is_open):
    harness = GrammarHarness(any_tokenizer)
    array = {"type": "array", "items": schema}
    assert harness.allows_start('[{"a": 1, "b": 2}]', json_schema=array) == is_open


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json_schema": {"type": "thing"}}, "cannot be enforced"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "string", "pattern": "("}}, "cannot be enforced"),
        ({"json_schema": {"const": "\ud800"}}, "cannot be enforced"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"json_schema": {"$ref": "#"}}, "no text satisfies"),
        ({"json_schema": {"minimum": float("nan")}}, "not JSON"),
        ({"json_schema": {"const": "a" * 2**18}}, "characters"),
        ({"json_schema": {"items": {"pattern": "a?" * 5000}, "patternProperties": {"b?" * 5000: {}}}}, "patterns"),
        ({"json_schema": nested_arrays(64, {})}, "nested"),
        ({"json_schema": wide_object(513)}, "properties"),
        ({"json_schema": reference_chain(5000, depth=0)}, "too many definitions"),
    ],
)
def test_a_bad_or_costly_constraint_is_refused_in_one_line(tokenizer, constraint, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        GrammarHarness(tokenizer).compile(**constraint)
    assert "\n" not in str(refusal.value)


def test_the_widest_and_deepest_schemas_within_the_limits_compile(tokenizer):
    harness = GrammarHarness(tokenizer)
    widest = wide_object(512) | {"additionalProperties": True}
    assert harness.allows_start('{"0": 1, "1": [], "other": 2}', json_schema=widest)
    for deepest in (reference_chain(1360, depth=0), reference_chain(64, depth=60)):
        assert harness.allows_start(json.dumps([[]]), json_schema=deepest)
