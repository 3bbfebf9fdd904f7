"""Tool calls and structured outputs in chat completions, with and without speculation."""

import json

import openai
import pytest

from longstride.errors import RequestError
from longstride.frontend.grammar.rewindable import RewindableMatcher
from tests.frontend.agents import json_call, tool, xml_call
from tests.server.openai.sdk import NUM_DRAFT_TOKENS, TOOLS, VOTE_TOOL, Message, Vote, chat, compare_with_speculation
from tests.server.raw_requests import USER_MESSAGE, post_for_json
from tests.server.running import server_thread

SDK_REQUEST = {"model": "any", "messages": [USER_MESSAGE], "seed": 1}
JSON_OBJECT = {"type": "json_object"}


@pytest.fixture(scope="module")
def chat_with_both(agent, agent_folder):
    with compare_with_speculation(agent, agent_folder) as chat_with_both:
        yield chat_with_both


@pytest.mark.parametrize(("format_call", "num_tokens_cut"), [(xml_call, 32), (json_call, 6)])
def test_tool_calls_are_parsed_as_the_request_allows(agent, format_call, num_tokens_cut):
    add_call = ("add", '{"x": 1, "label": "2"}')
    wait_call = ("wait", "{}")
    content = f"Adding.\n\n{format_call('add', x=1, label='2')}\n{format_call('wait')}"
    script = f"so</think>\n\n{content}"
    before_calls = {"reasoning": "so", "text": "Adding."}

    parallel = chat(agent, script, tools=TOOLS)
    assert parallel.message == Message(**before_calls, tool_calls=[add_call, wait_call], finish_reason="tool_calls")
    assert '"name": "wait"' in agent.director.prompt

    single = chat(agent, script, tools=TOOLS, parallel_tool_calls=False)
    assert single.message == Message(**before_calls, tool_calls=[add_call], finish_reason="tool_calls")

    truncated = chat(agent, script, tools=TOOLS, max_tokens=single.num_completion_tokens - num_tokens_cut)
    _, arguments = truncated.message.tool_calls[0]
    assert truncated.message.finish_reason == "length"
    assert truncated.message.tool_calls != [add_call]
    assert add_call[1].startswith(arguments)

    without_tools = chat(agent, script, tools=TOOLS, tool_choice="none")
    assert without_tools.message == Message(reasoning="so", text=content)
    assert "wait" not in agent.director.prompt


@pytest.mark.parametrize("ending", ["", "\n</think>\n\n"])
def test_a_call_may_come_before_the_end_of_the_reasoning(agent, ending):
    result = chat(agent, f"so\n{xml_call('add', x=1)}{ending}", tools=TOOLS)
    assert result.message == Message(reasoning="so", tool_calls=[("add", '{"x": 1}')], finish_reason="tool_calls")


def test_the_sdk_parses_a_structured_output(agent):
    agent.director.set_output("so</think>Nonsense")
    completion = agent.client.chat.completions.parse(**SDK_REQUEST, response_format=Vote)
    assert isinstance(completion.choices[0].message.parsed, Vote)


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "Vote"}}])
def test_the_sdk_parses_a_forced_call_of_a_strict_tool(agent, tool_choice):
    agent.director.set_output("so</think>Nonsense")
    completion = agent.client.chat.completions.parse(**SDK_REQUEST, tools=[VOTE_TOOL], tool_choice=tool_choice)
    call = completion.choices[0].message.tool_calls[0]
    assert isinstance(call.function.parsed_arguments, Vote)


def test_a_json_object_ends_the_output(agent):
    result = chat(agent, 'so</think>{"a": [1]} more', response_format=JSON_OBJECT)
    assert result.message == Message(reasoning="so", text='{"a": [1]}')


def test_a_schema_holds_beside_json_object(agent):
    schema = {"properties": {"x": {"const": 1}}, "required": ["x"]}
    completion = post_for_json(agent, "/v1/completions", "7", response_format=JSON_OBJECT, guided_json=schema)
    assert json.loads(completion["choices"][0]["text"]) == {"x": 1}


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"regex": r"\d+ c\+\+"}, "1 c++"),
        ({"guided_regex": r"\d"}, "1"),
        ({"structured_outputs": {"regex": "x"}}, "x"),
        ({"structured_outputs": {"choice": ["1 c++", "é/\n|<a>"]}}, "1 c++"),
        ({"guided_choice": ["é/\n|<a>\\d"]}, "é/\n|<a>\\d"),
    ],
)
def test_each_alias_of_a_regex_or_a_choice_is_enforced(agent, fields, text):
    result = chat(agent, "so</think>1 c++!", **fields)
    assert result.message == Message(reasoning="so", text=text)


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "a?" * 9000},
        {"guided_choice": ["ab"] * 9000},
        {"guided_choice": []},
        {"regex": "a", "guided_json": {}},
    ],
)
def test_a_regex_or_choice_that_is_too_long_empty_or_not_alone_is_refused(agent, fields):
    with pytest.raises(openai.BadRequestError, match="regex"):
        chat(agent, "", **fields)


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(agent):
    script = "</think>[1] more"
    json_schema = {"name": "set", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        chat(agent, script, response_format={"type": "json_schema", "json_schema": json_schema})

    json_schema["strict"] = False
    result = chat(agent, script, response_format={"type": "json_schema", "json_schema": json_schema})
    assert result.message.text == "[1]"


def test_the_grammars_vocabulary_is_built_before_any_request(agent_folder):
    with server_thread(agent_folder, context_length=64, speculative_algorithm="NONE") as server:
        assert server.front_end.constraint_builder.matchers.backend._vocabulary is not None


def test_a_grammar_that_fails_midway_ends_only_its_own_request(agent, monkeypatch):
    def fail(matcher, token):
        raise RequestError("too complex")

    monkeypatch.setattr(RewindableMatcher, "accept_token", fail)
    agent.director.set_output("so</think>{}")
    with pytest.raises(openai.BadRequestError, match="too complex"):
        agent.client.chat.completions.create(**SDK_REQUEST, response_format=JSON_OBJECT)
    with pytest.raises(openai.APIError, match="too complex"):
        list(agent.client.chat.completions.create(**SDK_REQUEST, response_format=JSON_OBJECT, stream=True))

    assert chat(agent, "so</think>{}").message.text == "{}"


def test_an_eos_among_draft_tokens_ends_the_reasoning_as_in_plain_decoding(chat_with_both):
    result, num_verify_steps = chat_with_both("12</s>3456</think>7")
    assert result.message == Message(reasoning="12")
    assert result.num_reasoning_tokens == 3
    assert result.num_completion_tokens == 3
    assert num_verify_steps == 1


@pytest.mark.parametrize("is_tool_call", [False, True])
def test_a_forbidden_draft_token_is_rejected_wherever_the_reasoning_ends(chat_with_both, is_tool_call):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    strict_tool = tool("f", strict=True, **schema)
    fields = {"tools": [strict_tool], "tool_choice": strict_tool} if is_tool_call else {"guided_json": schema}

    for num_reasoning_tokens in range(1, NUM_DRAFT_TOKENS + 1):  # prefill gives the first token
        reasoning = "7" * num_reasoning_tokens
        forbidden_text = "N" if num_reasoning_tokens % 2 else "{{"
        result, num_verify_steps = chat_with_both(f"{reasoning}</think>{forbidden_text}", **fields)

        message = result.message
        json_text = message.tool_calls[0][1] if is_tool_call else message.text
        assert message.reasoning == reasoning
        assert json.loads(json_text) in ({"a": 1}, {"a": 2})
        assert num_verify_steps <= result.num_completion_tokens - num_reasoning_tokens


def test_draft_tokens_are_held_to_a_strict_tools_schema(chat_with_both):
    call = xml_call("Vote", agree=True, colour="green")
    result, num_verify_steps = chat_with_both(f"so</think>Yes. {call}", tools=[VOTE_TOOL])
    _, arguments = result.message.tool_calls[0]
    assert json.loads(arguments)["colour"] in ("red", "blue")
    assert result.message.text.startswith("Yes.")
    assert num_verify_steps < result.num_completion_tokens - 50


def test_a_budget_closes_the_reasoning_among_draft_tokens(chat_with_both, agent):
    result, num_verify_steps = chat_with_both("7" * 40, thinking_token_budget=10, max_tokens=20, ignore_eos=True)
    assert agent.front_end.tokenizer.token_bytes(result.token_ids[10]) == b"</think>"
    assert result.message.reasoning == "7" * 10
    assert result.message.text
    assert result.num_reasoning_tokens == 10
    assert result.num_completion_tokens == 20
    assert num_verify_steps == 10
