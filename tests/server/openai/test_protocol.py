"""What the fields of a chat completion do to its prompt and its sampling."""

import openai
import pytest

from tests.frontend.agents import xml_call
from tests.server.openai.sdk import TOOLS, Message, chat
from tests.server.raw_requests import USER_MESSAGE


def two_text_parts(prefix):
    return [
        {"type": "text", "text": f"{prefix}1", "cache_control": {}},
        {"type": "text", "text": f"{prefix}2"},
    ]


def test_every_part_of_every_role_reaches_the_prompt_in_order(agent):
    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"x": 7}'}}
    messages = [
        {"role": "system", "content": two_text_parts("s")},
        {"role": "developer", "content": two_text_parts("d")},
        {"role": "user", "content": two_text_parts("u")},
        {"role": "assistant", "content": two_text_parts("a")},
        {"role": "assistant", "content": None, "reasoning": "why", "tool_calls": [call]},
        {"role": "tool", "content": two_text_parts("t"), "tool_call_id": "a"},
    ]
    chat(agent, "a", messages=messages, tools=[*TOOLS, {"type": "web_search"}])

    rest = agent.director.prompt
    for text in ("wait", "s1s2", "d1d2", "u1u2", "a1a2", "why", xml_call("add", x=7), "t1t2"):
        assert text in rest
        rest = rest[rest.index(text) :]


def test_a_final_message_is_continued(agent):
    messages = [USER_MESSAGE, {"role": "assistant", "content": "It is "}]
    result = chat(agent, " red", messages=messages, continue_final_message=True)
    assert result.message == Message(text=" red")
    assert agent.director.prompt.endswith("</think>\n\nIt is ")


def test_a_whole_number_may_be_written_with_a_point(agent):
    result = chat(agent, "1234567", max_tokens=3.0, top_k=20.0)
    assert result.message.reasoning == "123"


def test_a_seed_of_minus_one_is_a_fresh_seed(agent):
    fields = {"seed": -1, "max_tokens": 12, "temperature": 9}
    first = chat(agent, "", check_stream=False, **fields)
    second = chat(agent, "", check_stream=False, **fields)
    assert first.token_ids != second.token_ids


def test_a_token_limit_of_minus_one_is_no_limit(agent):
    result = chat(agent, "1234567</think>a", max_tokens=-1)
    assert result.message.reasoning == "1234567"


def test_a_long_prompt_is_refused_in_the_words_that_make_agents_compact(agent):
    with pytest.raises(openai.BadRequestError, match="this model's maximum context length is 2048 tokens") as caught:
        chat(agent, "", messages=[{"role": "user", "content": "7" * 3000}])
    assert caught.value.code == "context_length_exceeded"
