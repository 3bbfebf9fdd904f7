import collections

import pytest

from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError, RequestError
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import answers, generate, logprob_errors, new_engine, random_prompt

PROMPT = random_prompt(11)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    return new_engine(folder, context_length=100)


def run(engine, prompt=PROMPT, **params):
    [(_, updates)] = generate(engine, [(prompt, SamplingParams(**params))])
    assert not any(update.finish_reason for update in updates[:-1])
    return [update.token for update in updates], updates[-1].finish_reason


def test_the_limit_and_the_context_end_an_answer(engine):
    tokens, reason = run(engine, seed=1, max_tokens=500)
    assert (len(tokens), reason) == (89, "length")
    assert run(engine, seed=1) == (tokens, "length")
    assert run(engine, seed=1, max_tokens=1) == (tokens[:1], "length")
    assert len(run(engine, random_prompt(99))[0]) == 1


def test_a_seed_fixes_an_answer_and_no_seed_does_not(engine):
    assert run(engine, seed=-5) == run(engine, seed=-5) != run(engine, seed=5) != run(engine, seed=5 + 2**32)
    assert run(engine) != run(engine)


def test_a_vanishing_temperature_or_filter_is_greedy(engine):
    greedy = run(engine, temperature=0)
    for params in ({"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert run(engine, **params) == greedy
    assert run(engine, seed=2, top_k=10**12) == run(engine, seed=2, top_k=-1) == run(engine, seed=2)


def test_first_tokens_follow_the_reported_probabilities(engine):
    params = [SamplingParams(max_tokens=1, seed=seed, top_k=4, logprobs=4) for seed in range(2000)]
    firsts = [updates[0] for _, updates in generate(engine, [(PROMPT, each) for each in params])]
    weights = {token: 2.718281828**logprob for token, logprob in firsts[0].logprobs.top}
    expected = {token: 2000 * weight / sum(weights.values()) for token, weight in weights.items()}
    counts = collections.Counter(update.token for update in firsts)
    assert counts.keys() == expected.keys()
    assert sum((counts[token] - n) ** 2 / n for token, n in expected.items()) < 16.3  # chi-squared, p = 0.001


def test_stop_tokens_and_defaults_come_from_the_checkpoint(tmp_path, engine):
    tokens, _ = run(engine, seed=3, temperature=0.5, top_k=3)
    end = next(index for index in range(2, len(tokens)) if tokens[index] not in tokens[:index])
    write_checkpoint(tmp_path)
    edit_json(tmp_path / "generation_config.json", temperature=0.5, top_k=3, eos_token_id=[tokens[end]])
    configured = new_engine(tmp_path, context_length=100)

    assert run(configured, seed=3) == run(configured, seed=3, max_tokens=end + 1) == (tokens[: end + 1], "stop")
    assert run(configured, seed=3, ignore_eos=True) == (tokens, "length")
    assert run(configured, seed=3, ignore_eos=True, stop_token_ids=[tokens[0]]) == (tokens[:1], "stop")
    assert run(configured, seed=3, ignore_eos=True, temperature=1, top_k=0) == run(engine, seed=3)

    edit_json(tmp_path / "generation_config.json", top_p=7)
    with pytest.raises(LongstrideError, match=r"top_p .* generation_config\.json"):
        new_engine(tmp_path)


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
@pytest.mark.parametrize("in_flight", [1, 2])
def test_an_abort_at_any_step_frees_everything_and_disturbs_nobody(folder, backend, in_flight):
    engine = new_engine(folder, backend, in_flight=in_flight, max_running_requests=2, chunked_prefill_size=80)
    kept = [(random_prompt(length), SamplingParams(seed=length, max_tokens=8, logprobs=1)) for length in (5, 33)]
    expected = [[update[1:] for update in updates] for _, updates in generate(engine, kept)]
    for steps in range(7):  # while queued, in its prompt, and in its answer
        first, last = (engine.new_request(*job) for job in kept)
        dropped = engine.new_request(random_prompt(200), SamplingParams())
        for request in (first, dropped, last):
            engine.submit(request)
        updates = [update for _ in range(steps) for update in engine.step()]
        engine.abort(dropped)
        seen = len(dropped.tokens)
        while engine.busy:
            updates += engine.step()
        assert [[update[1:] for update in updates if update.request is r] for r in (first, last)] == expected
        assert len(dropped.tokens) == seen
        assert (engine.scheduler.pages.available, engine.scheduler.slots.available) == (engine.capacity.num_pages, 2)


@pytest.mark.parametrize(("size", "expected"), [(80, 10), (16, 38)])
def test_a_long_prompt_and_a_running_answer_do_not_stall_each_other(folder, size, expected):
    engine = new_engine(folder, chunked_prefill_size=size)
    engine.submit(talker := engine.new_request(PROMPT, SamplingParams()))
    engine.submit(reader := engine.new_request(random_prompt(600), SamplingParams(max_tokens=1)))
    steps = 0
    while not reader.finished:
        assert engine.step()[0].request is talker
        steps += 1
    assert abs(steps - expected) <= 1


@pytest.mark.parametrize("backend", ["reference", *ISAS[:1], TRITON_ON_GPU])
def test_prompts_around_the_scan_chunk_match_transformers_whole_and_chunked(tmp_path, backend):
    model = write_checkpoint(tmp_path)
    whole = new_engine(tmp_path, backend, chunked_prefill_size=512)
    chunk = whole.capacity.chunk_alignment
    params = SamplingParams(max_tokens=9, seed=0, logprobs=3)
    jobs = [(random_prompt(n, n), params) for n in (1, 2, 3, chunk - 1, chunk, chunk + 1, 2 * chunk + 1)]
    for engine in (whole, new_engine(tmp_path, backend, chunked_prefill_size=chunk + 3)):
        assert max(logprob_errors(model, *result).max() for result in generate(engine, jobs)) < 2e-3


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ([], {}, "empty"),
        ([1] * 100, {}, "100 tokens.*--context-length"),
        ([1, 203], {}, "203.*0 to 202"),
        ([-1], {}, "-1"),
        ([1.5], {}, "1.5"),
        ([True], {}, "True"),
        ([1], {"stop_token_ids": [999]}, "stop_token_ids.*999"),
        ([1], {"stop_token_ids": "2"}, "stop_token_ids"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"max_tokens": 2.5}, "max_tokens must be an integer"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"temperature": "hot"}, "temperature"),
        ([1], {"top_p": 1.1}, "top_p"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"seed": 2**64}, "seed"),
        ([1], {"logprobs": 21}, "logprobs.*20"),
        ([1], {"stop": ["a", ""]}, "stop"),
        ([1], {"stop": 7}, "stop"),
    ],
)
def test_a_bad_request_is_refused_by_name(engine, prompt, params, cause):
    with pytest.raises(RequestError, match=cause):
        answers(engine, [(prompt, SamplingParams(**params))])
    assert not engine.busy
