"""How a request samples, ends and is aborted, and the messages that report it."""

import math
from collections import Counter

import pytest
from msgspec import msgpack

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import EngineInfo, EngineOutput, Stats
from longstride.errors import LongstrideError
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import (
    assert_all_free,
    completions,
    drain,
    generate,
    logprob_errors,
    new_engine,
    random_prompt,
    step,
    submit,
    updates_of,
)

PROMPT = random_prompt(11)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    return new_engine(folder, context_length=100)


def complete(engine, prompt=PROMPT, **fields):
    """Returns the output's tokens and its finish reason."""
    [(_, updates)] = generate(engine, [(prompt, SamplingParams(**fields))])
    assert not any(update.finish_reason for update in updates[:-1])
    return [update.token for update in updates], updates[-1].finish_reason


def test_max_tokens_and_the_context_end_an_output(engine):
    tokens, reason = complete(engine, seed=1, max_tokens=500)
    assert len(tokens) == 89
    assert reason == "length"
    assert complete(engine, seed=1) == (tokens, "length")
    assert complete(engine, seed=1, max_tokens=1) == (tokens[:1], "length")

    tokens, _ = complete(engine, random_prompt(99))
    assert len(tokens) == 1


def test_a_seed_fixes_an_output_and_no_seed_does_not(engine):
    assert complete(engine, seed=-5) == complete(engine, seed=-5)
    assert complete(engine, seed=5) != complete(engine, seed=-5)
    assert complete(engine, seed=5) != complete(engine, seed=5 + 2**32)
    assert complete(engine) != complete(engine)


@pytest.mark.parametrize("fields", [{"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}], ids=str)
def test_a_vanishing_temperature_or_filter_is_greedy(engine, fields):
    assert complete(engine, **fields) == complete(engine, temperature=0)


@pytest.mark.parametrize("top_k", [-1, 10**12])
def test_a_top_k_outside_the_vocabulary_is_off(engine, top_k):
    assert complete(engine, seed=2, top_k=top_k) == complete(engine, seed=2)


def test_first_tokens_follow_the_reported_probabilities(engine):
    num_samples = 2000
    jobs = [(PROMPT, SamplingParams(max_tokens=1, seed=seed, top_k=4, logprobs=4)) for seed in range(num_samples)]
    firsts = [updates[0] for _, updates in generate(engine, jobs)]
    counts = Counter(update.token for update in firsts)
    weights = {token: math.exp(logprob) for token, logprob in firsts[0].logprobs.top}
    assert counts.keys() == weights.keys()

    chi_squared = 0
    for token, weight in weights.items():
        expected = num_samples * weight / sum(weights.values())
        chi_squared += (counts[token] - expected) ** 2 / expected
    assert chi_squared < 16.3  # p = 0.001


def test_stop_tokens_and_defaults_come_from_the_checkpoint(tmp_path, engine):
    tokens, _ = complete(engine, seed=3, temperature=0.5, top_k=3)
    end = next(index for index in range(2, len(tokens)) if tokens[index] not in tokens[:index])
    write_checkpoint(tmp_path)
    edit_json(tmp_path / "generation_config.json", temperature=0.5, top_k=3, eos_token_id=[tokens[end]])
    configured = new_engine(tmp_path, context_length=100)

    stopped = (tokens[: end + 1], "stop")
    assert complete(configured, seed=3) == stopped
    assert complete(configured, seed=3, max_tokens=end + 1) == stopped
    assert complete(configured, seed=3, ignore_eos=True) == (tokens, "length")
    assert complete(configured, seed=3, ignore_eos=True, stop_token_ids=[tokens[0]]) == (tokens[:1], "stop")
    assert complete(configured, seed=3, ignore_eos=True, temperature=1, top_k=0) == complete(engine, seed=3)

    edit_json(tmp_path / "generation_config.json", top_p=7)
    with pytest.raises(LongstrideError, match=r"top_p .* generation_config\.json"):
        new_engine(tmp_path)


def test_the_first_output_reports_the_prefill_and_every_message_can_be_sent(engine):
    request = submit(engine, PROMPT, SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=1, ignore_eos=True))
    outputs = []
    while engine.busy:
        outputs += engine.step()

    assert [output.request_id for output in outputs] == [request.request_id] * 3
    assert [output.finish_reason for output in outputs] == [None, None, "length"]
    assert [output.prefill is not None for output in outputs] == [True, False, False]
    assert [entry.token for entry in outputs[0].prefill.prompt_logprobs] == PROMPT[1:]
    for message, kind in ((outputs, list[EngineOutput]), (engine.info, EngineInfo), (engine.stats(), Stats)):
        assert msgpack.decode(msgpack.encode(message), type=kind) == message


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
@pytest.mark.parametrize("in_flight", [1, 2])
def test_an_abort_at_any_step_frees_everything_and_disturbs_nobody(folder, backend, in_flight):
    engine = new_engine(folder, backend, in_flight=in_flight, max_running_requests=2, chunked_prefill_size=80)
    jobs = [(random_prompt(length), SamplingParams(seed=length, max_tokens=8, logprobs=1)) for length in (5, 33)]
    expected = [updates for _, updates in completions(engine, jobs)]

    for num_steps in range(7):  # while it waits, in its prefill, and in its decode
        first = submit(engine, *jobs[0])
        aborted = submit(engine, random_prompt(200), SamplingParams())
        last = submit(engine, *jobs[1])
        before = []
        for _ in range(num_steps):
            before += step(engine)
        engine.abort(aborted.request_id)
        after = drain(engine)

        assert [updates_of(request, before + after) for request in (first, last)] == expected
        assert updates_of(aborted, after) == []
        assert_all_free(engine)


@pytest.mark.parametrize(("chunk_size", "expected_steps"), [(80, 10), (16, 38)])
def test_a_long_prefill_and_a_decode_do_not_stall_each_other(folder, chunk_size, expected_steps):
    engine = new_engine(folder, chunked_prefill_size=chunk_size)
    decoding = submit(engine, PROMPT, SamplingParams())
    prefilling = submit(engine, random_prompt(600), SamplingParams(max_tokens=1))

    num_steps = 0
    while not prefilling.finished:
        assert engine.step()[0].request_id == decoding.request_id
        num_steps += 1
    assert abs(num_steps - expected_steps) <= 1


@pytest.mark.parametrize("backend", ["reference", *ISAS[:1], TRITON_ON_GPU])
def test_prompts_around_the_scan_chunk_match_transformers_whole_and_chunked(tmp_path, backend):
    model = write_checkpoint(tmp_path)
    whole = new_engine(tmp_path, backend, chunked_prefill_size=512)
    chunk = whole.capacity.chunk_alignment
    chunked = new_engine(tmp_path, backend, chunked_prefill_size=chunk + 3)

    params = SamplingParams(max_tokens=9, seed=0, logprobs=3)
    lengths = (1, 2, 3, chunk - 1, chunk, chunk + 1, 2 * chunk + 1)
    jobs = [(random_prompt(length, seed=length), params) for length in lengths]
    for engine in (whole, chunked):
        for request, updates in generate(engine, jobs):
            assert logprob_errors(model, request, updates).max() < 2e-3
