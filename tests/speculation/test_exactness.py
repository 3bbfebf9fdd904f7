"""Speculation changes no bit of an answer."""

import math
from unittest.mock import Mock

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from longstride.config.sampling_params import SamplingParams
from longstride.speculation.drafters.base import NO_PROPOSAL
from tests.backends import ISAS, TRITON, TRITON_ON_GPU
from tests.engine.test_exactness import CONTEXT, deployments, jobs
from tests.engines import answers, generate, logprob_errors, new_engine, random_prompt, record_batches, step, submit
from tests.speculation.drafters import steer, write_pair

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
FIXED = {"speculative_algorithm": "NGRAM", "speculative_verify": "fixed"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_pair(folder, "ngram")
    return folder


def truths_of(engine, work):
    return [request.tokens for request, _ in generate(engine, work)]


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
def test_any_drafter_on_any_traffic(tmp_path, backend, name, quantization):
    _, _, options = write_pair(tmp_path, name)
    model = {"dtype": "bfloat16", "quantization": quantization, "context_length": CONTEXT}
    plain = new_engine(tmp_path, backend, **model)
    gained = []

    @settings(max_examples=10, phases=[Phase.generate])
    @given(
        deployments,
        st.lists(st.tuples(jobs, st.integers(0, 12)), min_size=2, max_size=8),
        st.sampled_from([0.7, None, 0, 1]),
        st.sampled_from(["fixed", "adaptive"]),
    )
    def check(deployment, traffic, accuracy, verify):
        work, arrivals = zip(*traffic, strict=True)
        engine = new_engine(tmp_path, backend, speculative_verify=verify, **deployment, **model, **options)
        if accuracy is not None:
            steer(engine, truths_of(plain, work), accuracy)
        assert answers(engine, work, arrivals) == answers(plain, work)
        assert engine.scheduler.kv_cache.tree.available == engine.capacity.num_pages
        gained.append(engine.speculator.tokens - engine.speculator.rounds)

    check()
    assert sum(gained) > 20


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("drafts", [1, 7, 15])
@pytest.mark.parametrize("eager", [False, True])
def test_256_greedy_tokens_with_a_perfect_a_useless_and_a_real_drafter(folder, backend, drafts, eager):
    work = [(random_prompt(9), SamplingParams(max_tokens=256, temperature=0, logprobs=2))]
    plain = new_engine(folder, backend)
    expected, rounds = answers(plain, work), {}
    for accuracy in (1, 0, None):
        engine = new_engine(folder, backend, in_flight=2, speculative_num_steps=drafts, enforce_eager=eager, **FIXED)
        if accuracy is not None:
            steer(engine, truths_of(plain, work), accuracy)
        assert answers(engine, work) == expected
        rounds[accuracy] = engine.speculator.rounds
    assert rounds[1] < rounds[None] < rounds[0] == 255
    assert rounds[1] == 2 + math.ceil(253 / (drafts + 1))  # two steps were launched before the first draft was known


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("name", ["nextn", "dflash-sliding"])
def test_a_partly_right_drafter_agrees_with_transformers_even_without_a_card(tmp_path, backend, name):
    target, _, options = write_pair(tmp_path, name)
    work = [(random_prompt(5), SamplingParams(max_tokens=8, seed=1, logprobs=2))]
    engine = new_engine(tmp_path, backend, speculative_verify="fixed", max_running_requests=1, **options)
    steer(engine, truths_of(new_engine(tmp_path, "reference"), work), accuracy=0.7)
    assert logprob_errors(target, *generate(engine, work)[0]).max() < 2e-3
    assert 1 < engine.speculator.rounds < 7


@backends
def test_a_stop_inside_an_accepted_block_against_the_limit(folder, backend):
    engine = new_engine(folder, backend, in_flight=1, speculative_num_draft_tokens=6, **FIXED)
    prompt, sampled = random_prompt(7), {"seed": 0, "temperature": 3}
    [truth] = truths_of(engine, [(prompt, SamplingParams(max_tokens=12, **sampled))])
    answer = truth[7:]
    assert len(set(answer[:7])) == 7
    steer(engine, [truth], accuracy=1)
    for stop, count, reason in [(2, 3, "stop"), (4, 5, "stop"), (5, 5, "length")]:
        rounds = engine.speculator.rounds
        [(_, updates)] = generate(
            engine, [(prompt, SamplingParams(max_tokens=5, stop_token_ids=[answer[stop]], **sampled))]
        )
        assert [update.token for update in updates] == answer[:count]
        assert [update.finish_reason for update in updates] == [None] * (count - 1) + [reason]
        assert engine.speculator.rounds - rounds <= 2


@backends
def test_a_prompt_joins_a_step_with_a_verify_row_and_a_plain_one(folder, backend):
    work = [(random_prompt(n, n), SamplingParams(max_tokens=40, seed=n, logprobs=2)) for n in (5, 9, 33)]
    plain, engine = new_engine(folder, backend), new_engine(folder, backend, speculative_num_steps=3, **FIXED)
    steer(engine, truths_of(plain, work), accuracy=0.8)
    steered = engine.speculator.drafter.proposer()
    silent = iter([False, True, False])  # the second request never gets a draft
    engine.speculator.drafter.proposer = lambda: (lambda *_: NO_PROPOSAL) if next(silent) else steered
    batches = record_batches(engine)
    assert answers(engine, work, [0, 0, 6]) == [answers(plain, [job])[0] for job in work]
    assert [(4, 3), (1, 0), (33, 0)] in [
        [(row.length, row.num_drafts) for row in batch.rows.values()] for batch in batches
    ]


@backends
def test_many_rows_are_verified_and_the_device_is_busy_again_before_their_tokens_are_read(folder, backend):
    work = [(random_prompt(5, n), SamplingParams(max_tokens=30, seed=n)) for n in range(6)]
    engine = new_engine(folder, backend, in_flight=2, speculative_num_steps=3, **FIXED)
    steer(engine, truths := truths_of(new_engine(folder, backend), work), accuracy=0.8)
    batches, requests = record_batches(engine), [submit(engine, *job) for job in work]
    while engine.busy:
        engine.step()
        assert engine._in_flight or all(request.finished for request in requests)
    assert [request.tokens for request in requests] == truths
    assert max(len(batch.draft_writes) for batch in batches) == 6


def test_a_step_that_was_left_in_flight_is_not_timed(folder):
    engine = new_engine(folder, in_flight=2, **FIXED)
    steer(engine, [], accuracy=0)
    timed = engine.speculator.record_step = Mock()
    request = submit(engine, random_prompt(5), SamplingParams(max_tokens=99))
    for _ in range(6):
        engine.step()
    engine.abort(request.request_id)
    assert engine.busy and timed.called
    timed.reset_mock()
    assert not engine.step() and not timed.called


@backends
@pytest.mark.parametrize("continues", [False, True])
def test_a_step_thrown_away_in_flight_leaves_no_trace(folder, backend, continues):
    work = [(random_prompt(n, n), SamplingParams(max_tokens=40, seed=n, logprobs=2)) for n in (5, 9, 20)]
    plain = new_engine(folder, backend)
    engine = new_engine(folder, backend, in_flight=2, speculative_num_steps=5, **FIXED)
    steer(engine, truths_of(plain, work), accuracy=0.8)
    batches, requests, updates = record_batches(engine), [submit(engine, *job) for job in work], []
    while len(batches) < 4:
        updates += step(engine)
    assert batches[-1].rows[requests[1]].num_drafts == 5  # launched, and not yet collected
    if continues:
        engine.scheduler.preempt(requests[1])
    else:
        engine.abort(requests[1].request_id)
    seen = len(requests[1].tokens) - 9
    while engine.busy:
        updates += step(engine)

    expected = [tokens for _, tokens in answers(plain, work)]
    expected[1] = expected[1] if continues else expected[1][:seen]
    assert [[update[1:] for update in updates if update.request_id == r.request_id] for r in requests] == expected


def test_pages_that_drafts_took_are_given_back_before_anyone_is_preempted(tmp_path):
    _, _, options = write_pair(tmp_path, "dflash-early")
    work = [(random_prompt(n, n), SamplingParams(max_tokens=10, seed=n, logprobs=1)) for n in (20, 30)]
    engine = new_engine(tmp_path, speculative_verify="fixed", max_total_tokens=96, **options)
    batches = record_batches(engine)
    assert answers(engine, work) == answers(new_engine(tmp_path), work)
    assert sum(len(batch.admitted) for batch in batches) == 2
