"""Builds the matchers that follow a request's tokens on the engine's side."""

from collections.abc import Collection, Sequence

from longstride.engine.protocol import GrammarSpec
from longstride.frontend.grammar.backend import GrammarBackend
from longstride.frontend.grammar.bad_words import BadWordCompiler, BadWordMatcher
from longstride.frontend.grammar.matcher import StructuredOutputMatcher
from longstride.frontend.tokenization.tokenizer import Tokenizer


class MatcherFactory:
    """Makes matchers from a request's plain data. Any thread may use it.

    A `GrammarCompiler` in the same process shares `backend`, so no grammar is compiled twice. In another process a new
    grammar is compiled again, which can take seconds, so the factory is best called outside the step loop.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.backend = GrammarBackend(tokenizer, vocab_size)
        self._bad_word_compiler = BadWordCompiler(tokenizer, vocab_size)

    def warm_up(self) -> None:
        """Does the slow work that the first structured output would otherwise make every running request wait for."""
        self.backend.warm_up()

    def grammar_matcher(self, spec: GrammarSpec, stop_tokens: Collection[int]) -> StructuredOutputMatcher:
        """Returns a new matcher for one output. `stop_tokens` are the request's, and empty under `ignore_eos`."""
        return StructuredOutputMatcher(self.backend, spec, stop_tokens)

    def bad_words_matcher(self, words: Sequence[str] | None) -> BadWordMatcher | None:
        """Returns a matcher that keeps no state, so requests may share it."""
        if not words:
            return None
        return self._bad_word_compiler.compile(words)
