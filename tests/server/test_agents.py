"""Reasoning, tools and schemas in chat completions, through the official client."""

import json
from contextlib import contextmanager
from typing import Literal

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from longstride.errors import RequestError
from longstride.frontend.grammar.rewindable import RewindableMatcher
from tests.frontend.agents import Director, json_call, tool, xml_call
from tests.server.running import server_thread
from tests.speculation.drafters import steer

WIDTH = 16
MESSAGES = [{"role": "user", "content": "the fox"}]
TOOLS = [tool("add", {"x": {"type": "integer"}, "label": {"type": "string"}}), tool("wait")]


class Vote(BaseModel):
    agree: bool
    colour: Literal["red", "blue"]


VOTE = openai.pydantic_function_tool(Vote)


def ask(server, script, *, also_streamed=True, **fields):
    """What the whole reply says, which the client's own sum of the stream must equal."""
    server.director.says(script)
    body = {"seed": 1, "max_tokens": 400, "return_token_ids": True} | fields
    request = {"model": "any", "messages": body.pop("messages", MESSAGES), "extra_body": body}
    whole = server.client.chat.completions.create(**request)
    ChatCompletion.model_validate(whole.to_dict())
    if also_streamed:
        state, usage = ChatCompletionStreamState(), {"include_usage": True}
        for chunk in server.client.chat.completions.create(**request, stream=True, stream_options=usage):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
        assert summary(state.current_completion_snapshot) == summary(whole)
    (choice,) = whole.choices
    return summary(whole) | {"tokens": choice.token_ids, "logprobs": choice.logprobs}


def summary(completion):
    (choice,), usage = completion.choices, completion.usage
    message, calls = choice.message, choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)
    assert getattr(message, "reasoning", None) == getattr(message, "reasoning_content", None)
    return {
        "reasoning": getattr(message, "reasoning", None),
        "text": message.content or "",
        "calls": [(call.function.name, call.function.arguments) for call in calls],
        "reason": choice.finish_reason,
        "usage": (usage.completion_tokens_details.reasoning_tokens, usage.completion_tokens),
    }


def said(reply):
    return reply["reasoning"], reply["text"], reply["calls"], reply["reason"]


def test_a_limit_while_thinking_leaves_no_answer_and_thinking_off_no_reasoning(agent):
    thinking = ask(agent, "1234567</think>8", max_tokens=5)
    assert (said(thinking), thinking["usage"]) == (("12345", "", [], "length"), (5, 5))
    answering = ask(agent, "1234567</think>8", max_tokens=5, chat_template_kwargs={"enable_thinking": False})
    assert (said(answering), answering["usage"]) == ((None, "12345", [], "length"), (0, 5))
    both = ask(agent, "123\n</think>\n\n8")
    assert (said(both), both["usage"]) == (("123", "8", [], "stop"), (4, 9))


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({"enable_thinking": False}, None),
        ({"reasoning_effort": "none"}, None),
        ({"thinking": {"type": "disabled"}}, None),
        ({"reasoning": {"enabled": False}}, None),
        ({"reasoning_effort": "high", "thinking_token_budget": -1}, "1234"),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, "1234"),
        ({"thinking_token_budget": 2}, "12"),
        ({"thinking_budget": 0}, None),
        ({"reasoning": {"max_tokens": 3}}, "123"),
        ({"custom_params": {"thinking_budget": 1}}, "1"),
    ],
)
def test_each_spelling_of_thinking(agent, fields, reasoning):
    assert ask(agent, "1234</think>5", max_tokens=6, **fields)["reasoning"] == reasoning


@pytest.mark.parametrize("call", [xml_call, json_call])
def test_calls(agent, call):
    script = f"so</think>\n\nAdding.\n\n{call('add', x=1, label='2')}\n{call('wait')}"
    calls = [("add", '{"x": 1, "label": "2"}'), ("wait", "{}")]
    assert said(ask(agent, script, tools=TOOLS)) == ("so", "Adding.", calls, "tool_calls")
    assert '"name": "wait"' in agent.director.prompt
    single = ask(agent, script, tools=TOOLS, parallel_tool_calls=False)
    assert said(single) == ("so", "Adding.", calls[:1], "tool_calls")
    cut = ask(agent, script, tools=TOOLS, max_tokens=single["usage"][1] - (32 if call is xml_call else 6))
    assert cut["reason"] == "length" and calls[0][1].startswith(cut["calls"][0][1]) and cut["calls"] != calls[:1]
    assert said(ask(agent, script, tools=TOOLS, tool_choice="none"))[1:] == (script.split("\n\n", 1)[1], [], "stop")
    assert "wait" not in agent.director.prompt


@pytest.mark.parametrize("rest", ["", "\n</think>\n\n"])
def test_a_call_before_the_end_of_thinking(agent, rest):
    reply = ask(agent, f"so\n{xml_call('add', x=1)}{rest}", tools=TOOLS)
    assert said(reply) == ("so", "", [("add", '{"x": 1}')], "tool_calls")


def test_the_clients_own_parsing_of_schemas_and_strict_tools(agent):
    agent.director.says("so</think>Nonsense")
    request = {"model": "any", "messages": MESSAGES, "seed": 1}
    parse = agent.client.chat.completions.parse
    assert isinstance(parse(**request, response_format=Vote).choices[0].message.parsed, Vote)
    for choice in ("required", {"type": "function", "function": {"name": "Vote"}}):
        calls = parse(**request, tools=[VOTE], tool_choice=choice).choices[0].message.tool_calls
        assert isinstance(calls[0].function.parsed_arguments, Vote)
    reply = ask(agent, 'so</think>{"a": [1]} more', response_format={"type": "json_object"})
    assert said(reply) == ("so", '{"a": [1]}', [], "stop")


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
def test_the_peers_spellings_of_a_regex_and_a_choice(agent, fields, text):
    assert said(ask(agent, "so</think>1 c++!", **fields)) == ("so", text, [], "stop")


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
        ask(agent, "", **fields)


def test_a_schema_that_says_it_is_not_strict_is_enforced_as_far_as_it_can_be(agent):
    def asked(**stated):
        schema = {"type": "array", "uniqueItems": True}
        form = {"type": "json_schema", "json_schema": {"name": "set", "schema": schema, **stated}}
        return ask(agent, "</think>[1] more", response_format=form)["text"]

    assert asked(strict=False) == "[1]"
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        asked()


def test_every_delta_has_the_attribute_that_code_for_sglang_reads(agent):
    agent.director.says("so</think>yes")
    chunks = agent.client.chat.completions.create(model="any", messages=MESSAGES, stream=True)
    assert "".join(chunk.choices[0].delta.reasoning_content or "" for chunk in chunks) == "so"


def test_a_whole_number_may_be_written_with_a_point(agent):
    assert ask(agent, "1234567", max_tokens=3.0, top_k=20.0)["reasoning"] == "123"


def test_a_seed_of_minus_one_is_a_fresh_one(agent):
    first, second = (ask(agent, "", seed=-1, max_tokens=12, temperature=9, also_streamed=False) for _ in range(2))
    assert first["tokens"] != second["tokens"]


def test_a_token_limit_of_minus_one_is_none(agent):
    assert ask(agent, "1234567</think>a", max_tokens=-1)["reasoning"] == "1234567"


def test_a_long_prompt_is_refused_in_the_words_that_make_agents_compact(agent):
    with pytest.raises(openai.BadRequestError, match="this model's maximum context length is 2048 tokens") as caught:
        ask(agent, "", messages=[{"role": "user", "content": "7" * 3000}])
    assert caught.value.code == "context_length_exceeded"


def test_the_vocabulary_is_compiled_before_any_request(agent_folder):
    with server_thread(agent_folder, context_length=64, speculative_algorithm="NONE") as fresh:
        assert fresh.front_end.constraint_builder.matchers.backend._vocabulary is not None


def test_a_grammar_that_fails_midway_ends_only_its_own_request(agent, monkeypatch):
    def fail(matcher, token):
        raise RequestError("too complex")

    monkeypatch.setattr(RewindableMatcher, "accept_token", fail)
    agent.director.says("so</think>{}")
    request = {"model": "any", "messages": MESSAGES, "response_format": {"type": "json_object"}}
    with pytest.raises(openai.BadRequestError, match="too complex"):
        agent.client.chat.completions.create(**request)
    with pytest.raises(openai.APIError, match="too complex"):
        list(agent.client.chat.completions.create(**request, stream=True))
    assert ask(agent, "so</think>{}")["text"] == "{}"


def test_every_part_of_every_role_reaches_the_prompt_in_order(agent):
    def parts(name):
        return [{"type": "text", "text": f"{name}1", "cache_control": {}}, {"type": "text", "text": f"{name}2"}]

    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"x": 7}'}}
    messages = [
        *({"role": role, "content": parts(role[0])} for role in ("system", "developer", "user", "assistant")),
        {"role": "assistant", "content": None, "reasoning": "why", "tool_calls": [call]},
        {"role": "tool", "content": parts("t"), "tool_call_id": "a"},
    ]
    ask(agent, "a", messages=messages, tools=[*TOOLS, {"type": "web_search"}])
    rest = agent.director.prompt
    for part in ("wait", "s1s2", "d1d2", "u1u2", "a1a2", "why", xml_call("add", x=7), "t1t2"):
        rest = rest[rest.index(part) :]


def test_earlier_reasoning_may_be_a_part_and_text_a_bare_string(agent):
    content = [{"type": "thinking", "thinking": "why"}, "It is ", {"type": "text", "text": "red"}]
    ask(agent, "a", messages=[*MESSAGES, {"role": "assistant", "content": content}])
    assert "<think>\nwhy\n</think>\n\nIt is red" in agent.director.prompt


def test_a_final_message_is_continued(agent):
    messages = [*MESSAGES, {"role": "assistant", "content": "It is "}]
    assert said(ask(agent, " red", messages=messages, continue_final_message=True)) == (None, " red", [], "stop")
    assert agent.director.prompt.endswith("</think>\n\nIt is ")


@contextmanager
def plain_and_drafting(plain, folder):
    """Asks a plain server, and one whose drafts are the script, in blocks of 16. The replies must be equal."""
    fixed = {"speculative_num_draft_tokens": WIDTH, "speculative_verify": "fixed"}
    with server_thread(folder, context_length=plain.front_end.info.max_model_len, **fixed) as drafting:
        drafting.director, truths = Director(drafting.front_end), []
        steer(drafting.front_end.client.engine, truths, 1)

        def ask_both(script, **fields):
            """Also gives the steps after the first that the drafting server took."""
            fields |= {"logprobs": True, "also_streamed": False}
            expected = ask(plain, script, **fields)
            truths[:] = [plain.director.prompt_ids + plain.director.tokens + [7] * WIDTH]
            before = drafting.front_end.client.engine.speculator.rounds
            assert ask(drafting, script, **fields) == expected
            return expected, drafting.front_end.client.engine.speculator.rounds - before

        yield ask_both


@pytest.fixture(scope="module")
def both(agent, agent_folder):
    with plain_and_drafting(agent, agent_folder) as ask_both:
        yield ask_both


def test_an_end_inside_a_block_while_thinking_is_counted_as_in_plain_decoding(both):
    reply, rounds = both("12</s>3456</think>7")
    assert (said(reply), reply["usage"], rounds) == (("12", "", [], "stop"), (3, 3), 1)


@pytest.mark.parametrize("as_call", [False, True])
def test_a_forbidden_token_is_rejected_wherever_thinking_ends_in_a_block(both, as_call):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    strict = tool("f", strict=True, **schema)
    demand = {"tools": [strict], "tool_choice": strict} if as_call else {"guided_json": schema}
    for position in range(1, WIDTH + 1):  # the first token comes from the prompt's step
        reply, rounds = both("7" * position + "</think>" + ("N" if position % 2 else "{{"), **demand)
        assert reply["reasoning"] == "7" * position and rounds <= reply["usage"][1] - position
        assert json.loads(reply["calls"][0][1] if as_call else reply["text"]) in ({"a": 1}, {"a": 2})


def test_a_strict_call_is_held_to_its_schema_inside_a_block(both):
    reply, rounds = both(f"so</think>Yes. {xml_call('Vote', agree=True, colour='green')}", tools=[VOTE])
    assert json.loads(reply["calls"][0][1])["colour"] in ("red", "blue")
    assert reply["text"].startswith("Yes.") and rounds < reply["usage"][1] - 50


def test_a_budget_closes_thinking_inside_a_block(both, agent):
    reply, rounds = both("7" * 40, thinking_token_budget=10, max_tokens=20, ignore_eos=True)
    assert agent.front_end.tokenizer.token_bytes(reply["tokens"][10]) == b"</think>"
    assert (reply["reasoning"], reply["usage"], rounds) == ("7" * 10, (10, 20), 10) and reply["text"]
