"""N-gram drafts (prompt lookup): the tokens that followed the last time that the request's text ended like this."""

import math
import sys
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from longstride.config.limits import MAX_VERIFY_WIDTH
from longstride.speculation.constants import EVEN_ODDS_MATCH_LEN, MAX_MATCH_LEN
from longstride.speculation.draft_source import lookahead_length
from longstride.speculation.drafters.base import NO_PROPOSAL, Drafter, DraftSamples, Proposal, Proposer

DEFAULT_NUM_DRAFTS = 15
_MIN_VECTORIZED_TOKENS = 64


def _match_log_odds(match_len: int) -> float:
    if match_len == 0:
        return 0
    return math.log(min(match_len, MAX_MATCH_LEN) / EVEN_ODDS_MATCH_LEN)


# The log-odds that a match continues, by its length. Each accepted draft token lengthens the match by one.
MATCH_LOG_ODDS = [_match_log_odds(match_len) for match_len in range(MAX_MATCH_LEN + 2 * MAX_VERIFY_WIDTH)]


class NgramDrafter(Drafter):
    algorithm = "NGRAM"

    def __init__(self, num_drafts: int | None) -> None:
        self.num_drafts = num_drafts or DEFAULT_NUM_DRAFTS

    def new_proposer(self) -> Proposer:
        return NgramMatcher(self.num_drafts).propose


class NgramMatcher:
    """Follows the longest earlier match of one request's last tokens, and searches again only when that breaks off."""

    def __init__(self, num_drafts: int) -> None:
        self._num_drafts = num_drafts
        self.text = ""  # one character for each token, so that the search runs in C
        self.match_end = 0  # the match is text[match_end - match_len : match_end]
        self.match_len = 0

    def advance(self, token_ids: Sequence[int]) -> None:
        """Takes in those of the request's tokens that it has not seen."""
        new_text = _as_text(token_ids[len(self.text) :])
        self.text += new_text

        if self.match_len and self.text.startswith(new_text, self.match_end):
            self.match_end += len(new_text)
            self.match_len = min(self.match_len + len(new_text), MAX_MATCH_LEN)
        else:
            self.match_end, self.match_len = find_longest_match(self.text)

    def propose(self, token_ids: Sequence[int], samples: DraftSamples | None) -> Proposal:
        self.advance(token_ids)
        if not self.match_len:
            return NO_PROPOSAL

        lookahead = self.lookahead(token_ids)
        drafts = slice(self._num_drafts)
        return Proposal(lookahead.token_ids[drafts], lookahead.log_odds[drafts], lookahead=lookahead)

    def lookahead(self, token_ids: Sequence[int]) -> Proposal:
        """Returns what follows the match, which must exist."""
        length = lookahead_length(self._num_drafts)
        next_ids = list(token_ids[self.match_end : self.match_end + length])
        if len(next_ids) < length:  # a match that runs into the end of the text is a loop, which repeats
            next_ids = list(islice(cycle(next_ids), length))
        return Proposal(next_ids, MATCH_LOG_ODDS[self.match_len : self.match_len + length])


def _as_text(token_ids: Sequence[int]) -> str:
    """Returns a character for each token. A loop is quicker for a step's few tokens, and NumPy for a whole prompt."""
    if len(token_ids) >= _MIN_VECTORIZED_TOKENS:
        code_points = np.asarray(token_ids, "<i4") % sys.maxunicode
        return str(code_points.tobytes(), "utf-32-le", "surrogatepass")

    text = ""
    for token_id in token_ids:
        text += chr(token_id % sys.maxunicode)
    return text


def find_longest_match(text: str) -> tuple[int, int]:
    """Returns the end and the length of the longest earlier match of the text's end. The latest wins a tie."""
    end = len(text)
    length = 0
    while length < MAX_MATCH_LEN:
        # Look further back for a match that is one longer, then extend it to the left as far as it goes.
        start = text.rfind(text[-length - 1 :], 0, end - 1)
        if start < 0:
            break
        length += 1
        end = start + length
        while length < MAX_MATCH_LEN and length < end and text[end - length - 1] == text[-length - 1]:
            length += 1
    return end, length
