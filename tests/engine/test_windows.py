"""Models with sliding windows: recycling their pages changes no bit, and their memory does not grow."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from longstride.config.sampling_params import SamplingParams
from longstride.startup import capacity_plan
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engine.test_exactness import CONTEXT, deployments, jobs
from tests.engines import assert_all_free, completions, generate, new_engine, random_prompt, record_batches
from tests.kernels.harness import fill_with_nan
from tests.speculation.drafters import replace_proposals

FAMILIES = ["gpt_oss", "gemma4", "gemma4_moe", "mistral"]
MODEL = {"dtype": "bfloat16", "context_length": CONTEXT}
NGRAM = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 6, "speculative_verify": "fixed"}

# A GPU compiles kernels for each family's shapes, so it runs only one Gemma.
CASES = [(isa, family) for isa in ISAS[:1] for family in FAMILIES]
CASES += [pytest.param("triton", family, marks=TRITON_ON_GPU.marks) for family in ("gpt_oss", "gemma4", "mistral")]

pytestmark = pytest.mark.parametrize(("backend", "family"), CASES)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, folder in made.items():
        write_checkpoint(folder, family)
    return made


def engine_that_keeps_all_pages(folder, backend, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capacity_plan, "_recycling_pays", lambda *plans: False)
        engine = new_engine(folder, backend, disable_radix_cache=True, **MODEL, **options)
    assert not engine.runner.cache.windows
    return engine


def engine_that_recycles(folder, backend, **options):
    engine = new_engine(folder, backend, **MODEL, **options)
    cache = engine.runner.cache
    assert cache.windows
    fill_with_nan(*cache.snapshot_tensors())
    for kv_cache in cache.kv:
        fill_with_nan(kv_cache.keys, kv_cache.values)
    return engine


def test_batch_chunks_capture_overlap_and_recycling_change_no_bit(folders, backend, family):
    plain = engine_that_keeps_all_pages(folders[family], backend, threads=1, in_flight=1, chunked_prefill_size=1024)

    @settings(max_examples=3, phases=[Phase.generate])
    @given(deployments, st.lists(st.tuples(jobs, st.integers(0, 12)), min_size=3, max_size=8))
    def check(deployment, traffic):
        work, arrivals = zip(*traffic, strict=True)
        engine = engine_that_recycles(folders[family], backend, **deployment)
        assert completions(engine, work, arrivals) == [completions(plain, [job])[0] for job in work]
        assert_all_free(engine)

    check()


def test_a_prefix_hit_restores_the_windows(folders, backend, family):
    params = SamplingParams(max_tokens=12, seed=0, logprobs=2)
    shared = random_prompt(300)
    prompts = [shared[:80], shared, shared + random_prompt(90, seed=1), shared[:200] + [7] * 9, shared[:200] + [8] * 9]
    work = [(prompt, params) for prompt in prompts]
    expected = completions(engine_that_keeps_all_pages(folders[family], backend), work)
    engine = engine_that_recycles(folders[family], backend)

    cached_tokens = []
    for job, (_, updates) in zip(work, expected, strict=True):
        [(request, seen)] = generate(engine, [job])
        assert [(update.token, update.logprobs, update.finish_reason) for update in seen] == updates
        cached_tokens.append(request.cached_tokens)
    assert cached_tokens[1] >= 64
    assert cached_tokens[2] >= 256
    assert cached_tokens[4] == 192


@pytest.mark.parametrize("in_flight", [1, 2])
def test_speculation_and_preemption_change_no_bit(folders, backend, family, in_flight):
    work = [
        (random_prompt(30 + 20 * seed, seed), SamplingParams(max_tokens=150, seed=seed, logprobs=2))
        for seed in range(4)
    ]
    plain = engine_that_keeps_all_pages(folders[family], backend)
    expected = completions(plain, work)
    engine = engine_that_recycles(folders[family], backend, in_flight=in_flight, max_total_tokens=CONTEXT, **NGRAM)
    truths = [
        prompt + [token for token, _, _ in updates] for (prompt, _), (_, updates) in zip(work, expected, strict=True)
    ]
    replace_proposals(engine, truths, accuracy=0.8)
    batches = record_batches(engine)

    assert completions(engine, work) == expected
    assert sum(len(batch.admitted) for batch in batches) > len(work)
    assert engine.stats().num_accepted_by_position[3] > 0
