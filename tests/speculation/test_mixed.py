import pytest

from longstride.config.sampling_params import SamplingParams
from longstride.speculation.drafters.base import NO_PROPOSAL, Drafter, Proposal
from longstride.speculation.drafters.mixed import MixedDrafter
from tests.engines import completions, new_engine, random_prompt
from tests.speculation.drafters import accept_length, write_target_and_drafter

SAMPLES = "stands in for the output of a draft step"


class ConstantDrafter(Drafter):
    algorithm = "DSPARK"

    def __init__(self, token_ids, log_odds):
        self.num_drafts = len(token_ids)
        self.proposal = Proposal(token_ids, log_odds)

    def new_proposer(self):
        return lambda token_ids, samples: NO_PROPOSAL if samples is None else self.proposal


def mix(text, draft_ids, log_odds, num_drafts=None):
    propose = MixedDrafter(ConstantDrafter(draft_ids, log_odds), num_drafts).new_proposer()
    return propose(text, SAMPLES)


def test_agreement_is_surer_than_either_source_and_the_surer_one_wins():
    text = [*range(1, 30), 0, *range(1, 9)]

    agreed = mix(text, [9, 10], log_odds=[1, 1])
    assert agreed.token_ids[:12] == list(range(9, 21))
    assert agreed.log_odds[0] > 1.5

    model_wins = mix(text, [9, 40, 41], log_odds=[1, 6, 6])
    assert model_wins.token_ids == [9, 40, 41]
    assert model_wins.log_odds[1] < 6 <= model_wins.log_odds[2]

    match_wins = mix(text, [9, 40, 41], log_odds=[1, -2, 6], num_drafts=3)
    assert match_wins.token_ids == [9, 10, 11]


def test_a_match_continues_from_the_draft_models_tokens():
    proposal = mix([1, 2, 3, 4, 5, 6, 7, 8, 9], [20, 1, 2, 3], log_odds=[5] * 4)
    assert proposal.token_ids[:6] == [20, 1, 2, 3, 4, 5]
    assert len(proposal.draft_model_probs) == 4


def test_a_draft_model_that_keeps_missing_loses_to_matches_which_need_no_draft_step():
    propose = MixedDrafter(ConstantDrafter([0, 0, 0], [5] * 3), num_drafts=3).new_proposer()
    text = [1, 2, 3, 4] * 9
    first, *_, last = [propose(text[:length], SAMPLES) for length in range(5, 25)]
    assert first.token_ids == [0, 0, 0]
    assert last.token_ids == text[24:27]
    assert sum(last.draft_model_probs) < 0.5  # the matches' success is not credited to the draft model
    assert propose(text[:25], None).token_ids == text[25:28]


@pytest.mark.parametrize("name", ["nextn", "dspark-vanilla"])
def test_matches_help_a_useless_draft_model_and_change_no_bit(tmp_path, name):
    _, _, options = write_target_and_drafter(tmp_path, name)
    looping = SamplingParams(max_tokens=40, seed=1, temperature=0.3, logprobs=2, logit_bias={7: 30, 9: 26})
    jobs = [(random_prompt(length, seed=length), looping) for length in (3, 70)]
    expected = completions(new_engine(tmp_path), jobs)

    unmixed = new_engine(tmp_path, speculative_verify="fixed", speculative_mix="none", **options)
    assert completions(unmixed, jobs) == expected
    assert accept_length(unmixed) < 1.2

    mixed = new_engine(tmp_path, speculative_verify="fixed", **options)
    assert completions(mixed, jobs) == expected
    assert accept_length(mixed) > 2
