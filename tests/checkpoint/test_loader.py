"""Loading unquantized checkpoints: which tensors are used, and in which formats they are held."""

import pytest
import torch

from longstride.checkpoint.formats.safetensors import reader
from longstride.kernels.weights import WeightFormat
from tests.checkpoint.helpers import SHORT_JOBS, assert_refused, edit_tensors, read_tensors, short_outputs
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import completions, new_engine

LAYER = "model.language_model.layers.0"


def test_vision_mtp_and_duplicate_lm_head_tensors_are_skipped(original_model, model_copy):
    with edit_tensors(model_copy) as tensors:
        assert any(name.startswith("model.visual.") for name in tensors)
        tensors["mtp.fc.weight"] = torch.randn(64, 128)
        tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].clone()

    engine = new_engine(model_copy)

    assert engine.model.lm_head is engine.model.embedding
    assert completions(engine, SHORT_JOBS) == short_outputs(original_model)


def test_a_stored_lm_head_that_differs_is_used_although_the_config_ties_it(model_copy):
    with edit_tensors(model_copy) as tensors:
        tensors["lm_head.weight"] = torch.randn(203, 64)
    tied_outputs = short_outputs(model_copy)

    edit_json(model_copy / "config.json", tie_word_embeddings=False)

    assert short_outputs(model_copy) == tied_outputs


def test_small_float32_tensors_are_not_rounded_to_the_models_dtype(original_model):
    stored = read_tensors(original_model)

    engine = new_engine(original_model, dtype="bfloat16", quantization="int4")

    gdn_params = engine.model.layers[0].sublayers[0].params
    assert torch.equal(gdn_params.decay_rate, stored[f"{LAYER}.linear_attn.A_log"].exp())
    assert torch.equal(gdn_params.norm.weight, stored[f"{LAYER}.linear_attn.norm.weight"])


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_the_size_of_the_blocks_that_are_read_changes_nothing(original_model, monkeypatch, quantization):
    def split_into_sevens(num_rows, row_numel, block_numel):
        return [slice(start, start + 7) for start in range(0, num_rows, 7)]

    expected = short_outputs(original_model, quantization=quantization)
    monkeypatch.setattr(reader, "split_rows", split_into_sevens)
    monkeypatch.setattr(reader._SafetensorsReader, "_count_matrices_per_block", lambda self, block_numel: 1)

    assert short_outputs(original_model, quantization=quantization) == expected


def test_a_matrix_that_no_group_size_divides_stays_unquantized(tmp_path):
    write_checkpoint(tmp_path, "llama", intermediate_size=50, dtype=torch.float16)

    model = new_engine(tmp_path, quantization="int4").model

    mlp = model.layers[0].sublayers[1]
    assert model.embedding.format is WeightFormat.INT4_AFFINE
    assert mlp.gate_up_projs[0].weight.format is WeightFormat.INT4_AFFINE
    assert mlp.down_proj.weight.format is WeightFormat.FLOAT16
    assert model.lm_head.format is WeightFormat.INT6


def test_a_missing_tensor_is_named(model_copy):
    with edit_tensors(model_copy) as tensors:
        del tensors[f"{LAYER}.linear_attn.dt_bias"]
    assert_refused(model_copy, f"{LAYER}.linear_attn.dt_bias is missing")


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{LAYER}.mlp.up_proj.bias", torch.ones(96), f"{LAYER}.mlp.up_proj.bias is not used"),
        (f"{LAYER}.mlp.up_proj.weight", torch.ones(95, 64), r"up_proj.weight is \[95, 64\], not"),
        (f"{LAYER}.mlp.up_proj.weight", torch.ones(96, 64, dtype=torch.int8), "up_proj.weight is I8"),
        ("model.norm.weight", torch.ones(64), "norm.weight is in both"),
    ],
)
def test_a_wrong_tensor_is_named(model_copy, name, tensor, cause):
    with edit_tensors(model_copy) as tensors:
        tensors[name] = tensor
    assert_refused(model_copy, cause)
