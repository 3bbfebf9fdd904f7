"""Finds the tokens that would complete one of `bad_words`, however the word is split into tokens."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

from longstride.errors import RequestError
from longstride.frontend.tokenization.tokenizer import Tokenizer

_NUM_CACHED_MATCHERS = 16


class BadWordMatcher:
    """Implements the engine's `BadWords`. A word matches a run of whole tokens, so "the" does not ban "other"."""

    def __init__(
        self, tokenizer: Tokenizer, spellings: Sequence[bytes], tokens_by_text: Mapping[bytes, list[int]]
    ) -> None:
        self._tokenizer = tokenizer

        # Maps each prefix of a word to the tokens that would finish the word.
        self._final_tokens: dict[bytes, list[int]] = {}
        for spelling in spellings:
            for split in range(len(spelling)):
                tokens = tokens_by_text.get(spelling[split:])
                if tokens:
                    self._final_tokens.setdefault(spelling[:split], []).extend(tokens)

        self.whole_tokens = self._final_tokens.pop(b"", [])
        # The longest prefix, in bytes. No more tokens than that can matter.
        self.lookback = max(map(len, self._final_tokens), default=0)

    def banned_after(self, latest: Sequence[int]) -> list[int]:
        """Returns the tokens that would finish a word which the latest tokens have begun."""
        banned: list[int] = []
        prefix = b""
        for token in reversed(latest):
            prefix = self._tokenizer.token_bytes(token) + prefix
            if len(prefix) > self.lookback:
                break
            banned += self._final_tokens.get(prefix, ())
        return banned


class BadWordCompiler:
    """Makes a matcher for each list of words, and caches the latest for the other prompts of a batch."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._compile_cached = lru_cache(_NUM_CACHED_MATCHERS)(self._compile)

    def compile(self, words: Sequence[str]) -> BadWordMatcher:
        return self._compile_cached(tuple(words))

    def _compile(self, words: tuple[str, ...]) -> BadWordMatcher:
        self._tokenizer.require_vocabulary("bad_words")
        spellings = []
        for word in words:
            spellings += _spellings(word)
        return BadWordMatcher(self._tokenizer, spellings, self._tokens_by_text)

    @cached_property
    def _tokens_by_text(self) -> dict[bytes, list[int]]:
        tokens_by_text: dict[bytes, list[int]] = {}
        for token in range(self._vocab_size):
            text = self._tokenizer.token_bytes(token)
            tokens_by_text.setdefault(text, []).append(token)
        return tokens_by_text


def _spellings(word: str) -> list[bytes]:
    """Returns a word as it stands at the start of a text, and after a space. Whitespace alone is taken as it is."""
    stripped = word.lstrip()
    spellings = [stripped, " " + stripped] if stripped else [word]
    try:
        return [spelling.encode() for spelling in spellings]
    except UnicodeEncodeError:
        raise RequestError("bad_words holds a lone surrogate; send valid Unicode") from None
