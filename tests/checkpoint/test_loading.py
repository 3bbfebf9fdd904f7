import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from longstride.checkpoint import matrices
from longstride.checkpoint.finite import first_non_finite_row
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.kernels.weights import WeightFormat
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import answers, generate, new_engine, random_prompt

JOB = [(random_prompt(20), SamplingParams(max_tokens=4, seed=0, logprobs=2))]
LAYER = "model.language_model.layers.0."


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "qwen3_5_multimodal", tie_word_embeddings=True)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def refused(folder, cause, **options):
    with pytest.raises(LongstrideError, match=cause) as caught:
        new_engine(folder, **options)
    assert "\n" not in str(caught.value)


def test_vision_draft_and_repeated_head_tensors_are_skipped(original, folder):
    def add(tensors):
        assert any(name.startswith("model.visual.") for name in tensors)
        tensors["mtp.fc.weight"] = torch.randn(64, 128)
        tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].clone()

    edit_tensors(folder, add)
    engine = new_engine(folder)
    assert engine.model.lm_head is engine.model.embedding
    assert answers(engine, JOB) == answers(new_engine(original), JOB)


def test_a_stored_head_that_differs_is_used_although_the_config_ties_it(folder):
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": torch.randn(203, 64)}))
    tied = answers(new_engine(folder), JOB)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    assert tied == answers(new_engine(folder), JOB)


def test_small_float32_tensors_are_not_rounded_to_the_models_type(folder):
    stored = load_file(folder / "model.safetensors")
    rule = new_engine(folder, dtype="bfloat16", quantization="int4").model.layers[0][0].rule
    assert torch.equal(rule.decay_rate, stored[LAYER + "linear_attn.A_log"].exp())
    assert torch.equal(rule.norm.weight, stored[LAYER + "linear_attn.norm.weight"])


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_the_size_of_a_slice_changes_nothing(folder, monkeypatch, quantization):
    whole = answers(new_engine(folder, quantization=quantization), JOB)
    monkeypatch.setattr(matrices, "slices", lambda shape, _: ((i, min(i + 7, shape[0])) for i in range(0, shape[0], 7)))
    assert answers(new_engine(folder, quantization=quantization), JOB) == whole


def test_a_matrix_that_no_group_divides_stays_unquantised(tmp_path):
    write_checkpoint(tmp_path, "llama", intermediate_size=50, dtype=torch.float16)
    model = new_engine(tmp_path, quantization="int4").model
    formats = [
        weight.format for weight in (model.embedding, model.layers[0][1].up, model.layers[0][1].down, model.lm_head)
    ]
    assert formats == [WeightFormat.INT4, WeightFormat.INT4, WeightFormat.FLOAT16, WeightFormat.INT6]


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_dummy_weights_need_only_a_config(folder, quantization):
    (folder / "model.safetensors").unlink()
    refused(folder, r"no model\.safetensors.*--load-format dummy")
    first, second = (new_engine(folder, load_format="dummy", quantization=quantization) for _ in range(2))
    assert answers(first, JOB) == answers(second, JOB)
    [(_, updates)] = generate(first, JOB)
    assert all(0 > best > next_best > -10 for (_, best), (_, next_best) in (u.logprobs.top for u in updates))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop(LAYER + "linear_attn.dt_bias"), LAYER + "linear_attn.dt_bias is missing"),
        (lambda t: t.update({LAYER + "mlp.up_proj.bias": torch.ones(96)}), LAYER + "mlp.up_proj.bias is not used"),
        (lambda t: t.update({LAYER + "mlp.up_proj.weight": torch.ones(95, 64)}), r"up_proj.weight is \[95, 64\], not"),
        (lambda t: t.update({LAYER + "mlp.up_proj.weight": torch.ones(96, 64).char()}), "up_proj.weight is I8"),
        (lambda t: t.update({"model.norm.weight": torch.ones(64)}), "norm.weight is in both"),
    ],
)
def test_a_wrong_tensor_is_named(folder, edit, cause):
    edit_tensors(folder, edit)
    refused(folder, cause)


@pytest.mark.parametrize("kept", [0, 5, 300, -1])
def test_a_truncated_file_is_named(folder, kept):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    refused(folder, r"model\.safetensors is truncated.*download it again")


def test_a_missing_shard_is_named(tmp_path):
    write_checkpoint(tmp_path, shard_size="100KB")
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    refused(tmp_path, f"has no {shard.name}")


@pytest.mark.parametrize(
    ("top", "text", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, {}, "GPT2LMHeadModel is not supported.*LlamaForCausalLM"),
        ({"architectures": None}, {}, "names no architecture"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "quant_method hqq, which is not supported"),
        ({"tie_word_embeddings": False}, {}, "lm_head.weight is missing"),
        ({}, {"hidden_size": None}, "lacks hidden_size"),
        ({}, {"num_hidden_layers": "2"}, "num_hidden_layers = '2'"),
        ({}, {"num_key_value_heads": 3}, "num_attention_heads = 4.*multiple of 3"),
        ({}, {"head_dim": 24}, "head_dim = 24"),
        ({}, {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({}, {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({}, {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_key(folder, top, text, cause):
    file = folder / "config.json"
    edit_json(file, **top, text_config=json.loads(file.read_text())["text_config"] | text)
    refused(folder, cause)


def test_a_config_saved_on_windows_opens_and_a_broken_one_is_named(original, folder):
    file = folder / "config.json"
    text = file.read_text().replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_bytes(text.encode(encoding))
        assert answers(new_engine(folder), JOB) == answers(new_engine(original), JOB)
    file.write_text(text[:-9])
    refused(folder, r"config\.json as JSON.*line")
    file.unlink()
    refused(folder, r"has no config\.json")


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("layers.1.mlp.experts.4.up_proj.weight", torch.nan, {}),
        ("layers.1.mlp.experts.4.up_proj.weight", torch.inf, {"quantization": "int4"}),
        ("layers.0.mlp.gate.weight", torch.nan, {}),
        ("layers.0.self_attn.k_proj.weight", torch.nan, {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}),
        ("layers.0.self_attn.k_norm.weight", torch.nan, {}),
        ("embed_tokens.weight", -torch.inf, {"quantization": "int8"}),
    ],
)
def test_a_weight_that_is_not_finite_is_refused_by_name(tmp_path, name, value, options):
    write_checkpoint(tmp_path, "qwen3_moe", dtype=torch.bfloat16)
    edit_tensors(tmp_path, lambda tensors: tensors[f"model.{name}"].view(-1)[-3].fill_(value))
    refused(tmp_path, f"tensor model.{name} holds .*NaN", **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_finite_weights_are_told_from_nan(dtype, sign):
    values = torch.full((5, 64), sign * torch.finfo(dtype).max)
    assert first_non_finite_row(values.to(dtype)) is None
    values[3, 7] = math.copysign(math.nan, sign)
    assert first_non_finite_row(values.to(dtype)) == 3
