"""A chat completion returns reasoning apart from its content, and a request can turn it off or limit it."""

import pytest

from tests.server.openai.sdk import Message, chat
from tests.server.raw_requests import USER_MESSAGE


def test_reasoning_and_content_are_apart_and_counted(agent):
    result = chat(agent, "123\n</think>\n\n8")
    assert result.message == Message(reasoning="123", text="8")
    assert result.num_reasoning_tokens == 4
    assert result.num_completion_tokens == 9


def test_a_limit_inside_the_reasoning_leaves_no_content(agent):
    result = chat(agent, "1234567</think>8", max_tokens=5)
    assert result.message == Message(reasoning="12345", finish_reason="length")
    assert result.num_reasoning_tokens == 5
    assert result.num_completion_tokens == 5


def test_with_thinking_off_the_output_is_content(agent):
    result = chat(agent, "1234567</think>8", max_tokens=5, chat_template_kwargs={"enable_thinking": False})
    assert result.message == Message(text="12345", finish_reason="length")
    assert result.num_reasoning_tokens == 0
    assert result.num_completion_tokens == 5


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
def test_each_alias_switches_or_limits_the_reasoning(agent, fields, reasoning):
    result = chat(agent, "1234</think>5", max_tokens=6, **fields)
    assert result.message.reasoning == reasoning


def test_every_delta_has_the_attribute_that_code_for_sglang_reads(agent):
    agent.director.set_output("so</think>yes")
    chunks = agent.client.chat.completions.create(model="any", messages=[USER_MESSAGE], stream=True)
    texts = [chunk.choices[0].delta.reasoning_content for chunk in chunks]
    assert "".join(text or "" for text in texts) == "so"


def test_earlier_reasoning_may_be_a_content_part_and_text_a_bare_string(agent):
    content = [{"type": "thinking", "thinking": "why"}, "It is ", {"type": "text", "text": "red"}]
    chat(agent, "a", messages=[USER_MESSAGE, {"role": "assistant", "content": content}])
    assert "<think>\nwhy\n</think>\n\nIt is red" in agent.director.prompt
