from hypothesis import given
from hypothesis import strategies as st

from longstride.speculation.drafters.ngram import NgramDrafter

# As characters, the third is a surrogate and the fourth is outside the basic plane.
token_ids = st.sampled_from([0, 1, 55_296, 248_319])


def match_ends(tokens, length):
    """Returns the ends of the earlier matches of the last `length` tokens, by trying each."""
    return [end for end in range(length, len(tokens)) if tokens[end - length : end] == tokens[-length:]]


def propose_once(tokens, num_drafts):
    return NgramDrafter(num_drafts).new_proposer()(tokens, None)


@given(st.lists(st.lists(token_ids, min_size=1, max_size=5), max_size=10))
def test_a_proposal_continues_a_longest_match_however_the_tokens_arrive(pieces):
    propose = NgramDrafter(4).new_proposer()
    tokens = []
    for piece in pieces:
        tokens += piece
        proposal = propose(tokens, None)
        longest = max((length for length in range(1, len(tokens)) if match_ends(tokens, length)), default=0)

        assert len(proposal.token_ids) == len(proposal.log_odds) == (4 if longest else 0)
        if longest:
            extended = tokens + proposal.token_ids
            assert proposal.token_ids in [extended[end : end + 4] for end in match_ends(tokens, longest)]


def test_a_longer_match_beats_a_later_one_and_is_trusted_more():
    short = propose_once([5, 3, 8, 9, 10, 3], num_drafts=3)
    long = propose_once([1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3], num_drafts=3)
    assert short.token_ids == [8, 9, 10]
    assert long.token_ids == [4, 5, 6]
    assert short.log_odds[0] < 0 < long.log_odds[0] < long.log_odds[2]


def test_a_loop_repeats():
    assert propose_once([9, 1, 2, 1, 2], num_drafts=7).token_ids == [1, 2, 1, 2, 1, 2, 1]
