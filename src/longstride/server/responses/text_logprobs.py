"""Finds the tokens that spell an output's text, as opposed to its reasoning, its tool calls and their markers."""

import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from longstride.engine.protocol import TokenLogprobs
from longstride.frontend.detokenizer import Detokenizer
from longstride.frontend.parsers.parts import Kind
from longstride.frontend.tokenization.markers import END_THINK, THINK
from longstride.frontend.tokenizer import Tokenizer

_THINKING_MARKERS = re.compile(rf"(\s*({THINK}|{END_THINK}))*")


class _Span(NamedTuple):
    """A token, and the characters of the raw output that it completes."""

    entry: TokenLogprobs
    start: int
    end: int


class TextLogprobs:
    """Holds tokens until the parser has said what they are. Each parsed stretch is looked up in their raw text."""

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self._detokenizer = Detokenizer(tokenizer, markers=True, skip_special_tokens=skip_special_tokens)
        self._spans: deque[_Span] = deque()
        self._unmatched = ""  # the end of the raw output
        self._matched_length = 0  # of the raw output before that
        self._previous_kind: Kind | None = None

    def add(self, entries: Sequence[TokenLogprobs]) -> None:
        for entry in entries:
            text = self._detokenizer.add(entry.token)
            start = self._matched_length + len(self._unmatched)
            self._spans.append(_Span(entry, start, start + len(text)))
            self._unmatched += text

    def take(self, kind: Kind, text: str) -> list[TokenLogprobs]:
        """The tokens of the next parsed stretch. A token that reaches into the following one comes only here."""
        previous_kind = self._previous_kind
        self._previous_kind = kind
        if kind == "call":
            return []  # arguments are rewritten as JSON, so they are not in the raw text
        found = self._find(text, previous_kind, kind)
        length = len(self._unmatched) if found < 0 else found + len(text)
        start = self._matched_length + max(found, 0)
        self._matched_length += length
        self._unmatched = self._unmatched[length:]
        taken = []
        while self._spans and self._spans[0].start < self._matched_length:
            span = self._spans.popleft()
            if span.end > start or span.start >= start:
                taken.append(span.entry)
        return taken

    def _find(self, text: str, previous_kind: Kind | None, kind: Kind) -> int:
        if previous_kind == "call":
            return self._unmatched.rfind(text)
        markers = _THINKING_MARKERS.match(self._unmatched)
        if markers and previous_kind != kind and not text.startswith(markers[0]):
            return self._unmatched.find(text, markers.end())
        return self._unmatched.find(text)
