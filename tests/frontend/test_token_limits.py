"""The bitmasks of min_tokens, bad_words and allowed_token_ids follow their definitions."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstride.engine.protocol import TokenLimitSpec, pack_token_ids
from longstride.errors import RequestError
from longstride.frontend.grammar.bad_words import BadWordMatcher
from longstride.frontend.token_limits import TokenLimiter

VOCAB_SIZE = 5
EOS = 3
TOKENS = st.integers(0, VOCAB_SIZE - 1)


def byte_bad_words(words):
    """Returns a matcher for a vocabulary of single bytes, or None without words."""
    if not words:
        return None
    tokenizer = SimpleNamespace(token_bytes=lambda token: bytes([token]))
    tokens_of = {bytes([token]): [token] for token in range(256)}
    return BadWordMatcher(tokenizer, [bytes(word) for word in words], tokens_of)


def tokens_in(bitmask):
    if bitmask is None:
        return set(range(VOCAB_SIZE))
    bits = np.unpackbits(bitmask.view(np.uint8), bitorder="little")
    return set(np.flatnonzero(bits).tolist())


@given(
    allowed=st.sets(TOKENS),
    bad_words=st.lists(st.lists(TOKENS, min_size=1, max_size=3).map(tuple), max_size=8),
    min_tokens=st.integers(0, 5),
    output=st.lists(TOKENS, max_size=4),
    drafts=st.lists(TOKENS, max_size=3),
)
def test_bitmasks_follow_the_definitions(allowed, bad_words, min_tokens, output, drafts):
    def may_follow(tokens):
        chosen = set(allowed or range(VOCAB_SIZE))
        for word, token in [(word, token) for word in bad_words for token in chosen]:
            if (*tokens, token)[-len(word) :] == word:
                chosen.discard(token)
        if len(tokens) < min_tokens:
            chosen.discard(EOS)
        return chosen

    expected = [may_follow(output)]
    for count, draft in enumerate(drafts, 1):
        after_draft = may_follow(output + drafts[:count])
        if draft not in expected[-1] or not after_draft:
            break
        expected.append(after_draft)

    packed = pack_token_ids(list(allowed))
    spec = TokenLimitSpec(packed_allowed_token_ids=packed, min_tokens=min_tokens, eos_token_ids=frozenset([EOS]))
    limiter = TokenLimiter(spec, frozenset([EOS]), byte_bad_words(bad_words), VOCAB_SIZE)
    latest = output[max(0, len(output) - limiter.lookback) :]
    no_grammar = [None] * (len(drafts) + 1)
    if expected[0]:
        bitmasks = limiter.narrow(no_grammar, len(output), latest, drafts)
        assert [tokens_in(bitmask) for bitmask in bitmasks] == expected
    else:
        with pytest.raises(RequestError, match="no token is allowed"):
            limiter.narrow(no_grammar, len(output), latest, drafts)
