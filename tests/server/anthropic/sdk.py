"""Calls /v1/messages through Anthropic's own SDK."""

import anthropic
from anthropic.types import Message

from tests.server.raw_requests import USER_MESSAGE
from tests.server.running import NO_CERTIFICATES, TIMEOUT_SECONDS

THINKING = {"type": "enabled", "budget_tokens": 1024}
ADD_TOOL = {
    "name": "add",
    "description": "Adds.",
    "input_schema": {
        "type": "object",
        "properties": {"x": {"enum": [1, 2]}, "label": {"const": "a"}},
        "required": ["x"],
    },
    "cache_control": {"type": "ephemeral"},
}


def anthropic_client(server):
    http_client = anthropic.DefaultHttpxClient(verify=NO_CERTIFICATES)
    return anthropic.Anthropic(
        base_url=server.url, api_key="unused", max_retries=0, timeout=TIMEOUT_SECONDS, http_client=http_client
    )


def create_message(server, client, script, **fields):
    """Has the model say `script`, and returns the whole message. The SDK's sum of the stream must equal it."""
    server.director.set_output(script)
    request = {
        "model": "any",
        "max_tokens": 300,
        "messages": [USER_MESSAGE],
        "extra_body": {"seed": 1},
        **fields,
    }
    message = client.messages.create(**request)
    Message.model_validate(message.to_dict())
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()

    assert summarize_blocks(streamed) == summarize_blocks(message)
    assert streamed.stop_reason == message.stop_reason
    assert streamed.stop_sequence == message.stop_sequence
    assert streamed.usage.output_tokens == message.usage.output_tokens
    assert count_prompt_tokens(streamed) == count_prompt_tokens(message)
    assert all(block.signature for block in streamed.content if block.type == "thinking")
    return message


def summarize_blocks(message):
    """Returns the type and the content of each block, without ids."""
    return [_summarize_block(block) for block in message.content]


def count_prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def _summarize_block(block):
    if block.type == "tool_use":
        return block.type, block.name, block.input
    if block.type == "thinking":
        return block.type, block.thinking
    return block.type, block.text
