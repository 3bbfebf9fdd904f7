"""Finds the end of one parameter's value in a tagged call.

Values are not escaped, so a tag may be markup, or it may be part of a file that the model is writing. The closing tag
may also be missing.
"""

import re
from enum import Enum, auto

from longstride.frontend.parsers.scanner import Parsing, Scanner, Sink
from longstride.frontend.tokenization.markers import WHITESPACE
from longstride.frontend.tool_calling.syntaxes import TaggedSyntax

_TAG_REMNANT = re.compile(r"^<|</|[<>]$")
_WORDS_OF_TAGS = ("parameter", "name=", "string=")
_SENTENCE_PUNCTUATION = (",", ".", ";", ")", "`")


class _Outcome(Enum):
    """What a newline or a "<" turns out to mean for the value."""

    GOES_ON = auto()
    ENDS = auto()
    UNCLEAR = auto()


class ValueReader:
    """Passes the text of one value to a sink."""

    def __init__(self, scanner: Scanner, syntax: TaggedSyntax, next_keys: list[str] | None, sink: Sink) -> None:
        """`next_keys` are the parameters that may still follow, or None if the schema lists none."""
        self._scanner = scanner
        self._syntax = syntax
        self._sink = sink
        self._next_tags = (syntax.parameter_start, syntax.function_end, syntax.calls_end, syntax.opening)

        # The opening tags that surely end a value whose closing tag was left out.
        self._next_parameter_tags = [syntax.parameter_start]
        if next_keys is not None:
            self._next_parameter_tags = [syntax.parameter_start + key + syntax.key_end for key in next_keys]

        self._starts_on_own_line = False
        self._last_line: list[str] = []
        self._is_multiline = False
        self._holds_closing_tag = False
        self._num_open_elements = 0  # the <parameter> elements of an XML file that the value holds

    def read(self) -> Parsing[bool]:
        """Reads the value and its closing tag, and says whether the value is surely whole."""
        scanner = self._scanner
        if self._syntax.has_values_on_own_lines:
            first_newline = yield from scanner.take_first("\n", "\r\n")
            self._starts_on_own_line = bool(first_newline)

        value_start = scanner.position
        while True:
            delimiter = yield from scanner.take_until(("\n", "<"), self._write)
            if delimiter is None:
                return False
            newline = yield from scanner.take("\n")

            # If the value has its own lines, then so has the tag that ends it.
            starts_line = bool(newline) or scanner.position == value_start
            is_place_for_tag = starts_line or not self._starts_on_own_line

            if (yield from scanner.peek(self._syntax.parameter_end)):
                outcome = yield from self._read_closing_tag(newline, is_place_for_tag=is_place_for_tag)
            else:
                outcome = yield from self._read_other_text(newline, is_place_for_tag=is_place_for_tag)
            if outcome is not _Outcome.GOES_ON:
                return outcome is _Outcome.ENDS

    def _read_closing_tag(self, newline: str, *, is_place_for_tag: bool) -> Parsing[_Outcome]:
        """Reads a parameter's closing tag, which either ends the value or is part of it."""
        scanner = self._scanner
        closing_tag = self._syntax.parameter_end
        yield from scanner.take(closing_tag)
        whitespace = yield from scanner.take_whitespace()

        is_markup = yield from self._peek_next_tag_or_end()
        if is_place_for_tag and not self._num_open_elements:
            is_only_mentioned = yield from self._peek_rest_of_sentence(whitespace)
            is_markup = is_markup or not is_only_mentioned
        if not is_markup:
            self._keep_closing_tag(newline, whitespace)
            return _Outcome.GOES_ON

        if not self._syntax.has_values_on_own_lines:
            self._write(newline)
        yield from scanner.take_repeats(closing_tag)  # the model may have doubled it

        has_doubled_bracket = "".join(self._last_line) == "<"
        if has_doubled_bracket and not is_place_for_tag:
            return _Outcome.UNCLEAR
        return _Outcome.ENDS

    def _keep_closing_tag(self, newline: str, whitespace: str) -> None:
        """Writes a closing tag that is part of the value, with the whitespace around it."""
        if self._num_open_elements:
            self._num_open_elements -= 1
        else:
            self._holds_closing_tag = True

        self._write(newline + self._syntax.parameter_end)
        self._write(whitespace.removesuffix("\n"))
        if whitespace.endswith("\n"):  # it may belong to the next closing tag
            self._scanner.rewind_to(self._scanner.position - 1)

    def _peek_next_tag_or_end(self) -> Parsing[bool]:
        if (yield from self._scanner.peek_any(self._next_tags)):
            return True
        return (yield from self._scanner.peek_end_within(*self._next_tags))

    def _peek_rest_of_sentence(self, whitespace: str) -> Parsing[bool]:
        """Says whether a sentence goes on after the tag and this whitespace, so that the tag was only mentioned."""
        if not whitespace:
            return (yield from self._scanner.peek_any(_SENTENCE_PUNCTUATION))
        if "\n" in whitespace:
            return False
        is_damaged_tag = yield from self._scanner.peek_any(_WORDS_OF_TAGS)
        return not is_damaged_tag

    def _read_other_text(self, newline: str, *, is_place_for_tag: bool) -> Parsing[_Outcome]:
        """Reads on, unless a tag follows that ends the value, whose own closing tag was then left out."""
        scanner = self._scanner
        if (yield from self._peek_tag_after_value(is_place_for_tag=is_place_for_tag)):
            return (yield from self._judge_unclosed_value())

        ends_in_tag = scanner.take_unfinished(*self._next_tags, self._syntax.parameter_end)
        if ends_in_tag:
            return _Outcome.UNCLEAR
        if newline:
            self._write(newline)
            return _Outcome.GOES_ON

        if (yield from self._peek_parameter_element()):
            self._num_open_elements += 1
        bracket = yield from scanner.take("<")
        self._write(bracket)
        return _Outcome.GOES_ON

    def _peek_tag_after_value(self, *, is_place_for_tag: bool) -> Parsing[bool]:
        """Says whether the next parameter or the end of the call comes next."""
        scanner = self._scanner
        if not self._syntax.has_values_on_own_lines:
            return (yield from scanner.peek_any(self._next_tags))

        if is_place_for_tag:
            if (yield from scanner.peek(self._syntax.parameter_start)):
                return True
            if (yield from self._peek_function_end()):
                return True
        return (yield from self._peek_final_end_marker())

    def _peek_function_end(self) -> Parsing[bool]:
        """Says whether the function's closing tag comes next, before more markup or the end of the output."""
        syntax = self._syntax
        for gap in ("\n", ""):
            for next_tag in (syntax.calls_end, syntax.opening):
                if (yield from self._scanner.peek(syntax.function_end + gap + next_tag)):
                    return True
        return (yield from self._scanner.peek_final(syntax.function_end))

    def _peek_final_end_marker(self) -> Parsing[bool]:
        """Says whether the marker that closes the calls comes next, and the model then ends the output."""
        syntax = self._syntax
        for before in ("", f"{syntax.function_end}\n"):
            for after in ("", "\n"):
                if (yield from self._scanner.peek_final(before + syntax.calls_end + after)):
                    return True
        return False

    def _peek_parameter_element(self) -> Parsing[bool]:
        """Says whether an XML file's own <parameter> element opens here, whose closing tag is then no markup."""
        if not self._syntax.has_values_on_own_lines:
            return False
        element = self._syntax.parameter_end.replace("/", "").removesuffix(">")
        return (yield from self._scanner.peek_any((f"{element}>", f"{element} ")))

    def _judge_unclosed_value(self) -> Parsing[_Outcome]:
        """Decides whether a value that ends without its closing tag is surely whole."""
        if (yield from self._scanner.peek(self._syntax.parameter_start)):
            is_expected = yield from self._scanner.peek_any(self._next_parameter_tags)
            if not is_expected:
                return _Outcome.UNCLEAR
        if self._holds_closing_tag or self._ends_in_remnant():
            return _Outcome.UNCLEAR
        return _Outcome.ENDS

    def _ends_in_remnant(self) -> bool:
        """Says whether the last line may be what is left of a closing tag, or of the line that the tag stood on."""
        line = "".join(self._last_line).strip(WHITESPACE)
        if not line:
            return self._syntax.has_values_on_own_lines and self._is_multiline
        return bool(_TAG_REMNANT.search(line))

    def _write(self, text: str) -> None:
        self._sink(text)
        _, newline, last_line = text.rpartition("\n")
        if newline:
            self._last_line = []
            self._is_multiline = True
        self._last_line.append(last_line)
