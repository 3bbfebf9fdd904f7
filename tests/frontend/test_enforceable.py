import json

import pytest

from longstride.checkpoint.source import ModelSource
from longstride.errors import RequestError
from longstride.frontend.schemas.inspection import LENIENT
from longstride.frontend.tokenizer import Tokenizer
from longstride.frontend.tools import read_tools
from tests.frontend.agents import EOS, tool, write_tokenizer, written_calls
from tests.frontend.test_guide import SIZE, Grammars, accepts, encode, new_guide

CODE = {"type": "string", "pattern": "^[0-9]+$"}
LOOKAHEAD = {"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 3}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(ModelSource(write_tokenizer(tmp_path_factory.mktemp("tokenizer"))))


@pytest.mark.parametrize("form", ["xml", "json", "dsml", "granite", "llama3"])
def test_a_demanded_call_loses_only_the_pattern_that_cannot_be_enforced(tokenizer, form):
    grammars = Grammars(tokenizer, SIZE, form)
    impossible = tool("h", {"n": {"type": "integer", "minimum": 2, "maximum": 1}}, required=["n"])
    tools = read_tools(
        [tool("f", {"host": LOOKAHEAD, "code": CODE}), tool("g", {"code": CODE}), impossible], "required"
    )
    for name, arguments, admitted in [
        ("f", {"host": "-a", "code": "1"}, True),
        ("f", {"host": "long"}, False),
        ("f", {"code": "x"}, False),
        ("g", {"code": "x"}, False),
        ("h", {"n": 1}, True),
    ]:
        tokens = encode(tokenizer, written_calls(form, (name, arguments)))
        assert accepts(new_guide(grammars, tools=tools), [*tokens, EOS]) == admitted
    with pytest.raises(RequestError, match="look-around"):
        new_guide(grammars, tools=read_tools([tool("f", {"host": LOOKAHEAD}, strict=True)]))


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
    grammars = Grammars(tokenizer, SIZE, "json")
    whole = {"type": "object", "properties": {"value": schema, "code": CODE}} | LENIENT
    values = [{"value": good, "code": "1"}, {"value": bad}, {"code": "x"}]
    admitted = [accepts(new_guide(grammars, schema=whole), encode(tokenizer, json.dumps(each))) for each in values]
    assert admitted == [True, False, False]
