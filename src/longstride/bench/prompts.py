"""The prompts of a load test, from a file or at random. Each is the part of a request's body that holds it."""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longstride.errors import LongstrideError

Prompt = dict[str, Any]  # {"prompt": ...} for the completions route, or {"messages": ...} for the chat route

_KEYS = ("messages", "prompt", "question")
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")  # joined files have a BOM inside, and DOS tools end theirs with Ctrl-Z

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
    prompts = []
    try:
        for line, record in _records(_text(file.read_bytes())):
            try:
                prompts.append(_prompt(record, chat))
            except ValueError as error:
                raise ValueError(f"line {line} {error}") from None
    except OSError as error:
        raise LongstrideError(f"cannot read {file} ({error.strerror}); check --dataset-path") from None
    except ValueError as error:
        raise LongstrideError(f"{file}: {error}") from None
    if not prompts:
        raise LongstrideError(f'{file} has no prompts; write one a line, such as {{"prompt": "Hello"}}')
    return prompts


def _text(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"line {line} is not {encoding.upper().removesuffix('-SIG')}; save it as UTF-8") from None


def _records(text: str) -> Iterator[tuple[int, object]]:
    """The values that follow each other or make up one array, with the line on which each starts."""
    decoder, array = json.JSONDecoder(), re.match(r"\s*\[(.*)\]\s*\Z", text, re.DOTALL)
    start, end = array.span(1) if array else (0, len(text))
    line, counted = 1, 0
    while (gap := _BETWEEN.match(text, start, end)) and gap.end() < end:
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            record, start = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise ValueError(f"line {line} is not JSON ({error.msg.removesuffix(' at')} at {place})") from None
        yield line, record


def _prompt(record: object, chat: bool | None) -> Prompt:
    if not isinstance(record, dict):
        raise ValueError('is not an object, such as {"prompt": "Hello"}')
    values = {key.strip().lower(): value for key, value in record.items()}
    key = next((key for key in _KEYS if values.get(key)), None)
    if key is None:
        raise ValueError(f"needs a prompt, a question or messages, not empty; its keys are {list(record)}")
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
