"""Requests for different adapters share steps and caches, and change no bit of each other."""

import pytest

from longstride.config.sampling_params import SamplingParams
from tests.adapters import AdaptedPrompt, random_adapter
from tests.backends import ISAS, TRITON_ON_GPU
from tests.engines import (
    assert_all_free,
    completions,
    drain,
    generate,
    new_engine,
    random_prompt,
    record_batches,
    submit,
)
from tests.speculation.drafters import write_target_and_drafter

PROMPT = random_prompt(90)
SHORT = SamplingParams(max_tokens=3, seed=0, logprobs=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A hybrid model's folder, and the options for its MTP drafter."""
    folder = tmp_path_factory.mktemp("model")
    _, _, drafter_options = write_target_and_drafter(folder, "nextn")
    return folder, drafter_options


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_in_mixed_traffic_each_request_has_the_bits_of_its_solo_run(model, backend, quantization):
    folder, drafter_options = model
    options = {"dtype": "bfloat16", "quantization": quantization, "context_length": 256}
    solo = new_engine(folder, backend, enable_lora=True, max_loras=1, max_lora_rank=24, **options)
    adapters = [None, random_adapter(solo, 8), random_adapter(solo, 24), random_adapter(solo, 3, ("v_proj", "_z"))]
    jobs = []
    for index in range(10):
        params = SamplingParams(max_tokens=12, seed=index, temperature=5, logprobs=2)
        jobs.append((AdaptedPrompt(PROMPT[: 90 - 7 * index], adapters[index % 4]), params))

    without_adapters = new_engine(folder, backend, **options)
    expected = []
    for job in jobs:
        solo.flush_cache()
        expected += completions(solo if job[0].lora else without_adapters, [job])

    busy_options = {"max_loras": 2, "max_lora_rank": 40, "chunked_prefill_size": 128} | drafter_options
    busy = new_engine(folder, backend, threads=2, in_flight=2, enable_lora=True, **options | busy_options)
    assert busy.info.lora.modules == solo.info.lora.modules  # and none of the drafter's
    batches = record_batches(busy)
    assert completions(busy, jobs, arrivals=[index // 2 for index in range(len(jobs))]) == expected

    digests_by_batch = [{request.lora_digest for request in batch.rows} for batch in batches]
    assert max(map(len, digests_by_batch)) == 3  # the base model and `max_loras`
    assert busy.stats().num_verifies > 0
    assert_all_free(busy)


def test_only_requests_for_the_same_adapter_share_a_prefix(model):
    engine = new_engine(model[0], enable_lora=True, max_loras=1)
    first = random_adapter(engine, 4)
    second = random_adapter(engine, 4)

    has_hits = []
    for adapter in (None, first, second, first, None):
        [(request, _)] = generate(engine, [(AdaptedPrompt(PROMPT, adapter), SHORT)])
        has_hits.append(request.cached_tokens > 0)
    assert has_hits == [False, False, False, True, True]


def test_idle_prefill_caches_an_output_under_its_own_adapter(model):
    engine = new_engine(model[0], enable_lora=True, max_loras=1)
    adapter = random_adapter(engine, 4)
    [(request, _)] = generate(engine, [(AdaptedPrompt(PROMPT, adapter), SamplingParams(max_tokens=70, seed=0))])
    generate(engine, [(AdaptedPrompt([1], random_adapter(engine, 4)), SHORT)])  # it takes the only LoRA index
    while engine.run_idle_step():
        pass

    next_turn = (AdaptedPrompt([*request.tokens, *PROMPT[:20]], adapter), SHORT)
    num_hits = engine.stats().num_prefix_hit_tokens
    warm = completions(engine, [next_turn])
    assert engine.stats().num_prefix_hit_tokens - num_hits > len(PROMPT)
    engine.flush_cache()
    assert completions(engine, [next_turn]) == warm


def test_an_interrupted_copy_of_an_adapter_leaves_no_trace(model, monkeypatch):
    engine = new_engine(model[0], enable_lora=True, max_loras=1)
    job = (AdaptedPrompt(PROMPT, random_adapter(engine, 4)), SHORT)
    expected = completions(engine, [job])
    pack_lora = engine.runner.kernels.pack_lora

    def pack_one_weight(*arguments):
        pack_lora(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.runner.kernels, "pack_lora", pack_one_weight)
        submit(engine, AdaptedPrompt(PROMPT, random_adapter(engine, 4)), SHORT)
        drain(engine)
    drain(engine)
    assert completions(engine, [job]) == expected


def test_a_step_without_adapters_runs_no_lora_op(model, monkeypatch):
    engine = new_engine(model[0], enable_lora=True, enforce_eager=True)
    generate(engine, [(AdaptedPrompt(PROMPT, random_adapter(engine, 4)), SHORT)])

    monkeypatch.setattr(engine.runner.kernels, "lora_linear", None)
    [(_, updates)] = generate(engine, [(PROMPT, SHORT)])
    assert updates[-1].finish_reason == "length"
