"""DeepSeek's encoding and parsers, chosen from the config alone, through each API's official client."""

import json
from functools import partial

import anthropic
import pytest

from tests.deepseek import VERSIONS, write_deepseek
from tests.frontend.agents import Director, dsml_calls, tool, write_tokenizer
from tests.frontend.vocabularies import VOCAB_SIZE
from tests.server import test_anthropic, test_responses
from tests.server.running import PATIENCE, server_thread
from tests.server.test_agents import MESSAGES, TOOLS, VOTE, WIDTH, Vote, ask, plain_and_drafting, said

CONTEXT = 4096
LEAN = {"engram_layer_ids": [], "dspark_block_size": 0}  # for any tokenizer, and for blocks of any width
ADD = ("add", {"x": 1, "label": "2"})


@pytest.fixture(scope="module", params=VERSIONS)
def deepseek(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    write_deepseek(folder, request.param, vocab_size=VOCAB_SIZE, max_position_embeddings=CONTEXT, **LEAN)
    write_tokenizer(folder, "special")
    with server_thread(folder, context_length=CONTEXT, speculative_algorithm="NONE") as running:
        running.director, running.folder, running.version = Director(running.front_end), folder, request.param
        running.calls = partial(dsml_calls, spaced=request.param == "v41")
        yield running


def test_a_limit_while_thinking_leaves_no_answer_and_thinking_off_no_reasoning(deepseek):
    thinking, answering = ("12345", "", [], "length"), (None, "12345", [], "length")
    for fields, expected in [
        ({}, thinking),
        ({"reasoning_effort": "max"}, thinking),
        ({"enable_thinking": False, "chat_template_kwargs": {"thinking": True}}, thinking),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"thinking": False}}, answering),
        ({"chat_template_kwargs": {"enable_thinking": False}}, answering),
        ({"thinking": {"type": "disabled"}}, answering),
        ({"reasoning_effort": "none"}, answering),
    ]:
        assert said(ask(deepseek, "1234567</think>8", max_tokens=5, **fields)) == expected


def test_a_requests_word_on_thinking_wins_over_the_servers_in_either_spelling(deepseek):
    options = {"default_chat_template_kwargs": {"thinking": False}, "speculative_algorithm": "NONE"}
    with server_thread(deepseek.folder, context_length=1024, **options) as quiet:
        quiet.director = Director(quiet.front_end)
        assert ask(quiet, "1")["text"] == ask(quiet, "1", enable_thinking=True)["reasoning"] == "1"


def test_calls(deepseek):
    block, calls = deepseek.calls(ADD, ("wait", {})), [("add", json.dumps(ADD[1])), ("wait", "{}")]
    assert said(ask(deepseek, f"so</think>Now.\n\n{block}", tools=TOOLS)) == ("so", "Now.", calls, "tool_calls")
    assert said(ask(deepseek, f"so\n\n{block}", tools=TOOLS)) == ("so", "", calls, "tool_calls")
    single = ask(deepseek, f"so</think>\n\n{block}", tools=TOOLS, parallel_tool_calls=False)
    assert said(single) == ("so", "", calls[:1], "tool_calls")
    demanded = ask(deepseek, f"\n\n{block}", tools=TOOLS, tool_choice="required", reasoning_effort="none")
    assert said(demanded) == (None, "", calls, "tool_calls")


def test_a_schema_is_shown_and_enforced(deepseek):
    form = {"type": "json_schema", "json_schema": {"name": "n", "strict": False, "schema": Vote.model_json_schema()}}
    Vote.model_validate_json(ask(deepseek, "so</think>Nonsense", response_format=form)["text"])
    assert f"to reply:\n{json.dumps(Vote.model_json_schema())}<" in deepseek.director.prompt


def test_the_responses_api(deepseek):
    parts = [{"type": "input_text", "text": text} for text in ("p1", "p2")]
    request = {"tools": [test_responses.ADD], "input": [{"role": "user", "content": parts}]}
    whole = test_responses.ask(deepseek, "so</think>\n\n" + (block := deepseek.calls(("add", {"x": 1}))), **request)
    assert test_responses.items(whole.output) == [("reasoning", "so"), ("function_call", None, "add", '{"x": 1}')]
    first = deepseek.director.prompt
    result = {"type": "function_call_output", "call_id": whole.output[1].call_id, "output": parts}
    request["input"] += [*(item.to_dict() for item in whole.output), result]
    test_responses.ask(deepseek, "a", **request)
    assert "p1\n\np2" in first and deepseek.director.prompt.startswith(f"{first}so</think>\n\n{block}")
    assert "<tool_result>p1\n\np2</tool_result>" in deepseek.director.prompt


def test_anthropics_messages(deepseek):
    parts, block = [{"type": "text", "text": text} for text in ("p1", "p2")], deepseek.calls(("add", {"x": 1}))
    request = {"model": "any", "max_tokens": 300, "system": parts, "tools": [test_anthropic.ADD]}
    with anthropic.Anthropic(base_url=deepseek.url, api_key="unused", max_retries=0, timeout=PATIENCE) as client:
        deepseek.director.says("yes")
        assert test_anthropic.blocks(client.messages.create(**request, messages=MESSAGES)) == [("text", "yes")]
        deepseek.director.says(f"so</think>\n\n{block}")
        request["thinking"] = test_anthropic.THINKING
        with client.messages.stream(**request, messages=MESSAGES) as stream:
            message, first = stream.get_final_message(), deepseek.director.prompt
        assert test_anthropic.blocks(message) == [("thinking", "so"), ("tool_use", "add", {"x": 1})]
        result = {"type": "tool_result", "tool_use_id": message.content[1].id, "content": parts}
        turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        client.messages.create(**request, messages=MESSAGES + turns)
    assert "p1\n\np2" in first and deepseek.director.prompt.startswith(f"{first}so</think>\n\n{block}")
    assert "<tool_result>p1\n\np2</tool_result>" in deepseek.director.prompt


def test_grammars_and_budgets_hold_inside_blocks_of_drafts(deepseek):
    strict = tool("f", {"a": {"enum": [1, 2]}}, strict=True, required=["a"])
    with plain_and_drafting(deepseek, deepseek.folder) as both:
        for position in range(1, WIDTH + 1, 1 + 4 * (deepseek.version == "v41")):
            reply, rounds = both("7" * position + "</think>N", tools=[strict], tool_choice=strict)
            assert reply["reasoning"] == "7" * position and rounds <= reply["usage"][1] - position
            assert json.loads(reply["calls"][0][1]) in ({"a": 1}, {"a": 2})
        reply, _ = both("so</think>" + deepseek.calls(("Vote", {"agree": True, "colour": "green"})), tools=[VOTE])
        Vote.model_validate_json(reply["calls"][0][1])
        reply, _ = both("7" * 40, thinking_token_budget=10, max_tokens=20, ignore_eos=True)
        assert (reply["reasoning"], reply["usage"]) == ("7" * 10, (10, 20)) and reply["text"]
