"""Writes tools, earlier tool calls and their results in the way that a model's template can show them."""

import hashlib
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
_MISTRAL_ID_LENGTH = 9


def adapt_tool_history(messages: list[Message], tool_format: ToolFormatName) -> list[Message]:
    """Rewrites earlier calls and results as the templates of that format take them, whatever is offered now."""
    match tool_format:
        case "generic":
            return [_as_generic_text(message) for message in messages]
        case "granite":
            return [_as_granite_text(message) for message in messages]
        case "llama3":
            return _split_parallel_calls(messages)
        case "harmony":
            messages = _with_stray_results_as_text(messages)
            return _split_parallel_calls([_with_harmony_thinking(message) for message in messages])
        case "gemma4":
            return _with_gemma_thoughts(_with_stray_results_as_text(messages))
        case "mistral" | "mistral_named":
            return [_with_mistral_ids(message) for message in messages]
    return messages


def adapt_tools(tools: list[dict[str, Any]], tool_format: ToolFormatName) -> list[dict[str, Any]]:
    """Rewrites the tools' definitions as the templates of that format take them."""
    if tool_format != "harmony":
        return tools
    return [tool | {"function": _as_harmony_function(tool["function"])} for tool in tools]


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


def _with_stray_results_as_text(messages: list[Message]) -> list[Message]:
    """Gemma's and gpt-oss's templates have no place for a result whose call an agent has cut from its history."""
    adapted = []
    follows_calls = False
    for message in messages:
        if message["role"] != "tool":
            follows_calls = "tool_calls" in message
        elif not follows_calls:
            message = _as_generic_text(message)
        adapted.append(message)
    return adapted


def _as_harmony_function(function: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss's template fails without a description, and at the default of a choice unless that is a string."""
    function = {"description": ""} | function
    match function:
        case {"parameters": {"properties": dict(properties)} as parameters}:
            properties = {name: _with_textual_default(schema) for name, schema in properties.items()}
            return function | {"parameters": {**parameters, "properties": properties}}
    return function


def _with_textual_default(schema: object) -> object:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    is_choice = schema.get("enum") or schema.get("oneOf")
    return schema | {"default": _to_json(schema["default"])} if is_choice else schema


def _with_harmony_thinking(message: Message) -> Message:
    """gpt-oss's template shows one text before a call, under the key `thinking`."""
    if "tool_calls" not in message:
        return message
    reasoning = message.get("reasoning_content") or message.get("thinking")
    return message | {"content": "", "thinking": _join_texts(reasoning, message["content"])}


def _with_gemma_thoughts(messages: list[Message]) -> list[Message]:
    """Gemma's template writes the text of a message with calls after their results, and then closes the model's turn.

    In the turn that is still going on, that text therefore joins the reasoning.
    """
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    turn_start = max(user_indices, default=-1) + 1

    adapted = messages[:turn_start]
    for message in messages[turn_start:]:
        if "tool_calls" in message and message["content"]:
            thought = _join_texts(message.get("reasoning_content"), message["content"])
            message = message | {"content": "", "reasoning": thought, "reasoning_content": thought}
        adapted.append(message)
    return adapted


def _join_texts(*texts: object) -> str:
    return "\n\n".join(str(text) for text in texts if text)


def _with_mistral_ids(message: Message) -> Message:
    """Mistral's templates refuse the id of a call unless it has nine letters or digits."""

    def shorten(call_id: object) -> str:
        text = str(call_id)
        if len(text) == _MISTRAL_ID_LENGTH and text.isalnum():
            return text
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_MISTRAL_ID_LENGTH]

    if message["role"] == "tool":
        return message | {"tool_call_id": shorten(message.get("tool_call_id"))}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": shorten(call.get("id"))} for call in message["tool_calls"]]}
    return message


def _split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Rewrites a chat for a template that takes one call a message, with no content. Each result follows its call."""
    split: list[Message] = []
    waiting_calls: deque[Message] = deque()
    for message in messages:
        if message["role"] != "tool":
            split += waiting_calls
            waiting_calls.clear()
        elif waiting_calls:
            split.append(waiting_calls.popleft())

        calls = message.get("tool_calls", ())
        for index, call in enumerate(calls):
            single = message | {"content": "", "tool_calls": [call]}
            if index > 0:
                single.pop("thinking", None)
            waiting_calls.append(single)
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
