"""Lets a parser be straight-line code over text that arrives in chunks.

A parser is a generator that yields when it must wait for more text, so it calls the scanner with `yield from`. It never
sees where the chunks were cut, and its result cannot depend on that.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

from longstride.frontend.tokenization.markers import WHITESPACE

T = TypeVar("T")
Parsing = Generator[None, None, T]  # a step of a parser, which waits for text and then returns a T
Sink = Callable[[str], object]

_WHITESPACE_RUN = re.compile(f"[{WHITESPACE}]*")


def discard(text: str) -> None:
    """Drops text that a parser passes over."""


class Scanner:
    """Holds a parser's position in the text. `peek` methods look ahead, and `take` methods consume."""

    def __init__(self) -> None:
        self.position = 0  # the number of characters consumed
        self.has_ended = False
        self.is_truncated = False  # a limit ended the text, and not the model
        self._buffer = ""
        self._offset = 0  # of `position` in the buffer
        self._consumed: list[str] = []

    def feed(self, text: str, *, is_last: bool = False, is_truncated: bool = False) -> None:
        self._buffer = self._buffer[self._offset :] + text
        self._offset = 0
        self.has_ended = is_last
        self.is_truncated = is_truncated

    def peek(self, literal: str) -> Parsing[bool]:
        """Says whether the literal comes next."""
        while not self._buffer.startswith(literal, self._offset):
            if self.has_ended or not literal.startswith(self._lookahead(len(literal))):
                return False
            yield
        return True

    def peek_any(self, literals: Iterable[str]) -> Parsing[bool]:
        for literal in literals:
            if (yield from self.peek(literal)):
                return True
        return False

    def peek_final(self, literal: str) -> Parsing[bool]:
        """Says whether the literal comes next, and the model then ends the text."""
        if not (yield from self.peek(literal)):
            return False
        while self._num_unread() == len(literal):
            if self.has_ended:
                return not self.is_truncated
            yield
        return False

    def peek_end_within(self, *literals: str) -> Parsing[bool]:
        """Says whether the text ends here, or partway through one of the literals."""
        yield from self.peek_any(literals)
        return self._ends_within(literals)

    def take(self, literal: str) -> Parsing[str]:
        """Consumes and returns the literal if it comes next. Returns the empty string if not."""
        if (yield from self.peek(literal)):
            return self._consume_to(self._offset + len(literal))
        return ""

    def take_first(self, *literals: str) -> Parsing[str]:
        """Consumes and returns the first of the literals that comes next, if any does."""
        for literal in literals:
            if (yield from self.take(literal)):
                return literal
        return ""

    def take_sequence(self, *literals: str) -> Parsing[bool]:
        """Consumes the literals in turn, each after any whitespace, as far as they come. Says whether all did."""
        for literal in literals:
            yield from self.take_whitespace()
            if not (yield from self.take(literal)):
                return False
        return True

    def take_repeats(self, literal: str) -> Parsing[bool]:
        """Consumes the literal as often as it comes, and any whitespace around it. Says whether it came at all."""
        was_found = False
        while (yield from self.take_sequence(literal)):
            was_found = True
        return was_found

    def take_run(self, characters: re.Pattern[str]) -> Parsing[str]:
        """Consumes and returns the longest match of a pattern of the form `[...]*`."""
        chunks = []
        while True:
            run = characters.match(self._buffer, self._offset)
            assert run is not None
            chunks.append(self._consume_to(run.end()))
            if self._num_unread() or self.has_ended:
                return "".join(chunks)
            yield

    def take_whitespace(self) -> Parsing[str]:
        return self.take_run(_WHITESPACE_RUN)

    def take_until(self, markers: tuple[str, ...], sink: Sink) -> Parsing[str | None]:
        """Passes the text before the first marker to the sink. No marker may contain another.

        Returns that marker without consuming it, or None if the text ends first.
        """
        pattern = _whole_or_partial_marker(markers)
        while True:
            match = pattern.search(self._buffer, self._offset)
            marker = None
            end = len(self._buffer)
            if match and match[0] in markers:
                marker = match[0]
                end = match.start()
            elif match and not self.has_ended:
                end = match.start()  # the next chunk may finish this marker

            if end > self._offset:
                sink(self._consume_to(end))
            if marker or self.has_ended:
                return marker
            yield

    def take_unfinished(self, *literals: str) -> bool:
        """Consumes the rest of a text that has ended, if it is only the start of a literal. Says whether it was.

        It does not wait, so the parser must already have peeked at the literals.
        """
        if not self._ends_within(literals):
            return False
        self._consume_to(len(self._buffer))
        return True

    def text_since(self, position: int) -> str:
        """Returns the text that was consumed after an earlier position."""
        length = self.position - position
        first_chunk = len(self._consumed)
        surplus = -length
        while surplus < 0:
            first_chunk -= 1
            surplus += len(self._consumed[first_chunk])
        return "".join(self._consumed[first_chunk:])[surplus:]

    def rewind_to(self, position: int) -> None:
        """Goes back to an earlier position, so that the text after it is read again."""
        text = self.text_since(position)
        self._buffer = text + self._buffer[self._offset :]
        self._offset = 0
        self.position = position

        num_to_forget = len(text)
        while num_to_forget > 0:
            chunk = self._consumed.pop()
            if len(chunk) > num_to_forget:
                self._consumed.append(chunk[:-num_to_forget])
            num_to_forget -= len(chunk)

    def _num_unread(self) -> int:
        return len(self._buffer) - self._offset

    def _lookahead(self, length: int) -> str:
        return self._buffer[self._offset : self._offset + length]

    def _ends_within(self, literals: Iterable[str]) -> bool:
        if not self.has_ended:
            return False
        num_unread = self._num_unread()
        for literal in literals:
            if num_unread < len(literal) and literal.startswith(self._lookahead(num_unread)):
                return True
        return False

    def _consume_to(self, end: int) -> str:
        text = self._buffer[self._offset : end]
        self._offset = end
        self.position += len(text)
        if text:
            self._consumed.append(text)
        return text


@cache
def _whole_or_partial_marker(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Returns a pattern for any of the markers, or for the start of one at the end of the text."""
    alternatives = [re.escape(marker) for marker in markers]
    for marker in markers:
        for length in range(1, len(marker)):
            alternatives.append(re.escape(marker[:length]) + r"\Z")
    return re.compile("|".join(alternatives) or "(?!)")
