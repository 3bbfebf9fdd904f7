"""Finds the tokens that would complete one of `bad_words`, however the word is split into tokens."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

from longstride.errors import RequestError
from longstride.frontend.tokenizer import Tokenizer


class BadWordMatcher:
    """Implements `BadWords`. A word is matched by a run of whole tokens, so "the" does not ban the token "other"."""

    def __init__(self, tokenizer: Tokenizer, spellings: Sequence[bytes], tokens_of: Mapping[bytes, list[int]]) -> None:
        self._tokenizer = tokenizer
        self._last_tokens: dict[bytes, list[int]] = {}  # after each start of a word, the tokens that finish it
        for spelling in spellings:
            for split in range(len(spelling)):
                tokens = tokens_of.get(spelling[split:])
                if tokens:
                    self._last_tokens.setdefault(spelling[:split], []).extend(tokens)
        self.whole_tokens = self._last_tokens.pop(b"", [])
        self.lookback = max(map(len, self._last_tokens), default=0)  # in bytes, and so at most in tokens

    def banned_after(self, latest: Sequence[int]) -> list[int]:
        banned: list[int] = []
        text = b""
        for token in reversed(latest):
            text = self._tokenizer.token_bytes(token) + text
            if len(text) > self.lookback:
                break
            banned += self._last_tokens.get(text, ())
        return banned


class BadWordCompiler:
    """Makes a matcher for each list of words, and keeps the latest for the other prompts of a batch."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_size = vocab_size
        self._cached = lru_cache(16)(self._compile)

    def matcher(self, words: Sequence[str] | None) -> BadWordMatcher | None:
        return self._cached(tuple(words)) if words else None

    def _compile(self, words: tuple[str, ...]) -> BadWordMatcher:
        self._tokenizer.require_vocabulary("bad_words")
        spellings = [spelling for word in words for spelling in _spellings(word)]
        return BadWordMatcher(self._tokenizer, spellings, self._tokens_of)

    @cached_property
    def _tokens_of(self) -> dict[bytes, list[int]]:
        tokens_of: dict[bytes, list[int]] = {}
        for token in range(self._vocabulary_size):
            tokens_of.setdefault(self._tokenizer.token_bytes(token), []).append(token)
        return tokens_of


def _spellings(word: str) -> list[bytes]:
    """A word at the start of a text, and after a space. One of spaces alone is taken as it is."""
    bare = word.lstrip()
    try:
        return [bare.encode(), b" " + bare.encode()] if bare else [word.encode()]
    except UnicodeEncodeError:
        raise RequestError("bad_words holds a lone surrogate; send valid Unicode") from None
