"""Walks guides at random, and has pydantic judge what they let through."""

import datetime
import json
import random
import re
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from pydantic import AnyUrl, BaseModel, ConfigDict, Field

from longstride.checkpoint.source import ModelSource
from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import ReasoningState
from longstride.errors import RequestError
from longstride.frontend.detokenizer import Detokenizer
from longstride.frontend.grammar import backend as backend_module
from longstride.frontend.grammar.compiler import GrammarCompiler
from longstride.frontend.grammar.factory import MatcherFactory
from longstride.frontend.grammar.gbnf import Gbnf
from longstride.frontend.parsers.output_parser import OutputParser
from longstride.frontend.parsers.parts import text_of, tool_calls
from longstride.frontend.parsers.tool_formats import TOOL_FORMATS
from longstride.frontend.tokenization.markers import DSML
from longstride.frontend.tokenizer import Tokenizer
from longstride.frontend.tools import Tools, read_tools
from tests.frontend.agents import EOS, dsml_calls, json_call, permits, tool, write_tokenizer, xml_call

SIZE = 333  # more than the tokenizer's, and no multiple of 32


class Place(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    x: int = Field(ge=0, le=99)
    near: "Place | None" = None


class Trip(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    note: str = Field(max_length=4)
    code: str = Field(pattern=r"^[0-9]{2}$")
    mode: Literal["1", "true"] | None
    place: Place
    day: datetime.date | None = None
    seats: Literal[1, "1"] = 1
    paid: bool | None = None


TRIP = {"type": "function", "function": {"name": "trip", "parameters": Trip.model_json_schema(), "strict": True}}
LOOSE = tool("loose", {"tags": {"type": "array", "uniqueItems": True, "maxItems": 0}}, additionalProperties=False)


@pytest.fixture(scope="module", params=["added", "special", "plain"])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(ModelSource(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param)))


class Grammars:
    def __init__(self, tokenizer, vocab_size, form):
        self.tokenizer = tokenizer
        self.factory = MatcherFactory(tokenizer, vocab_size)
        self.compiler = GrammarCompiler(self.factory.backend, TOOL_FORMATS[form])


def new_guide(grammars, thinking=ReasoningState.CLOSED, schema=None, tools=None, budget=None, stops=(EOS,)):
    if isinstance(schema, Gbnf):
        params = SamplingParams(grammar=schema.text or " ")
    elif isinstance(schema, str):
        params = SamplingParams(regex=schema)
    else:
        params = SamplingParams(json_schema=schema)
    return grammars.factory.grammar_matcher(
        grammars.compiler.compile(params, tools or Tools(), thinking, budget), stops
    )


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def accepts(guide, tokens):
    for token in tokens:
        if not permits(guide.allowed([])[0], token):
            return False
        guide.advance(token)
    return True


def walk(guide, tokenizer, thinking, tools, opening, seed, form="xml"):
    """Goes on from the opening with allowed tokens, and ends as soon as it may. Gives what a reader makes of that."""
    chance, tokens = random.Random(seed), encode(tokenizer, opening)
    assert accepts(guide, tokens)
    while not permits(mask := guide.allowed([])[0], EOS):
        tokens.append(int(chance.choice(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")))))
        guide.advance(tokens[-1])
        assert len(tokens) < 6000
    reader, detokenizer = OutputParser(thinking, tools, TOOL_FORMATS[form]), Detokenizer(tokenizer, markers=True)
    reader.add("".join(map(detokenizer.add, tokens)), last=True)
    return reader.parts


@pytest.mark.parametrize(
    ("thinking", "opening"),
    [
        (ReasoningState.CLOSED, ""),
        (ReasoningState.OPEN, "{ so </think>"),
        (ReasoningState.UNDECIDED, "<think> so\n</think>\n"),
        (ReasoningState.UNDECIDED, "{"),
    ],
)
def test_whatever_a_schema_allows_after_thinking_satisfies_it(tokenizer, thinking, opening):
    grammars = Grammars(tokenizer, SIZE, "json")
    for seed in range(4):
        guide = new_guide(grammars, thinking, Trip.model_json_schema())
        Trip.model_validate_json(text_of(walk(guide, tokenizer, thinking, Tools(), opening, seed), "text"))


@pytest.mark.parametrize(("thinking", "opening"), [(ReasoningState.CLOSED, ""), (ReasoningState.OPEN, "so</think>")])
@pytest.mark.parametrize("pattern", [r"^\d{2}/(é|[a-c]+)$", r'"\w\."\n-', "(yes|no)?"])
def test_whatever_a_regex_allows_matches_it(tokenizer, thinking, opening, pattern):
    grammars = Grammars(tokenizer, SIZE, "json")
    for seed in range(4):
        parts = walk(new_guide(grammars, thinking, pattern), tokenizer, thinking, Tools(), opening, seed)
        assert re.fullmatch(pattern, text_of(parts, "text"))


@pytest.mark.parametrize("form", ["xml", "json", "dsml", "spaced_dsml"])
@pytest.mark.parametrize(
    ("choice", "opening"),
    [
        ("required", "so</think>"),
        ({"type": "function", "function": {"name": "trip"}}, "so</think>"),
        ("auto", "so</think>Free text {}"),
        ("auto", "so {}"),
    ],
)
def test_whatever_a_strict_tool_allows_is_a_valid_call(tokenizer, form, choice, opening):
    grammars, tools = Grammars(tokenizer, SIZE, form), read_tools([TRIP], choice)
    for seed in range(4):
        guide = new_guide(grammars, ReasoningState.OPEN, tools=tools)
        parts = walk(guide, tokenizer, ReasoningState.OPEN, tools, opening.format(TOOL_FORMATS[form].call), seed, form)
        assert [Trip.model_validate_json(call.arguments) for call in tool_calls(parts)]


@pytest.mark.parametrize(("form", "call"), [("xml", xml_call), ("json", json_call)])
def test_each_tool_choice_admits_its_own_answers(tokenizer, form, call):
    grammars = Grammars(tokenizer, SIZE, form)
    trip = call("trip", note="a\n<b", code="07", mode=None, place={"x": 1, "near": {"x": 2}})
    loose, wrong = call("loose", tags=[]), call("loose", other="a")
    texts = ["text", "[]", trip, loose, f"{trip}\n{loose}", wrong, call("trip"), f"so {loose} and {trip} then"]

    def admitted(choice, schema=None, parallel=True):
        tools = read_tools([TRIP, LOOSE], choice, parallel)
        guides = [new_guide(grammars, schema=schema, tools=tools) for _ in texts]
        return [i for i, text in enumerate(texts) if accepts(guides[i], [*encode(tokenizer, text), EOS])]

    def only_loose(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [LOOSE]}}

    assert admitted("auto") == [0, 1, 2, 3, 4, 5, 7]
    assert admitted("required") == [2, 3, 4]
    assert admitted("required", parallel=False) == [2, 3]
    assert admitted(TRIP) == [2]
    assert admitted(only_loose("auto")) == [0, 1, 3, 5]
    assert admitted(only_loose("required")) == [3]
    assert admitted("auto", {"type": "array"}) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("form", ["dsml", "spaced_dsml"])
def test_each_tool_choice_admits_its_own_blocks_of_dsml(tokenizer, form):
    grammars, block = Grammars(tokenizer, SIZE, form), partial(dsml_calls, spaced=form == "spaced_dsml")
    trip, loose = ("trip", {"note": "a\n<b", "code": "07", "mode": None, "place": {"x": 1}}), ("loose", {})
    texts = ["text", block(trip), "\n\n" + block(loose), block(trip, loose), block(("loose", {"other": "a"}))]
    texts += [block(("trip", {})), block(trip) + block(trip)]

    def admitted(choice, parallel=True):
        guides = [new_guide(grammars, tools=read_tools([TRIP, LOOSE], choice, parallel)) for _ in texts]
        return [i for i, text in enumerate(texts) if accepts(guides[i], [*encode(tokenizer, text), EOS])]

    assert admitted("auto") == [0, 1, 2, 3, 4, 6]
    assert admitted("required") == [1, 2, 3]
    assert admitted("required", parallel=False) == [1, 2]
    assert admitted(TRIP) == [1]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string"}, ["", "1", "a\n</b>"], [1, None, f"<{DSML}"]),
        ({"type": ["integer", "string"], "maxLength": 1}, [12, "a"], ["12", True]),
        ({"enum": ["a", 1, None]}, ["a", 1, None], ["1", "null"]),
        ({}, ["a", [1]], []),
        ({"type": "integer", "anyOf": [{"minimum": 5}]}, [5], [4, "a"]),
    ],
)
def test_a_strict_dsml_parameter_is_bare_only_if_it_is_a_string(tmp_path, schema, good, bad):
    grammars = Grammars(Tokenizer(ModelSource(write_tokenizer(tmp_path))), SIZE, "dsml")
    tools = read_tools([tool("f", {"a": schema}, strict=True)])
    texts = [encode(grammars.tokenizer, dsml_calls(("f", {"a": value}))) for value in good + bad]
    admitted = [accepts(new_guide(grammars, tools=tools), text) for text in texts]
    assert admitted == [True] * len(good) + [False] * len(bad)


def test_objects_are_closed_unless_the_schema_needs_them_open(tokenizer):
    grammars, listed = Grammars(tokenizer, SIZE, "json"), {"type": "object", "properties": {"a": {}}}
    for schema, admitted in [
        (listed, False),
        (listed | {"additionalProperties": True}, True),
        (listed | {"required": ["b"]}, True),
        ({"allOf": [listed, {"properties": {"b": {}}}]}, True),
    ]:
        guide = new_guide(grammars, schema={"type": "array", "items": schema})
        assert accepts(guide, encode(tokenizer, '[{"a": 1, "b": 2}]')) == admitted


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    site: AnyUrl
    home: Path = Path()


DRAFT_7 = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "properties": {"a": {"type": "array", "items": {"type": "integer"}}, "b": {"$ref": "#/properties/a"}},
    "propertyNames": {"type": "string"},
}


@pytest.mark.parametrize(("form", "call"), [("xml", xml_call), ("json", json_call)])
def test_schemas_as_libraries_write_them(tmp_path, form, call):
    grammars = Grammars(Tokenizer(ModelSource(write_tokenizer(tmp_path))), SIZE, form)
    site = '"a://b"' if form == "xml" else "a://b"  # a string with a format is quoted
    for schema, good, bad in [
        (Place.model_json_schema(), {"x": 1, "near": {"x": 2}}, {"x": 1, "near": {"x": 200}}),
        (Owner.model_json_schema(), {"pet": {"kind": "dog"}, "site": site}, {"pet": {"kind": "fox"}, "site": site}),
        (DRAFT_7, {"b": [1]}, {"b": ["1"]}),
    ]:
        tools = read_tools([{"function": {"name": "f", "parameters": schema, "strict": True}}])
        for arguments in (good, bad):
            tokens = encode(grammars.tokenizer, call("f", **arguments))
            assert accepts(new_guide(grammars, tools=tools), tokens) == (arguments is good)


def test_a_strict_xml_call_may_spell_values_as_its_template_does(tokenizer):
    properties = {"flag": {"type": "boolean"}, "count": {"type": ["integer", "null"]}, "yes": {"const": True}}
    grammars, tools = Grammars(tokenizer, SIZE, "xml"), read_tools([tool("f", properties, strict=True)])
    calls = [{"flag": "True", "count": "None"}, {"flag": "None"}, {"count": "False"}, {"yes": "False"}]
    admitted = [accepts(new_guide(grammars, tools=tools), encode(tokenizer, xml_call("f", **call))) for call in calls]
    assert admitted == [True, False, False, False]


def test_a_demanded_call_of_a_tool_that_is_not_strict_survives_a_broken_schema(tokenizer):
    broken = tool("f", {"a": {"$ref": "#/nowhere"}})
    grammars = Grammars(tokenizer, SIZE, "xml")
    assert accepts(new_guide(grammars, tools=read_tools([broken], "required")), encode(tokenizer, xml_call("f", a=1)))
    broken["function"]["strict"] = True
    with pytest.raises(RequestError, match="cannot be enforced"):
        new_guide(grammars, tools=read_tools([broken], "required"))


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_block_of_drafts_gets_the_masks_of_single_steps_and_changes_nothing(tokenizer, choice):
    grammars, chance = Grammars(tokenizer, SIZE, "xml"), random.Random(0)
    call = xml_call("trip", note="", code="07", mode="1", place={"x": 1})
    tokens = encode(tokenizer, f"<think>so</think>{call}\n{call}")
    single, drafting = (
        new_guide(grammars, ReasoningState.UNDECIDED, tools=read_tools([TRIP], choice)) for _ in range(2)
    )
    expected = []
    for token in [*tokens, EOS]:
        expected.append(single.allowed([])[0])
        single.advance(token)
    lengths = set()
    for start, token in enumerate(tokens):
        drafting.allowed([*tokens[start : start + chance.randrange(9)], chance.randrange(SIZE), EOS, 5])
        lengths.add(len(masks := drafting.allowed(tokens[start : start + 15])))
        assert all(map(np.array_equal, masks, expected[start:]))
        drafting.advance(token)
    assert 16 in lengths


def test_drafts_that_reach_the_bound_on_work_only_cut_their_block(tokenizer, monkeypatch):
    monkeypatch.setattr(backend_module, "MAX_PARSER_ITEMS", 50)
    wide = {"type": "object", "properties": dict.fromkeys(map(str, range(99)), True)}
    schema = {"type": "array", "items": {"anyOf": [{"type": "integer"}, wide]}}
    grammars, costly = Grammars(tokenizer, SIZE, "json"), encode(tokenizer, ', {"1": 2}')
    single, drafting = (new_guide(grammars, ReasoningState.OPEN, schema) for _ in range(2))
    tokens = encode(tokenizer, "</think>" + json.dumps(list(range(30)))[:-1])
    for start, token in enumerate(tokens):
        assert len(drafting.allowed(drafts := tokens[start : start + 2] + costly)) <= len(drafts) or start < 8
        assert np.array_equal(drafting.allowed([])[0], single.allowed([])[0])
        single.advance(token)
        drafting.advance(token)
    for guide in (single, drafting):
        with pytest.raises(RequestError, match="cannot be enforced"):
            accepts(guide, costly)


@pytest.mark.parametrize(("thinking", "opening"), [(ReasoningState.OPEN, ""), (ReasoningState.UNDECIDED, " <think>")])
@pytest.mark.parametrize("budget", [0, 3])
def test_a_budget_leaves_only_the_closing_marker(tokenizer, thinking, opening, budget):
    guide = new_guide(Grammars(tokenizer, SIZE, "xml"), thinking, budget=budget)
    closing = encode(tokenizer, "</think>")
    tokens = [*encode(tokenizer, opening), *encode(tokenizer, "a") * budget, *closing, 9, 9]
    counts = [mask if mask is None else int(np.unpackbits(mask.view(np.uint8)).sum()) for mask in guide.allowed(tokens)]
    assert counts == [None] * (len(tokens) - len(closing) - 2) + [1] * len(closing) + [None] * 3


def test_no_token_ends_the_thinking_of_a_demanded_answer_or_runs_past_its_marker(tokenizer):
    guide = new_guide(Grammars(tokenizer, SIZE, "xml"), ReasoningState.OPEN, {"type": "object"})
    assert accepts(guide, encode(tokenizer, "a>x</think"))
    (mask,) = guide.allowed([])
    banned = [token for token in range(SIZE) if not permits(mask, token)]
    assert banned == [EOS, *encode(tokenizer, ">x")]


@pytest.mark.parametrize("size", [200, SIZE])
def test_masks_fit_the_model_and_stop_tokens_wait_for_a_whole_answer(tokenizer, size):
    (digit,), (quote,) = encode(tokenizer, "7"), encode(tokenizer, '"')
    guide = new_guide(Grammars(tokenizer, size, "xml"), schema={"type": "string"}, stops=(2, digit))
    _, inside, done = guide.allowed([quote, quote])
    assert len(inside) == -(-size // 32)
    allowed = [token for token in range(32 * len(inside)) if permits(inside, token)]
    assert max(allowed) < size and all(map(tokenizer.token_bytes, allowed)) and not {0, EOS, 2, digit} & set(allowed)
    assert [token for token in range(size) if permits(done, token)] == [2, digit]
    ignoring = new_guide(Grammars(tokenizer, size, "xml"), schema={"type": "string"}, stops=())
    assert accepts(ignoring, [quote, quote, EOS, EOS])


def nested(depth, inner):
    return nested(depth - 1, {"type": "array", "items": inner}) if depth else inner


def chain(links, depth):
    definitions = {str(link): nested(depth, {"$ref": f"#/$defs/{link + 1}"}) for link in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {}}}


def test_bad_and_costly_schemas_are_refused(tmp_path):
    grammars = Grammars(Tokenizer(ModelSource(write_tokenizer(tmp_path))), SIZE, "xml")
    for complaint, schema in [
        ("cannot be enforced", {"type": "thing"}),
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("cannot be enforced", {"type": "string", "pattern": "("}),
        ("cannot be enforced", {"const": "\ud800"}),
        ("look-around", "(?=a)b"),
        ("no text satisfies", {"$ref": "#"}),
        ("not JSON", {"minimum": float("nan")}),
        ("characters", {"const": "a" * 2**18}),
        ("patterns", {"items": {"pattern": "a?" * 5000}, "patternProperties": {"b?" * 5000: {}}}),
        ("nested", nested(64, {})),
        ("properties", {"properties": dict.fromkeys(map(str, range(513)), True)}),
        ("too many definitions", chain(5000, 0)),
    ]:
        with pytest.raises(RequestError, match=complaint) as caught:
            new_guide(grammars, schema=schema)
        assert "\n" not in str(caught.value)
    widest = {"properties": dict.fromkeys(map(str, range(512)), True), "additionalProperties": True}
    assert accepts(new_guide(grammars, schema=widest), encode(grammars.tokenizer, '{"0": 1, "1": [], "other": 2}'))
    for deepest in (chain(1360, 0), chain(64, 60)):
        assert accepts(new_guide(grammars, schema=deepest), encode(grammars.tokenizer, json.dumps([[]])))
