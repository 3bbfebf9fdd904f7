"""The tool-call parser, which finds the calls in an output's content in any `ToolFormat`.

Where vLLM has a `tool_parser` for each family, this one parser follows a format from tool_calling/formats.py.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from longstride.frontend.parsers.dsml_calls import parse_dsml_call
from longstride.frontend.parsers.gemma_calls import parse_gemma_call
from longstride.frontend.parsers.json_calls import parse_json_call, parse_named_json_call, read_call_name
from longstride.frontend.parsers.parts import Emit, PartKind
from longstride.frontend.parsers.scanner import Parsing, Scanner, discard
from longstride.frontend.parsers.text_writer import TextWriter
from longstride.frontend.parsers.wrapped_arguments import ArgumentsUnwrapper
from longstride.frontend.parsers.xml_calls import parse_xml_call
from longstride.frontend.tool_calling.formats import ToolFormat
from longstride.frontend.tool_calling.syntaxes import CallSyntax, DsmlSyntax, GemmaSyntax, NamedJsonSyntax, XmlSyntax
from longstride.frontend.tool_calling.tools import Tools

_STRAY_CLOSERS = re.compile(r"(?:[\s\]};,]|</[^<>]*>)*")


class Interruption(NamedTuple):
    """The markers at which another parser takes over from the content's text, and that parser's step."""

    markers: tuple[str, ...]
    parse: Callable[[], Parsing[None]]


class ToolCallParser:
    """Emits an output's content as text and tool calls. A *block* is the calls between one pair of markers."""

    def __init__(
        self,
        scanner: Scanner,
        tools: Tools,
        tool_format: ToolFormat,
        emit: Emit,
        interruption: Interruption | None = None,
    ) -> None:
        self.is_finished = False  # the last call has been made, and nothing may follow it
        self.start_markers = tool_format.start_markers if tools.allowed else ()

        self._scanner = scanner
        self._tools = tools
        self._format = tool_format
        self._emit = emit
        self._interruption = interruption
        self._writer = TextWriter("text", emit, holds_whitespace=bool(tools.allowed))

    def parse(self) -> Parsing[None]:
        """Reads from the scanner's position to the end of the output, or to its last call."""
        if not self._tools.allowed:
            yield from self._read_text_until(())
            return

        has_call = yield from self._read_leading_call()
        if not has_call:
            has_call = yield from self._read_through_next_call()
        while has_call:
            self._writer.drop_whitespace()
            yield from self._read_rest_of_block()
            may_go_on = yield from self._may_go_on_after_block()
            if not may_go_on:
                self.is_finished = not self._scanner.is_truncated
                return
            has_call = yield from self._read_through_next_call()
        self._writer.flush()

    def skip_block(self, reasoning_end_marker: str) -> Parsing[None]:
        """Passes over what seem to be calls inside the reasoning, after their start marker. It emits nothing."""
        scanner = self._scanner
        tool_format = self._format
        yield from scanner.take_sequence(tool_format.list_start)

        syntax = yield from self._peek_syntax()
        if syntax and not tool_format.separator:
            markers = (tool_format.end_marker, reasoning_end_marker, tool_format.start_marker)
            yield from scanner.take_until(tuple(filter(None, markers)), discard)
        else:
            # The bracket that closes a list may also be inside it, so each call must be parsed.
            while syntax:
                yield from self._parse_call(syntax, _emit_nothing)
                has_separator = yield from scanner.take_sequence(tool_format.separator)
                if not has_separator:
                    break
                syntax = yield from self._peek_syntax()
        yield from scanner.take(tool_format.end_marker)

    def _read_text_until(self, markers: tuple[str, ...]) -> Parsing[str | None]:
        """Emits text, less any interruptions. Returns the marker that comes next, or None if the output ends first."""
        interruption = self._interruption
        all_markers = (*markers, *interruption.markers) if interruption else markers
        while True:
            found = yield from self._scanner.take_until(all_markers, self._writer.write)
            if interruption is None or found not in interruption.markers:
                return found
            yield from interruption.parse()

    def _read_leading_call(self) -> Parsing[bool]:
        """Reads a call that begins the content without a marker. JSON that names no allowed tool is text."""
        scanner = self._scanner
        if self._format.leading_syntax is None:
            return False

        start = scanner.position
        yield from scanner.take_sequence(self._format.list_start)
        called = yield from read_call_name(scanner)
        scanner.rewind_to(start)

        # A strict tool's call must have been held to a grammar, and only one that begins with its name can have been.
        had_grammar = self._format.is_marker_optional and called.precedes_arguments
        names = [tool.name for tool in self._tools.allowed if had_grammar or not tool.strict]
        if called.name not in names:
            return False
        return (yield from self._read_first_call(text_start=start))

    def _read_through_next_call(self) -> Parsing[bool]:
        """Reads text, and the call that ends it. Returns False if the output ends first."""
        scanner = self._scanner
        unmarked_call = self._format.unmarked_call
        markers = (*self.start_markers, *self._format.misspelled_markers)
        openings = (unmarked_call.before_name,) if unmarked_call else ()

        while True:
            found = yield from self._read_text_until((*markers, *openings))
            if found is None:
                return False

            start = scanner.position
            if found in markers:
                yield from scanner.take(found)
                yield from scanner.take_whitespace()

            if found in self.start_markers or (yield from self._peek_unmarked_call()):
                is_call = yield from self._read_first_call(text_start=start)
                if is_call:
                    return True
                continue

            if found in openings:
                yield from scanner.take(found)
            self._writer.write(scanner.text_since(start))

    def _peek_unmarked_call(self) -> Parsing[bool]:
        """Models leave out the start marker after text. No grammar began then, so no strict tool is called."""
        assert self._format.unmarked_call is not None
        before_name, after_name = self._format.unmarked_call
        heads = [before_name + tool.name + after_name for tool in self._tools.allowed if not tool.strict]
        return (yield from self._scanner.peek_any(heads))

    def _read_first_call(self, text_start: int) -> Parsing[bool]:
        """Reads a block's first call. If that is no call, all that was consumed since `text_start` is text."""
        yield from self._scanner.take_sequence(self._format.list_start)
        syntax = yield from self._peek_syntax()
        if syntax is not None:
            is_call = yield from self._read_call(syntax)
            if is_call:
                return True
        self._writer.write(self._scanner.text_since(text_start))
        return False

    def _read_rest_of_block(self) -> Parsing[None]:
        """Reads the other calls of a block, and its end marker."""
        scanner = self._scanner
        while True:
            yield from scanner.take_whitespace()
            start = scanner.position
            yield from scanner.take(self._format.separator)
            syntax = yield from self._peek_syntax()

            if syntax is None:
                is_closed = yield from self._read_block_end()
                break
            if not self._tools.allows_parallel_calls:
                return
            is_call = yield from self._read_call(syntax)
            if not is_call:
                # The output may have been truncated inside this call's opening tag.
                last_marker = self._format.end_marker or self._format.start_marker
                is_closed = scanner.is_truncated and scanner.take_unfinished(last_marker)
                break

        if not is_closed:
            yield from self._read_leftovers(start)

    def _read_block_end(self) -> Parsing[bool]:
        """Reads the end marker, or what an output that ends here has left of a tag. Says whether the block is over."""
        end_marker = self._format.end_marker
        has_end_marker = yield from self._scanner.take(end_marker)
        if has_end_marker:
            return True
        ends_in_tag = self._scanner.take_unfinished(end_marker, self._format.main_syntax.opening)
        return ends_in_tag or self._format.calls_end_output

    def _read_leftovers(self, start: int) -> Parsing[None]:
        """Reads what is no call at the end of a block. Stray closing tags are dropped, and anything else is text."""
        scanner = self._scanner
        end_marker = self._format.end_marker
        if end_marker:
            yield from scanner.take_until((end_marker, *self.start_markers), discard)
        leftovers = scanner.text_since(start)
        yield from scanner.take(end_marker)
        if not _STRAY_CLOSERS.fullmatch(leftovers):
            self._writer.write(scanner.text_since(start))

    def _may_go_on_after_block(self) -> Parsing[bool]:
        if not self._tools.allows_parallel_calls:
            return False
        yield from self._scanner.take_whitespace()
        if self._format.calls_end_output:
            return (yield from self._scanner.peek(self._format.start_marker))
        return True

    def _peek_syntax(self) -> Parsing[CallSyntax | None]:
        """Consumes any whitespace, and returns the syntax of the call that seems to begin after it."""
        yield from self._scanner.take_whitespace()
        for syntax in self._format.syntaxes:
            if (yield from self._scanner.peek(syntax.opening)):
                return syntax
        return None

    def _read_call(self, syntax: CallSyntax) -> Parsing[bool]:
        unwrapper = ArgumentsUnwrapper(self._tools, self._emit)
        is_call = yield from self._parse_call(syntax, unwrapper.emit)
        unwrapper.finish()
        return is_call

    def _parse_call(self, syntax: CallSyntax, emit: Emit) -> Parsing[bool]:
        """Emits the call that begins here, and says whether it was one."""
        if isinstance(syntax, XmlSyntax):
            return parse_xml_call(self._scanner, syntax, self._tools, emit)
        if isinstance(syntax, DsmlSyntax):
            return parse_dsml_call(self._scanner, syntax, self._tools, emit)
        if isinstance(syntax, GemmaSyntax):
            return parse_gemma_call(self._scanner, emit)
        if isinstance(syntax, NamedJsonSyntax):
            return parse_named_json_call(self._scanner, emit)
        return parse_json_call(self._scanner, self._tools, emit)


def _emit_nothing(kind: PartKind, text: str) -> None:
    """Drops the parts of a call that is only passed over."""
