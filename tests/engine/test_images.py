"""Images change nothing about exactness: not when they are cut, cached, preempted, drafted over or sharded."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from longstride.config.sampling_params import SamplingParams
from longstride.engine import image_encoder
from longstride.engine.protocol import Sleep, WakeUp
from longstride.models.vision import encoding
from tests.backends import ISAS, TRITON_ON_GPU
from tests.engine.test_exactness import CONTEXT, deployments, jobs
from tests.engines import (
    assert_all_free,
    completions,
    drain,
    generate,
    new_engine,
    record_batches,
    step,
    submit,
    without_ids,
)
from tests.images import ImagePrompt, Picture, write_vision_model
from tests.parallel.threads import SHARDABLE_GDN, threaded_engine
from tests.speculation.drafters import (
    TARGET_SETTINGS,
    add_tensors,
    new_mtp,
    replace_proposals,
    true_sequences,
    write_drafter,
)

GREEDY = SamplingParams(max_tokens=5, temperature=0, logprobs=2)
backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_vision_model(folder, head_dim=32)
    add_tensors(folder, new_mtp())
    return folder


@pytest.fixture
def encodings(monkeypatch):
    """A list that gets an entry each time that the tower begins an image."""
    begun = []
    encoding_class = image_encoder.Encoding

    def begin(tower, pixels):
        begun.append(pixels.values.shape)
        return encoding_class(tower, pixels)

    monkeypatch.setattr(image_encoder, "Encoding", begin)
    return begun


# There are few pictures and lengths, so prompts often share a prefix or an image, or differ only in an image's pixels.
pictures = st.builds(Picture, st.sampled_from([1, 9]), st.sampled_from([3, 9]), st.integers(0, 1))
turns = st.lists(st.tuples(st.sampled_from([1, 62, 64]), pictures), max_size=3)
prompts = st.builds(lambda turns, tail: ImagePrompt(*sum(turns, ()), tail), turns, st.sampled_from([1, 70]))
image_jobs = st.tuples(prompts, jobs.map(lambda job: job[1]))


@backends
@pytest.mark.parametrize("algorithm", ["NONE", "NEXTN"])
def test_any_traffic_with_images_gives_the_solo_outputs(folder, backend, algorithm):
    model = {"dtype": "bfloat16", "context_length": CONTEXT}
    plain = new_engine(folder, backend, threads=1, chunked_prefill_size=1024, disable_radix_cache=True, **model)

    @settings(max_examples=5, phases=[Phase.generate])
    @given(deployments, st.lists(st.tuples(image_jobs, st.integers(0, 12)), min_size=3, max_size=7))
    def check(deployment, traffic):
        work, arrivals = zip(*traffic, strict=True)
        engine = new_engine(folder, backend, speculative_algorithm=algorithm, **deployment, **model)
        if engine.speculator:
            replace_proposals(engine, true_sequences(plain, work), accuracy=0.7)
        assert completions(engine, work, arrivals) == [completions(plain, [job])[0] for job in work]
        assert_all_free(engine)

    check()


@pytest.mark.parametrize("name", ["nextn", "dflash2", "dspark-rnn"])
def test_speculation_under_tp_and_dcp_changes_no_bit_with_images(tmp_path, name):
    write_vision_model(tmp_path, head_dim=32, num_key_value_heads=2, **TARGET_SETTINGS, **SHARDABLE_GDN)
    options = {"speculative_algorithm": "auto", "speculative_verify": "fixed", "chunked_prefill_size": 80}
    if name == "nextn":
        add_tensors(tmp_path, new_mtp())
    else:
        write_drafter(tmp_path / "drafter", name, heads=(4, 2))
        options["speculative_draft_model_path"] = tmp_path / "drafter"

    params = SamplingParams(max_tokens=12, seed=0, logprobs=2)
    work = [(ImagePrompt(60, Picture(9, 8), tail, Picture(2, 3, tail), 2), params) for tail in (1, 9)]
    with threaded_engine(tmp_path, tp=2, dcp=2, disable_radix_cache=True) as plain:
        runs = generate(plain, work)

    with threaded_engine(tmp_path, tp=2, dcp=2, **options) as engine:
        replace_proposals(engine, [request.tokens.tolist() for request, _ in runs], accuracy=0.8)
        assert completions(engine, work, [0, 9]) == [([], without_ids(updates)) for _, updates in runs]
        assert engine.stats().num_prefix_hit_tokens > 0
        assert engine.stats().num_accepted_by_position[0] > 0


@backends
@pytest.mark.parametrize("family", ["qwen3_5", "glm4v"])
def test_a_preempted_request_with_images_resumes_with_the_same_bits(tmp_path, backend, family):
    write_vision_model(tmp_path, family)
    work = []
    for seed in range(3):
        params = SamplingParams(max_tokens=110, seed=seed, logprobs=2)
        work.append((ImagePrompt(2 + seed, Picture(7, 10, seed), 9), params))
    tight = new_engine(tmp_path, backend, max_total_tokens=384, chunked_prefill_size=72)
    batches = record_batches(tight)

    assert completions(tight, work) == completions(new_engine(tmp_path, backend), work)
    assert sum(len(batch.admitted) for batch in batches) > len(work)


def test_only_the_same_picture_shares_pages_and_it_is_encoded_once(folder, encodings):
    engine = new_engine(folder)

    def cached_tokens(*parts, salt=None):
        [(request, _)] = generate(engine, [(ImagePrompt(*parts), replace(GREEDY, cache_salt=salt))])
        return request.cached_tokens

    assert cached_tokens(5, Picture(4, 6), 120) == 0
    assert cached_tokens(5, Picture(4, 6), 120) == 128
    assert cached_tokens(9, Picture(4, 6), 3, Picture(4, 6), 120) == 0
    assert len(encodings) == 1

    assert cached_tokens(5, Picture(4, 6, seed=1), 120) == 0
    assert cached_tokens(5, Picture(6, 4), 120) == 0
    assert cached_tokens(5, Picture(4, 6), 120, salt="other") == 0
    assert len(encodings) == 4


def test_a_picture_is_in_the_keys_of_a_prompt_that_is_hashed_over_several_steps(folder, monkeypatch):
    monkeypatch.setattr("longstride.engine.batch.MAX_HASHES_PER_STEP", 1)
    engine = new_engine(folder)
    generate(engine, [(ImagePrompt(130, Picture(4, 6), 80), GREEDY)])
    [(other, _)] = generate(engine, [(ImagePrompt(130, Picture(4, 6, seed=1), 80), GREEDY)])
    assert other.cached_tokens <= 130


def test_the_encoders_cache_evicts_the_least_recently_used_image(folder, encodings):
    engine = new_engine(folder)
    engine.runner.image_encoder._max_cached_tokens = 8
    num_encodings = []
    for seed in (0, 1, 0, 2, 0, 1):
        generate(engine, [(ImagePrompt(1, Picture(2, 2, seed), 1), GREEDY)])
        num_encodings.append(len(encodings))
    assert num_encodings == [1, 2, 2, 3, 3, 4]


def test_idle_prefill_caches_an_answer_with_its_images(folder):
    parts = [40, Picture(5, 7), 2]
    engine = new_engine(folder, chunked_prefill_size=512)
    [(first, _)] = generate(engine, [(ImagePrompt(*parts), replace(GREEDY, max_tokens=70))])
    while engine.run_idle_step():
        pass

    job = (ImagePrompt(*parts, list(first.tokens[first.prompt_length :]), 5), GREEDY)
    [(second, updates)] = generate(engine, [job])
    assert second.cached_tokens == 128
    assert without_ids(updates) == completions(new_engine(folder), [job])[0][1]


def test_idle_prefill_never_runs_the_tower(folder, encodings):
    """A request that arrived meanwhile would wait for the whole image."""
    engine = new_engine(folder, chunked_prefill_size=512)
    generate(engine, [(ImagePrompt(40, Picture(5, 7), 2), replace(GREEDY, max_tokens=70))])
    engine.runner.image_encoder.clear()  # as later images would
    assert not engine.run_idle_step()
    assert len(encodings) == 1


def test_sleeping_frees_the_embeddings_and_an_open_request_then_resumes(folder):
    job = (ImagePrompt(3, Picture(12, 12), 2), GREEDY)
    engine = new_engine(folder, in_flight=1, chunked_prefill_size=72)
    request = submit(engine, *job)
    while request.num_computed_tokens == 0:
        step(engine)
    encoder = engine.runner.image_encoder

    engine.control(Sleep())
    assert not encoder.has_row(request, 0, request.prompt_length)
    engine.control(WakeUp())
    assert without_ids(drain(engine)) == completions(new_engine(folder), [job])[0][1]


def test_a_stream_goes_on_while_a_large_image_is_encoded(folder, encodings):
    engine = new_engine(folder, in_flight=1, chunked_prefill_size=72)
    stream = submit(engine, ImagePrompt(3), replace(GREEDY, max_tokens=200))
    step(engine)

    large = submit(engine, ImagePrompt(1, Picture(16, 16), 1), GREEDY)
    num_steps = 0
    while large.num_computed_tokens == 0:
        assert [update.request_id for update in step(engine)] == [stream.request_id]
        num_steps += 1
    assert num_steps > 5
    assert len(encodings) == 1


def test_the_tower_and_the_prefill_rows_share_one_steps_budget(folder, monkeypatch):
    monkeypatch.setattr(encoding, "CPU_BLOCK_PATCHES", 16)
    engine = new_engine(folder, threads=1, in_flight=1, chunked_prefill_size=256)
    flops_per_token = engine.runner.image_encoder._flops_per_token
    batches = record_batches(engine)
    tower_tokens = Counter()  # by the index of the step
    advance = image_encoder.Encoding.advance

    def counting_advance(*args):
        flops = advance(*args)
        tower_tokens[len(batches)] += flops / flops_per_token
        return flops

    monkeypatch.setattr(image_encoder.Encoding, "advance", counting_advance)
    generate(engine, [(ImagePrompt(150), GREEDY), (ImagePrompt(70, Picture(10, 10), 90, Picture(9, 9), 300), GREEDY)])

    row_tokens = [sum(row.length for row in batch.rows.values()) for batch in batches]
    assert any(tower_tokens[index] and num_tokens > 64 for index, num_tokens in enumerate(row_tokens))
    for index, num_tokens in enumerate(row_tokens):
        assert num_tokens + tower_tokens[index] < 1.05 * 256  # a task is never cut short


def test_an_aborted_request_leaves_no_work_for_the_next(folder):
    engine = new_engine(folder, in_flight=1, chunked_prefill_size=72)
    large = submit(engine, ImagePrompt(1, Picture(16, 16), 1), GREEDY)
    step(engine)
    engine.abort(large.request_id)

    small = submit(engine, ImagePrompt(1, Picture(2, 2), 1), GREEDY)
    assert [update.request_id for update in step(engine)] == [small.request_id]
    drain(engine)
    assert_all_free(engine)
