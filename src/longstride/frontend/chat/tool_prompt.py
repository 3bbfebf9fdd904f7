"""Writes tools, earlier tool calls and their results in the way that a model's template can show them."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from longstride.frontend.chat.messages import Message
from longstride.frontend.tokenization.markers import END_TOOL_CALL, GRANITE_TOOL_CALL, TOOL_CALL
from longstride.frontend.tool_calling.formats import ToolFormatName

_GENERIC_INSTRUCTIONS = (
    "These functions are available, one a line:\n{tools}\n\n"
    'To call one, write {start}\n{{"name": "its name", "arguments": {{"a parameter": "its value"}}}}\n{end}\n'
    "Its result then arrives in a <tool_response>."
)


def adapt_tool_history(messages: list[Message], tool_format: ToolFormatName) -> list[Message]:
    """Rewrites earlier calls and results as the templates of that format take them, whatever is offered now."""
    match tool_format:
        case "generic":
            return [_as_generic_text(message) for message in messages]
        case "granite":
            return [_as_granite_text(message) for message in messages]
        case "llama3":
            return _split_parallel_calls(messages)
    return messages


def inline_tools(messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Describes the tools in the system message, for a template that has no tool format which we can parse."""
    if not tools:
        return messages
    definitions = "\n".join(_to_json(tool["function"]) for tool in tools)
    instructions = _GENERIC_INSTRUCTIONS.format(tools=definitions, start=TOOL_CALL, end=END_TOOL_CALL)

    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    system_message = first | {"content": f"{first['content']}\n\n{instructions}"}
    return [system_message, *rest]


def _as_generic_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    texts = [f"{TOOL_CALL}\n{_to_json(call)}\n{END_TOOL_CALL}" for call in _names_and_arguments(message)]
    return _replace_calls(message, texts)


def _as_granite_text(message: Message) -> Message:
    """Granite's template shows only a message's content."""
    calls = _names_and_arguments(message)
    if not calls:
        return message
    return _replace_calls(message, [GRANITE_TOOL_CALL + _to_json(calls)])


def _split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Llama 3's template takes one call a message, and shows no text beside it. Each result follows its call."""
    split: list[Message] = []
    waiting_calls: deque[Message] = deque()
    for message in messages:
        if message["role"] != "tool":
            split += waiting_calls
            waiting_calls.clear()
        elif waiting_calls:
            split.append(waiting_calls.popleft())

        calls = message.get("tool_calls", ())
        for call in calls:
            waiting_calls.append(message | {"content": "", "tool_calls": [call]})
        if message["content"] or not calls:
            split.append(_replace_calls(message, texts=[]))

    split += waiting_calls
    return split


def _names_and_arguments(message: Message) -> list[dict[str, Any]]:
    calls = []
    for call in message.get("tool_calls", ()):
        function = call["function"]
        calls.append({"name": function["name"], "arguments": function["arguments"]})
    return calls


def _replace_calls(message: Message, texts: list[str]) -> Message:
    """Returns the message without its `tool_calls`, and with these texts after its content."""
    lines = [text for text in (message["content"], *texts) if text]
    replaced = message | {"content": "\n".join(lines)}
    replaced.pop("tool_calls", None)
    return replaced


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
