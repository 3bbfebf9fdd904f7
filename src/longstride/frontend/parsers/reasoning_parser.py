"""The reasoning parser, which reads the text between two markers, such as <think> and </think>."""

from typing import NamedTuple

from longstride.engine.protocol import ReasoningState
from longstride.frontend.parsers.parts import SECTION_SEPARATOR, Emit, Part, PartKind, ReasoningSpan, tool_calls
from longstride.frontend.parsers.scanner import Parsing, Scanner
from longstride.frontend.parsers.text_writer import TextWriter
from longstride.frontend.parsers.tool_call_parser import ToolCallParser
from longstride.frontend.schemas.json_values import parse_json
from longstride.frontend.tool_calling.formats import ToolFormat
from longstride.frontend.tool_calling.reasoning_formats import ReasoningFormat
from longstride.frontend.tool_calling.tools import Tools


class CallBlock(NamedTuple):
    """Whole tool calls that the model wrote inside its reasoning."""

    text: str
    parts: list[Part]


class ReasoningParser:
    """Emits an output's reasoning. It sets tool calls aside, since only the rest of the output shows if they count."""

    def __init__(
        self, scanner: Scanner, tools: Tools, tool_format: ToolFormat, reasoning_format: ReasoningFormat, emit: Emit
    ) -> None:
        self.spans: list[ReasoningSpan] = []
        self.call_blocks: list[CallBlock] = []

        self._scanner = scanner
        self._tools = tools
        self._tool_format = tool_format
        self._format = reasoning_format
        self._emit = emit
        self._has_text = False
        self._writer = TextWriter("reasoning", self._emit_reasoning)
        self._tool_call_parser = ToolCallParser(scanner, tools, tool_format, emit)

    def parse(self, reasoning_state: ReasoningState) -> Parsing[None]:
        """Reads the reasoning that begins the output, if any does, and leaves the scanner at the content."""
        scanner = self._scanner
        if reasoning_state is ReasoningState.CLOSED:
            return
        if reasoning_state is ReasoningState.UNDECIDED:
            output_start = scanner.position
            has_marker = yield from scanner.take_sequence(self._format.start_marker)
            if not has_marker:
                scanner.rewind_to(output_start)
                return
            yield from scanner.take("\n")

        yield from self._read_span()
        yield from scanner.take_whitespace()

    def parse_interruption(self) -> Parsing[None]:
        """Reads the reasoning that a special token opens inside the content. A token that opens none is dropped."""
        scanner = self._scanner
        if (yield from scanner.take(self._format.start_marker)):
            yield from scanner.take("\n")
            yield from self._read_span()
        elif not scanner.take_unfinished(self._format.start_marker):
            yield from scanner.take_first(*self._format.special_tokens)

    def _read_span(self) -> Parsing[None]:
        """Reads from after a start marker to after the end marker."""
        scanner = self._scanner
        span = ReasoningSpan(start=scanner.position)
        self.spans.append(span)
        if self._has_text:
            self._writer.write(SECTION_SEPARATOR)

        is_closed = yield from self._read_to_end_marker()
        if is_closed:
            span.end = scanner.position
            self._writer.drop_whitespace()
            yield from scanner.take(self._format.end_marker)
        elif not self.call_blocks:
            self._writer.flush()

    def _emit_reasoning(self, kind: PartKind, text: str) -> None:
        self._has_text = True
        self._emit(kind, text)

    def _read_to_end_marker(self) -> Parsing[bool]:
        """Reads up to the end marker. Returns False if the output ends first."""
        end_marker = self._format.end_marker
        markers = (end_marker, *self._tool_call_parser.start_markers)
        while True:
            marker = yield from self._scanner.take_until(markers, self._writer.write)
            if marker is None:
                return False
            if marker == end_marker:
                return True
            yield from self._read_call_block(marker)

    def _read_call_block(self, start_marker: str) -> Parsing[None]:
        block_start = self._scanner.position
        yield from self._scanner.take(start_marker)
        yield from self._tool_call_parser.skip_block(self._format.end_marker)

        text = self._scanner.text_since(block_start)
        parts = self._parse_separately(text)
        if _has_only_valid_calls(parts):
            self.call_blocks.append(CallBlock(text, parts))
        else:
            self._writer.write(text)

    def _parse_separately(self, text: str) -> list[Part]:
        """Parses a text as if it were the content of a truncated output, in which no call is closed on a guess."""
        parts: list[Part] = []

        def collect(kind: PartKind, text: str) -> None:
            if text:
                parts.append(Part(kind, text))

        scanner = Scanner()
        scanner.feed(text, is_last=True, is_truncated=True)
        parser = ToolCallParser(scanner, self._tools, self._tool_format, collect)
        next(parser.parse(), None)
        return parts


def _has_only_valid_calls(parts: list[Part]) -> bool:
    """Says whether there is a call, and the arguments of every call are JSON."""
    calls = tool_calls(parts)
    try:
        for call in calls:
            parse_json(call.arguments)
    except ValueError:
        return False
    return bool(calls)
