"""Reads prompts from a user's file. Each prompt is the part of a request's body that holds it."""

import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from longstride.frontend.datasets.records import read_records

PromptBody = dict[str, Any]  # {"prompt": ...} for a completion, or {"messages": ...} for a chat

_PROMPT_KEYS = ("messages", "prompt", "question")  # the first that a record has counts
_EXAMPLE = '{"prompt": "Hello"}'


class FlagNames(NamedTuple):
    """The names of a command's options, for error messages."""

    file: str  # the one that names the file
    chat: str  # the one that chooses between chat and completion


def read_prompts(file: Path, *, chat: bool | None, flags: FlagNames) -> list[PromptBody]:
    """Unless `chat` decides, a `prompt` is a completion, and a `question`, `messages` or line of text is a chat."""
    parse = partial(_parse_prompt, chat=chat, chat_flag=flags.chat)
    return read_records(file, parse, _EXAMPLE, flags.file, text_key="question")


def single_turn_chat(text: str) -> PromptBody:
    """Returns a chat of one user message."""
    return {"messages": [{"role": "user", "content": text}]}


def _parse_prompt(record: dict[str, Any], *, chat: bool | None, chat_flag: str) -> PromptBody:
    keys = [key for key in _PROMPT_KEYS if record.get(key)]
    if not keys:
        raise ValueError(f"needs a prompt, a question or messages, not empty; its keys are {list(record)}")
    key = keys[0]
    value = record[key]

    if isinstance(value, str) and key != "messages":
        if chat is None:
            chat = key == "question"
        return single_turn_chat(value) if chat else {"prompt": value}

    if _is_message_list(value):
        if chat is False:
            raise ValueError(f"has messages, which can only be a chat; leave out {chat_flag}")
        return {"messages": _without_final_reply(value)}

    if key == "prompt" and _is_token_list(value):
        if chat:
            raise ValueError(f"has token ids, which cannot be a chat; leave out {chat_flag}")
        return {"prompt": value}

    expected = "a list of objects with a role and content" if key == "messages" else "a string"
    raise ValueError(f"has {json.dumps(value)[:40]} as its {key}, which must be {expected}")


def _is_message_list(value: object) -> bool:
    if not isinstance(value, list):
        return False
    return all(isinstance(message, dict) and "role" in message for message in value)


def _is_token_list(value: object) -> bool:
    if not isinstance(value, list):
        return False
    return all(type(token) is int for token in value)


def _without_final_reply(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Training sets end each conversation with the assistant's reply, which is the model's to give."""
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        return messages[:-1]
    return messages
