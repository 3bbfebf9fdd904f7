"""V4 against transformers, and V4.1 against its maths. Prompts pass the window, every ratio and the top-k."""

import json
import os

import pytest
import torch

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.dummy import DummyCheckpoint
from longstride.checkpoint.formats.safetensors.files import SafetensorsIndex
from longstride.checkpoint.loader import Loader
from longstride.checkpoint.quantization import Quantization
from longstride.checkpoint.source import ModelSource
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.kernels.weights import WeightFormat
from longstride.models.deepseek import v4
from longstride.parallel.state import ParallelState
from tests.backends import ISAS, TRITON, TRITON_ON_GPU, shared_kernels
from tests.checkpoints import edit_json
from tests.deepseek import VERSIONS, YARN, in_transformers, write_deepseek
from tests.engines import generate, logprob_errors, new_engine, random_prompt
from tests.models.deepseek_maths import Maths
from tests.parallel.threads import threaded_engine

SCORED = SamplingParams(max_tokens=9, seed=0, logprobs=3, prompt_logprobs=3)
JOBS = [(random_prompt(length, length), SCORED) for length in (251, 1, 9)]
REAL_HEADS = {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "sliding_window": 128}
versions = pytest.mark.parametrize("version", VERSIONS)


def write_with_oracle(folder, version, **settings):
    config, tensors = write_deepseek(folder, version, **settings)
    return in_transformers(config, tensors, folder / "oracle") if version == "v4" else Maths(config, tensors)


def errors(oracle, engine, jobs=JOBS):
    return torch.cat([logprob_errors(oracle, *run) for run in generate(engine, jobs)])


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@versions
def test_float32(tmp_path, backend, version):
    oracle = write_with_oracle(tmp_path, version)
    assert errors(oracle, new_engine(tmp_path, backend, chunked_prefill_size=100)).max() < 2e-3


@versions
def test_fp8_with_mxfp4_experts_is_read_exactly(tmp_path, version):
    oracle, engine = write_with_oracle(tmp_path, version, quantized=True), new_engine(tmp_path, "reference")
    assert set(engine.model.build.loader.formats) == {WeightFormat.FLOAT32, WeightFormat.FP8, WeightFormat.MXFP4}
    assert errors(oracle, engine, [(random_prompt(124), SCORED)]).max() < 2e-3


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
@versions
def test_float32_at_the_real_head_sizes_and_window(tmp_path, backend, version):
    oracle = write_with_oracle(tmp_path, version, hc_mult=2, o_groups=1, index_topk=40, **REAL_HEADS)
    assert errors(oracle, new_engine(tmp_path, backend), [(random_prompt(380), SCORED)]).max() < 2e-3


@pytest.mark.parametrize("backend", [TRITON])
@versions
def test_float32_even_without_a_card(tmp_path, backend, version):
    few = {"num_hidden_layers": 3, "dspark_block_size": 0, "index_topk": 2, "hc_sinkhorn_iters": 2}
    few |= (
        {"kv_source_layer_ids": [1], "index_source_layer_ids": [1, 2], "candidate_source_layer_id": 1}
        if version == "v41"
        else {}
    )
    oracle = write_with_oracle(tmp_path, version, candidate_topk_blocks=2, candidate_block_size=2, **few)
    engine = new_engine(
        tmp_path, backend, enforce_eager=True, chunked_prefill_size=16, max_running_requests=1, context_length=32
    )
    assert errors(oracle, engine, [(random_prompt(15), SamplingParams(max_tokens=2, seed=0, logprobs=5))]).max() < 2e-3


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
@versions
@pytest.mark.parametrize(
    ("dtype", "quantized", "limit"),
    [(torch.bfloat16, False, 0.05), (torch.float32, True, 0.03), (torch.bfloat16, True, 0.2)],
    ids=["bfloat16", "mxfp4", "e4m3-activations"],
)
def test_narrow_formats(tmp_path, backend, version, dtype, quantized, limit):
    """Rounding flips a choice of experts or entries now and then, so the typical gap is what tells."""
    oracle = write_with_oracle(tmp_path, version, quantized=quantized, dtype=dtype)
    assert errors(oracle, new_engine(tmp_path, backend), JOBS[:1]).median() < limit


@pytest.mark.parametrize("original", [True, False])
def test_as_transformers_saves_it(tmp_path, original):
    oracle = write_with_oracle(tmp_path, "v4")
    oracle.save_pretrained(tmp_path / "saved", save_original_format=original)
    assert "layer_types" in json.loads((tmp_path / "saved" / "config.json").read_text())
    assert errors(oracle, new_engine(tmp_path / "saved")).max() < 2e-3


@versions
@pytest.mark.parametrize("tp", [2, 3, 4])  # whole groups of heads, unequal shares, and halves of groups
def test_on_several_ranks(tmp_path, version, tp):
    oracle = write_with_oracle(tmp_path, version, quantized=tp == 4, moe_intermediate_size=128)
    with threaded_engine(tmp_path, tp=tp) as engine:
        gaps = errors(oracle, engine, JOBS[:2])
    assert gaps.median() < 0.03 if tp == 4 else gaps.max() < 2e-3


@versions
def test_random_weights_take_the_formats_of_the_release(tmp_path, version):
    write_deepseek(tmp_path, version, quantized=True, dtype=torch.bfloat16)
    options = {"speculative_algorithm": "DSPARK", "speculative_verify": "fixed"}
    stored = new_engine(tmp_path, **options)
    for file in ("model.safetensors", "tokenizer.json"):
        (tmp_path / file).unlink()
    dummy = new_engine(tmp_path, load_format="dummy", **options)
    assert dummy.model.build.loader.formats == stored.model.build.loader.formats
    assert all(update.logprobs.logprob < 0 for _, updates in generate(dummy, JOBS) for update in updates)


def test_a_step_reads_the_windows_the_picks_and_all_index_keys(tmp_path):
    write_deepseek(tmp_path, "v4")
    numbers = 4 * 8 * 32 + 2 * (6 * 32 + 1024 // 4 * 16) + 1024 // 128 * 32
    assert new_engine(tmp_path).model.cache_traffic(1024) == 4 * numbers


def test_engram_tables_stay_in_their_file(tmp_path):
    write_deepseek(tmp_path, "v41", quantized=True)
    engine = new_engine(tmp_path)
    with open("/proc/self/maps") as maps:
        read_only = [line for line in maps if str(tmp_path) in line and " r--s " in line]
    mapped = [[int(x, 16) for x in line.split()[0].split("-")] for line in read_only]
    tables = [engram.table for engram in engine.model.streams.feeders.values()]
    parts = [part for table in tables for part in (table.values, table.scales)]
    assert len(parts) == 4 and all(any(start <= x.data_ptr() < end for start, end in mapped) for x in parts)


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
@pytest.mark.parametrize("harm", ["overwrite", "truncate", "truncate within a step"])
def test_a_table_that_changes_while_serving_is_an_error_that_names_its_file(tmp_path, backend, harm):
    write_deepseek(tmp_path, "v41")
    file = tmp_path / "model.safetensors"
    os.utime(file, (0, 0))  # as if it had been downloaded some time ago
    engine = new_engine(tmp_path, backend, max_running_requests=1, context_length=32)
    if harm == "overwrite":
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
    elif harm == "truncate":
        os.truncate(file, 0)
    else:
        launches = engine.runner._launches
        launches[:] = [lambda launch=launch: (os.truncate(file, 0), launch()) for launch in launches]
    with pytest.raises(LongstrideError, match=f"{file} was overwritten or truncated"):
        generate(engine, JOBS[2:])


def test_a_table_may_be_larger_than_memory(tmp_path):
    file, rows = tmp_path / "sparse.safetensors", 2**32
    header = json.dumps({"table": {"dtype": "F8_E4M3", "shape": [rows, 256], "data_offsets": [0, rows * 256]}})
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header.encode())
        stream.seek(rows * 256 - 1, os.SEEK_CUR)
        stream.write(b"\x38")
    assert SafetensorsIndex([file]).view_table("table")[-1, -2:].float().tolist() == [0, 1]
    file.unlink()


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
def test_what_is_not_implemented_is_refused_by_its_key(tmp_path, version, key, value):
    config, _ = write_deepseek(tmp_path, version)
    outer, _, key = key.rpartition(".")
    change = {outer: YARN | {key: value}} if outer else {key: value}
    edit_json(tmp_path / "config.json", **change if version == "v4" else {"text_config": config | change})
    with pytest.raises(LongstrideError, match=f"(has|lacks) {key}"):
        new_engine(tmp_path, speculative_algorithm="DSPARK")


def test_dcp_and_an_fp8_cache_are_refused_by_name(tmp_path):
    write_deepseek(tmp_path, "v4")
    loader = Loader(shared_kernels("reference"), DummyCheckpoint(Quantization()), parallel=ParallelState(0, 2, 2))
    with pytest.raises(LongstrideError, match="--dcp-size is not supported"):
        v4.build(ModelConfig.read(ModelSource(tmp_path)), loader)
    with pytest.raises(LongstrideError, match="FP8 KV cache is not supported"):
        new_engine(tmp_path, kv_cache_dtype="fp8_e4m3")
