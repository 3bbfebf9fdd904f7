"""Speculation changes no bit of an output."""

import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from longstride.config.sampling_params import SamplingParams
from longstride.kernels.layout import UNKNOWN_ACCEPTED
from longstride.speculation.drafters.base import NO_PROPOSAL
from tests.backends import ISAS, TRITON, TRITON_ON_GPU
from tests.engine.grammars import ResidueGrammar
from tests.engine.test_exactness import CONTEXT, deployments
from tests.engine.test_exactness import jobs as random_jobs
from tests.engines import (
    completions,
    generate,
    logprob_errors,
    new_engine,
    random_prompt,
    record_batches,
    step,
    submit,
    without_ids,
)
from tests.speculation.drafters import accept_length, replace_proposals, true_sequences, write_target_and_drafter

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
FIXED_NGRAM = {"speculative_algorithm": "NGRAM", "speculative_verify": "fixed"}


# At a high temperature the noise that a draft model shares decides, so even a random one is often right.
hot_jobs = random_jobs.map(lambda job: (job[0], replace(job[1], temperature=5, top_k=None, top_p=None, min_p=None)))
any_jobs = st.one_of(random_jobs, hot_jobs, hot_jobs.map(lambda job: (*job, ResidueGrammar)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_target_and_drafter(folder, "ngram")
    return folder


def sampled_jobs(prompt_lens, max_tokens=40, logprobs=2):
    return [
        (random_prompt(length, seed=length), SamplingParams(max_tokens=max_tokens, seed=length, logprobs=logprobs))
        for length in prompt_lens
    ]


@backends
@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("ngram", None),
        ("nextn", "int8"),
        ("dflash-sliding", None),
        ("dflash2", "int4"),
        ("speculators-dspark", None),
        ("dspark-rnn", "int4"),
    ],
)
def test_any_drafter_on_any_traffic_gives_the_plain_outputs(tmp_path, backend, name, quantization):
    _, _, options = write_target_and_drafter(tmp_path, name)
    model_options = {"dtype": "bfloat16", "quantization": quantization, "context_length": CONTEXT}
    plain = new_engine(tmp_path, backend, **model_options)
    accepted_counts = []

    @settings(max_examples=10, phases=[Phase.generate])
    @given(
        deployments,
        st.lists(st.tuples(any_jobs, st.integers(0, 12)), min_size=2, max_size=8),
        st.sampled_from([0.7, None, 0, 1]),
        st.sampled_from(["fixed", "adaptive"]),
    )
    def check(deployment, traffic, accuracy, verify):
        jobs, arrivals = zip(*traffic, strict=True)
        engine = new_engine(tmp_path, backend, speculative_verify=verify, **deployment, **model_options, **options)
        if accuracy is not None:
            replace_proposals(engine, true_sequences(plain, jobs), accuracy)
        assert completions(engine, jobs, arrivals) == completions(plain, jobs)
        assert engine.scheduler.kv_cache.tree.available == engine.capacity.num_pages
        accepted_counts.append(engine.speculator.num_tokens - engine.speculator.num_rounds)

    check()
    assert sum(accepted_counts) > 20


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize(("num_drafts", "eager"), [(1, False), (7, False), (15, False), (7, True)])
def test_256_greedy_tokens_are_the_same_with_a_perfect_a_useless_and_a_real_drafter(folder, backend, num_drafts, eager):
    jobs = [(random_prompt(9), SamplingParams(max_tokens=256, temperature=0, logprobs=2))]
    plain = new_engine(folder, backend)
    expected = completions(plain, jobs)

    def count_decode_steps(accuracy):
        options = {"speculative_num_steps": num_drafts, "enforce_eager": eager}
        engine = new_engine(folder, backend, in_flight=2, **options, **FIXED_NGRAM)
        if accuracy is not None:
            replace_proposals(engine, true_sequences(plain, jobs), accuracy)
        assert completions(engine, jobs) == expected
        return engine.speculator.num_rounds

    perfect = count_decode_steps(accuracy=1)
    useless = count_decode_steps(accuracy=0)
    real = count_decode_steps(accuracy=None)
    assert perfect < real < useless == 255
    assert perfect == 1 + math.ceil(254 / (num_drafts + 1))  # one round was launched before the first proposal


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("name", ["nextn", "dflash-sliding"])
def test_a_partly_right_drafter_agrees_with_transformers_even_without_a_gpu(tmp_path, backend, name):
    target, _, options = write_target_and_drafter(tmp_path, name)
    jobs = [(random_prompt(5), SamplingParams(max_tokens=8, seed=1, logprobs=2))]
    engine = new_engine(tmp_path, backend, speculative_verify="fixed", max_running_requests=1, **options)
    replace_proposals(engine, true_sequences(new_engine(tmp_path, "reference"), jobs), accuracy=0.7)

    [(request, updates)] = generate(engine, jobs)
    assert logprob_errors(target, request, updates).max() < 2e-3
    assert 1 < engine.speculator.num_rounds < 7


@backends
def test_a_stop_token_or_max_tokens_ends_a_request_among_its_accepted_drafts(folder, backend):
    engine = new_engine(folder, backend, in_flight=1, speculative_num_draft_tokens=6, **FIXED_NGRAM)
    prompt = random_prompt(7)
    sampling = {"seed": 0, "temperature": 3}
    [truth] = true_sequences(engine, [(prompt, SamplingParams(max_tokens=12, **sampling))])
    completion = truth[len(prompt) :]
    assert len(set(completion[:7])) == 7
    replace_proposals(engine, [truth], accuracy=1)

    for stop_index, num_tokens, finish_reason in [(2, 3, "stop"), (4, 5, "stop"), (5, 5, "length")]:
        steps_before = engine.speculator.num_rounds
        params = SamplingParams(max_tokens=5, stop_token_ids=[completion[stop_index]], **sampling)
        [(_, updates)] = generate(engine, [(prompt, params)])
        assert [update.token for update in updates] == completion[:num_tokens]
        assert [update.finish_reason for update in updates] == [None] * (num_tokens - 1) + [finish_reason]
        assert engine.speculator.num_rounds - steps_before <= 2


@backends
def test_a_prefill_shares_a_step_with_a_verify_row_and_a_plain_decode(folder, backend):
    jobs = sampled_jobs([5, 9, 33])
    plain = new_engine(folder, backend)
    engine = new_engine(folder, backend, speculative_num_steps=3, **FIXED_NGRAM)
    replace_proposals(engine, true_sequences(plain, jobs), accuracy=0.8)
    propose = engine.speculator.drafter.new_proposer()
    proposers = iter([propose, lambda *_: NO_PROPOSAL, propose])  # the second request never gets a draft token
    engine.speculator.drafter.new_proposer = lambda: next(proposers)
    batches = record_batches(engine)

    assert completions(engine, jobs, arrivals=[0, 0, 6]) == [completions(plain, [job])[0] for job in jobs]
    batch_shapes = [[(row.length, row.num_drafts) for row in batch.rows.values()] for batch in batches]
    assert [(4, 3), (1, 0), (33, 0)] in batch_shapes


@backends
def test_the_next_step_is_launched_before_the_tokens_of_many_verify_rows_are_returned(folder, backend):
    jobs = [(random_prompt(5, seed), SamplingParams(max_tokens=30, seed=seed)) for seed in range(6)]
    truths = true_sequences(new_engine(folder, backend), jobs)
    engine = new_engine(folder, backend, in_flight=2, speculative_num_steps=3, **FIXED_NGRAM)
    replace_proposals(engine, truths, accuracy=0.8)
    batches = record_batches(engine)

    requests = [submit(engine, *job) for job in jobs]
    while engine.busy:
        engine.step()
        assert engine._in_flight or all(request.finished for request in requests)
    assert [request.tokens.tolist() for request in requests] == truths
    assert max(sum(row.num_drafts > 0 for row in batch.rows.values()) for batch in batches) == 6


@backends
@pytest.mark.parametrize("name", ["nextn", "dflash-sliding", "speculators-dspark"])
def test_a_host_that_runs_ahead_verifies_in_every_step_and_waits_for_no_grammar(tmp_path, backend, name):
    _, _, options = write_target_and_drafter(tmp_path, name)
    params = SamplingParams(max_tokens=90, seed=3, temperature=5, logprobs=1, ignore_eos=True)
    jobs = [(random_prompt(9), params), (random_prompt(5), params, ResidueGrammar)]
    expected = completions(new_engine(tmp_path, backend), jobs)
    options |= {"speculative_verify": "fixed", "speculative_mix": "none"}
    waiting = new_engine(tmp_path, backend, in_flight=1, **options)
    assert completions(waiting, jobs) == expected

    engine = new_engine(tmp_path, backend, in_flight=2, **options)
    batches = record_batches(engine)
    assert completions(engine, jobs) == expected
    num_drafts = engine.speculator.drafter.num_drafts
    for batch in batches[2:12]:
        assert [(row.num_drafts, row.num_accepted) for row in batch.rows.values()] == [
            (num_drafts, UNKNOWN_ACCEPTED)
        ] * 2
        assert len(batch.awaiting_bitmasks) == 1

    assert accept_length(waiting) > 1.3
    assert accept_length(engine) == accept_length(waiting)  # it has verified the same draft tokens


@backends
def test_a_row_accepts_no_draft_token_past_where_its_grammar_stops_looking(folder, backend):
    class ShortSightedGrammar(ResidueGrammar):
        def allowed(self, drafts):
            return super().allowed(drafts)[:2]

    jobs = [(*job, ShortSightedGrammar) for job in sampled_jobs([5, 9])]
    plain = new_engine(folder, backend)
    engine = new_engine(folder, backend, in_flight=2, speculative_num_steps=4, **FIXED_NGRAM)
    replace_proposals(engine, true_sequences(plain, jobs), accuracy=1)
    assert completions(engine, jobs) == completions(plain, jobs)
    num_first, *num_later = engine.stats().num_accepted_by_position
    assert num_first > 30
    assert not any(num_later)


@pytest.mark.parametrize("name", ["ngram", "nextn"])
def test_rows_in_flight_stay_inside_the_context_whatever_they_accept(tmp_path, name):
    _, _, options = write_target_and_drafter(tmp_path, name)
    jobs = [(random_prompt(length, length), SamplingParams(seed=length, logprobs=1)) for length in range(20, 63, 6)]
    plain = new_engine(tmp_path, context_length=64)
    engine = new_engine(tmp_path, in_flight=2, context_length=64, speculative_verify="fixed", **options)
    for accuracy in (1, 0.9):
        replace_proposals(engine, true_sequences(plain, jobs), accuracy)
        assert completions(engine, jobs) == completions(plain, jobs)
    assert accept_length(engine) > 2


def test_a_step_that_was_left_in_flight_is_not_timed(folder):
    engine = new_engine(folder, in_flight=2, **FIXED_NGRAM)
    replace_proposals(engine, [], accuracy=0)
    record_step = Mock()
    engine.speculator.policy.record_step = record_step
    request = submit(engine, random_prompt(5), SamplingParams(max_tokens=99))
    for _ in range(6):
        engine.step()
    engine.abort(request.request_id)
    assert engine.busy
    assert record_step.called

    record_step.reset_mock()
    assert not engine.step()
    assert not record_step.called


@backends
@pytest.mark.parametrize("interruption", ["abort", "preempt"])
def test_a_verify_row_that_is_discarded_in_flight_leaves_no_trace(folder, backend, interruption):
    jobs = sampled_jobs([5, 9, 20])
    plain = new_engine(folder, backend)
    engine = new_engine(folder, backend, in_flight=2, speculative_num_steps=5, **FIXED_NGRAM)
    replace_proposals(engine, true_sequences(plain, jobs), accuracy=0.8)
    batches = record_batches(engine)
    requests = [submit(engine, *job) for job in jobs]
    expected = [updates for _, updates in completions(plain, jobs)]

    updates = []
    while len(batches) < 4:
        updates += step(engine)
    victim = requests[1]
    assert batches[-1].rows[victim].num_drafts == 5  # launched, and not yet collected
    if interruption == "preempt":
        engine.scheduler.preempt(victim)
    else:
        engine.abort(victim.request_id)
        expected[1] = expected[1][: len(victim.tokens) - 9]
    while engine.busy:
        updates += step(engine)

    for request, expected_updates in zip(requests, expected, strict=True):
        own_updates = [update for update in updates if update.request_id == request.request_id]
        assert without_ids(own_updates) == expected_updates


def test_pages_that_drafts_took_are_freed_before_any_request_is_preempted(tmp_path):
    _, _, options = write_target_and_drafter(tmp_path, "dflash-early")
    jobs = sampled_jobs([20, 30], max_tokens=10, logprobs=1)
    engine = new_engine(tmp_path, speculative_verify="fixed", max_total_tokens=96, **options)
    batches = record_batches(engine)
    assert completions(engine, jobs) == completions(new_engine(tmp_path), jobs)
    assert sum(len(batch.admitted) for batch in batches) == 2
