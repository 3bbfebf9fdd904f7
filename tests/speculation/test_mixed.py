import numpy as np
import pytest

from longstride.engine.params import SamplingParams
from longstride.speculation.drafter import NO_CHAIN, Chain, Drafter
from longstride.speculation.mixed import Mixed, mix
from tests.engines import answers, new_engine, random_prompt
from tests.speculation.drafters import write_pair


def test_chains_join_where_they_agree_and_the_surer_goes_on():
    sure, unsure = [(1, 0.5), (2, 0.9), (3, 0.9)], [(1, 0.5), (7, 0.4), (8, 0.9), (9, 0.9)]
    for mixed in (mix(sure, unsure), mix(unsure, sure)):
        tokens, chances = zip(*mixed, strict=True)
        assert tokens == (1, 2, 3) and chances[0] > 0.5 and chances[1] < 0.9 == chances[2]
    assert [token for token, _ in mix(unsure[:1], sure)] == [1, 2, 3]
    assert mix([], sure) == mix(sure, []) == sure


class Boastful(Drafter):
    algorithm, drafts = "DSPARK", 3

    def proposer(self):
        return lambda tokens, records: NO_CHAIN if records is None else Chain([0, 0, 0], np.full(3, 5.0))


def test_a_source_is_judged_by_its_record_and_matches_need_no_draft_step():
    propose, text = Mixed(Boastful()).proposer(), [1, 2, 3, 4] * 9
    chains = [propose(text[:length], "records") for length in range(5, 25)]
    assert chains[0].tokens == [0, 0, 0] and chains[-1].tokens == text[24:27]
    assert sum(chains[-1].unmixed) < 1.5  # the matches earn the draft step no credit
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
