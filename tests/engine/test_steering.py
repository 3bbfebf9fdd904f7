import itertools

import pytest

from longstride.config.sampling_params import SamplingParams
from longstride.errors import RequestError
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engine.guides import Residues
from tests.engines import answers, generate, new_engine, random_prompt
from tests.speculation.drafters import steer

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
FIXED = {"speculative_algorithm": "NGRAM", "speculative_verify": "fixed"}
PROMPT = random_prompt(11)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder)
    return folder


@backends
@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_guide_holds_at_every_place_of_a_block_and_only_for_its_request(folder, backend, in_flight):
    params = SamplingParams(max_tokens=80, seed=0, logprobs=2, prompt_logprobs=1)
    work = [(PROMPT[:5], params), (PROMPT, params, Residues), (PROMPT[:8], params)]
    plain = new_engine(folder, backend, in_flight=1)
    expected = [answers(plain, [job])[0] for job in work]
    tokens = [update[0] for update in expected[1][1]]
    assert {place % 4 for place, (a, b) in enumerate(itertools.pairwise(tokens), 1) if a % 3 == b % 3} == {0}
    assert expected[1][0] == answers(plain, [(PROMPT, params)])[0][0]

    engine = new_engine(folder, backend, in_flight=in_flight, **FIXED)
    steer(engine, [request.tokens for request, _ in generate(plain, work)], accuracy=0.8)
    assert answers(engine, work) == expected
    assert sum(engine.stats().num_accepted_by_position) > 100


@backends
def test_a_bias_moves_its_tokens_in_the_answer_alone(folder, backend):
    engine, scored = new_engine(folder, backend, **FIXED), {"temperature": 0, "logprobs": 3, "prompt_logprobs": 0}
    [(scores, [(best, before, _), *_])] = usual = answers(engine, [(PROMPT, SamplingParams(max_tokens=9, **scored))])
    second, third = before.top[1:]
    work = [
        (PROMPT, SamplingParams(max_tokens=9, logit_bias=bias, **scored))
        for bias in ({best: -100, third[0]: -0.001}, {77: 100}, None)
    ]
    banned, forced, unbiased = answers(engine, work)
    after = dict(banned[1][0][1].top)
    assert banned[1][0][0] == second[0]
    assert after[second[0]] - after[third[0]] == pytest.approx(second[1] - third[1] + 0.001, abs=1e-5)
    assert [update[0] for update in forced[1]] == [77] * 9
    assert banned[0] == forced[0] == scores
    assert [unbiased] == usual == answers(engine, work[2:])  # the last in a slot that had biases


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_guide_that_fails_ends_only_its_request(folder, early, in_flight):
    engine, params = new_engine(folder, in_flight=in_flight), SamplingParams(max_tokens=20, seed=0)
    (failed, updates), (_, others) = generate(engine, [(PROMPT, params, lambda: Residues(5, early)), (PROMPT, params)])
    assert [update.finish_reason for update in updates] == [None] * 5 + ["error"]
    assert str(failed.failure) == "too complex"
    assert [update[1:] for update in others] == answers(engine, [(PROMPT, params)])[0][1]
    assert engine.stats().num_used_tokens == 0


@pytest.mark.parametrize("bias", [{203: 1}, {-1: 1}, {"5": 1}, {5: 101}, {5: float("nan")}, [5]], ids=str)
def test_a_bad_bias_is_refused(folder, bias):
    with pytest.raises(RequestError, match="logit_bias"):
        answers(new_engine(folder), [(PROMPT, SamplingParams(logit_bias=bias))])
