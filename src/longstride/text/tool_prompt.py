"""Offers tools to a model whose template has no place for them, or none that we can read calls from."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from longstride.text.messages import Message
from longstride.text.parts import CALL, END_CALL

_INSTRUCTIONS = (
    "These functions are available, one a line:\n{tools}\n\n"
    'To call one, write {call}\n{{"name": "its name", "arguments": {{"a parameter": "its value"}}}}\n{end}\n'
    "Its result then arrives in a <tool_response>."
)


def with_tools_in_text(messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """The system message describes the tools, and earlier calls and their results become text."""
    if not tools:
        return messages
    lines = "\n".join(_json(tool["function"]) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=lines, call=CALL, end=END_CALL)
    first, *rest = map(_in_text, messages)
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, first, *rest]


def _in_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    texts = [message["content"]]
    for call in message.get("tool_calls", ()):
        texts.append(f"{CALL}\n{_json({key: call['function'][key] for key in ('name', 'arguments')})}\n{END_CALL}")
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return kept | {"content": "\n".join(filter(None, texts))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
