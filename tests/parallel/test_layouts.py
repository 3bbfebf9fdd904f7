"""Every kind of layer and drafter, split among ranks."""

import random

import numpy as np
import pytest
import torch

from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.parallel.state import MANY_ROWS
from longstride.platform.gpus import GPUS
from tests.backends import ISAS, TRITON, TRITON_ON_GPU, new_kernels
from tests.checkpoints import write_checkpoint
from tests.engine.test_scheduler import random_jobs, run_traffic
from tests.engines import answers, generate, logprob_errors, new_engine, random_prompt, record_batches
from tests.parallel.threads import threaded_engine
from tests.speculation.drafters import steer, write_pair

SCORED = SamplingParams(max_tokens=5, seed=0, logprobs=3, prompt_logprobs=3)
SHORT = SamplingParams(max_tokens=2, seed=0, logprobs=5)
JOBS = [(random_prompt(length, length), SCORED) for length in (1, 2, 3, 70)]
HYBRID = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
WIDE = {"num_attention_heads": 32, "num_key_value_heads": 2, "hidden_size": 512}
NINE = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72, "attention_bias": True}


@pytest.mark.parametrize("backend", ISAS[:1])
@pytest.mark.parametrize(
    ("family", "settings", "tp", "dcp", "merge"),
    [
        ("glm4v", WIDE, 4, 1, "a2a"),
        ("glm4v", WIDE, 4, 2, "ag_rs"),
        ("glm4v", WIDE, 4, 4, "a2a"),
        ("llama", NINE, 2, 1, "a2a"),  # unequal shares
        ("llama", NINE, 5, 1, "a2a"),
        ("llama", NINE, 3, 3, "a2a"),
        ("qwen3", {"num_attention_heads": 6}, 6, 2, "a2a"),  # a context group that straddles two KV heads
        ("qwen3_5", HYBRID | {"num_key_value_heads": 4, "tie_word_embeddings": True}, 2, 2, "ag_rs"),
        ("qwen3_5_moe", HYBRID, 4, 4, "ag_rs"),
        ("qwen3_5_moe", HYBRID | {"fused": True}, 2, 1, "a2a"),
        ("granitemoe", {}, 2, 2, "a2a"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
def test_against_transformers(tmp_path, backend, family, settings, tp, dcp, merge):
    model = write_checkpoint(tmp_path, family, **settings)
    with threaded_engine(tmp_path, backend, tp=tp, dcp=dcp, dcp_comm_backend=merge, chunked_prefill_size=40) as engine:
        for cache in engine.runner.cache.kv:
            for part in (cache.keys, cache.values):
                part.fill_(torch.nan)
        long = random_prompt(150)
        runs = generate(engine, [*JOBS, (long, SCORED)]) + generate(engine, [(long, SHORT)])
    assert runs[-1][0].cached_tokens > 0
    assert max(logprob_errors(model, *run).max() for run in runs) < 2e-3


@pytest.mark.parametrize("backend", [TRITON])
def test_triton_agrees_with_transformers_even_without_a_card(tmp_path, backend):
    model = write_checkpoint(tmp_path, "qwen3_5_moe", **HYBRID)
    options = {"enforce_eager": True, "max_running_requests": 1, "chunked_prefill_size": 16, "context_length": 16}
    with threaded_engine(tmp_path, backend, tp=2, dcp=2, **options) as engine:
        [run] = generate(engine, [(random_prompt(5), SHORT)])
    assert logprob_errors(model, *run).max() < 2e-3


@pytest.mark.parametrize("name", ["nextn", "dflash-sliding", "dflash2", "speculators-dspark", "dspark-vanilla"])
def test_drafts_match_those_of_one_rank(tmp_path, name):
    """The drafter has 8 KV heads, and the target 2."""
    _, _, options = write_pair(tmp_path, name, heads=(8, 8), **HYBRID)

    def drafts(engine):
        steer(engine, [], 0, seen := [])
        generate(engine, [(random_prompt(37), SamplingParams(max_tokens=9, seed=0))])
        return np.stack([records for _, records in seen])

    expected = drafts(new_engine(tmp_path, speculative_verify="fixed", **options))
    with threaded_engine(tmp_path, tp=4, dcp=2, speculative_verify="fixed", **options) as engine:
        found = drafts(engine)
    assert (
        np.array_equal(found["token"], expected["token"]) and abs(found["logprob"] - expected["logprob"]).max() < 1e-3
    )


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
def test_blocks_at_every_offset_with_a_prefix_cache_and_8_bit_keys(tmp_path, backend):
    _, _, drafter = write_pair(tmp_path, "nextn", **HYBRID)
    model = {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"}
    layout = {"tp": 4, "dcp": 4, "enforce_eager": backend == "triton"}  # threads cannot record one CUDA graph
    work = [(random_prompt(270 + n), SamplingParams(max_tokens=40, seed=n, logprobs=2)) for n in range(3)]
    with threaded_engine(
        tmp_path, backend, disable_radix_cache=True, **layout | {"enforce_eager": True}, **model
    ) as plain:
        runs = generate(plain, work)
    with threaded_engine(tmp_path, backend, speculative_verify="fixed", **layout, **model, **drafter) as engine:
        steer(engine, [request.tokens for request, _ in runs], accuracy=0.7)
        batches = record_batches(engine)
        assert answers(engine, work) == [([], [update[1:] for update in updates]) for _, updates in runs]
        assert engine.stats().num_prefix_hit_tokens == 2 * 256
    rows = [row for batch in batches for row in batch.rows.values() if row.num_drafts]
    assert {row.position % 4 for row in rows} == {0, 1, 2, 3} <= {row.num_accepted for row in rows}

    rescored = [(request.tokens, SamplingParams(max_tokens=1, prompt_logprobs=0)) for request, _ in runs]
    alone = [
        [entry.logprob for entry in known[-40:]]
        for known, _ in answers(new_engine(tmp_path, backend, **model), rescored)
    ]
    assert abs(np.array(alone) - [[u.logprobs.logprob for u in updates] for _, updates in runs]).mean() < 0.02


def test_random_traffic_has_the_same_bits_under_either_merge_and_transport(tmp_path):
    write_checkpoint(tmp_path, "qwen3_5_moe", **HYBRID)
    chance, model = random.Random(1), {"tp": 2, "dcp": 2, "dtype": "bfloat16", "context_length": 448}
    with threaded_engine(tmp_path, disable_radix_cache=True, **model) as solo:
        jobs = random_jobs(chance, solo, 16)
    drafting = {"speculative_algorithm": "NGRAM", "speculative_verify": "fixed", "max_total_tokens": 640}
    for options in ({"dcp_comm_backend": "ag_rs", "in_flight": 2}, {"mailbox": 0, "chunked_prefill_size": 40}):
        with threaded_engine(tmp_path, **model, **drafting, **options) as engine:
            steer(engine, [request.tokens for _, request, _ in jobs], accuracy=0.8)
            run_traffic(engine, jobs, chance)
            assert engine.stats().num_prefix_hit_tokens > 0


def test_sums_of_many_rows_and_of_few_have_the_same_bits(tmp_path):
    write_checkpoint(tmp_path, "llama")
    results = []
    for rows in (MANY_ROWS // 2, 2 * MANY_ROWS):
        with threaded_engine(tmp_path, tp=4, chunked_prefill_size=rows) as engine:
            results.append(answers(engine, JOBS))
    assert results[0] == results[1]


def test_with_copied_heads_dcp_2_holds_twice_the_tokens_in_the_same_memory(tmp_path):
    write_checkpoint(tmp_path, "glm4v")

    def tokens_a_byte(dcp):
        with threaded_engine(tmp_path, tp=4, dcp=dcp, max_total_tokens=1024) as engine:
            return engine.capacity.cache_tokens / sum(c.keys.nbytes + c.values.nbytes for c in engine.runner.cache.kv)

    assert tokens_a_byte(2) == 2 * tokens_a_byte(1)


@pytest.mark.parametrize(
    ("tp", "dcp", "cause"),
    [
        (3, 2, "--dcp-size 2 does not divide --tp-size 3; use --dcp-size 1 or 3"),
        (2, 2, "--tp-size 2 cannot make of 9 heads and 3 KV heads; use --dcp-size 1, or --tp-size 3 or 9"),
        (10, 1, "--tp-size 10 is more than the 9 heads .* use at most 9"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_any_rank_starts(tmp_path, monkeypatch, tp, dcp, cause):
    write_checkpoint(tmp_path, "llama", **NINE)
    monkeypatch.delattr("longstride.parallel.links.spawn")
    with pytest.raises(LongstrideError, match=cause):
        new_engine(tmp_path, tp_size=tp, dcp_size=dcp)


@pytest.mark.parametrize("backend", ISAS[:1])
@pytest.mark.parametrize(("gathers", "notice"), [(True, "using --dcp-comm-backend ag_rs"), (False, "--enforce-eager")])
def test_cards_that_cannot_capture_an_exchange_give_the_same_bits(
    tmp_path, backend, gathers, notice, monkeypatch, caplog
):
    write_checkpoint(tmp_path, "qwen3")
    work, layout = [(random_prompt(MANY_ROWS + 9), SCORED)], {"tp": 4, "dcp": 2, "cudagraph_capture_sizes": [1]}
    with threaded_engine(tmp_path, backend, **layout) as engine:
        expected = answers(engine, work)

    kind, recorded = type(new_kernels(backend)), set()
    exchange = kind.exchange
    monkeypatch.setattr(kind, "exchange", lambda *given: recorded.add(given[1][0].dim()) or exchange(*given))
    monkeypatch.setattr("longstride.startup.rank_setup.find_gpu_platform", lambda device: GPUS["xpu"])
    monkeypatch.setattr(GPUS["xpu"], "captures_all_gather", gathers)
    if not gathers:
        monkeypatch.setattr(kind, "capture", None)
    with threaded_engine(tmp_path, backend, **layout) as engine:
        assert answers(engine, work) == expected
    assert caplog.text.count(notice) == 1
    assert recorded == ({2} if gathers else {2, 3})  # a tensor of three dimensions has a part for each rank
