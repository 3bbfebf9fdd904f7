"""Builds a request's grammar matcher and token limits from its specs."""

from functools import lru_cache

from longstride.engine.protocol import Constraints, EngineRequest
from longstride.frontend.grammar.factory import MatcherFactory
from longstride.frontend.token_limits import TokenLimiter
from longstride.frontend.tokenization.tokenizer import Tokenizer

_shared_limiter = lru_cache(16)(TokenLimiter)  # the requests of a batch then hold one set of bitmasks


class ConstraintBuilder:
    """The engine's `ConstraintFactory`. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.matchers = MatcherFactory(tokenizer, vocab_size)
        self._vocab_size = vocab_size

    def __call__(self, request: EngineRequest) -> Constraints:
        grammar = None
        if request.grammar:
            grammar = self.matchers.grammar_matcher(request.grammar, request.stop_token_ids)

        limiter = None
        if request.token_limits:
            bad_words = self.matchers.bad_words_matcher(request.token_limits.bad_words)
            limiter = _shared_limiter(request.token_limits, request.stop_token_ids, bad_words, self._vocab_size)
        return Constraints(grammar, limiter)

    def check_first_token(self, request: EngineRequest) -> None:
        """Raises `RequestError` now, before anything runs, if the request's token limits leave it no first token."""
        if request.token_limits is None:
            return
        grammar, limiter = self(request)
        assert limiter
        bitmasks = grammar.allowed([]) if grammar else [None]
        limiter.narrow(bitmasks, output_length=0, latest=(), drafts=())
