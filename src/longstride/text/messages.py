"""Brings chat messages from the forms that clients send to the one that every template reads."""

import json
from collections.abc import Mapping
from typing import Any

from longstride.errors import RequestError

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def plain_messages(messages: object) -> list[dict[str, Any]]:
    """Content becomes one string, and a tool call's arguments a dict. Other keys pass through unless null."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message")
    return [_plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain_message(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be an object with a role and content")
    plain = {key: value for key, value in message.items() if value is not None}
    role = plain.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}")
    plain["role"] = _ROLES[role]
    plain["content"] = _text(plain.get("content", "" if role == "assistant" else None), f"{where}.content")
    if calls := plain.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list")
        plain["tool_calls"] = [_plain_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return plain


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of text parts")
    texts = []
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise RequestError(f"{where}[{index}] has the type {kind!r}, which is not supported; send only text")
            case _:
                raise RequestError(f'{where}[{index}] must look like {{"type": "text", "text": "..."}}')
    return "".join(texts)


def _plain_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} must hold a function with a name")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise RequestError(f"{where}.function.arguments must be a JSON object")
    return {**call, "function": {**function, "arguments": arguments}}
