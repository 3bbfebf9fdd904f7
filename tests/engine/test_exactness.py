"""A request's tokens and log-probabilities equal those of its solo run, bit for bit."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from longstride.config.sampling_params import SamplingParams
from longstride.kernels.layout import Row
from tests.backends import ISAS, TRITON, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engines import assert_all_free, completions, new_engine, random_prompt, record_batches, submit
from tests.kernels.harness import same_bits

WIDE = {"vocab_size": 1000, "hidden_size": 192, "intermediate_size": 416, "head_dim": 64, "linear_key_head_dim": 32}
CONTEXT = 704


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {family: tmp_path_factory.mktemp(family) for family in ("llama", "qwen3_5")}
    write_checkpoint(made["llama"], "llama", hidden_size=96, num_attention_heads=6)
    write_checkpoint(made["qwen3_5"], "qwen3_5", layer_types=["linear_attention", "full_attention"] * 2, **WIDE)
    return made


lengths = st.one_of(st.integers(1, 70), st.sampled_from([15, 16, 17, 63, 64, 65, 129, 250, 500, 640]))
jobs = st.tuples(
    st.builds(random_prompt, lengths, st.integers(0, 99)),
    st.builds(
        SamplingParams,
        max_tokens=st.integers(1, 40),
        temperature=st.sampled_from([0, 0.6, 1.3]),
        top_k=st.sampled_from([None, 1, 20]),
        top_p=st.sampled_from([None, 0.8]),
        min_p=st.sampled_from([None, 0.1]),
        repetition_penalty=st.sampled_from([None, 1.3]),
        presence_penalty=st.sampled_from([None, 0.5]),
        frequency_penalty=st.sampled_from([None, 0.4]),
        seed=st.integers(0, 2**64 - 1),
        stop_token_ids=st.sampled_from([None, range(10)]),
        logprobs=st.integers(0, 3),
        prompt_logprobs=st.sampled_from([None, None, 1]),
    ),
)
deployments = st.fixed_dictionaries(
    {
        "threads": st.integers(1, 3),
        "in_flight": st.integers(1, 2),
        "enforce_eager": st.booleans(),
        "chunked_prefill_size": st.sampled_from([7, 64, 100, 512]),
        "cudagraph_capture_sizes": st.sampled_from([[1, 2, 4, 8], [6, 12, 24, 36], [512]]),
        "max_running_requests": st.sampled_from([8, 3]),
        "max_total_tokens": st.sampled_from([None, CONTEXT]),
    }
)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize(
    ("family", "dtype", "quantization"),
    [
        ("qwen3_5", "bfloat16", None),
        ("qwen3_5", "float32", None),
        ("qwen3_5", "bfloat16", "int4"),
        ("llama", "float16", None),
        ("llama", "bfloat16", "int8"),
    ],
)
def test_batch_chunks_capture_overlap_and_threads_change_no_bit(folders, backend, family, dtype, quantization):
    model = {"dtype": dtype, "quantization": quantization, "context_length": CONTEXT}
    plain = new_engine(folders[family], backend, threads=1, in_flight=1, chunked_prefill_size=1024, **model)

    @settings(max_examples=5 if backend in ISAS[1:] else 12, phases=[Phase.generate])
    @given(deployments, st.lists(st.tuples(jobs, st.integers(0, 12)), min_size=3, max_size=10))
    def check(deployment, traffic):
        work, arrivals = zip(*traffic, strict=True)
        engine = new_engine(folders[family], backend, **deployment, **model)
        assert completions(engine, work, arrivals) == [completions(plain, [job])[0] for job in work]
        assert_all_free(engine)

    check()


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_preempted_request_resumes_with_the_same_bits(folders, backend, in_flight):
    work = []
    for seed in range(4):
        params = SamplingParams(max_tokens=150, seed=seed, logprobs=2, frequency_penalty=0.2)
        work.append((random_prompt(30 + 20 * seed, seed), params))
    roomy = new_engine(folders["qwen3_5"], backend, dtype="bfloat16")
    tight = new_engine(folders["qwen3_5"], backend, in_flight=in_flight, dtype="bfloat16", max_total_tokens=384)
    batches = record_batches(tight)

    assert completions(tight, work) == completions(roomy, work)
    assert sum(len(batch.admitted) for batch in batches) > len(work)


@pytest.mark.parametrize("backend", [*ISAS, TRITON])
def test_a_full_capture_replayed_with_five_rows_leaves_other_slots_alone(tmp_path, backend):
    write_checkpoint(tmp_path, "qwen3_5")
    captured = step_five_of_eight(tmp_path, backend, enforce_eager=False)
    eager = step_five_of_eight(tmp_path, backend, enforce_eager=True)
    assert all(map(same_bits, captured, eager))


def step_five_of_eight(folder, backend, *, enforce_eager):
    """Runs five slots after a step of eight, checks the other three, and returns what the five computed."""
    active_slots = [5, 0, 7, 2, 3]
    idle_slots = [1, 4, 6]
    engine = new_engine(folder, backend, enforce_eager=enforce_eager, cudagraph_capture_sizes=[8], context_length=64)
    runner = engine.runner
    for state in runner.cache.states:
        state.zero_()  # parts of them stay unwritten

    requests = []
    for slot in range(8):
        requests.append(submit(engine, random_prompt(2 + slot, slot), SamplingParams(seed=slot, logprobs=3)))
    while requests[-1].num_computed_tokens < 10:
        engine.step()  # the last of these is a step of eight rows
    assert [request.slot for request in requests] == list(range(8))

    idle_pages = []
    for slot in idle_slots:
        idle_pages += engine.scheduler.kv_cache.allocations[requests[slot]].pages

    def copy_idle_memory():
        copies = [table[idle_slots] for table in (*runner.cache.states, runner.sequences.tokens)]
        for cache in runner.cache.kv:
            copies += [cache.keys[idle_pages], cache.values[idle_pages]]
        return copies

    before = copy_idle_memory()
    rows = [Row(slot, requests[slot].num_computed_tokens, 1, 2 + slot, 1) for slot in active_slots]
    wait = runner.run(rows)
    top_logprobs = wait().samples["top_logprobs"][:, :3].copy()
    assert all(map(same_bits, before, copy_idle_memory()))
    return [torch.from_numpy(top_logprobs), *(state[active_slots] for state in runner.cache.states)]
