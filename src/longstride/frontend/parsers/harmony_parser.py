"""Parses the Harmony format of gpt-oss, in which an output is a series of messages.

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"x": 1}<|call|>
    <|start|>assistant<|channel|>final<|message|>content

A message with a recipient is a tool call, on whichever channel. The recipient may also come before the channel.
"""

import re
from functools import partial
from typing import NamedTuple

from longstride.engine.protocol import ReasoningState
from longstride.frontend.parsers.parts import SECTION_SEPARATOR, Emit, PartKind, ReasoningSpan
from longstride.frontend.parsers.scanner import Parsing, Scanner, Sink
from longstride.frontend.parsers.wrapped_arguments import ArgumentsUnwrapper
from longstride.frontend.tokenization.markers import (
    HARMONY_CALL,
    HARMONY_CHANNEL,
    HARMONY_END,
    HARMONY_MESSAGE,
    HARMONY_START,
)
from longstride.frontend.tool_calling.tools import NAME_CHARACTERS, Tools

_HEADER_OPENINGS = (HARMONY_START, HARMONY_CHANNEL, HARMONY_MESSAGE, "to=")
_CHANNEL = re.compile(re.escape(HARMONY_CHANNEL) + r"\s*(\w*)")
_RECIPIENT = re.compile(rf"\bto=(?!assistant\b)(?:functions\.)?({NAME_CHARACTERS.pattern})")


class _Header(NamedTuple):
    channel: str
    recipient: str = ""


_ANALYSIS = _Header("analysis")
_FINAL = _Header("final")


class HarmonyParser:
    """Emits the analysis channel as reasoning, and the final and commentary channels as content."""

    def __init__(self, scanner: Scanner, tools: Tools, emit: Emit) -> None:
        self.spans: list[ReasoningSpan] = []
        self.is_finished = False  # the last call has been made

        self._scanner = scanner
        self._tools = tools
        self._emit = emit
        self._kinds_written: set[PartKind] = set()

    def parse(self, reasoning_state: ReasoningState) -> Parsing[None]:
        """Reads the whole output. Unless the state is undecided, the prompt has ended inside a message."""
        header: _Header | None = _ANALYSIS if reasoning_state is ReasoningState.OPEN else _FINAL
        if reasoning_state is ReasoningState.UNDECIDED:
            header = yield from self._read_header()

        while header is not None:
            if header.recipient and self._tools.allowed:
                yield from self._read_call(header.recipient)
            elif header.recipient or header.channel == _ANALYSIS.channel:  # nobody could answer such a call
                yield from self._read_reasoning()
            else:
                yield from self._read_body(self._new_writer("text"))
            if self.is_finished:
                return
            header = yield from self._read_header()

    def _read_header(self) -> Parsing[_Header | None]:
        """Returns None if the output ends first. Text that lacks a header is the final message."""
        scanner = self._scanner
        start = scanner.position
        yield from scanner.take_whitespace()
        if not (yield from scanner.peek_any(_HEADER_OPENINGS)):
            if scanner.take_unfinished(*_HEADER_OPENINGS):
                return None
            scanner.rewind_to(start)
            return _FINAL

        chunks: list[str] = []
        yield from scanner.take_until((HARMONY_MESSAGE,), chunks.append)
        if not (yield from scanner.take(HARMONY_MESSAGE)):
            return None
        channel = _CHANNEL.search("".join(chunks))
        recipient = _RECIPIENT.search("".join(chunks))
        return _Header(channel[1] if channel else _FINAL.channel, recipient[1] if recipient else "")

    def _read_reasoning(self) -> Parsing[None]:
        scanner = self._scanner
        span = ReasoningSpan(start=scanner.position)
        self.spans.append(span)

        marker = yield from scanner.take_until((HARMONY_END, HARMONY_CALL), self._new_writer("reasoning"))
        if marker:
            span.end = scanner.position
            yield from scanner.take(marker)

    def _read_call(self, name: str) -> Parsing[None]:
        scanner = self._scanner
        unwrapper = ArgumentsUnwrapper(self._tools, self._emit)
        unwrapper.emit("call", name)
        yield from scanner.take_whitespace()
        is_empty = yield from scanner.peek_end_within(HARMONY_END, HARMONY_CALL)
        is_empty |= yield from scanner.peek_any((HARMONY_END, HARMONY_CALL))
        if is_empty and not scanner.is_truncated:
            unwrapper.emit("arguments", "{}")

        marker = yield from self._read_body(partial(unwrapper.emit, "arguments"))
        unwrapper.finish()
        is_last = marker == HARMONY_CALL or not self._tools.allows_parallel_calls
        self.is_finished = is_last and marker is not None

    def _read_body(self, sink: Sink) -> Parsing[str | None]:
        """Reads a message's text and returns its end marker. A marker that more text follows is text itself."""
        scanner = self._scanner
        while True:
            marker = yield from scanner.take_until((HARMONY_END, HARMONY_CALL), sink)
            if marker is None:
                return None
            yield from scanner.take(marker)
            is_at_end = yield from scanner.peek_end_within(HARMONY_START)
            if is_at_end or (yield from scanner.peek(HARMONY_START)):
                return marker
            sink(marker)

    def _new_writer(self, kind: PartKind) -> Sink:
        """Returns the sink for one message's text, which sets it off from an earlier message of that kind."""
        needs_separator = kind in self._kinds_written

        def write(text: str) -> None:
            nonlocal needs_separator
            if needs_separator:
                self._emit(kind, SECTION_SEPARATOR)
                needs_separator = False
            self._kinds_written.add(kind)
            self._emit(kind, text)

        return write
