"""The prompts of a load test, from a file or at random. Each is the part of a request's body that holds it."""

import json
import random
from pathlib import Path
from typing import Any

from longstride.bench.records import read_records
from longstride.errors import LongstrideError

Prompt = dict[str, Any]  # {"prompt": ...} for the completions route, or {"messages": ...} for the chat route

_KEYS = ("messages", "prompt", "question")

# Common enough to be one token each in any published vocabulary.
_WORDS = (
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work number night point home water room mother area money "
    "story fact month lot right study book eye job word business side kind head house service friend father power hour "
    "game line end member law car city"
)


def random_prompts(count: int, length: int, vocabulary: int, seed: int, *, chat: bool) -> list[Prompt]:
    """Distinct ones, so that no cache helps: token ids below `vocabulary`, or words for a chat."""
    words, chance = _WORDS.split(), random.Random(seed)
    choices = len(words) if chat else vocabulary
    if choices ** min(length, 64) < count:
        raise LongstrideError(f"there are not {count} distinct prompts of {length} tokens; raise --random-input-len")
    drawn: dict[tuple[int, ...], None] = {}
    while len(drawn) < count:
        drawn[tuple(chance.choices(range(choices), k=length))] = None
    return [_asked(" ".join(words[n] for n in ids)) if chat else {"prompt": list(ids)} for ids in drawn]


def read_prompts(file: Path, *, chat: bool | None) -> list[Prompt]:
    """Unless `chat` says otherwise, a `prompt` is continued, and a `question` or `messages` is answered."""
    return read_records(file, lambda values: _prompt(values, chat), '{"prompt": "Hello"}')


def _prompt(values: dict[str, Any], chat: bool | None) -> Prompt:
    key = next((key for key in _KEYS if values.get(key)), None)
    if key is None:
        raise ValueError(f"needs a prompt, a question or messages, not empty; its keys are {list(values)}")
    value = values[key]
    if isinstance(value, str) and key != "messages":
        return _asked(value) if (key == "question" if chat is None else chat) else {"prompt": value}
    if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
        if chat is False:
            raise ValueError("has messages, which need the chat route; leave out --backend")
        # Training sets end each conversation with its answer, which is the server's to give.
        return {"messages": value[:-1] if len(value) > 1 and value[-1]["role"] == "assistant" else value}
    if key == "prompt" and isinstance(value, list) and all(type(token) is int for token in value):
        if chat:
            raise ValueError("has token ids, which need the completions route; leave out --backend")
        return {"prompt": value}
    wanted = "a list of objects with a role and content" if key == "messages" else "a string"
    raise ValueError(f"has {json.dumps(value)[:40]} as its {key}, which must be {wanted}")


def _asked(text: str) -> Prompt:
    return {"messages": [{"role": "user", "content": text}]}
