"""The grammar matcher's bitmasks under drafts, reasoning budgets and stop tokens."""

import json
import random

import numpy as np
import pytest

from longstride.engine.protocol import ReasoningState
from longstride.errors import RequestError
from longstride.frontend.grammar import backend
from longstride.frontend.tool_calling.tools import read_tools
from tests.frontend.agents import EOS, allows_token, xml_call
from tests.frontend.grammar.harness import (
    STRICT_TOOL,
    VOCAB_SIZE,
    GrammarHarness,
    accepts,
    allowed_tokens,
    next_bitmask,
)


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_drafts_get_the_bitmasks_of_single_steps_and_change_nothing(any_tokenizer, tool_choice):
    harness = GrammarHarness(any_tokenizer, "xml")
    tools = read_tools([STRICT_TOOL], tool_choice)
    call = xml_call("trip", note="", code="07", mode="1", place={"x": 1})
    tokens = harness.encode(f"<think>so</think>{call}\n{call}")

    stepping = harness.new_matcher(state=ReasoningState.UNDECIDED, tools=tools)
    expected = []
    for token in [*tokens, EOS]:
        expected.append(next_bitmask(stepping))
        stepping.advance(token)

    rng = random.Random(0)
    drafting = harness.new_matcher(state=ReasoningState.UNDECIDED, tools=tools)
    lengths = set()
    for start, token in enumerate(tokens):
        right_drafts = tokens[start : start + rng.randrange(9)]
        drafting.allowed([*right_drafts, rng.randrange(VOCAB_SIZE), EOS, 5])

        bitmasks = drafting.allowed(tokens[start : start + 15])
        assert all(map(np.array_equal, bitmasks, expected[start:]))
        lengths.add(len(bitmasks))
        drafting.advance(token)
    assert 16 in lengths


def test_drafts_that_reach_the_parsers_limit_are_only_cut_short(any_tokenizer, monkeypatch):
    monkeypatch.setattr(backend, "MAX_PARSER_ITEMS", 50)
    wide_object = {"type": "object", "properties": {str(index): True for index in range(99)}}
    schema = {"type": "array", "items": {"anyOf": [{"type": "integer"}, wide_object]}}
    harness = GrammarHarness(any_tokenizer)
    stepping = harness.new_matcher(state=ReasoningState.OPEN, json_schema=schema)
    drafting = harness.new_matcher(state=ReasoningState.OPEN, json_schema=schema)

    open_array = json.dumps(list(range(30))).removesuffix("]")
    tokens = harness.encode("</think>" + open_array)
    costly_tokens = harness.encode(', {"1": 2}')
    for start, token in enumerate(tokens):
        drafts = tokens[start : start + 2] + costly_tokens
        bitmasks = drafting.allowed(drafts)
        if start >= len("</think>"):  # before that, the drafts may be reasoning
            assert len(bitmasks) <= len(drafts)
        assert np.array_equal(next_bitmask(drafting), next_bitmask(stepping))
        stepping.advance(token)
        drafting.advance(token)

    for matcher in (stepping, drafting):
        with pytest.raises(RequestError, match="cannot be enforced"):
            accepts(matcher, costly_tokens)


@pytest.mark.parametrize(("state", "start"), [(ReasoningState.OPEN, ""), (ReasoningState.UNDECIDED, " <think>")])
@pytest.mark.parametrize("budget", [0, 3])
def test_a_spent_reasoning_budget_allows_only_the_end_marker(any_tokenizer, state, start, budget):
    harness = GrammarHarness(any_tokenizer, "xml")
    matcher = harness.new_matcher(state=state, budget=budget)
    reasoning = harness.encode(start) + harness.encode("a") * budget
    end_marker = harness.encode("</think>")

    bitmasks = matcher.allowed([*reasoning, *end_marker, 9, 9])
    allowed = [None if bitmask is None else allowed_tokens(bitmask) for bitmask in bitmasks]
    forced = [[token] for token in end_marker]
    assert allowed == [None] * len(reasoning) + forced + [None] * 3


def test_no_token_stops_before_a_structured_output_or_runs_past_the_marker(any_tokenizer):
    harness = GrammarHarness(any_tokenizer, "xml")
    matcher = harness.new_matcher(state=ReasoningState.OPEN, json_schema={"type": "object"})
    assert accepts(matcher, harness.encode("a>x</think"))

    bitmask = next_bitmask(matcher)
    banned = [token for token in range(VOCAB_SIZE) if not allows_token(bitmask, token)]
    assert banned == [EOS, *harness.encode(">x")]


@pytest.mark.parametrize("vocab_size", [200, VOCAB_SIZE])
def test_bitmasks_fit_the_model_and_stop_tokens_wait_for_a_whole_output(any_tokenizer, vocab_size):
    harness = GrammarHarness(any_tokenizer, "xml", vocab_size)
    [digit] = harness.encode("7")
    [quote] = harness.encode('"')
    matcher = harness.new_matcher(json_schema={"type": "string"}, stop_tokens=(2, digit))
    _, inside_string, after_string = matcher.allowed([quote, quote])

    assert len(inside_string) == (vocab_size + 31) // 32
    allowed = allowed_tokens(inside_string)
    assert max(allowed) < vocab_size
    assert all(map(any_tokenizer.token_bytes, allowed))
    assert {0, EOS, 2, digit}.isdisjoint(allowed)
    assert allowed_tokens(after_string) == [2, digit]

    ignoring_eos = harness.new_matcher(json_schema={"type": "string"}, stop_tokens=())
    assert accepts(ignoring_eos, [quote, quote, EOS, EOS])
