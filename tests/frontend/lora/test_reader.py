"""What would not be applied stops the load of an adapter, by name."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from longstride.checkpoint.peft import CONFIG_FILE, WEIGHTS_FILE
from longstride.errors import LongstrideError
from tests.adapters import load_adapter, write_adapter
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import new_engine

LAYER = "base_model.model.model.layers.1"
Q_A = f"{LAYER}.self_attn.q_proj.lora_A.weight"
Q_B = f"{LAYER}.self_attn.q_proj.lora_B.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = write_checkpoint(folder, "qwen3_5_moe")
    write_adapter(model, folder / "adapter", target_modules=["q_proj", "in_proj_z"])
    return new_engine(folder, enable_lora=True, cudagraph_capture_sizes=[1]), folder / "adapter"


@pytest.fixture
def engine(saved):
    return saved[0]


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[1], tmp_path / "copy")


def edit_tensors(folder, changes):
    tensors = load_file(folder / WEIGHTS_FILE) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS_FILE)


def pair(module):
    return {f"{module}.lora_A.weight": torch.ones(4, 64), f"{module}.lora_B.weight": torch.ones(64, 4)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "sets 'use_dora'"),
        ({"lora_bias": True}, "sets 'lora_bias'"),
        ({"modules_to_save": ["lm_head"]}, "sets 'modules_to_save'"),
        ({"alora_invocation_tokens": [5]}, "sets 'alora_invocation_tokens'"),
        ({"target_parameters": ["experts.down_proj"]}, "sets 'target_parameters'"),
        ({"from_a_later_peft": 2}, "sets 'from_a_later_peft'"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"r": 0}, "not a positive integer"),
        ({"lora_alpha": float("nan")}, "lora_alpha or alpha_pattern that is not a finite number"),
        ({"rank_pattern": {"(": 4}}, "not a regular expression"),
        ({"rank_pattern": {"q_proj": 8}}, r"q_proj.lora_A.weight' .* is \[4, 64\], not \[8, 64\]"),
        ({"r": 17}, "has rank 17; raise --max-lora-rank from 16"),
    ],
)
def test_a_setting_that_would_not_be_applied_is_refused(engine, folder, settings, message):
    edit_json(folder / CONFIG_FILE, **settings)
    with pytest.raises(LongstrideError, match=message):
        load_adapter(engine, folder)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (pair("base_model.model.lm_head"), "lm_head.lora_A.weight' .* adapts no attention"),
        (pair(f"{LAYER}.mlp.shared_expert.up_proj"), "shared_expert.up_proj.* adapts no attention"),
        (pair("base_model.model.model.layers.2.self_attn.q_proj"), "layers.2.* adapts no attention"),
        (pair("base_model.model.model.visual.blocks.0.attn.proj"), "visual.* adapts no attention"),
        (pair("model.language_model.layers.1.self_attn.q_proj"), "another tensor adapts too"),
        ({f"{LAYER}.self_attn.q_proj.base_layer.bias": torch.ones(4)}, "base_layer.bias' .* is not the lora_A"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4)}, "lora_embedding_A"),
        ({Q_B: None}, "lacks the other matrix"),
        ({Q_B: torch.ones(64, 4)}, r"is \[64, 4\], not \[256, 4\]"),
        ({Q_A: torch.full((4, 64), torch.nan, dtype=torch.bfloat16)}, "holds NaN"),
        ({Q_A: torch.ones(4, 64, dtype=torch.int8)}, "has the type I8"),
    ],
)
def test_a_tensor_that_would_not_be_applied_is_refused(engine, folder, tensors, message):
    edit_tensors(folder, tensors)
    with pytest.raises(LongstrideError, match=message):
        load_adapter(engine, folder)


def test_a_damaged_or_missing_file_is_named(engine, folder):
    weights = folder / WEIGHTS_FILE
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(LongstrideError, match=f"cannot read the {WEIGHTS_FILE}"):
        load_adapter(engine, folder)

    weights.rename(folder / "adapter_model.bin")
    with pytest.raises(LongstrideError, match=f"has no {WEIGHTS_FILE}"):
        load_adapter(engine, folder)


def test_the_digest_follows_what_an_adapter_computes_and_not_where_it_lies(saved, engine, folder):
    digests = [load_adapter(engine, saved[1]).digest]
    edit_json(folder / CONFIG_FILE, lora_dropout=0.1)
    assert load_adapter(engine, folder).digest == digests[0]

    edit_json(folder / CONFIG_FILE, lora_alpha=7)
    digests.append(load_adapter(engine, folder).digest)
    edit_tensors(folder, {Q_A: torch.ones(4, 64)})
    digests.append(load_adapter(engine, folder).digest)
    assert len(set(digests)) == 3
