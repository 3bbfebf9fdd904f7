"""Reading config.json."""

import json

import pytest

from tests.checkpoint.helpers import assert_refused, short_outputs
from tests.checkpoints import edit_json


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not supported.*LlamaForCausalLM"),
        ({"architectures": None}, "names no architecture"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method hqq, which is not supported"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ],
)
def test_a_top_level_setting_that_cannot_be_served_is_named(model_copy, changes, cause):
    edit_json(model_copy / "config.json", **changes)
    assert_refused(model_copy, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers = '2'"),
        ({"num_key_value_heads": 3}, "num_attention_heads = 4.*multiple of 3"),
        ({"head_dim": 24}, "head_dim = 24"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    ],
)
def test_a_text_config_setting_that_cannot_be_served_is_named(model_copy, changes, cause):
    file = model_copy / "config.json"
    text_config = json.loads(file.read_text())["text_config"]
    edit_json(file, text_config=text_config | changes)
    assert_refused(model_copy, cause)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(original_model, model_copy, encoding):
    file = model_copy / "config.json"
    text = file.read_text().replace("\n", "\r\n")
    file.write_bytes(text.encode(encoding))

    assert short_outputs(model_copy) == short_outputs(original_model)


def test_a_truncated_config_is_named(model_copy):
    file = model_copy / "config.json"
    file.write_text(file.read_text()[:-9])
    assert_refused(model_copy, r"config\.json as JSON.*line")


def test_a_missing_config_is_named(model_copy):
    (model_copy / "config.json").unlink()
    assert_refused(model_copy, r"has no config\.json")
