"""Wraps llguidance's matcher so that draft tokens can always be undone."""

import re
from typing import TYPE_CHECKING

import numpy as np

from longstride.errors import RequestError
from longstride.frontend.grammar.bitmask import BitmaskWords

if TYPE_CHECKING:  # llguidance is imported by the first request that needs it
    from llguidance import LLMatcher

_MAX_BACKUP_LAG = 32  # in tokens
_ERROR_POSITION = re.compile(r"^at \d+\(\d+\): ")


class RewindableMatcher:
    """Tracks one output's position in one grammar.

    An error is final in llguidance, and a draft token may cause one. The matcher is then restored from a backup that
    is a few tokens behind.
    """

    def __init__(self, initial: "LLMatcher", num_words: int) -> None:
        """`initial` is a compiled grammar that has accepted no token. It is only copied, so requests can share it."""
        self._matcher = initial.deep_copy()
        self._num_words = num_words
        self._tokens: list[int] = []
        self._backup = initial
        self._num_backup_tokens = 0

    @property
    def is_complete(self) -> bool:
        """Whether the output may end here."""
        return self._matcher.is_accepting()

    def accept_token(self, token: int) -> None:
        self._matcher.consume_token(token)
        raise_if_failed(self._matcher)
        self._tokens.append(token)

    def next_token_bitmask(self) -> BitmaskWords:
        """Returns the tokens with text that may come next."""
        data = self._matcher.compute_bitmask()
        raise_if_failed(self._matcher)
        return np.frombuffer(data, np.int32, count=self._num_words).copy()

    def rewind_to(self, num_tokens: int) -> None:
        """Goes back to where the matcher stood after that many tokens, even if it has failed since."""
        if self._matcher.is_error():
            self._matcher = self._backup.deep_copy()
            self._matcher.consume_tokens(self._tokens[self._num_backup_tokens :])

        num_extra_tokens = len(self._tokens) - num_tokens
        if num_extra_tokens > 0:
            self._matcher.rollback(num_extra_tokens)
            del self._tokens[num_tokens:]
        raise_if_failed(self._matcher)

        backup_lag = num_tokens - self._num_backup_tokens
        if not 0 <= backup_lag < _MAX_BACKUP_LAG:
            self._backup = self._matcher.deep_copy()
            self._num_backup_tokens = num_tokens


def raise_if_failed(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        cause = _summarize_error(matcher.get_error())
        raise RequestError(f"the schema, regex or grammar cannot be enforced ({cause}); mend or simplify it")


def _summarize_error(error: str) -> str:
    """Cuts llguidance's error down to one line."""
    first_line, *other_lines = error.split("\n")
    summary = _ERROR_POSITION.sub("", first_line)[:300]
    if summary.startswith("NoExtension"):
        return "no text satisfies it"

    # An error in a regular expression gives its reason on a later line.
    for line in other_lines:
        if line.startswith("error:"):
            return summary + line.removeprefix("error:")[:100]
    return summary
