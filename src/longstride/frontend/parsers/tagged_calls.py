"""Reads a call's parameters from tags, as Qwen's XML and DeepSeek's DSML have them, and writes them as JSON.

Models damage their markup. The JSON object is closed only if the call has one plain meaning. Otherwise it stays broken,
so that no client runs it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher

from longstride.frontend.parsers.parameter_values import typed_json
from longstride.frontend.parsers.scanner import Parsing, Scanner, Sink, discard
from longstride.frontend.parsers.tagged_values import ValueReader
from longstride.frontend.schemas.inspection import (
    Schema,
    allowed_types,
    allows_strings,
    listed_properties,
    required_by_any_branch,
)
from longstride.frontend.schemas.json_values import dump_json
from longstride.frontend.tokenization.markers import WHITESPACE
from longstride.frontend.tool_calling.syntaxes import TaggedSyntax

_MIN_TAG_SIMILARITY = 0.9  # for a text to count as a misspelled tag


@dataclass(frozen=True)
class ParameterTag:
    """A parameter's opening tag."""

    text: str
    key: str
    is_string: bool  # if so, its value can be streamed


# Reads the rest of a parameter's opening tag, given the tool's schema. Returns None if the tag is damaged.
ParameterTagReader = Callable[[Scanner, TaggedSyntax, Schema], Parsing[ParameterTag | None]]


class TaggedCallReader:
    """Reads one call from the end of its function's opening tag, and passes its arguments to a sink as JSON."""

    def __init__(
        self, scanner: Scanner, syntax: TaggedSyntax, read_tag: ParameterTagReader, schema: Schema, sink: Sink
    ) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._read_tag = read_tag
        self._schema = schema
        self._sink = sink

        self._properties = listed_properties(schema)
        self._call_ends = (syntax.function_end, syntax.calls_end, syntax.opening)
        self._values: dict[str, str] = {}  # the text of each parameter so far

    def read(self, function_tag: str) -> Parsing[None]:
        scanner = self._scanner
        yield from scanner.take_repeats(function_tag)  # the model may have doubled it

        if (yield from scanner.peek("{")):  # the arguments are JSON, in place of tags
            arguments = yield from self._read_to_call_end()
            self._sink(arguments)
        else:
            self._sink("{")
            is_whole = yield from self._read_parameters()
            if is_whole:
                self._sink("}")
                return
            yield from scanner.take_until(self._call_ends, discard)
        yield from scanner.take(self._syntax.function_end)

    def _read_parameters(self) -> Parsing[bool]:
        """Reads the parameters and the function's closing tag. Says whether the call is surely whole."""
        while (yield from self._scanner.take_sequence(self._syntax.parameter_start)):
            is_whole = yield from self._read_parameter()
            if not is_whole:
                return False
        return (yield from self._read_function_end())

    def _read_parameter(self) -> Parsing[bool]:
        tag = yield from self._read_tag(self._scanner, self._syntax, self._schema)
        if tag is None:
            return False
        while (yield from self._scanner.take_first(tag.text, f"\n{tag.text}")):
            pass  # the model doubled the tag

        separator = ", " if self._values else ""
        self._sink(f"{separator}{dump_json(tag.key)}: ")
        if tag.is_string:
            text = yield from self._stream_string(tag.key)
        else:
            text = yield from self._read_typed_value(tag.key)
        if text is None:
            return False

        # A parameter may be repeated only with the same value.
        first_text = self._values.setdefault(tag.key, text)
        return text == first_text

    def _stream_string(self, key: str) -> Parsing[str | None]:
        """Writes a string as it comes. Returns its text, or None if its end is unclear."""
        chunks: list[str] = []

        def write(text: str) -> None:
            chunks.append(text)
            self._sink(dump_json(text)[1:-1])

        self._sink('"')
        is_whole = yield from self._read_value(key, write)
        if not is_whole:
            return None
        self._sink('"')
        return "".join(chunks)

    def _read_typed_value(self, key: str) -> Parsing[str | None]:
        """Writes a value once it is whole, with the type that its schema gives it. Returns as `_stream_string` does."""
        chunks: list[str] = []
        is_whole = yield from self._read_value(key, chunks.append)
        if not is_whole:
            return None

        text = "".join(chunks)
        types = allowed_types(self._properties.get(key), self._schema)
        holds_part_of_tag = text.startswith(">") or text.endswith("<")
        if holds_part_of_tag and not allows_strings(types):
            return None
        self._sink(typed_json(text, types))
        return text

    def _read_value(self, key: str, sink: Sink) -> Parsing[bool]:
        next_keys = None
        if self._properties:
            next_keys = [other for other in self._properties if other != key and other not in self._values]
        return ValueReader(self._scanner, self._syntax, next_keys, sink).read()

    def _read_function_end(self) -> Parsing[bool]:
        """Reads the function's closing tag, and says whether the parameters before it were all of them."""
        scanner = self._scanner
        syntax = self._syntax
        remnant = yield from self._read_to_call_end()
        if remnant and not _is_damaged_tag(remnant, syntax.function_end):
            return False

        has_closing_tag = yield from scanner.take(syntax.function_end)
        if has_closing_tag:
            has_more_parameters = yield from scanner.take_sequence(syntax.parameter_start)
            return not has_more_parameters

        has_later_tag = yield from scanner.peek_any(self._call_ends)
        if not has_later_tag and (scanner.is_truncated or remnant == "<"):
            return False
        if remnant or (yield from scanner.peek(syntax.calls_end)):
            return True

        # Without a closing tag, only the schema can tell a finished call from an abandoned one.
        if self._properties and not self._values:
            return False
        return required_by_any_branch(self._schema).issubset(self._values)

    def _read_to_call_end(self) -> Parsing[str]:
        start = self._scanner.position
        yield from self._scanner.take_until(self._call_ends, discard)
        return self._scanner.text_since(start).strip(WHITESPACE)


def _is_damaged_tag(text: str, tag: str) -> bool:
    """Says whether the text is that tag, cut short or misspelled."""
    if tag.startswith(text):
        return True
    if len(text) >= 2 * len(tag):
        return False
    return SequenceMatcher(None, text, tag).ratio() > _MIN_TAG_SIMILARITY
