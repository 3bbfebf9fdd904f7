"""Quantized weights, sharded among ranks."""

import pytest

from longstride.config.sampling_params import SamplingParams
from tests.checkpoint.helpers import prompt_logprobs
from tests.checkpoint.quantization.cases import QUANTIZED_MODELS
from tests.checkpoint.quantization.writers import fp8_blocks, matching, quantize_folder
from tests.checkpoints import write_checkpoint
from tests.engines import new_engine, random_prompt
from tests.parallel.threads import SHARDABLE_GDN, threaded_engine

PARAMS = SamplingParams(max_tokens=5, seed=0, logprobs=3, prompt_logprobs=3)
JOBS = [(random_prompt(length, seed=length), PARAMS) for length in (1, 2, 3, 70)]


def logprob_differences(engine, other_engine):
    return abs(prompt_logprobs(engine, JOBS) - prompt_logprobs(other_engine, JOBS))


@pytest.mark.parametrize("name", QUANTIZED_MODELS)
def test_every_stored_format_is_sharded_exactly(tmp_path, name):
    case = QUANTIZED_MODELS[name]
    overrides = case.overrides | {"head_dim": 32, "intermediate_size": 128}
    if case.family.startswith(("qwen3_5", "qwen4")):
        overrides |= SHARDABLE_GDN | {"linear_value_head_dim": 32}
    if case.family.endswith(("_moe", "_moe_multimodal", "_exp")):
        overrides["moe_intermediate_size"] = 128
    folder = tmp_path / "model"
    write_checkpoint(folder, case.family, **overrides)
    quantize_folder(folder, case.writer.config, matching(case.pattern, case.writer))

    single_rank = new_engine(folder, "reference", dtype="float32")
    is_qwen4 = case.family.startswith("qwen4")  # every rank holds its gated residuals
    with threaded_engine(folder, "reference", tp=2, dcp=2, dtype="float32") as engine:
        assert logprob_differences(engine, single_rank).max() < 2e-4
        is_padded = "gptq" in name  # with activation ordering, a rank has some inputs of every group
        assert is_qwen4 or engine.weight_bytes < (0.7 if is_padded else 0.62) * single_rank.weight_bytes


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_quantizing_shards_while_loading_agrees_with_one_rank(tmp_path, quantization):
    write_checkpoint(tmp_path, "qwen3_5_moe", moe_intermediate_size=64, linear_value_head_dim=32, **SHARDABLE_GDN)
    single_rank = new_engine(tmp_path, "reference", quantization=quantization)

    with threaded_engine(tmp_path, "reference", tp=2, quantization=quantization) as engine:
        differences = logprob_differences(engine, single_rank)

    if quantization == "fp8":  # a row's scale depends on the shard
        assert differences.mean() < 0.1
    else:
        assert differences.max() < 2e-4


@pytest.mark.parametrize("tp", [2, 4, 8])
def test_fp8_experts_stay_packed_in_shards_narrower_than_a_scale_block(tmp_path, tp):
    folder = tmp_path / "model"
    write_checkpoint(
        folder, "qwen3_moe", hidden_size=128, moe_intermediate_size=512, num_attention_heads=8, num_hidden_layers=1
    )
    writer = fp8_blocks()
    quantize_folder(folder, writer.config, matching(r"\.experts\.", writer))

    # A bfloat16 model rounds activations to FP8, in groups that depend on the shard.
    for dtype, tolerance in {"float32": 2e-4, "bfloat16": 0.03}.items():
        with threaded_engine(folder, tp=tp, dtype=dtype) as engine:
            down = engine.model.layers[0].sublayers[1].weights.down
            assert down.format.value.startswith("fp8")
            assert down.in_features == 512 // tp
            assert logprob_differences(engine, new_engine(folder, dtype=dtype)).mean() < tolerance
