"""Anthropic's Messages API, mostly through its own SDK."""

from functools import partial

import anthropic
import pytest
from pydantic import BaseModel

from longstride.server.anthropic.protocol import AnthropicMessagesRequest
from tests.frontend.agents import xml_call
from tests.server.anthropic.sdk import (
    ADD_TOOL,
    THINKING,
    anthropic_client,
    count_prompt_tokens,
    create_message,
    summarize_blocks,
)
from tests.server.raw_requests import USER_MESSAGE, post_for_json

ROUTE = "/v1/messages"
MESSAGES = [USER_MESSAGE]

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
DOCUMENT = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "at 6"}}
SEARCH_RESULT = {"type": "search_result", "source": "u", "title": "T", "content": [{"type": "text", "text": "at 6"}]}


@pytest.fixture(scope="module")
def client(agent):
    with anthropic_client(agent) as client:
        yield client


@pytest.fixture
def create(agent, client):
    return partial(create_message, agent, client)


def claude_code_system(turn):
    """Returns a system prompt whose first block changes with every request."""
    return [
        {"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"},
        {"type": "text", "text": "Add."},
    ]


def test_a_text_message_counts_its_tokens(create, agent, client):
    message = create("12345", system="Be brief.")
    assert summarize_blocks(message) == [("text", "12345")]
    assert message.stop_reason == "end_turn"
    assert message.usage.output_tokens == 6

    num_prompt_tokens = len(agent.director.prompt_ids)
    counted = client.messages.count_tokens(model="any", messages=MESSAGES, system="Be brief.")
    assert counted.input_tokens == num_prompt_tokens
    assert count_prompt_tokens(message) == num_prompt_tokens


def test_the_stop_reason_names_a_stop_sequence_or_the_limit(create):
    message = create("12345", stop_sequences=["9", "34"])
    assert summarize_blocks(message) == [("text", "12")]
    assert message.stop_reason == "stop_sequence"
    assert message.stop_sequence == "34"

    assert create("12345", max_tokens=2).stop_reason == "max_tokens"


def test_an_empty_output_has_no_blocks(create):
    assert create("</s>").content == []


def test_a_final_assistant_message_is_continued(create, agent):
    message = create(" red", messages=[USER_MESSAGE, {"role": "assistant", "content": "It is"}])
    assert summarize_blocks(message) == [("text", " red")]
    assert agent.director.prompt.endswith("It is")


@pytest.mark.parametrize("reminder_tag", ["", "<system-reminder>"])
def test_a_tool_loop_keeps_its_thinking_and_its_cached_prefix(create, agent, reminder_tag):
    fields = {
        "tools": [ADD_TOOL, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": THINKING,
    }
    script = f"so\n</think>\n\nTwice.{xml_call('add', x=1)}{xml_call('add', x=2)}"
    first = create(script, system=claude_code_system(1), **fields)
    first_prompt = agent.director.prompt
    assert first.stop_reason == "tool_use"
    assert summarize_blocks(first) == [
        ("thinking", "so"),
        ("text", "Twice."),
        ("tool_use", "add", {"x": 1}),
        ("tool_use", "add", {"x": 2}),
    ]

    # The results come out of order. A late instruction is a reminder beside them, or a system message.
    results = [
        {"type": "tool_result", "tool_use_id": first.content[3].id, "content": [{"type": "text", "text": "two"}]},
        {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "one"},
    ]
    messages = [
        USER_MESSAGE,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    if reminder_tag:
        results.append({"type": "text", "text": f"{reminder_tag}Hurry."})
    else:
        messages.append({"role": "system", "content": "Hurry."})

    second = create("</think>Done.", system=claude_code_system(2), messages=messages, **fields)
    assert agent.director.prompt == (
        f"{first_prompt}{script}</s>"
        f"<|turn|>tool:one</s><|turn|>tool:two\n\n{reminder_tag}Hurry.</s><|turn|>assistant:<think>\n"
    )
    assert second.usage.cache_read_input_tokens > 0
    assert count_prompt_tokens(second) == len(agent.director.prompt_ids)


@pytest.mark.parametrize(
    "tool_choice",
    [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "add"}],
)
def test_a_tool_choice_forces_a_valid_call(create, tool_choice):
    (block,) = create("No", tools=[ADD_TOOL], tool_choice=tool_choice).content
    assert block.name == "add"
    assert block.input["x"] in (1, 2)


def test_with_a_tool_choice_of_none_a_call_stays_text(create):
    call = xml_call("add", x=1)
    message = create(call, tools=[ADD_TOOL], tool_choice={"type": "none"})
    assert summarize_blocks(message) == [("text", call)]


def test_a_truncated_call_keeps_its_complete_values(create):
    message = create(xml_call("add", x=1, label="7" * 50), tools=[ADD_TOOL], max_tokens=80)
    assert summarize_blocks(message) == [("tool_use", "add", {"x": 1})]
    assert message.stop_reason == "max_tokens"


def test_a_garbled_call_has_no_valid_input(agent):
    script = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2"
    (block,) = post_for_json(agent, ROUTE, script, tools=[{"name": "f"}], max_tokens=200)["content"]
    assert list(block["input"]) == ["INVALID_JSON"]


def test_a_budget_ends_the_thinking(create):
    message = create("12345", thinking=THINKING | {"budget_tokens": 3}, max_tokens=8)
    assert summarize_blocks(message)[0] == ("thinking", "123")


def test_omitted_thinking_returns_to_the_prompt_through_its_signature(agent):
    thinking = {"type": "adaptive", "display": "omitted"}
    content = post_for_json(agent, ROUTE, "a secret</think>1", thinking=thinking)["content"]
    assert content[0]["thinking"] == ""

    post_for_json(agent, ROUTE, messages=[USER_MESSAGE, {"role": "assistant", "content": content}])
    assert "<think>\na secret\n</think>" in agent.director.prompt


def test_an_effort_reaches_the_template_and_leaves_thinking_off():
    request = AnthropicMessagesRequest.model_validate({"messages": MESSAGES, "output_config": {"effort": "low"}})
    assert request.to_chat().variables == {"enable_thinking": False, "reasoning_effort": "low"}


def test_the_sdk_parses_a_structured_output(agent, client):
    class Vote(BaseModel):
        agree: bool

    agent.director.set_output("No")
    message = client.messages.parse(model="any", max_tokens=100, messages=MESSAGES, output_format=Vote)
    assert isinstance(message.parsed_output, Vote)


@pytest.mark.parametrize(
    ("block", "rendered"),
    [
        (SEARCH_RESULT, "user:<search_result>\nsource: u\ntitle: T\nat 6\n</search_result>"),
        (DOCUMENT, "user:<document>\ntitle: T\nat 6\n</document>"),
        ({"type": "tool_result", "content": [SEARCH_RESULT]}, "tool:<search_result>\nsource: u\ntitle: T\nat 6\n"),
        ({"type": "tool_result", "content": [DOCUMENT]}, "tool:<document>\ntitle: T\nat 6\n"),
        ({"type": "tool_result", "is_error": True}, "tool:Error: the tool failed"),
        ({"type": "tool_result", "is_error": True, "content": "no file"}, "tool:Error: no file"),
        ({"type": "tool_result", "content": [IMAGE]}, "tool:[The tool returned an image"),
        ({"type": "tool_result", "content": [{"type": "document", "source": {"type": "url"}}]}, "returned a file"),
    ],
)
def test_a_content_block_reaches_the_prompt(agent, block, rendered):
    post_for_json(agent, ROUTE, messages=[{"role": "user", "content": [block]}])
    assert rendered in agent.director.prompt


def test_a_compaction_block_replaces_the_history_before_it(agent):
    messages = [
        USER_MESSAGE,
        {"role": "assistant", "content": [{"type": "compaction", "content": "a summary"}]},
        {"role": "user", "content": "go on"},
    ]
    post_for_json(agent, ROUTE, messages=messages)
    assert agent.director.prompt.startswith("<|turn|>user:a summary</s><|turn|>user:go on</s>")


@pytest.mark.parametrize(
    ("reason", "fields"),
    [
        ("'image'", {"messages": [{"role": "user", "content": [IMAGE]}]}),
        ("prompt is too long", {"messages": [{"role": "user", "content": "7" * 3000}]}),
        ("at least one", {"messages": []}),
        ("role", {"messages": [{"role": "tool", "content": ""}]}),
        ("max_tokens", {"max_tokens": "many"}),
        ("tool_choice", {"tools": [ADD_TOOL], "tool_choice": {"type": "tool", "name": "other"}}),
    ],
)
def test_an_error_has_anthropics_form(client, reason, fields):
    request = {"model": "any", "max_tokens": 1, "messages": MESSAGES, **fields}
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(**request)

    body = caught.value.body
    assert body["type"] == "error"
    assert body["error"]["type"] == "invalid_request_error"
    assert reason in body["error"]["message"]
