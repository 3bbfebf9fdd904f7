"""The parts that the parsers split an output into."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

PartKind = Literal["reasoning", "text", "call", "arguments"]
Emit = Callable[[PartKind, str], object]  # takes a parser's next part

SECTION_SEPARATOR = "\n\n"  # between two sections of one kind that markers set apart in an output


class Part(NamedTuple):
    """A stretch of an output. A "call" holds a tool's name, and the "arguments" after it join up to a JSON object."""

    kind: PartKind
    text: str


@dataclass
class ReasoningSpan:
    """Where an output reasons, in characters: from after a start marker to before the end marker, once that is read."""

    start: int
    end: int | None = None


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object, unless the output was truncated or the model wrote it wrongly


def merge_parts(parts: Iterable[Part]) -> list[Part]:
    """Joins neighboring parts of the same kind. Calls stay apart."""
    merged_parts: list[Part] = []
    for kind, group in groupby(parts, lambda part: part.kind):
        if kind == "call":
            merged_parts += group
        else:
            merged_parts.append(Part(kind, text_of(group, kind)))
    return merged_parts


def text_of(parts: Iterable[Part], kind: PartKind) -> str:
    """Joins the texts of all the parts of one kind."""
    return "".join(part.text for part in parts if part.kind == kind)


def tool_calls(parts: Iterable[Part]) -> list[ToolCall]:
    """Returns the tool calls in the parts of a whole output."""
    calls = []
    for kind, text in merge_parts(parts):
        if kind == "call":
            calls.append(ToolCall(name=text, arguments=""))
        elif kind == "arguments":
            calls[-1] = ToolCall(name=calls[-1].name, arguments=text)
    return calls
