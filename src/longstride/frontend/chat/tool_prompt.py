"""Writes tools, earlier calls and their results in the way that a model's template can show them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from longstride.frontend.chat.messages import Message
from longstride.frontend.parsers.parts import CALL, END_CALL, GRANITE_CALL
from longstride.frontend.parsers.tool_formats import ToolFormatName

_INSTRUCTIONS = (
    "These functions are available, one a line:\n{tools}\n\n"
    'To call one, write {call}\n{{"name": "its name", "arguments": {{"a parameter": "its value"}}}}\n{end}\n'
    "Its result then arrives in a <tool_response>."
)


def with_calls_for_template(messages: list[Message], form: ToolFormatName) -> list[Message]:
    """Earlier calls and results, as the templates of that format take them. What is offered now plays no part."""
    match form:
        case "generic":
            return [_in_text(message) for message in messages]
        case "granite":
            return [_with_granite_calls(message) for message in messages]
        case "llama3":
            return _with_single_calls(messages)
    return messages


def with_tools_in_text(messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """The generic prompt, for a template without a format that we read: the system message describes the tools."""
    if not tools:
        return messages
    lines = "\n".join(_json(tool["function"]) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=lines, call=CALL, end=END_CALL)
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, first, *rest]


def _in_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    return _with_calls_as(message, [f"{CALL}\n{_json(call)}\n{END_CALL}" for call in _calls(message)])


def _with_granite_calls(message: Message) -> Message:
    """Granite's template shows only a message's content."""
    calls = _calls(message)
    return _with_calls_as(message, [GRANITE_CALL + _json(calls)]) if calls else message


def _with_single_calls(messages: list[Message]) -> list[Message]:
    """Llama 3's template takes one call a message, and shows no text beside it. Each result follows its call."""
    split: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        count = 1 if message["role"] == "tool" else len(waiting)
        split += waiting[:count]
        del waiting[:count]
        calls = message.get("tool_calls", ())
        waiting += [message | {"content": "", "tool_calls": [call]} for call in calls]
        if message["content"] or not calls:
            split.append(_with_calls_as(message, []))
    return split + waiting


def _calls(message: Message) -> list[dict[str, Any]]:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [{"name": function["name"], "arguments": function["arguments"]} for function in functions]


def _with_calls_as(message: Message, texts: list[str]) -> Message:
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return kept | {"content": "\n".join(filter(None, [message["content"], *texts]))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
