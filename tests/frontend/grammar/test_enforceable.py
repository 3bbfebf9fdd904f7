"""A schema that is not strict loses only the keywords that no grammar can enforce."""

import json

import pytest

from longstride.errors import RequestError
from longstride.frontend.schemas.inspection import LENIENT
from longstride.frontend.tool_calling.tools import read_tools
from tests.frontend.agents import format_calls, tool
from tests.frontend.grammar.harness import GrammarHarness

CODE = {"type": "string", "pattern": "^[0-9]+$"}
LOOKAHEAD = {"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 3}
IMPOSSIBLE = {"type": "integer", "minimum": 2, "maximum": 1}


@pytest.mark.parametrize("tool_format", ["xml", "json", "dsml", "granite", "llama3"])
def test_a_required_call_loses_only_the_pattern_that_cannot_be_enforced(tokenizer, tool_format):
    harness = GrammarHarness(tokenizer, tool_format)
    definitions = [
        tool("f", {"host": LOOKAHEAD, "code": CODE}),
        tool("g", {"code": CODE}),
        tool("h", {"n": IMPOSSIBLE}, required=["n"]),
    ]
    tools = read_tools(definitions, "required")

    def allows_call(name, **arguments):
        return harness.allows_output(format_calls(tool_format, (name, arguments)), tools=tools)

    assert allows_call("f", host="-a", code="1")
    assert not allows_call("f", host="long")
    assert not allows_call("f", code="x")
    assert not allows_call("g", code="x")
    assert allows_call("h", n=1)

    strict_tools = read_tools([tool("f", {"host": LOOKAHEAD}, strict=True)])
    with pytest.raises(RequestError, match="look-around"):
        harness.compile(tools=strict_tools)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (LOOKAHEAD, "-a", "long"),
        ({"type": "string", "pattern": r"(a)\1"}, "b", 1),
        ({"type": "string", "pattern": r"\bcat\b"}, "cat", 1),
        ({"type": "array", "items": {"anyOf": [LOOKAHEAD, {"type": "null"}]}}, ["-a"], ["long"]),
        ({"type": "object", "patternProperties": {"^(?!_)": CODE}, "additionalProperties": False}, {"a": "1"}, 1),
        ({"type": "object", "propertyNames": LOOKAHEAD}, {"a": 1}, 1),
        ({"type": "array", "uniqueItems": True, "contains": {"const": 1}}, [1], 1),
        ({"type": "integer", "not": {"const": 3}}, 2, "2"),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": "yes"}, 2, 0),
        ({"type": "number", "multipleOf": 1e-30}, 2, "2"),
        ({"type": "string", "required": True}, "a", 1),
        ({"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "maxProperties": 2}, {"a": 1}, 1),
        ({"type": "array", "items": {"$ref": "other.json"}}, [1], 1),
    ],
)
def test_a_schema_that_is_not_strict_keeps_its_other_keywords(tokenizer, schema, good, bad):
    harness = GrammarHarness(tokenizer)
    root = {"type": "object", "properties": {"value": schema, "code": CODE}} | LENIENT

    def allows_object(**members):
        return harness.allows_start(json.dumps(members), json_schema=root)

    assert allows_object(value=good, code="1")
    assert not allows_object(value=bad)
    assert not allows_object(code="x")
