"""However many prompt tokens arrive at once, the engine does a bounded amount of work between two steps."""

import gc

import pytest

from longstride.config.sampling_params import SamplingParams
from longstride.engine import batch
from tests.checkpoints import write_checkpoint
from tests.engines import completions, drain, new_engine, new_request, random_prompt, step, submit, updates_of

MAX_HASHES = 3
SHORT = SamplingParams(max_tokens=2, seed=0, logprobs=1)
LONG = SamplingParams(max_tokens=200, ignore_eos=True)


@pytest.fixture(scope="module", params=["llama", "qwen3_5"])
def engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    write_checkpoint(folder, request.param)
    return new_engine(folder, context_length=512)


def test_prompts_are_hashed_a_few_pages_a_step_while_others_decode(engine, monkeypatch):
    prompts = [random_prompt(300) + random_prompt(100, seed) for seed in range(1, 4)]
    expected = completions(engine, [(prompt, SHORT) for prompt in prompts])
    engine.flush_cache()

    monkeypatch.setattr(batch, "MAX_HASHES_PER_STEP", MAX_HASHES)
    decoding = submit(engine, [5], LONG)
    requests = [submit(engine, prompt, SHORT) for prompt in prompts]
    assert not any(request.page_keys for request in requests)

    updates = []
    while not requests[-1].finished:
        num_keys_before = sum(len(request.page_keys) for request in requests)
        new_updates = step(engine)
        assert sum(len(request.page_keys) for request in requests) <= num_keys_before + MAX_HASHES + 1
        assert updates_of(decoding, new_updates)
        updates += new_updates
    engine.abort_all()

    assert [([], updates_of(request, updates)) for request in requests] == expected
    assert all(request.cached_tokens >= 256 for request in requests[1:])


def test_a_request_that_is_aborted_half_hashed_leaves_no_idle_work(engine, monkeypatch):
    engine.flush_cache()
    monkeypatch.setattr(batch, "MAX_HASHES_PER_STEP", MAX_HASHES)
    request = submit(engine, random_prompt(400), SHORT)
    step(engine)
    assert len(request.page_keys) == MAX_HASHES

    engine.abort(request.request_id)
    assert drain(engine) == []
    assert not engine.run_idle_step()


def test_the_garbage_collector_has_no_tokens_to_walk(engine):
    prompt = random_prompt(400)
    params = SamplingParams(allowed_token_ids=prompt)
    message = new_request(engine, prompt, params)
    request = submit(engine, prompt, params)
    engine.abort_all()

    for holder in (message, message.token_limits, request):
        fields = [field for field in gc.get_referents(holder) if not isinstance(field, type)]
        assert len(gc.get_referents(*fields)) < 100
