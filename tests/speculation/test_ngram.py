from hypothesis import given
from hypothesis import strategies as st

from longstride.speculation.drafters.ngram import Ngram


def longest_match(tokens):
    """By trying every earlier end."""
    ends = range(1, len(tokens))
    return max((n for end in ends for n in range(1, end + 1) if tokens[end - n : end] == tokens[-n:]), default=0)


@given(st.lists(st.lists(st.sampled_from([0, 1, 55_296, 248_319]), min_size=1, max_size=5), max_size=10))
def test_a_chain_continues_a_longest_match_however_the_text_arrives(pieces):
    propose, tokens = Ngram(4).proposer(), []
    for piece in pieces:
        tokens += piece
        chain, length = propose(tokens, None), longest_match(tokens)
        whole = tokens + chain.tokens
        ends = [end for end in range(length, len(tokens)) if tokens[end - length : end] == tokens[-length:]]
        assert chain.tokens in [whole[end : end + 4] for end in ends] if length else not chain.tokens
        assert len(chain.tokens) == len(chain.log_odds) == (4 if length else 0)


def test_a_longer_match_beats_a_later_one_and_is_trusted_more():
    short = Ngram(3).proposer()([5, 3, 8, 9, 10, 3], None)
    long = Ngram(3).proposer()([1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3], None)
    assert (short.tokens, long.tokens) == ([8, 9, 10], [4, 5, 6])
    assert short.log_odds[0] < 0 < long.log_odds[0] < long.log_odds[2]


def test_a_loop_goes_round_again():
    assert Ngram(7).proposer()([9, 1, 2, 1, 2], None).tokens == [1, 2, 1, 2, 1, 2, 1]
