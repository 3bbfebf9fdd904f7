"""NVFP4 in compressed-tensors' layout and in ModelOpt's, alone and mixed with FP8."""

import json
import re

import pytest
import torch
from transformers import AutoModelForImageTextToText

from longstride.parallel.state import ShardRange
from tests.backends import TRITON, TRITON_ON_GPU
from tests.checkpoint.helpers import assert_refused, edit_tensors, read_tensors, short_outputs
from tests.checkpoint.quantization.cases import PROJECTIONS
from tests.checkpoint.quantization.single_weights import IN_FEATURES, new_loader, store_weights, unpack
from tests.checkpoint.quantization.test_models import (
    JOBS,
    add_mtp_like_the_last_layer,
    assert_matches_transformers,
    format_names,
)
from tests.checkpoint.quantization.writers import fp8_blocks, modelopt_fp8, modelopt_nvfp4, nvfp4, quantize_folder
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import completions, generate, logprob_errors, new_engine
from tests.models.test_qwen4 import TABLE, add_qwen4_mtp, store_table_in_fp8
from tests.speculation.drafters import replace_proposals

WRITERS = {"compressed-tensors": nvfp4(), "modelopt": modelopt_nvfp4()}
ATTENTION = "model.language_model.layers.1.self_attn"


def assert_same_floats(actual, expected):
    """compressed-tensors divides by the global scale, where Longstride multiplies by its reciprocal."""
    torch.testing.assert_close(actual, expected, rtol=2**-22, atol=0)


@pytest.mark.parametrize("backend", ["reference", "cpu", TRITON])
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_experts_stay_in_4_bits_and_keep_their_own_global_scales(tmp_path, writer, is_fused, backend):
    modules = ["all"] if is_fused else ["0", "1", "2"]
    shape = (3, 64, IN_FEATURES) if is_fused else (64, IN_FEATURES)
    checkpoint, floats = store_weights(tmp_path, dict.fromkeys(modules, writer), shape=shape)
    loader = new_loader(checkpoint, backend)

    weight = loader.experts([f"{module}.weight" for module in modules], 3, 64, IN_FEATURES)
    loader.checkpoint.check_all_used()

    assert weight.format.value == "nvfp4"
    assert_same_floats(unpack(loader, weight), torch.cat(floats).view(-1, IN_FEATURES))


@pytest.mark.parametrize("inputs", [range(192, 384), range(48, 96), range(8, 72)])
def test_a_shard_of_the_inputs_stays_packed_even_if_it_cuts_a_group(tmp_path, inputs):
    checkpoint, [floats] = store_weights(tmp_path, {"a": nvfp4()}, shape=(32, IN_FEATURES))
    loader = new_loader(checkpoint, dtype=torch.float32)

    weight = loader.linear({"a": 32}, ShardRange(total=IN_FEATURES, ranges=(inputs,)))

    assert weight.format.value == "nvfp4"
    assert_same_floats(unpack(loader, weight), floats[:, inputs.start : inputs.stop])


def write_mixed_model(folder, family="qwen3_5_multimodal", **sizes):
    """Writes NVFP4 MLPs and LM head beside FP8 attention, with the settings in hf_quant_config.json alone."""
    write_checkpoint(folder, family, dtype=torch.bfloat16, hidden_size=128, **sizes)
    add_mtp_like_the_last_layer(folder)
    layers = {}

    def choose_writer(name):
        if not re.search(PROJECTIONS + "|lm_head", name):
            return None
        writer = modelopt_fp8() if "_attn." in name else modelopt_nvfp4()
        module = re.sub(r"(?<=experts)\..*|\.weight$", "", name)
        layers[module] = {key: value for key, value in writer.config.items() if key != "quant_method"}
        return writer

    float_folder = quantize_folder(folder, None, choose_writer)
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    edit_json(folder / "hf_quant_config.json", producer={"name": "modelopt"}, quantization=settings)
    return float_folder


def add_kv_scales(folder):
    with edit_tensors(folder) as tensors:
        tensors[f"{ATTENTION}.k_proj.k_scale"] = torch.tensor(0.02)
        tensors[f"{ATTENTION}.v_proj.v_scale"] = torch.tensor(0.03)


@pytest.mark.parametrize("family", ["qwen3_5_multimodal", "qwen3_5_moe_multimodal"])
def test_a_mixed_model_matches_transformers(tmp_path, family):
    folder = tmp_path / "model"
    float_folder = write_mixed_model(folder, family)
    assert_matches_transformers(folder, float_folder)


@pytest.mark.parametrize("block_algorithm", ["FP8_PB_WO", "FP8_BLOCK_SCALES"])
def test_nvidias_flash_next_has_nvfp4_experts_an_fp8_table_and_block_fp8_in_its_mtp_layer(tmp_path, block_algorithm):
    folder = tmp_path / "model"
    write_checkpoint(folder, "qwen4_exp")
    add_qwen4_mtp(folder)
    layers = {
        "model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
        TABLE: {"quant_algo": "FP8"},
        "mtp.layers.0.mlp.experts": {"quant_algo": block_algorithm, "group_size": 32},
    }

    def choose_writer(name):
        if ".experts." in name:
            return fp8_blocks(32) if name.startswith("mtp.") else modelopt_nvfp4()

    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    float_folder = quantize_folder(folder, config, choose_writer)
    store_table_in_fp8(folder, float_folder)
    assert_matches_transformers(folder, float_folder)

    engine = new_engine(folder, "reference", speculative_algorithm="NEXTN", speculative_mix="none")
    experts = engine.speculator.drafter.layer.mlp.sublayer.weights.down
    stored = read_tensors(float_folder)["mtp.layers.0.mlp.experts.0.down_proj.weight"]
    assert experts.format.value == "fp8"
    assert_same_floats(engine.runner.kernels.unpack(experts)[: len(stored)], stored)


@pytest.mark.parametrize("backend", ["cpu", TRITON_ON_GPU])
def test_a_mixed_model_is_near_transformers_with_rounded_activations(tmp_path, backend):
    float_folder = write_mixed_model(tmp_path / "model")
    model = AutoModelForImageTextToText.from_pretrained(float_folder, dtype=torch.float32)

    [run] = generate(new_engine(tmp_path / "model", backend, enforce_eager=True), JOBS[:1])

    assert logprob_errors(model, *run).mean() < 0.05


@pytest.mark.parametrize("backend", ["cpu", TRITON_ON_GPU])
def test_a_mixed_model_gives_the_same_bits_in_a_batch_and_with_speculation(tmp_path, backend):
    folder = tmp_path / "model"
    write_mixed_model(folder)
    add_kv_scales(folder)

    eager_engine = new_engine(folder, backend, enforce_eager=True)
    engine = new_engine(folder, backend, speculative_algorithm="auto", speculative_verify="fixed")
    assert engine.model.lm_head.format.value == "nvfp4"
    assert format_names(engine.model.layers[0].sublayers[0].in_proj) == ["fp8", "bfloat16"]

    expected = [completions(eager_engine, [job])[0] for job in JOBS]
    assert completions(engine, JOBS) == expected

    replace_proposals(engine, [request.tokens for request, _ in generate(eager_engine, JOBS)], accuracy=0.7)
    assert completions(engine, JOBS, arrivals=[0, 2]) == expected
    assert sum(engine.stats().num_accepted_by_position) > 0


def test_the_kv_cache_is_fp8_only_with_stored_fp8_scales(tmp_path):
    folder = tmp_path / "model"
    write_mixed_model(folder)
    unquantized_cache = short_outputs(folder, kv_cache_dtype="bf16")
    assert short_outputs(folder) == unquantized_cache

    add_kv_scales(folder)
    assert short_outputs(folder) != unquantized_cache

    settings = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
    edit_json(folder / "hf_quant_config.json", quantization=settings | {"kv_cache_quant_algo": "NVFP4"})
    assert_refused(folder, "NVFP4.*use --kv-cache-dtype bf16")
    assert short_outputs(folder, kv_cache_dtype="bf16") == unquantized_cache


def test_dummy_weights_follow_the_list_of_quantized_layers(tmp_path):
    folder = tmp_path / "model"
    write_mixed_model(folder, "qwen3_5_moe_multimodal")
    real_engine = new_engine(folder)

    engine = new_engine(folder, load_format="dummy")

    assert engine.model.builder.loader.bytes_by_format == real_engine.model.builder.loader.bytes_by_format
    [(_, updates)] = generate(engine, JOBS[:1])
    assert all(-10 < update.logprobs.top[0][1] < -0.5 for update in updates)
