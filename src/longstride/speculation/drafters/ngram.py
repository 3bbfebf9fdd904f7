"""Drafts without weights: what followed the last time that the request's text ended like this."""

import math
import sys
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from longstride.config.limits import MAX_VERIFY_WIDTH
from longstride.speculation.drafters.base import NO_PROPOSAL, Drafter, Proposal, Proposer

LONGEST = 64  # a longer match is trusted no more
EVEN_ODDS = 2.5  # the length of a match that is as likely to go on as to end
ODDS = [
    0,
    *(math.log(min(length, LONGEST) / EVEN_ODDS) for length in range(1, LONGEST + MAX_VERIFY_WIDTH)),
]  # by length


class Ngram(Drafter):
    algorithm = "NGRAM"

    def __init__(self, drafts: int | None) -> None:
        self.num_drafts = drafts or 15

    def proposer(self) -> Proposer:
        return Matcher(self.num_drafts).propose


class Matcher:
    """Follows the longest earlier match of the text's end, and searches again only when that breaks off."""

    def __init__(self, drafts: int) -> None:
        self._drafts = drafts
        self.text = ""  # a character a token, so that the search runs in C
        self.end = self.length = 0  # the match is text[end - length : end]

    def advance(self, tokens: list[int]) -> None:
        added = ""
        for token in tokens[len(self.text) :]:
            added += chr(token % sys.maxunicode)
        self.text += added
        if self.length and self.text.startswith(added, self.end):
            self.end, self.length = self.end + len(added), min(self.length + len(added), LONGEST)
        else:
            self.end, self.length = search(self.text)

    def propose(self, tokens: list[int], records: NDArray[np.void] | None) -> Proposal:
        self.advance(tokens)
        if not self.length:
            return NO_PROPOSAL
        chain = tokens[self.end : self.end + self._drafts]
        if len(chain) < self._drafts:  # a match that runs into the end of the text is a loop, and goes round again
            chain = list(islice(cycle(chain), self._drafts))
        return Proposal(chain, ODDS[self.length : self.length + self._drafts])


def search(text: str) -> tuple[int, int]:
    """The end and the length of the latest of the longest earlier matches of the text's end."""
    end, length = len(text), 0
    while length < LONGEST and (start := text.rfind(text[-length - 1 :], 0, end - 1)) >= 0:
        end, length = start + length + 1, length + 1
        while length < LONGEST and length < end and text[end - length - 1] == text[-length - 1]:
            length += 1
    return end, length
