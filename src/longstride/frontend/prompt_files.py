"""Prompts from a user's file. Each is the part of a request's body that holds it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from longstride.frontend.records import read_records

Prompt = dict[str, Any]  # {"prompt": ...} to be continued, or {"messages": ...} to be answered

_KEYS = ("messages", "prompt", "question")


class Flags(NamedTuple):
    """What a command calls the file, and the choice of `chat`."""

    file: str
    chat: str


def read_prompts(file: Path, *, chat: bool | None, flags: Flags) -> list[Prompt]:
    """Unless `chat` says otherwise, a `prompt` is continued, and a `question`, `messages` or line of text answered."""
    example = '{"prompt": "Hello"}'
    return read_records(file, lambda values: _prompt(values, chat, flags.chat), example, flags.file, "question")


def asked(text: str) -> Prompt:
    return {"messages": [{"role": "user", "content": text}]}


def _prompt(values: dict[str, Any], chat: bool | None, flag: str) -> Prompt:
    key = next((key for key in _KEYS if values.get(key)), None)
    if key is None:
        raise ValueError(f"needs a prompt, a question or messages, not empty; its keys are {list(values)}")
    value = values[key]
    if isinstance(value, str) and key != "messages":
        return asked(value) if (key == "question" if chat is None else chat) else {"prompt": value}
    if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
        if chat is False:
            raise ValueError(f"has messages, which can only be a chat; leave out {flag}")
        # Training sets end each conversation with its answer, which is the model's to give.
        return {"messages": value[:-1] if len(value) > 1 and value[-1]["role"] == "assistant" else value}
    if key == "prompt" and isinstance(value, list) and all(type(token) is int for token in value):
        if chat:
            raise ValueError(f"has token ids, which cannot be a chat; leave out {flag}")
        return {"prompt": value}
    wanted = "a list of objects with a role and content" if key == "messages" else "a string"
    raise ValueError(f"has {json.dumps(value)[:40]} as its {key}, which must be {wanted}")
