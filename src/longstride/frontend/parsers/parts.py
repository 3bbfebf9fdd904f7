"""What an answer is made of, and the markers that divide it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
DSML = "\uff5cDSML\uff5c"  # one token, in each of the tags of DeepSeek's calls
GRANITE_CALL = "<|tool_call|>"
LLAMA_CALL = "<|python_tag|>"
MARKERS = (THINK, END_THINK, CALL, END_CALL, DSML, GRANITE_CALL, LLAMA_CALL)

Kind = Literal["reasoning", "text", "call", "arguments"]
Emit = Callable[[Kind, str], object]


class Part(NamedTuple):
    """A "call" holds a tool's name. The "arguments" that follow it join up to a JSON object."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object, unless the answer was cut short or the model wrote it wrongly


def merged(parts: Iterable[Part]) -> list[Part]:
    joined: list[Part] = []
    for kind, run in groupby(parts, lambda part: part.kind):
        texts = [part.text for part in run]
        joined += [Part(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
    return joined


def text_of(parts: Iterable[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def tool_calls(parts: Iterable[Part]) -> list[ToolCall]:
    """The calls in a whole answer."""
    calls = []
    for kind, text in merged(parts):
        if kind == "call":
            calls.append(ToolCall(text, ""))
        elif kind == "arguments":
            calls[-1] = ToolCall(calls[-1].name, text)
    return calls
