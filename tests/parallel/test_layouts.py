"""Every kind of layer and drafter, under tensor parallelism and decode context parallelism."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.parallel import all_reduce, links
from longstride.platform.gpus import GPU_PLATFORMS
from tests.backends import ISAS, TRITON, TRITON_ON_GPU, new_kernels
from tests.checkpoints import write_checkpoint
from tests.engine.grammars import ResidueGrammar
from tests.engine.test_scheduler import random_jobs, run_traffic
from tests.engines import completions, generate, logprob_errors, new_engine, random_prompt, record_batches, without_ids
from tests.parallel.threads import SHARDABLE_GDN, threaded_engine
from tests.speculation.drafters import replace_proposals, write_target_and_drafter

WITH_PROMPT_LOGPROBS = SamplingParams(max_tokens=5, seed=0, logprobs=3, prompt_logprobs=3)
TWO_TOKENS = SamplingParams(max_tokens=2, seed=0, logprobs=5)
JOBS = [(random_prompt(length, seed=length), WITH_PROMPT_LOGPROBS) for length in (1, 2, 3, 70)]
MANY_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 2, "hidden_size": 512}
NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72, "attention_bias": True}


@pytest.mark.parametrize("backend", ISAS[:1])
@pytest.mark.parametrize(
    ("family", "overrides", "tp", "dcp", "dcp_comm_backend"),
    [
        ("glm4v", MANY_HEADS, 4, 1, "a2a"),
        ("glm4v", MANY_HEADS, 4, 2, "ag_rs"),
        ("glm4v", MANY_HEADS, 4, 4, "a2a"),
        ("llama", NINE_HEADS, 2, 1, "a2a"),  # unequal shards
        ("llama", NINE_HEADS, 5, 1, "a2a"),
        ("llama", NINE_HEADS, 3, 3, "a2a"),
        ("qwen3", {"num_attention_heads": 6}, 6, 2, "a2a"),  # a DCP group that straddles two KV heads
        ("qwen3_5", SHARDABLE_GDN | {"num_key_value_heads": 4, "tie_word_embeddings": True}, 2, 2, "ag_rs"),
        ("qwen3_5_moe", SHARDABLE_GDN, 4, 4, "ag_rs"),
        ("qwen3_5_moe", SHARDABLE_GDN | {"fused": True}, 2, 1, "a2a"),
        ("granitemoe", {}, 2, 2, "a2a"),
        ("qwen3_next", {"linear_num_key_heads": 2, "linear_num_value_heads": 8}, 4, 1, "a2a"),
        ("qwen4_exp", SHARDABLE_GDN, 4, 1, "a2a"),
        ("granitemoehybrid", {"mamba_proj_bias": True}, 2, 2, "a2a"),
        ("nemotron_h", {}, 4, 1, "a2a"),  # two ranks share each group
        ("nemotron_h", {"mamba_num_heads": 6, "n_groups": 3, "moe_latent_size": 32}, 2, 1, "a2a"),
        ("gpt_oss", {}, 4, 2, "a2a"),
        ("gemma4", {}, 2, 2, "ag_rs"),
        ("gemma4_moe", {}, 2, 2, "a2a"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
def test_logprobs_match_transformers(tmp_path, backend, family, overrides, tp, dcp, dcp_comm_backend):
    model = write_checkpoint(tmp_path, family, **overrides)
    options = {"dcp_comm_backend": dcp_comm_backend, "chunked_prefill_size": 40}
    long_prompt = random_prompt(150)

    with threaded_engine(tmp_path, backend, tp=tp, dcp=dcp, **options) as engine:
        for cache in engine.runner.cache.kv:  # reading a slot that this rank never wrote would show
            cache.keys.fill_(torch.nan)
            cache.values.fill_(torch.nan)
        runs = generate(engine, [*JOBS, (long_prompt, WITH_PROMPT_LOGPROBS)])
        runs += generate(engine, [(long_prompt, TWO_TOKENS)])

    repeated_request, _ = runs[-1]
    assert repeated_request.cached_tokens > 0
    for request, updates in runs:
        assert logprob_errors(model, request, updates).max() < 2e-3


@pytest.mark.parametrize(
    ("family", "overrides", "has_fused_norms"),
    [("qwen3_5_moe", SHARDABLE_GDN, True), ("nemotron_h", {"moe_latent_size": 32}, True), ("gemma4_moe", {}, False)],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_all_reduce_computes_the_next_norm_where_both_layers_allow(tmp_path, family, overrides, has_fused_norms):
    model = write_checkpoint(tmp_path, family, **overrides)

    with threaded_engine(tmp_path, "reference", tp=2) as engine:
        [run] = generate(engine, [(random_prompt(9), TWO_TOKENS)])
        num_fused = len(engine.model._find_fused_norms(engine.runner.kernels))
        assert num_fused == (len(engine.model.sublayers) - 1 if has_fused_norms else 0)

    assert logprob_errors(model, *run).max() < 2e-4


@pytest.mark.parametrize("backend", [TRITON])
def test_triton_matches_transformers_even_in_the_interpreter(tmp_path, backend):
    model = write_checkpoint(tmp_path, "qwen3_5_moe", **SHARDABLE_GDN)
    options = {"enforce_eager": True, "max_running_requests": 1, "chunked_prefill_size": 16, "context_length": 16}

    with threaded_engine(tmp_path, backend, tp=2, dcp=2, **options) as engine:
        [(request, updates)] = generate(engine, [(random_prompt(5), TWO_TOKENS)])

    assert logprob_errors(model, request, updates).max() < 2e-3


def record_drafts(engine):
    draft_steps = []
    replace_proposals(engine, [], 0, draft_steps)
    generate(engine, [(random_prompt(37), SamplingParams(max_tokens=9, seed=0))])
    return np.stack([samples for _, samples in draft_steps])


@pytest.mark.parametrize("drafter", ["nextn", "dflash-sliding", "dflash2", "speculators-dspark", "dspark-vanilla"])
def test_drafts_match_those_of_one_rank(tmp_path, drafter):
    """The drafter has 8 KV heads, and the target has 2."""
    _, _, options = write_target_and_drafter(tmp_path, drafter, heads=(8, 8), **SHARDABLE_GDN)
    expected = record_drafts(new_engine(tmp_path, speculative_verify="fixed", **options))

    with threaded_engine(tmp_path, tp=4, dcp=2, speculative_verify="fixed", **options) as engine:
        drafts = record_drafts(engine)

    assert np.array_equal(drafts["token"], expected["token"])
    assert abs(drafts["logprob"] - expected["logprob"]).max() < 1e-3


def test_every_rank_finds_the_same_verify_rows_when_the_host_runs_ahead(tmp_path):
    _, _, options = write_target_and_drafter(tmp_path, "nextn", **SHARDABLE_GDN)
    params = SamplingParams(max_tokens=30, seed=1, temperature=5, logprobs=2)  # so hot that random drafts are accepted
    jobs = [(random_prompt(9), params), (random_prompt(5), params, ResidueGrammar)]

    with threaded_engine(tmp_path, tp=2, dcp=2, speculative_verify="fixed", **options) as engine:
        engine.runner.kernels.max_batches_in_flight = 2
        drafted = completions(engine, jobs)
        assert sum(engine.stats().num_accepted_by_position) > 20
        engine.scheduler.speculator = None
        assert completions(engine, jobs) == drafted


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
def test_drafts_at_every_dcp_offset_keep_the_bits_with_a_prefix_cache_and_an_fp8_kv_cache(tmp_path, backend):
    _, _, drafter_options = write_target_and_drafter(tmp_path, "nextn", **SHARDABLE_GDN)
    precision = {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"}
    common = precision | {"tp": 4, "dcp": 4}
    jobs = [(random_prompt(270 + seed), SamplingParams(max_tokens=40, seed=seed, logprobs=2)) for seed in range(3)]
    with threaded_engine(tmp_path, backend, disable_radix_cache=True, enforce_eager=True, **common) as engine:
        plain_runs = generate(engine, jobs)
    sequences = [request.tokens.tolist() for request, _ in plain_runs]

    # Threads cannot capture a CUDA graph together. With one step in flight, the host knows each row's position.
    speculative = drafter_options | {"speculative_verify": "fixed", "enforce_eager": backend == "triton"}
    with threaded_engine(tmp_path, backend, in_flight=1, **common, **speculative) as engine:
        replace_proposals(engine, sequences, accuracy=0.7)
        batches = record_batches(engine)
        assert completions(engine, jobs) == [([], without_ids(updates)) for _, updates in plain_runs]
        stats = engine.stats()

    assert stats.num_prefix_hit_tokens == 2 * 256
    verify_rows = [row for batch in batches for row in batch.rows.values() if row.num_drafts]
    assert {row.position % 4 for row in verify_rows} == {0, 1, 2, 3}
    first, second, third = stats.num_accepted_by_position[:3]
    assert len(verify_rows) > first > second > third > 0, "each number of drafts is accepted in some round"

    # One rank scores the same outputs as prompts.
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=0)
    scored_runs = generate(new_engine(tmp_path, backend, **precision), [(tokens, scoring) for tokens in sequences])
    expected = [entry.logprob for request, _ in scored_runs for entry in request.prompt_logprobs[-40:]]
    logprobs = [update.logprobs.logprob for _, updates in plain_runs for update in updates]
    assert abs(np.array(logprobs) - expected).mean() < 0.02


def test_random_traffic_has_the_same_bits_with_either_dcp_comm_backend_and_transport(tmp_path):
    write_checkpoint(tmp_path, "qwen3_5_moe", **SHARDABLE_GDN)
    rng = random.Random(1)
    common = {"tp": 2, "dcp": 2, "dtype": "bfloat16", "context_length": 448}
    with threaded_engine(tmp_path, disable_radix_cache=True, **common) as engine:
        solo_runs = random_jobs(rng, engine, 16)

    speculative = {"speculative_algorithm": "NGRAM", "speculative_verify": "fixed", "max_total_tokens": 640}
    variants = [
        {"dcp_comm_backend": "ag_rs", "in_flight": 2},
        {"shared_buffer_bytes": 0, "chunked_prefill_size": 40},
    ]
    for variant in variants:
        with threaded_engine(tmp_path, **common, **speculative, **variant) as engine:
            replace_proposals(engine, [request.tokens.tolist() for _, request, _ in solo_runs], accuracy=0.8)
            run_traffic(engine, solo_runs, rng)
            assert engine.stats().num_prefix_hit_tokens > 0


def test_both_all_reduce_algorithms_give_the_same_bits(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "llama")

    def outputs():
        with threaded_engine(tmp_path, tp=4) as engine:
            return completions(engine, JOBS)

    in_one_shot = outputs()
    monkeypatch.setattr(all_reduce, "MAX_EXTRA_ONE_SHOT_BYTES", 0)
    assert outputs() == in_one_shot


def test_with_replicated_kv_heads_dcp_2_holds_twice_the_tokens_in_the_same_memory(tmp_path):
    write_checkpoint(tmp_path, "glm4v")

    def tokens_per_byte(dcp):
        with threaded_engine(tmp_path, tp=4, dcp=dcp, max_total_tokens=1024) as engine:
            cache_bytes = sum(cache.keys.nbytes + cache.values.nbytes for cache in engine.runner.cache.kv)
            return engine.capacity.kv_cache_tokens / cache_bytes

    assert tokens_per_byte(dcp=2) == 2 * tokens_per_byte(dcp=1)


@pytest.mark.parametrize(
    ("tp", "dcp", "cause"),
    [
        (3, 2, "--dcp-size 2 does not divide --tp-size 3; use --dcp-size 1 or 3"),
        (2, 2, "--tp-size 2 cannot make of 9 heads and 3 KV heads; use --dcp-size 1, or --tp-size 3 or 9"),
        (10, 1, "--tp-size 10 is more than the 9 heads .* use at most 9"),
    ],
)
def test_an_impossible_layout_is_refused_before_any_worker_starts(tmp_path, monkeypatch, tp, dcp, cause):
    write_checkpoint(tmp_path, "llama", **NINE_HEADS)
    monkeypatch.delattr(links, "spawn_worker")
    with pytest.raises(LongstrideError, match=cause):
        new_engine(tmp_path, tp_size=tp, dcp_size=dcp)


@pytest.mark.parametrize("backend", ISAS[:1])
@pytest.mark.parametrize(
    ("captures_all_gather", "notice"), [(True, "using --dcp-comm-backend ag_rs"), (False, "--enforce-eager")]
)
def test_gpus_that_cannot_capture_a_collective_give_the_same_bits(
    tmp_path, monkeypatch, caplog, backend, captures_all_gather, notice
):
    write_checkpoint(tmp_path, "qwen3")
    monkeypatch.setattr(all_reduce, "MAX_EXTRA_ONE_SHOT_BYTES", 0)
    jobs = [(random_prompt(73), WITH_PROMPT_LOGPROBS)]
    options = {"tp": 4, "dcp": 2, "cudagraph_capture_sizes": [1]}
    with threaded_engine(tmp_path, backend, **options) as engine:
        expected = completions(engine, jobs)

    # Start-up now takes the CPU for an Intel GPU, which never captures all-to-all.
    kernels_class = type(new_kernels(backend))
    monkeypatch.setattr("longstride.startup.rank_setup.find_gpu_platform", lambda device: GPU_PLATFORMS["xpu"])
    monkeypatch.setattr(GPU_PLATFORMS["xpu"], "captures_all_gather", captures_all_gather)
    if not captures_all_gather:
        monkeypatch.setattr(kernels_class, "capture", None)

    with (
        mock.patch.object(kernels_class, "all_gather", autospec=True, side_effect=kernels_class.all_gather) as gather,
        mock.patch.object(kernels_class, "all_to_all", autospec=True, side_effect=kernels_class.all_to_all) as scatter,
        threaded_engine(tmp_path, backend, **options) as engine,
    ):
        assert completions(engine, jobs) == expected

    assert caplog.text.count(notice) == 1
    assert gather.called
    is_eager = not captures_all_gather
    assert scatter.called == is_eager
