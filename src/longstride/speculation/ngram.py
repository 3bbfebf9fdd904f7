"""Drafts without weights: what followed the last time that the request's text ended like this."""

import sys
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from longstride.speculation.drafter import NO_CHAIN, Chain, Drafter, Proposer

LONGEST = 64  # a longer match is trusted no more
EVEN_ODDS = 2.5  # the length of a match that is as likely to go on as to end


class Ngram(Drafter):
    algorithm = "NGRAM"

    def __init__(self, drafts: int | None) -> None:
        self.drafts = drafts or 15

    def proposer(self) -> Proposer:
        return _Matcher(self.drafts)


class _Matcher:
    """Follows the longest earlier match of the text's end, and searches again only when that breaks off."""

    def __init__(self, drafts: int) -> None:
        self._odds = np.log(np.arange(1, LONGEST + drafts + 1).clip(max=LONGEST) / EVEN_ODDS)
        self._drafts = drafts
        self._text = ""  # a character a token, so that the search runs in C
        self._end = self._length = 0  # the match is _text[_end - _length : _end]

    def __call__(self, tokens: list[int], records: NDArray[np.void] | None) -> Chain:
        added = "".join([chr(token % sys.maxunicode) for token in tokens[len(self._text) :]])
        self._text += added
        if self._length and self._text.startswith(added, self._end):
            self._end, self._length = self._end + len(added), min(self._length + len(added), LONGEST)
        else:
            self._search()
        if not self._length:
            return NO_CHAIN
        # A match that runs into the end of the text is a loop, and goes round again.
        chain = list(islice(cycle(tokens[self._end : self._end + self._drafts]), self._drafts))
        return Chain(chain, self._odds[self._length - 1 : self._length - 1 + self._drafts])

    def _search(self) -> None:
        """Finds the latest of the longest matches."""
        text, end, length = self._text, len(self._text), 0
        while length < min(LONGEST, len(text)) and (start := text.rfind(text[-length - 1 :], 0, end - 1)) >= 0:
            end, length = start + length + 1, length + 1
            while length < min(LONGEST, end) and text[end - length - 1] == text[-length - 1]:
                length += 1
        self._end, self._length = end, length
