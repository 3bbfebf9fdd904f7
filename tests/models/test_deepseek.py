"""DeepSeek-V4 against transformers, and V4.1 against our own oracle.

The long prompts go past the sliding window, every compress ratio and the indexer's top-k.
"""

import json
import os
from functools import partial

import pytest
import torch

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.formats.dummy import DummyCheckpoint
from longstride.checkpoint.loader import Loader
from longstride.checkpoint.quantization import Quantization
from longstride.checkpoint.source import ModelSource
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.kernels.weights import WeightFormat
from longstride.models.deepseek import v41
from longstride.parallel.state import ParallelState
from tests.backends import ISAS, TRITON, TRITON_ON_GPU, shared_kernels
from tests.checkpoints import edit_json
from tests.deepseek import VERSIONS, YARN, in_transformers, write_deepseek
from tests.engines import generate, logprob_errors, new_engine, random_prompt
from tests.models.deepseek_oracle import DeepseekOracle
from tests.parallel.threads import threaded_engine

FLOAT32_TOLERANCE = 2e-4
WITH_LOGPROBS = SamplingParams(max_tokens=9, seed=0, logprobs=3, prompt_logprobs=3)
LONG_JOB = (random_prompt(251, seed=251), WITH_LOGPROBS)
ONE_TOKEN_JOB = (random_prompt(1, seed=1), WITH_LOGPROBS)
SHORT_JOB = (random_prompt(9, seed=9), WITH_LOGPROBS)
JOBS = [LONG_JOB, ONE_TOKEN_JOB, SHORT_JOB]
TINY_JOB = (random_prompt(15), SamplingParams(max_tokens=2, seed=0, logprobs=5))
REAL_HEADS = {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "sliding_window": 128}

both_versions = pytest.mark.parametrize("version", VERSIONS)


def write_with_oracle(folder, version, **settings):
    """Writes a checkpoint, and returns a model that computes its logits independently."""
    config, tensors = write_deepseek(folder, version, **settings)
    if version == "v4":
        return in_transformers(config, tensors, folder / "oracle")
    return DeepseekOracle(config, tensors)


def measure_errors(oracle, engine, jobs=JOBS):
    return torch.cat([logprob_errors(oracle, *run) for run in generate(engine, jobs)])


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@both_versions
def test_float32_matches(tmp_path, backend, version):
    oracle = write_with_oracle(tmp_path, version)
    engine = new_engine(tmp_path, backend, threads=2, chunked_prefill_size=100)
    assert measure_errors(oracle, engine).max() < FLOAT32_TOLERANCE


@both_versions
def test_fp8_with_mxfp4_experts_is_read_exactly(tmp_path, version):
    oracle = write_with_oracle(tmp_path, version, quantized=True)
    engine = new_engine(tmp_path, "reference")

    assert set(engine.model.builder.loader.bytes_by_format) == {
        WeightFormat.FLOAT32,
        WeightFormat.FP8,
        WeightFormat.MXFP4,
    }
    assert measure_errors(oracle, engine, [(random_prompt(124), WITH_LOGPROBS)]).max() < FLOAT32_TOLERANCE


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
@both_versions
def test_float32_matches_at_the_real_head_sizes_and_window(tmp_path, backend, version):
    oracle = write_with_oracle(tmp_path, version, hc_mult=2, o_groups=1, index_topk=40, **REAL_HEADS)
    engine = new_engine(tmp_path, backend)
    assert measure_errors(oracle, engine, [(random_prompt(380), WITH_LOGPROBS)]).max() < FLOAT32_TOLERANCE


@pytest.mark.parametrize("backend", ["reference", TRITON])
@pytest.mark.parametrize(("version", "dcp_size"), [("v4", 1), ("v41", 2)])
def test_float32_matches_in_the_slow_back_ends(tmp_path, backend, version, dcp_size):
    small = {
        "num_hidden_layers": 3,
        "dspark_block_size": 0,
        "index_topk": 2,
        "hc_sinkhorn_iters": 2,
        "candidate_topk_blocks": 2,
        "candidate_block_size": 2,
    }
    if version == "v41":
        small |= {"kv_source_layer_ids": [1], "index_source_layer_ids": [1, 2], "candidate_source_layer_id": 1}
    oracle = write_with_oracle(tmp_path, version, **small)
    options = {"enforce_eager": True, "chunked_prefill_size": 16, "max_running_requests": 1, "context_length": 32}

    with threaded_engine(tmp_path, backend, tp=dcp_size, dcp=dcp_size, **options) as engine:
        assert measure_errors(oracle, engine, [TINY_JOB]).max() < FLOAT32_TOLERANCE


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
@both_versions
@pytest.mark.parametrize(
    ("dtype", "quantized", "median_limit", "p95_limit"),
    [
        pytest.param(torch.bfloat16, False, 0.05, 0.45, id="bfloat16"),
        pytest.param(torch.float32, True, 0.03, 0.55, id="mxfp4"),
        pytest.param(torch.bfloat16, True, 0.2, 1.4, id="e4m3-activations"),
    ],
)
def test_narrow_formats_stay_close(tmp_path, backend, version, dtype, quantized, median_limit, p95_limit):
    """Rounding now and then flips a choice of experts or entries, so quantiles are bounded and the maximum is not.

    On a CPU, the 95th percentiles of the worse version are 0.24, 0.31 and 0.82.
    """
    oracle = write_with_oracle(tmp_path, version, quantized=quantized, dtype=dtype)
    errors = measure_errors(oracle, new_engine(tmp_path, backend), [LONG_JOB])

    assert errors.median() < median_limit
    assert errors.quantile(0.95) < p95_limit


@pytest.mark.parametrize("save_original_format", [True, False])
def test_a_checkpoint_that_transformers_saved_matches(tmp_path, save_original_format):
    oracle = write_with_oracle(tmp_path, "v4")
    saved = tmp_path / "saved"
    oracle.save_pretrained(saved, save_original_format=save_original_format)

    assert "layer_types" in json.loads((saved / "config.json").read_text())
    assert measure_errors(oracle, new_engine(saved)).max() < FLOAT32_TOLERANCE


@both_versions
@pytest.mark.parametrize(
    ("tp_size", "quantized"),
    [
        pytest.param(2, False, id="whole-groups-of-heads"),
        pytest.param(3, False, id="unequal-shards"),
        pytest.param(4, True, id="halves-of-groups"),
    ],
)
def test_tensor_parallelism_matches(tmp_path, version, tp_size, quantized):
    oracle = write_with_oracle(tmp_path, version, quantized=quantized, moe_intermediate_size=128)
    with threaded_engine(tmp_path, tp=tp_size) as engine:
        errors = measure_errors(oracle, engine, [LONG_JOB, ONE_TOKEN_JOB])

    if quantized:
        assert errors.median() < 0.03
        assert errors.quantile(0.95) < 0.55
    else:
        assert errors.max() < FLOAT32_TOLERANCE


@pytest.mark.parametrize(
    ("backend", "version", "tp_size", "dcp_size", "merge"),
    [
        ("cpu", "v4", 2, 2, "a2a"),
        ("cpu", "v4", 4, 2, "ag_rs"),
        ("cpu", "v41", 4, 4, "a2a"),
        pytest.param("triton", "v4", 2, 2, "a2a", marks=TRITON_ON_GPU.marks),
    ],
)
def test_context_parallelism_matches(tmp_path, backend, version, tp_size, dcp_size, merge):
    oracle = write_with_oracle(tmp_path, version, moe_intermediate_size=128)
    options = {"dcp_comm_backend": merge, "chunked_prefill_size": 100, "enforce_eager": backend == "triton"}
    with threaded_engine(tmp_path, backend, tp=tp_size, dcp=dcp_size, **options) as engine:
        assert measure_errors(oracle, engine, [LONG_JOB, ONE_TOKEN_JOB]).max() < FLOAT32_TOLERANCE


def test_dcp_and_an_fp8_cache_each_double_the_tokens_that_a_rank_holds(tmp_path):
    write_deepseek(tmp_path, "v4", dtype=torch.bfloat16)

    def tokens_per_byte(**options):
        with threaded_engine(tmp_path, tp=2, max_total_tokens=1024, **options) as engine:
            num_bytes = sum(tensor.nbytes for tensor in engine.runner.cache.page_tensors())
            return engine.capacity.kv_cache_tokens / num_bytes

    plain = tokens_per_byte()
    assert tokens_per_byte(dcp=2) == pytest.approx(2 * plain)
    assert tokens_per_byte(dcp=2, kv_cache_dtype="fp8_e4m3") == pytest.approx(4 * plain)


@both_versions
def test_an_fp8_cache_stays_close(tmp_path, version):
    """Rounding flips some choices of entries. On a CPU the worse version's median is 0.08, and its 95th 0.62."""
    oracle = write_with_oracle(tmp_path, version)
    errors = measure_errors(oracle, new_engine(tmp_path, kv_cache_dtype="fp8_e4m3"), [LONG_JOB])

    assert FLOAT32_TOLERANCE < errors.median() < 0.15
    assert errors.quantile(0.95) < 1.1


@both_versions
def test_dummy_weights_take_the_formats_of_the_release(tmp_path, version):
    write_deepseek(tmp_path, version, quantized=True, dtype=torch.bfloat16)
    options = {"speculative_algorithm": "DSPARK", "speculative_verify": "fixed"}
    stored = new_engine(tmp_path, **options)

    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "tokenizer.json").unlink()
    dummy = new_engine(tmp_path, load_format="dummy", **options)

    assert dummy.model.builder.loader.bytes_by_format == stored.model.builder.loader.bytes_by_format
    for _, updates in generate(dummy, JOBS):
        assert all(update.logprobs.logprob < 0 for update in updates)


def test_cache_traffic_counts_the_windows_the_attended_entries_and_all_index_keys(tmp_path):
    write_deepseek(tmp_path, "v4")
    context_length = 1024
    head_dim = 32
    windows = 4 * 8 * head_dim
    sparse_layer = 6 * head_dim + context_length // 4 * 16
    heavily_compressed_layer = context_length // 128 * head_dim

    num_floats = windows + 2 * sparse_layer + heavily_compressed_layer
    assert new_engine(tmp_path).model.cache_traffic(context_length) == 4 * num_floats


def read_only_mappings(folder):
    """Returns the address ranges at which this process maps the folder's files, shared and read-only."""
    mappings = []
    with open("/proc/self/maps") as maps:
        for line in maps:
            addresses, permissions = line.split()[:2]
            if str(folder) in line and permissions == "r--s":
                start, end = addresses.split("-")
                mappings.append(range(int(start, 16), int(end, 16)))
    return mappings


def test_engram_tables_stay_in_their_file(tmp_path):
    write_deepseek(tmp_path, "v41", quantized=True)
    engrams = new_engine(tmp_path).model.stack.engrams
    mappings = read_only_mappings(tmp_path)

    assert len(engrams) == 2
    for engram in engrams.values():
        table = engram.ngram_table.table
        for tensor in (table.values, table.scales):
            assert any(tensor.data_ptr() in mapping for mapping in mappings)


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
@pytest.mark.parametrize("damage", ["overwrite", "truncate", "truncate within a step"])
def test_a_table_that_changes_while_serving_is_an_error_that_names_its_file(tmp_path, backend, damage):
    write_deepseek(tmp_path, "v41")
    file = tmp_path / "model.safetensors"
    os.utime(file, (0, 0))  # as if it had been downloaded some time ago
    engine = new_engine(tmp_path, backend, max_running_requests=1, context_length=32)

    def truncate_then(launch):
        os.truncate(file, 0)
        launch()

    if damage == "overwrite":
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
    elif damage == "truncate":
        os.truncate(file, 0)
    else:
        launches = engine.runner._launches
        launches[:] = [partial(truncate_then, launch) for launch in launches]

    with pytest.raises(LongstrideError, match=f"{file} was overwritten or truncated"):
        generate(engine, [SHORT_JOB])


@pytest.mark.parametrize(
    ("version", "key", "value"),
    [
        ("v4", "scoring_func", "sigmoid"),
        ("v4", "n_shared_experts", 2),
        ("v4", "num_key_value_heads", 2),
        ("v4", "topk_group", 4),
        ("v4", "attention_bias", True),
        ("v4", "hidden_act", "gelu"),
        ("v4", "hc_mult", 8),
        ("v4", "head_dim", 1024),
        ("v4", "qk_rope_head_dim", 24),
        ("v4", "compress_ratios", [0, 2, 128, 4]),
        ("v4", "compress_ratios", [0, 4]),
        ("v4", "engram_layer_ids", [1]),
        ("v4", "rope_scaling.mscale_all_dim", 1),
        ("v4", "rope_scaling.attention_factor", 1.2),
        ("v4", "dspark_target_layer_ids", [4]),
        ("v4", "dspark_noise_token_id", 203),
        ("v4", "dspark_block_size", 64),
        ("v4", "dspark_markov_head_type", "gated"),
        ("v4", "candidate_source_layer_id", 1),
        ("v41", "compress_ratios", [0, 4, 4, 1, 1, 1]),
        ("v41", "compress_ratios", [0, 2, 2, 1, 1, 1, 2, 2]),
        ("v41", "kv_source_layer_ids", [1]),
        ("v41", "index_source_layer_ids", [1, 4]),
        ("v41", "candidate_source_layer_id", 1),
        ("v41", "q_head_norm", True),
        ("v41", "num_experts_per_tok", 1),
        ("v41", "engram_compressed_vocab_size", 60),
        ("v41", "engram_num_embeddings", [659, 864]),
        ("v41", "engram_vocab_size", None),
    ],
    ids=str,
)
def test_an_unsupported_setting_is_refused_by_its_key(tmp_path, version, key, value):
    config, _ = write_deepseek(tmp_path, version)
    section, _, key = key.rpartition(".")
    changes = {section: YARN | {key: value}} if section else {key: value}
    if version == "v41":
        changes = {"text_config": config | changes}
    edit_json(tmp_path / "config.json", **changes)

    with pytest.raises(LongstrideError, match=f"(has|lacks) {key}"):
        new_engine(tmp_path, speculative_algorithm="DSPARK")


def test_dcp_refuses_candidate_blocks_that_a_page_would_split(tmp_path):
    write_deepseek(tmp_path, "v41", candidate_block_size=3)
    parallel = ParallelState(rank=0, tp_size=2, dcp_size=2)
    loader = Loader(shared_kernels("reference"), DummyCheckpoint(Quantization()), parallel=parallel)

    with pytest.raises(LongstrideError, match=r"candidate_block_size = 3.*a divisor of 16 with --dcp-size"):
        v41.build(ModelConfig.read(ModelSource(tmp_path)), loader)
