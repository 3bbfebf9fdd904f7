import pytest

from longstride.config.sampling_params import SamplingParams
from longstride.speculation.drafters.base import NO_PROPOSAL, Drafter, Proposal
from longstride.speculation.drafters.mixed import Mixed
from tests.engines import answers, new_engine, random_prompt
from tests.speculation.drafters import write_pair


class Fixed(Drafter):
    algorithm = "DSPARK"

    def __init__(self, tokens, odds):
        self.num_drafts, self.chain = len(tokens), Proposal(tokens, odds)

    def proposer(self):
        return lambda tokens, records: NO_PROPOSAL if records is None else self.chain


def mixed(text, tokens, odds, drafts=None):
    return Mixed(Fixed(tokens, odds), drafts).proposer()(text, "records")


def test_agreement_is_surer_than_either_and_the_surer_goes_on():
    text = [*range(1, 30), 0, *range(1, 9)]
    agreed, opposed = mixed(text, [9, 10], [1, 1]), mixed(text, [9, 40, 41], [1, 6, 6])
    assert agreed.tokens[:12] == list(range(9, 21)) and agreed.log_odds[0] > 1.5
    assert opposed.tokens == [9, 40, 41] and opposed.log_odds[1] < 6 <= opposed.log_odds[2]
    assert mixed(text, [9, 40, 41], [1, -2, 6], drafts=3).tokens == [9, 10, 11]


def test_a_match_continues_from_the_learned_drafts():
    chain = mixed([1, 2, 3, 4, 5, 6, 7, 8, 9], [20, 1, 2, 3], [5] * 4)
    assert chain.tokens[:6] == [20, 1, 2, 3, 4, 5] and len(chain.unmixed) == 4


def test_a_source_is_judged_by_its_record_and_matches_need_no_draft_step():
    propose, text = Mixed(Fixed([0, 0, 0], [5] * 3), 3).proposer(), [1, 2, 3, 4] * 9
    chains = [propose(text[:length], "records") for length in range(5, 25)]
    assert chains[0].tokens == [0, 0, 0] and chains[-1].tokens == text[24:27]
    assert sum(chains[-1].unmixed) < 0.5  # the matches earn the draft step no credit
    assert propose(text[:25], None).tokens == text[25:28]


@pytest.mark.parametrize("name", ["nextn", "dspark-vanilla"])
def test_matches_help_a_useless_drafter_and_change_no_bit(tmp_path, name):
    _, _, options = write_pair(tmp_path, name)
    looping = SamplingParams(max_tokens=40, seed=1, temperature=0.3, logprobs=2, logit_bias={7: 30, 9: 26})
    work = [(random_prompt(n, n), looping) for n in (3, 70)]
    expected, lengths = answers(new_engine(tmp_path), work), []
    for flags in ({"speculative_mix": "none"}, {}):
        engine = new_engine(tmp_path, speculative_verify="fixed", **options, **flags)
        assert answers(engine, work) == expected
        lengths.append(engine.speculator.tokens / engine.speculator.rounds)
    assert lengths[0] < 1.2 and lengths[1] > 2
