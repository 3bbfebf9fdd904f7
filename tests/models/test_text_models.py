"""Families whose published checkpoints wrap the text model in a multimodal one, or give it another class."""

import json

import pytest
import torch
import transformers

from tests.checkpoint.helpers import assert_refused, edit_tensors
from tests.checkpoint.quantization.writers import matching, quantize_folder, static_fp8
from tests.checkpoints import edit_json, save_random, text_values, write_checkpoint
from tests.engines import generate, logprob_errors, new_engine, random_prompt
from tests.models.test_against_transformers import FLOAT32_TOLERANCE, WITH_LOGPROBS

PIXTRAL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
MOE_AND_PLE_KEYS = ("enable_moe_block", "experts", "moe_intermediate_size", "per_layer_input")


def mistral_small(family="mistral"):
    _, values = text_values(family, {"model_type": family, "sliding_window": None})
    vision_config = PIXTRAL | {"model_type": "pixtral"}
    config = transformers.Mistral3Config(
        text_config=values, vision_config=vision_config, image_token_index=999, tie_word_embeddings=False
    )
    return transformers.Mistral3ForConditionalGeneration(config)


def ministral():
    _, values = text_values("mistral", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 7})
    return transformers.MinistralForCausalLM(transformers.MinistralConfig(**values))


def devstral_2():
    """The 123B model has YaRN's usual factor on cos and sin, and does not scale its queries."""
    _, values = text_values("ministral3", {})
    values["rope_parameters"] = values["rope_parameters"] | {"mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0}
    return transformers.Ministral3ForCausalLM(transformers.Ministral3Config(**values))


def dense_granite():
    _, values = text_values("granitemoe", {})
    values = {key: value for key, value in values.items() if "experts" not in key}
    return transformers.GraniteForCausalLM(transformers.GraniteConfig(**values))


def unified_gemma():
    _, values = text_values("gemma4_moe", {})
    values = {key: value for key, value in values.items() if not key.endswith(MOE_AND_PLE_KEYS)}
    return transformers.Gemma4UnifiedForCausalLM(transformers.Gemma4UnifiedTextConfig(**values))


def assert_matches(folder, model):
    [run] = generate(new_engine(folder, "reference"), [(random_prompt(50), WITH_LOGPROBS)])
    assert logprob_errors(model, *run).max() < FLOAT32_TOLERANCE


@pytest.mark.parametrize("build_model", [mistral_small, ministral, devstral_2, dense_granite, unified_gemma])
def test_float32_matches_transformers(tmp_path, build_model):
    torch.manual_seed(1)
    assert_matches(tmp_path, save_random(build_model(), tmp_path))


def test_ministral_3_is_read_as_it_is_published_in_fp8(tmp_path):
    torch.manual_seed(1)
    folder = tmp_path / "model"
    save_random(mistral_small("ministral3"), folder)
    writer = static_fp8()
    float_folder = quantize_folder(folder, writer.config, matching(r"^language_model\..*_proj", writer))
    assert_matches(folder, transformers.Mistral3ForConditionalGeneration.from_pretrained(float_folder))


def test_gemma_is_read_as_it_is_published_and_with_a_tensor_for_each_expert(tmp_path):
    """Quantization tools store the experts apart."""
    model = write_checkpoint(tmp_path, "gemma4_moe")
    text_config = json.loads((tmp_path / "config.json").read_text())
    del text_config["per_layer_config"]
    text_config |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    config = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "text_config": text_config}
    (tmp_path / "config.json").write_text(json.dumps(config))

    with edit_tensors(tmp_path) as tensors:
        for name in list(tensors):
            tensor = tensors.pop(name)
            prefix, _, last = name.replace("model.", "model.language_model.", 1).rpartition(".")
            if not prefix.endswith(".experts"):
                tensors[f"{prefix}.{last}"] = tensor
                continue
            projections = last.removesuffix("_proj").split("_")
            for expert, matrices in enumerate(tensor):
                for projection, matrix in zip(projections, matrices.chunk(len(projections)), strict=True):
                    tensors[f"{prefix}.{expert}.{projection}_proj.weight"] = matrix.clone()
        tensors["model.vision_tower.std_bias"] = torch.zeros(4)

    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_bidirectional_attention", "all"),
        ("attn_logit_softcapping", 50.0),
        ("num_kv_shared_layers", 3),
        ("per_layer_config", {"1": {"sliding_window": 4}}),
        ("hidden_activation", "silu"),
    ],
)
def test_what_gemma_does_not_compute_is_refused_by_name(tmp_path, key, value):
    write_checkpoint(tmp_path, "gemma4")
    edit_json(tmp_path / "config.json", **{key: value})
    assert_refused(tmp_path, key, backend="reference")
