"""Token bitmasks for `allowed_token_ids`, `bad_words` and `min_tokens`."""

from collections.abc import Collection, Hashable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from longstride.engine.grammar_matcher import Allowed
from longstride.errors import RequestError


class BadWords(Hashable, Protocol):
    """The tokens that would complete a bad word. The engine knows no text, so the front end supplies it."""

    whole_tokens: list[int]  # those that are a bad word by themselves
    lookback: int  # how many of the latest output tokens can be the start of one

    def banned_after(self, latest: Sequence[int]) -> list[int]: ...


class TokenLimits:
    """The tokens that may follow an output. It never changes, so requests share it and nothing needs rolling back."""

    def __init__(
        self,
        *,
        vocab_size: int,
        allowed_token_ids: tuple[int, ...],
        bad_words: BadWords | None,
        min_tokens: int,
        eos_tokens: frozenset[int],
        stop_tokens: frozenset[int],
    ) -> None:
        """`stop_tokens` are those that end the output. Under `ignore_eos` they lack the `eos_tokens`."""
        self._vocabulary_size = vocab_size
        self._min_tokens = min_tokens
        self._without_stops = self._mask(stop_tokens, allow=False)
        self._without_ends = self._mask(stop_tokens | eos_tokens, allow=False)
        given = {"allowed_token_ids": allowed_token_ids, "bad_words": bad_words}
        self._names = [name for name, value in given.items() if value]

        self._always = self._mask(allowed_token_ids, allow=True) if allowed_token_ids else None
        if bad_words:
            self._always = _intersect(self._always, self._mask(bad_words.whole_tokens, allow=False))
        self._bad_words = bad_words
        self.lookback = bad_words.lookback if bad_words else 0

    def applies(self, output_length: int) -> bool:
        """Whether it may forbid a token once the output is this long, or longer."""
        return bool(self._names) or output_length < self._min_tokens

    def narrow(self, allowed: Allowed, output_length: int, latest: Sequence[int]) -> Allowed:
        """Limits a grammar's mask for the next token. `latest` is the end of the output, at most `lookback` long."""
        mask = allowed
        if self._always is not None:
            mask = _intersect(mask, self._always)
        banned = self._bad_words.banned_after(latest) if self._bad_words else []
        if banned:
            mask = _intersect(mask, self._mask(banned, allow=False))
        if output_length < self._min_tokens:
            unended = _intersect(mask, self._without_ends)
            # An ignored EOS ends nothing, so it may still pad an output whose grammar is complete.
            mask = unended if unended.any() else _intersect(mask, self._without_stops)
        if mask is not None and not mask.any():
            raise self._no_token_left(output_length, has_grammar=allowed is not None)
        return mask

    def narrow_drafts(
        self, allowed: Sequence[Allowed], output_length: int, latest: Sequence[int], drafts: Sequence[int]
    ) -> list[Allowed]:
        """Limits the masks of `GrammarMatcher.allowed`, and stops before the first draft that is forbidden or a dead end."""
        tokens = list(latest)
        masks = [self.narrow(allowed[0], output_length, tokens)]
        for draft, after_draft in zip(drafts, allowed[1:], strict=False):
            if not _permits(masks[-1], draft):
                break
            tokens.append(draft)
            del tokens[: max(0, len(tokens) - self.lookback)]
            try:
                masks.append(self.narrow(after_draft, output_length + len(masks), tokens))
            except RequestError:
                break  # the output may never come here
        return masks

    def _mask(self, tokens: Collection[int], *, allow: bool) -> NDArray[np.int32]:
        """A bitmask of these tokens alone, or of all others."""
        size = self._vocabulary_size
        bits = np.zeros(-(-size // 32) * 32, bool)
        bits[:size] = not allow
        bits[[token for token in tokens if 0 <= token < size]] = allow
        return np.packbits(bits, bitorder="little").view(np.int32)

    def _no_token_left(self, output_length: int, *, has_grammar: bool) -> RequestError:
        causes = list(self._names)
        if output_length < self._min_tokens:
            causes.append("min_tokens")
        if has_grammar:
            causes.append("the request's schema, regex, grammar, tools or thinking budget")
        return RequestError(
            f"no token is allowed as output token {output_length + 1} under {' and '.join(causes)}; relax a limit"
        )


def _intersect(allowed: Allowed, mask: NDArray[np.int32]) -> NDArray[np.int32]:
    return mask if allowed is None else allowed & mask


def _permits(allowed: Allowed, token: int) -> bool:
    return allowed is None or bool(allowed[token // 32] >> token % 32 & 1)
