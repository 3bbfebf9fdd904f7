"""Grammars and logit biases, and the building of constraints off the engine's thread."""

import itertools
import threading

import pytest
from msgspec import structs

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import Constraints, EngineError, ErrorCode, TokenLimitSpec
from longstride.errors import RequestError
from longstride.startup.build import build_engine
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engine.grammars import ResidueGrammar
from tests.engines import (
    assert_all_free,
    completions,
    drain,
    generate,
    new_engine,
    new_request,
    random_prompt,
    record_errors,
    step,
    submit,
    updates_of,
    without_ids,
)
from tests.speculation.drafters import replace_proposals

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
FIXED_NGRAMS = {"speculative_algorithm": "NGRAM", "speculative_verify": "fixed"}
PROMPT = random_prompt(11)
SEEDED = SamplingParams(max_tokens=20, seed=0)
PATIENCE_SECONDS = 60


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder)
    return folder


@backends
@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_grammar_holds_at_every_verified_position_and_only_for_its_request(folder, backend, in_flight):
    params = SamplingParams(max_tokens=80, seed=0, logprobs=2, prompt_logprobs=1)
    jobs = [(PROMPT[:5], params), (PROMPT, params, ResidueGrammar), (PROMPT[:8], params)]
    plain = new_engine(folder, backend, in_flight=1)
    expected = [completions(plain, [job])[0] for job in jobs]

    prompt_logprobs, updates = expected[1]
    pairs = itertools.pairwise(token for token, _, _ in updates)
    repeats = [position for position, (before, token) in enumerate(pairs, 1) if before % 3 == token % 3]
    assert {position % 4 for position in repeats} == {0}
    [(unconstrained_prompt_logprobs, _)] = completions(plain, [(PROMPT, params)])
    assert prompt_logprobs == unconstrained_prompt_logprobs

    engine = new_engine(folder, backend, in_flight=in_flight, **FIXED_NGRAMS)
    replace_proposals(engine, [request.tokens.tolist() for request, _ in generate(plain, jobs)], accuracy=0.8)
    assert completions(engine, jobs) == expected
    assert sum(engine.stats().num_accepted_by_position) > 100


@backends
def test_a_bias_moves_its_tokens_in_the_output_alone(folder, backend):
    def job(logit_bias):
        return PROMPT, SamplingParams(max_tokens=9, temperature=0, logprobs=3, prompt_logprobs=0, logit_bias=logit_bias)

    engine = new_engine(folder, backend, **FIXED_NGRAMS)
    [(usual, usual_updates)] = generate(engine, [job(None)])
    (best, _), (second, second_logprob), (third, third_logprob) = usual_updates[0].logprobs.top
    runs = generate(engine, [job({best: -100, third: -0.001}), job({77: 100}), job(None)])
    banned_updates, forced_updates, unbiased_updates = (updates for _, updates in runs)

    assert banned_updates[0].token == second
    logprobs = dict(banned_updates[0].logprobs.top)
    assert logprobs[second] - logprobs[third] == pytest.approx(second_logprob - third_logprob + 0.001, abs=1e-5)
    assert [update.token for update in forced_updates] == [77] * 9
    assert all(request.prompt_logprobs == usual.prompt_logprobs for request, _ in runs)
    assert without_ids(unbiased_updates) == without_ids(usual_updates)

    in_slot_that_had_biases = completions(engine, [job(None)])
    assert in_slot_that_had_biases == [(usual.prompt_logprobs, without_ids(usual_updates))]


@pytest.mark.parametrize("method", ["allowed", "advance"])
@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_grammar_that_fails_ends_only_its_request(folder, method, in_flight, monkeypatch):
    engine = new_engine(folder, in_flight=in_flight)
    errors = record_errors(engine, monkeypatch)
    failing_job = (PROMPT, SEEDED, lambda: ResidueGrammar(fails_at=5, fails_in=method))
    (failed, updates), (_, other_updates) = generate(engine, [failing_job, (PROMPT, SEEDED)])

    assert [update.finish_reason for update in updates] == [None] * 5 + ["error"]
    assert errors == {failed.request_id: EngineError(ErrorCode.CONSTRAINT, "too complex")}
    assert [([], without_ids(other_updates))] == completions(engine, [(PROMPT, SEEDED)])
    assert_all_free(engine)


def engine_with_factory(folder, factory):
    options = EngineOptions(device="cpu", threads=1, context_length=64, speculative_algorithm="NONE")
    return build_engine(ModelSource(folder), options, lambda vocab_size: factory)


def add_constrained(engine):
    """Adds a request whose constraints the engine must have built."""
    message = structs.replace(new_request(engine, PROMPT, SEEDED), token_limits=TokenLimitSpec())
    engine.add(message)
    return message


def test_steps_go_on_while_a_grammar_compiles(folder):
    may_finish = threading.Event()

    def slow_factory(_):
        assert may_finish.wait(PATIENCE_SECONDS)
        return Constraints(grammar=ResidueGrammar())

    engine = engine_with_factory(folder, slow_factory)
    [(_, expected)] = completions(engine, [(PROMPT, SEEDED, ResidueGrammar)])
    slow = add_constrained(engine)
    aborted = add_constrained(engine)
    plain = submit(engine, PROMPT, SEEDED)

    updates = []
    while not plain.finished:
        updates += step(engine)
    assert {update.request_id for update in updates} == {plain.request_id}
    assert engine.stats().num_waiting == 2

    engine.abort(aborted.request_id)
    may_finish.set()
    updates = drain(engine)
    assert without_ids(updates) == updates_of(slow, updates) == expected


@pytest.mark.parametrize(
    ("exception", "code"), [(RequestError("no"), ErrorCode.CONSTRAINT), (KeyError("a bug"), ErrorCode.INTERNAL)]
)
def test_a_grammar_that_does_not_compile_fails_only_its_request(folder, monkeypatch, exception, code):
    def failing_factory(_):
        raise exception

    engine = engine_with_factory(folder, failing_factory)
    errors = record_errors(engine, monkeypatch)
    failed = add_constrained(engine)
    plain = submit(engine, PROMPT, SEEDED)

    assert len(updates_of(plain, drain(engine))) == SEEDED.max_tokens
    assert list(errors) == [failed.request_id]
    assert errors[failed.request_id].code is code
