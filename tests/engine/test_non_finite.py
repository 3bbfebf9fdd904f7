"""Logits that are NaN or infinite fail their own request, and change nothing else."""

import pytest
from safetensors.torch import load_file

from longstride.config.sampling_params import SamplingParams
from longstride.errors import GenerationError
from longstride.speculation.drafters.base import Proposal
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engine.grammars import ResidueGrammar
from tests.engine.test_scheduler import check_bookkeeping
from tests.engines import (
    assert_all_free,
    completions,
    generate,
    new_engine,
    random_prompt,
    record_errors,
    submit,
    without_ids,
)
from tests.speculation.drafters import add_tensors

BAD = 202  # its embedding is past the range of float16
PARAMS = {"max_tokens": 12, "seed": 0, "logprobs": 1, "logit_bias": {BAD: -100}}
SHARED = random_prompt(100, vocab_size=BAD)
BAD_PROMPT = [*SHARED[:70], BAD, *SHARED[71:]]
GOOD_JOBS = [
    (SHARED, SamplingParams(**PARAMS)),
    (SHARED[:90], SamplingParams(**PARAMS, prompt_logprobs=1), ResidueGrammar),
    (random_prompt(40, 1, BAD), SamplingParams(**PARAMS)),
]


@pytest.fixture(scope="module", params=[*ISAS[:1], TRITON_ON_GPU])
def backend(request):
    return request.param


@pytest.fixture(scope="module", params=["qwen3_5_moe", "llama"])
def engines(request, backend, tmp_path_factory):
    """A plain engine, and one with a prefix cache, overlapped steps and drafts."""
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, request.param)
    tensors = load_file(folder / "model.safetensors")
    [name] = [name for name in tensors if "embed_tokens" in name]
    tensors[name][BAD] = 1e6
    add_tensors(folder, {name: tensors[name]})

    common = {"dtype": "float16", "threads": 1, "context_length": 256}
    plain = new_engine(folder, backend, in_flight=1, disable_radix_cache=True, **common)
    full = new_engine(folder, backend, in_flight=2, speculative_algorithm="NGRAM", speculative_verify="fixed", **common)
    return plain, full


@pytest.mark.parametrize("arrivals", [[0, 0, 0, 0], [0, 1, 1, 1], [0, 9, 9, 9], [2, 0, 0, 0]])
@pytest.mark.parametrize("extra", [{}, {"prompt_logprobs": 0}, {"max_tokens": 1}])
def test_a_request_fails_alone_even_if_others_share_its_pages(engines, arrivals, extra, monkeypatch):
    plain, engine = engines
    engine.flush_cache()
    errors = record_errors(engine, monkeypatch)
    num_before = engine.stats().num_non_finite_requests
    bad_job = (BAD_PROMPT, SamplingParams(**PARAMS | extra), ResidueGrammar)
    (bad, bad_updates), *others = generate(engine, [bad_job, *GOOD_JOBS], arrivals)

    assert without_ids(bad_updates) == [(-1, None, "error")]
    exception = errors[bad.request_id].to_exception()
    assert isinstance(exception, GenerationError)
    assert "NaN or infinite" in str(exception)
    assert engine.stats().num_non_finite_requests == num_before + 1

    expected = completions(plain, GOOD_JOBS)
    assert [(request.prompt_logprobs, without_ids(updates)) for request, updates in others] == expected
    while engine.run_idle_step():
        pass
    assert completions(engine, GOOD_JOBS) == expected
    check_bookkeeping(engine)
    assert_all_free(engine)


def test_pages_that_an_aborted_request_spoilt_change_no_output(engines):
    plain, engine = engines
    engine.flush_cache()
    bad = submit(engine, BAD_PROMPT, SamplingParams(**PARAMS))
    engine.step()
    engine.abort(bad.request_id)
    assert completions(engine, GOOD_JOBS) == completions(plain, GOOD_JOBS)


def test_a_draft_token_that_overflows_changes_no_output(engines, monkeypatch):
    plain, engine = engines

    def propose(*_):
        return Proposal([5, BAD], [2.0, 2.0], lookahead=Proposal([5, *[BAD] * 30], [2.0] * 31))

    monkeypatch.setattr(engine.speculator.drafter, "new_proposer", lambda: propose)
    runs = generate(engine, GOOD_JOBS)
    assert any(request.is_isolated for request, _ in runs)
    assert completions(engine, GOOD_JOBS) == completions(plain, GOOD_JOBS)


def test_an_output_that_overflows_fails_at_the_same_token_with_drafts(engines, monkeypatch):
    plain, engine = engines
    failures = []
    for seed in range(4):
        job = (SHARED, SamplingParams(max_tokens=100, seed=seed, logit_bias={BAD: 1.0}))
        [(request, updates)] = generate(plain, [job])
        if updates[-1].finish_reason == "error":
            failures.append((job, request, updates))
    job, request, updates = max(failures, key=lambda failure: len(failure[2]))
    assert len(updates) > 5
    assert [update.token for update in updates[-2:]] == [BAD, -1]

    def propose(tokens, _):
        coming = (request.tokens.tolist()[len(tokens) :] + [0] * 31)[:31]
        return Proposal(coming[:4], [2.0] * 4, lookahead=Proposal(coming, [2.0] * 31))

    monkeypatch.setattr(engine.speculator.drafter, "new_proposer", lambda: propose)
    assert completions(engine, [job]) == completions(plain, [job])
