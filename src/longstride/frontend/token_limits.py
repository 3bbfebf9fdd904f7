"""Token bitmasks for `allowed_token_ids`, `bad_words` and `min_tokens`."""

from collections.abc import Hashable, Sequence
from typing import Protocol

import numpy as np

from longstride.engine.protocol import TokenBitmask, TokenLimitSpec, unpack_token_ids
from longstride.errors import RequestError
from longstride.frontend.grammar.bitmask import BITS_PER_WORD, BitmaskWords, is_allowed, num_bitmask_words


class BadWords(Hashable, Protocol):
    """Finds the tokens that would complete a bad word."""

    whole_tokens: list[int]  # those that are a bad word by themselves
    lookback: int  # how many of the latest output tokens can be the start of one

    def banned_after(self, latest: Sequence[int]) -> list[int]: ...


class TokenLimiter:
    """Implements the engine's `TokenLimits`. It never changes, so requests share it and nothing is rolled back."""

    def __init__(
        self, spec: TokenLimitSpec, stop_token_ids: frozenset[int], bad_words: BadWords | None, vocab_size: int
    ) -> None:
        """`stop_token_ids` are those that end the output. Under `ignore_eos` they lack the spec's EOS tokens."""
        self.lookback = bad_words.lookback if bad_words else 0
        self._spec = spec
        self._bad_words = bad_words
        self._vocab_size = vocab_size
        self._without_stops = self._bitmask(list(stop_token_ids), allow=False)
        self._without_stops_or_eos = self._bitmask(list(stop_token_ids | spec.eos_token_ids), allow=False)

        self._at_every_position: TokenBitmask = None
        if spec.packed_allowed_token_ids:
            self._at_every_position = self._bitmask(unpack_token_ids(spec.packed_allowed_token_ids), allow=True)
        if bad_words:
            without_words = self._bitmask(bad_words.whole_tokens, allow=False)
            self._at_every_position = _intersect(self._at_every_position, without_words)

    def applies(self, output_length: int) -> bool:
        return self._at_every_position is not None or output_length < self._spec.min_tokens

    def narrow(
        self, bitmasks: Sequence[TokenBitmask], output_length: int, latest: Sequence[int], drafts: Sequence[int]
    ) -> list[TokenBitmask]:
        """Narrows a grammar's bitmasks, and stops before the first draft token that is banned or is a dead end.

        `latest` is the end of the output, at most `lookback` tokens long.
        """
        recent = list(latest)
        narrowed = [self._narrow_one(bitmasks[0], output_length, recent)]
        for draft, after_draft in zip(drafts, bitmasks[1:], strict=False):
            if not is_allowed(narrowed[-1], draft):
                break
            recent.append(draft)
            if len(recent) > self.lookback:
                del recent[0]
            try:
                bitmask = self._narrow_one(after_draft, output_length + len(narrowed), recent)
            except RequestError:
                break  # the output may never come here
            narrowed.append(bitmask)
        return narrowed

    def _narrow_one(self, grammar_bitmask: TokenBitmask, output_length: int, latest: Sequence[int]) -> TokenBitmask:
        bitmask = grammar_bitmask
        if self._at_every_position is not None:
            bitmask = _intersect(bitmask, self._at_every_position)

        banned = self._bad_words.banned_after(latest) if self._bad_words else []
        if banned:
            bitmask = _intersect(bitmask, self._bitmask(banned, allow=False))

        if output_length < self._spec.min_tokens:
            unended = _intersect(bitmask, self._without_stops_or_eos)
            # An ignored EOS ends nothing, so it may still pad an output whose grammar is complete.
            bitmask = unended if unended.any() else _intersect(bitmask, self._without_stops)

        if bitmask is not None and not bitmask.any():
            raise self._no_token_left(output_length, has_grammar=grammar_bitmask is not None)
        return bitmask

    def _bitmask(self, token_ids: Sequence[int], *, allow: bool) -> BitmaskWords:
        """Returns a bitmask of these tokens alone, or of all others."""
        num_words = num_bitmask_words(self._vocab_size)
        ids = np.asarray(token_ids, np.int64)
        in_vocabulary = ids[(ids >= 0) & (ids < self._vocab_size)]
        bits = np.zeros(num_words * BITS_PER_WORD, bool)
        bits[: self._vocab_size] = not allow
        bits[in_vocabulary] = allow
        return np.packbits(bits, bitorder="little").view(np.int32)

    def _no_token_left(self, output_length: int, *, has_grammar: bool) -> RequestError:
        causes = []
        if self._spec.packed_allowed_token_ids:
            causes.append("allowed_token_ids")
        if self._bad_words:
            causes.append("bad_words")
        if output_length < self._spec.min_tokens:
            causes.append("min_tokens")
        if has_grammar:
            causes.append("the request's schema, regex, grammar, tools or thinking budget")
        return RequestError(
            f"no token is allowed as output token {output_length + 1} under {' and '.join(causes)}; relax a limit"
        )


def _intersect(bitmask: TokenBitmask, other: BitmaskWords) -> BitmaskWords:
    return other if bitmask is None else bitmask & other
