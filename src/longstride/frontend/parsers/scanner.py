"""Lets a parser be straight-line code over text that arrives in pieces.

A parser is a generator that yields when it must wait for more text. It never sees where the pieces were cut, so its
result cannot depend on that.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = " \t\r\n"
_SPACES = re.compile(f"[{SPACE}]*")


def discard(text: str) -> None:
    """The sink for text that is passed over."""


class Scanner:
    def __init__(self) -> None:
        self.position = 0  # the characters consumed
        self.ended = False
        self.cut = False  # the text was ended by a limit, not by its writer
        self._text = ""
        self._at = 0
        self._kept: list[str] = []

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> None:
        self._text, self._at = self._text[self._at :] + text, 0
        self.ended, self.cut = last, cut

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Passes on the text before the first marker, which it names and leaves. No marker may hold another."""
        pattern = _whole_or_begun(markers)
        while True:
            found = pattern.search(self._text, self._at)
            whole = found[0] if found and found[0] in markers else None
            end = found.start() if found and (whole or not self.ended) else len(self._text)
            if end > self._at:
                sink(self._consume(end))
            if whole or self.ended:
                return whole
            yield

    def sees(self, literal: str) -> Reading[bool]:
        while not self._text.startswith(literal, self._at):
            if self.ended or not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            yield
        return True

    def sees_any(self, literals: Iterable[str]) -> Reading[bool]:
        for literal in literals:
            if (yield from self.sees(literal)):
                return True
        return False

    def sees_last(self, literal: str) -> Reading[bool]:
        """Whether the literal comes next, and then its writer ends the text."""
        while (yield from self.sees(literal)) and self._at + len(literal) == len(self._text):
            if self.ended:
                return not self.cut
            yield
        return False

    def sees_end(self, *literals: str) -> Reading[bool]:
        """Whether the text ends here, or within one of the literals."""
        yield from self.sees_any(literals)
        rest = self._text[self._at : self._at + max(map(len, literals))]
        return self.ended and any(len(rest) < len(each) and each.startswith(rest) for each in literals)

    def take(self, literal: str) -> Reading[str]:
        """The literal if it comes next, else nothing."""
        return self._consume(self._at + len(literal)) if (yield from self.sees(literal)) else ""

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run of a pattern of the form `[...]*`."""
        parts = []
        while True:
            found = characters.match(self._text, self._at)
            assert found
            parts.append(self._consume(found.end()))
            if self._at < len(self._text) or self.ended:
                return "".join(parts)
            yield

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def phrase(self, *literals: str) -> Reading[bool]:
        """Takes the literals in turn, each with any spaces before it, as far as they come."""
        for literal in literals:
            yield from self.spaces()
            if not (yield from self.take(literal)):
                return False
        return True

    def ends_within(self, *literals: str) -> bool:
        """Takes the rest of the text if it only begins one of these, none of which `sees` has found."""
        size = len(self._text) - self._at
        within = self.ended and any(size < len(each) and self._text.endswith(each[:size]) for each in literals)
        if within:
            self._consume(len(self._text))
        return within

    def keep(self) -> None:
        self._kept = []

    def kept(self) -> str:
        """The text consumed since `keep`."""
        return "".join(self._kept)

    def rewind(self) -> None:
        """Puts back the text consumed since `keep`."""
        self.put_back(self.kept())

    def put_back(self, text: str) -> None:
        """Undoes the consumption of this text, which was the latest."""
        self._text = text + self._text[self._at :]
        self._at = 0
        self.position -= len(text)
        size = len(text)
        while size > 0:
            latest = self._kept.pop()
            self._kept += [latest[:-size]] if len(latest) > size else []
            size -= len(latest)

    def _consume(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        self.position += len(text)
        self._kept.append(text)
        return text


@cache
def _whole_or_begun(markers: tuple[str, ...]) -> re.Pattern[str]:
    begun = [re.escape(marker[:size]) + r"\Z" for marker in markers for size in range(1, len(marker))]
    return re.compile("|".join([*map(re.escape, markers), *begun]) or "(?!)")
