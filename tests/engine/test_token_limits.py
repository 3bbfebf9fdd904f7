"""min_tokens, bad_words and allowed_token_ids in the engine."""

import itertools

import pytest

from longstride.config.sampling_params import SamplingParams
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import edit_json, write_checkpoint
from tests.engine.grammars import ResidueGrammar
from tests.engines import completions, generate, new_engine, random_prompt, without_ids
from tests.frontend.test_token_limits import byte_bad_words
from tests.speculation.drafters import replace_proposals

EOS = 3
BAD_WORDS = ((9,), (4, 5), (6, 6, 7), (8, 8))


def limited_jobs():
    """Returns every combination of the limits, with biases that favour EOS and the bad words."""
    jobs = []
    combinations = itertools.product([(), BAD_WORDS], [None, range(10)], [None, ResidueGrammar])
    for seed, (words, allowed_token_ids, grammar) in enumerate(combinations):
        params = SamplingParams(
            seed=seed,
            max_tokens=90,
            min_tokens=70 + seed,
            allowed_token_ids=allowed_token_ids,
            logit_bias={EOS: 100, 4: 3, 5: 3, 6: 3, 7: 3, 8: 3, 9: 3},
            logprobs=2,
            prompt_logprobs=seed % 3 or None,
        )
        jobs.append((random_prompt(20 + seed, seed), params, grammar, byte_bad_words(words)))
    return jobs


def assert_within_limits(job, request):
    prompt, params, grammar, bad_words = job
    output = request.tokens.tolist()[len(prompt) :]
    delays = (0, 1) if grammar else (0,)  # the grammar may ban EOS once more
    assert output.index(EOS) - params.min_tokens in delays
    assert (max(output) < 10) == bool(params.allowed_token_ids)

    ngrams = set()
    for start, length in itertools.product(range(len(output)), (1, 2, 3)):
        ngrams.add(tuple(output[start : start + length]))
    assert ngrams.isdisjoint(BAD_WORDS) == bool(bad_words)


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
def test_limits_keep_their_bits_under_speculation_overlap_and_preemption(tmp_path, backend):
    write_checkpoint(tmp_path, eos_token_id=EOS)
    jobs = limited_jobs()
    plain = new_engine(tmp_path, backend, threads=1, in_flight=1)
    solo_runs = [generate(plain, [job])[0] for job in jobs]
    for job, (request, _) in zip(jobs, solo_runs, strict=True):
        assert_within_limits(job, request)
    expected = [(request.prompt_logprobs, without_ids(updates)) for request, updates in solo_runs]

    crowded = {"threads": 1, "in_flight": 2, "context_length": 128, "max_total_tokens": 512}
    overlapping = new_engine(tmp_path, backend, **crowded)
    speculating = new_engine(tmp_path, backend, speculative_algorithm="NGRAM", speculative_verify="fixed", **crowded)
    replace_proposals(speculating, [request.tokens.tolist() for request, _ in solo_runs], accuracy=0.8)
    for engine in (overlapping, speculating):
        assert completions(engine, jobs) == expected
        assert engine.stats().num_preemptions
    assert sum(speculating.stats().num_accepted_by_position) > 100


@pytest.mark.parametrize("backend", [ISAS[0], TRITON_ON_GPU])
def test_the_tokens_that_a_model_suppresses_are_never_sampled(tmp_path, backend):
    write_checkpoint(tmp_path)
    edit_json(tmp_path / "generation_config.json", suppress_tokens=[9, 7, 9])
    params = SamplingParams(max_tokens=8, seed=0, logit_bias={7: 100, 9: 100, 8: 50}, prompt_logprobs=0)

    [(request, _)] = generate(new_engine(tmp_path, backend), [([5, 7, 9], params)])

    assert request.tokens.tolist() == [5, 7, 9, *[8] * 8]
