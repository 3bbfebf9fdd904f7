"""Finds the tokens of each parsed part of an output, since this API gives the logprobs of the text alone."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from longstride.engine.protocol import TokenLogprobs
from longstride.frontend.parsers.parts import PartKind
from longstride.frontend.tokenization.detokenizer import Detokenizer
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.frontend.tool_calling.reasoning_formats import TAGGED_FORMATS

_TAGS = [re.escape(tag) for each in TAGGED_FORMATS for tag in (each.start_marker, each.end_marker)]
_HARMONY_HEADER = r"(<\|end\|>)?(<\|start\|>assistant)?<\|channel\|>.*?<\|message\|>"
_REASONING_MARKERS = re.compile(rf"(\s*({'|'.join([*_TAGS, _HARMONY_HEADER])}))*")


@dataclass(frozen=True)
class _TokenSpan:
    """A token, and the range of characters that it completes in the raw output."""

    logprobs: TokenLogprobs
    start: int
    end: int


class LogprobsAligner:
    """Holds tokens until the parser has said what they are, by looking each parsed part up in their raw text."""

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self._detokenizer = Detokenizer(tokenizer, keep_markers=True, skip_special_tokens=skip_special_tokens)
        self._spans: deque[_TokenSpan] = deque()
        self._num_matched_characters = 0
        self._unmatched_text = ""  # the raw output after those
        self._previous_kind: PartKind | None = None

    def add(self, entries: Sequence[TokenLogprobs]) -> None:
        """Takes the output's next tokens."""
        for entry in entries:
            text = self._detokenizer.add(entry.token)
            start = self._num_matched_characters + len(self._unmatched_text)
            self._spans.append(_TokenSpan(entry, start, end=start + len(text)))
            self._unmatched_text += text

    def take(self, kind: PartKind, text: str) -> list[TokenLogprobs]:
        """Returns the tokens of the next parsed part. A token that runs on into a later part is returned only here."""
        if kind == "call":
            self._previous_kind = kind
            return []  # arguments are rewritten as JSON, so they are not in the raw text

        offset = self._find_part(kind, text)
        self._previous_kind = kind
        if offset < 0:  # the part then gets all the tokens that wait
            offset = 0
            text = self._unmatched_text

        start = self._num_matched_characters + offset
        end = start + len(text)
        self._unmatched_text = self._unmatched_text[offset + len(text) :]
        self._num_matched_characters = end
        return self._take_tokens(start, end)

    def _find_part(self, kind: PartKind, text: str) -> int:
        """Returns where a part starts in the unmatched text, or -1."""
        if self._previous_kind == "call":
            return self._unmatched_text.rfind(text)  # the call's raw text comes first, and may hold the same words

        if kind != self._previous_kind:
            markers = _REASONING_MARKERS.match(self._unmatched_text)
            if markers and not text.startswith(markers[0]):
                return self._unmatched_text.find(text, markers.end())
        return self._unmatched_text.find(text)

    def _take_tokens(self, start: int, end: int) -> list[TokenLogprobs]:
        """Returns the tokens that overlap a range of the raw output, and drops those before it."""
        entries = []
        while self._spans and self._spans[0].start < end:
            span = self._spans.popleft()
            # A token that holds only the first bytes of a character has an empty span.
            if span.end > start or span.start >= start:
                entries.append(span.logprobs)
        return entries
