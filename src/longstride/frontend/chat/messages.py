"""Normalizes chat messages, from the forms that clients send to the one that every template reads."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from longstride.errors import RequestError
from longstride.frontend.chat.content_parts import ImagePart, input_parts, reasoning_of_part, refuse_image, text_parts
from longstride.frontend.schemas.json_values import parse_json

Message = dict[str, Any]
WriteImage = Callable[[ImagePart], str]  # returns the text that takes an image's place

MAX_MESSAGES = 2**15

# The role that a template sees for each role that a client may send.
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}


def normalize_messages(messages: object, part_separator: str, write_image: WriteImage = refuse_image) -> list[Message]:
    """Makes each content one string, and each tool call's arguments a dict. Other keys pass through unless null."""
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
        raise RequestError(f"messages must be a list of at least one message, and at most {MAX_MESSAGES}")
    normalized = []
    for index, message in enumerate(messages):
        normalized.append(_normalize_message(message, f"messages[{index}]", part_separator, write_image))
    return _sort_tool_results(normalized)


def merge_system_messages(messages: list[Message]) -> list[Message]:
    """Rewrites a chat for a template that takes a system message only at the start.

    A later system message keeps its place, so that the prompt before it stays cached. It joins the message before it,
    since a new user turn would make a template drop the reasoning of a tool loop.
    """
    groups: list[list[Message]] = []
    for message in messages:
        if message["role"] != "system" or not groups:
            groups.append([message])
        elif groups[-1][0]["role"] == "assistant":
            groups.append([message | {"role": "user"}])
        else:
            groups[-1].append(message)
    return [_join_messages(group) for group in groups]


def ensure_user_message(messages: list[Message]) -> list[Message]:
    """Adds an empty user message if there is none. Agents that compact their history can be left without one."""
    if any(message["role"] == "user" for message in messages):
        return messages
    index = 1 if messages[0]["role"] == "system" else 0
    return [*messages[:index], {"role": "user", "content": ""}, *messages[index:]]


def move_system_message(messages: list[Message], *, to_last_user: bool) -> list[Message]:
    """Puts the system message's text in front of the first or the last user message, for a template that drops it."""
    if messages[0]["role"] != "system":
        return messages
    system, *rest = ensure_user_message(messages)
    user_indices = [index for index, message in enumerate(rest) if message["role"] == "user"]
    index = user_indices[-1] if to_last_user else user_indices[0]
    rest[index] = rest[index] | {"content": f"{system['content']}\n\n{rest[index]['content']}"}
    return rest


def alternate_turns(messages: list[Message]) -> list[Message]:
    """Rewrites a chat for a template in which the user speaks first, and nobody speaks twice in a row.

    Neighbours with the same role are joined. Elsewhere, as between a tool's result and a user message, the other side
    gets a blank turn. As in Mistral's templates, calls and their results are no turns.
    """
    turns: list[list[Message]] = []
    speaker = "assistant"
    for message in messages:
        if not _is_turn(message):
            turns.append([message])
        elif message["role"] != speaker:
            turns.append([message])
            speaker = message["role"]
        elif turns and _is_turn(turns[-1][0]):
            turns[-1].append(message)
        else:
            other_role = "assistant" if speaker == "user" else "user"
            turns.append([{"role": other_role, "content": " "}])  # some templates refuse an empty one
            turns.append([message])
    return [_join_messages(turn) for turn in turns]


def fill_empty_replies(messages: list[Message]) -> list[Message]:
    """Makes an empty reply blank, for a template that would refuse every later turn. A last one may be continued."""
    filled = []
    for message in messages[:-1]:
        is_empty_reply = message["role"] == "assistant" and _is_turn(message) and not message["content"]
        filled.append(message | {"content": " "} if is_empty_reply else message)
    return [*filled, messages[-1]]


def _is_turn(message: Message) -> bool:
    return message["role"] in ("user", "assistant") and "tool_calls" not in message


def _join_messages(messages: list[Message]) -> Message:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages)}


def _normalize_message(given: object, where: str, part_separator: str, write_image: WriteImage) -> Message:
    if not isinstance(given, Mapping):
        raise RequestError(f"{where} must be an object with a role and content")
    message = {key: value for key, value in given.items() if value is not None}

    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}")
    message["role"] = _ROLES[role]
    if role in ("assistant", "tool"):
        message.setdefault("content", "")

    reasoning = _read_reasoning(message)
    message["content"] = part_separator.join(_read_content(message, f"{where}.content", write_image))
    if reasoning and not message.get("reasoning_content"):
        message["reasoning_content"] = reasoning

    tool_calls = message.pop("tool_calls", None)
    if tool_calls:
        message["tool_calls"] = _normalize_tool_calls(tool_calls, f"{where}.tool_calls")
    return message


def _read_reasoning(message: Message) -> str:
    """Returns the reasoning in the parts of an assistant's content, or else that under the key `reasoning`."""
    content = message.get("content")
    if message["role"] == "assistant" and isinstance(content, list | tuple):
        reasoning = "".join(reasoning_of_part(part) or "" for part in content)
        if reasoning:
            return reasoning
    stated = message.get("reasoning")
    return stated if isinstance(stated, str) else ""


def _read_content(message: Message, where: str, write_image: WriteImage) -> list[str]:
    content = message.get("content")
    if message["role"] != "assistant":
        parts = input_parts(content, where, is_tool_result=message["role"] == "tool")
        return [part if isinstance(part, str) else write_image(part) for part in parts]

    if isinstance(content, list | tuple):
        # Reasoning parts are emptied and not removed, so that an error gives the right index.
        content = [part if reasoning_of_part(part) is None else "" for part in content]
    return text_parts(content, where)


def _normalize_tool_calls(calls: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{where} must be a list")

    normalized = []
    for index, call in enumerate(calls):
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise RequestError(f"{where}[{index}] must hold a function with a name")
        arguments = _parse_arguments(function.get("arguments"))
        normalized.append({**call, "function": {**function, "arguments": arguments}})
    return normalized


def _parse_arguments(arguments: object) -> Mapping[str, Any]:
    """A call that was truncated or garbled stays in a client's history, where it must not fail every later turn."""
    with suppress(ValueError):
        while isinstance(arguments, str):  # some clients encode them twice
            arguments = parse_json(arguments)
    return arguments if isinstance(arguments, Mapping) else {}


def _sort_tool_results(messages: list[Message]) -> list[Message]:
    """Puts results in the order of their calls. Templates show no ids, so only its place ties a result to its call."""
    ordered: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        if role == "tool" and ordered:
            ordered += _in_order_of_calls(list(group), ordered[-1].get("tool_calls", ()))
        else:
            ordered += group
    return ordered


def _in_order_of_calls(results: list[Message], calls: Sequence[Mapping[str, Any]]) -> list[Message]:
    """A result that belongs to none of the calls goes last."""
    index_of_call = {str(call.get("id")): index for index, call in enumerate(calls)}

    def call_index(result: Message) -> int:
        return index_of_call.get(str(result.get("tool_call_id")), len(calls))

    return sorted(results, key=call_index)
