"""Brings chat messages from the forms that clients send to the one that every template reads."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from longstride.errors import RequestError
from longstride.frontend.schemas import parse_json

Message = dict[str, Any]

MAX_MESSAGES = 2**15
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# What a part holds, by its type in the APIs of OpenAI, Anthropic and MCP.
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "an image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "a video"),
    **dict.fromkeys(("file", "input_file", "document"), "a file"),
}


def plain_messages(messages: object, part_separator: str) -> list[Message]:
    """Content becomes one string, and a tool call's arguments a dict. Other keys pass through unless null."""
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
        raise RequestError(f"messages must be a list of at least one message, and at most {MAX_MESSAGES}")
    plain = [_plain_message(each, f"messages[{index}]", part_separator) for index, each in enumerate(messages)]
    return _results_in_order(plain)


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """A later one keeps its place, so that the prompt before it stays cached.

    It joins the message before it, since a new user turn would make a template drop the reasoning of a tool loop.
    """
    groups: list[list[Message]] = []
    for message in messages:
        if message["role"] != "system" or not groups:
            groups.append([message])
        elif groups[-1][0]["role"] == "assistant":
            groups.append([message | {"role": "user"}])
        else:
            groups[-1].append(message)
    return [group[0] | {"content": "\n\n".join(each["content"] for each in group)} for group in groups]


def with_a_user_message(messages: list[Message]) -> list[Message]:
    """Agents that compact their history can be left with none."""
    if any(message["role"] == "user" for message in messages):
        return messages
    start = int(messages[0]["role"] == "system")
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def _plain_message(message: object, where: str, part_separator: str) -> Message:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be an object with a role and content")
    plain = {key: value for key, value in message.items() if value is not None}
    role = plain.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}")
    plain["role"] = _ROLES[role]
    content, thought = plain.get("content", "" if role in ("assistant", "tool") else None), ""
    if role == "assistant" and isinstance(content, list | tuple):
        thought = "".join(filter(None, map(_thought, content)))
        content = [part if _thought(part) is None else "" for part in content]
    read_parts = tool_result_parts if role == "tool" else text_parts
    plain["content"] = part_separator.join(read_parts(content, f"{where}.content"))
    thought = plain["reasoning"] if isinstance(plain.get("reasoning"), str) and not thought else thought
    if thought and not plain.get("reasoning_content"):
        plain["reasoning_content"] = thought
    if calls := plain.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list")
        plain["tool_calls"] = [_plain_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return plain


def _thought(part: object) -> str | None:
    match part:
        case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "reasoning": str(text)}:
            return text
    return None


def text_parts(content: object, where: str) -> list[str]:
    """Those that are not empty."""
    content = [content] if isinstance(content, str) else content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of text parts")
    texts = []
    for index, part in enumerate(content):
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case str():
                texts.append(part)
            case {"type": str(kind)} if kind != "text":
                raise RequestError(f"{where}[{index}] has the type {kind!r}, which is not supported; send only text")
            case _:
                raise RequestError(f'{where}[{index}] must look like {{"type": "text", "text": "..."}}')
    return list(filter(None, texts))


def tool_result_parts(content: object, where: str) -> list[str]:
    """The texts of a tool's result, with a note for each image or other medium.

    A client cannot take a result out of its history, so refusing one would end the conversation.
    """
    if isinstance(content, list | tuple):
        content = [media_note(part) or part for part in content]
    return text_parts(content, where)


def media_note(part: object) -> str | None:
    match part:
        case {"type": str(kind)} if kind in _MEDIA:
            return f"[The tool returned {_MEDIA[kind]}, which is left out because this model reads only text.]"
    return None


def _plain_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} must hold a function with a name")
    # A call that was cut off or garbled stays in a client's history, where it must not fail every later turn.
    arguments = function.get("arguments")
    with suppress(ValueError):
        while isinstance(arguments, str):
            arguments = parse_json(arguments)
    return {**call, "function": {**function, "arguments": arguments if isinstance(arguments, Mapping) else {}}}


def _results_in_order(messages: list[Message]) -> list[Message]:
    """Templates show no ids, so only its place ties a result to its call."""
    ordered: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        calls = ordered[-1].get("tool_calls", ()) if ordered and role == "tool" else ()
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: places.get(str(message.get("tool_call_id")), len(calls)))
    return ordered
