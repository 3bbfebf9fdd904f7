"""The stored formats of drafters and run folders, spelt out here with no help from the code that writes it.

Users keep these folders. A change that fails here needs a new version, and a reader for the old ones.
"""

import hashlib
import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from longstride.config.sampling_params import SamplingParams
from tests.engines import completions, new_engine, random_prompt
from tests.speculation.drafters import random_tensors
from tests.training.runs import new_drafting_engine, read_config, read_log, run_key, train, write_target

WEIGHT_SHAPES = {
    "fc.weight": (64, 64),
    "hidden_norm.weight": (64,),
    "norm.weight": (64,),
    "layers.0.input_layernorm.weight": (64,),
    "layers.0.post_attention_layernorm.weight": (64,),
    "layers.0.self_attn.q_proj.weight": (64, 64),
    "layers.0.self_attn.k_proj.weight": (16, 64),
    "layers.0.self_attn.v_proj.weight": (16, 64),
    "layers.0.self_attn.o_proj.weight": (64, 64),
    "layers.0.self_attn.q_norm.weight": (16,),
    "layers.0.self_attn.k_norm.weight": (16,),
    "layers.0.mlp.gate_proj.weight": (256, 64),
    "layers.0.mlp.up_proj.weight": (256, 64),
    "layers.0.mlp.down_proj.weight": (64, 256),
    "markov_head.markov_w1.weight": (203, 32),
    "markov_head.markov_w2.weight": (203, 32),
    "confidence_head.proj.weight": (1, 96),
    "confidence_head.proj.bias": (1,),
}
DRAFTER_CONFIG = {
    "architectures": ["Qwen3DSparkModel"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 203,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "layer_types": ["sliding_attention"],
    "use_sliding_window": True,
    "sliding_window": 256,
    "is_causal": False,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "hidden_act": "silu",
    "attention_bias": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "num_target_layers": 3,
    "block_size": 4,
    "mask_token_id": 92,
    "target_layer_ids": [1],
    "markov_rank": 32,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
    "longstride": {"format_version": 1, "head_from_target": False, "calibration": [[0.95, -2.7], [0.89, -0.44]]},
}
RECIPE = {
    "algorithm": "dspark",
    "drafts": 4,
    "layers": 1,
    "intermediate_size": 256,
    "heads": 4,
    "kv_heads": 1,
    "head_size": 16,
    "markov_rank": 32,
    "taps": [1],
    "draft_vocab_size": 203,
    "prompt_style": "auto",
    "max_prompt_tokens": 1024,
    "max_tokens": 20,
    "answers": 1,
    "temperature": 0.7,
    "held_out": 64,
    "seed": 0,
}
PROMPT_DIGESTS = {"prompts": "8baab7f2a94f0960", "tokens": "58e19222d1bfebb2"}
LOG_ENTRY = {
    "step": 1,
    "tokens": 152,
    "seconds": 0.3,
    "loss": 2.0181,
    "first_hit_rate": 0.0175,
    "accept_length": 1.0179,
}
NOTES = {"began": 0.2, "seconds": 0.3, "steps": 1, "visits": 8, "tokens": 152, "finished": None, "log": [LOG_ENTRY]}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    target = tmp_path_factory.mktemp("target")
    write_target(target)
    train(target, target / "new")
    return target


def read_run_file(output):
    return json.loads((output / "run/run.json").read_text())


def decrypt_tokens(target, output):
    with safe_open(output / "run/answers-000001.safetensors", "np") as file:
        nonce = bytes.fromhex(json.loads(file.metadata()["notes"])["nonce"])
        encrypted = file.get_tensor("tokens")
    keystream = hashlib.shake_256(run_key(target) + nonce).digest(encrypted.nbytes)
    return encrypted ^ np.frombuffer(keystream, "<i4")


def folder_bytes(output):
    return b"".join(file.read_bytes() for file in output.rglob("*") if file.is_file())


def checkpoint_tensors():
    tensors = {
        "model.tap_scales": torch.ones(1),
        "model.mask_token": torch.tensor([92]),
        "model.target_ids": torch.arange(203),
    }
    for name, weight in random_tensors(WEIGHT_SHAPES).items():
        tensors[f"model.{name}"] = weight
        tensors[f"exp_avg.{name}"] = torch.zeros_like(weight)
        tensors[f"exp_avg_sq.{name}"] = torch.ones_like(weight)
    return tensors


def test_a_stored_drafter_is_served(target, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DRAFTER_CONFIG))
    weights = {name: weight.bfloat16() for name, weight in random_tensors(WEIGHT_SHAPES).items()}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})

    engine = new_drafting_engine(target, tmp_path)
    jobs = [(random_prompt(5), SamplingParams(max_tokens=9, seed=0))]
    assert engine.speculator.drafter.algorithm == "DSPARK"
    assert engine.speculator.drafter.num_drafts == 4
    assert completions(engine, jobs) == completions(new_engine(target), jobs)


def test_a_run_of_version_1_is_resumed_and_its_tokens_are_encrypted(target, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    # The target's random weights depend on the version of torch, so their digest is not spelt out.
    origin = PROMPT_DIGESTS | {"weights": read_run_file(target / "new")["origin"]["weights"]}
    (run / "run.json").write_text(json.dumps({"format_version": 1, "origin": origin, "recipe": RECIPE}))
    completions = {
        "index": torch.tensor([[0, 1, 3, 12], [1, 0, 2, 10]]),  # job, held out, prompt length, whole length
        "tokens": torch.tensor(random_prompt(22), dtype=torch.int32),
    }
    save_file(completions, run / "answers-000001.safetensors", {"notes": '{"seconds": 0.2}'})
    save_file(checkpoint_tensors(), run / "checkpoint.safetensors", {"notes": json.dumps(NOTES)})

    train(target, tmp_path, epochs=16)  # 8 more visits to the one training completion, which has 7 anchors
    stored_entry, new_entry = read_log(tmp_path)
    assert stored_entry == LOG_ENTRY
    assert new_entry["step"] == 2
    assert new_entry["tokens"] == 152 + 8 * 7
    assert read_config(tmp_path)["mask_token_id"] == 92

    assert read_run_file(tmp_path) == {"format_version": 2, "origin": origin, "recipe": RECIPE}
    assert decrypt_tokens(target, tmp_path).tolist() == random_prompt(22)
    assert completions["tokens"][:3].numpy().tobytes() not in folder_bytes(tmp_path)


def test_no_file_of_a_new_run_shows_a_prompt_or_a_completion(target):
    output = target / "new"
    token_ids = decrypt_tokens(target, output)
    assert np.array(random_prompt(6, seed=4), np.int32).tobytes() in token_ids.tobytes()

    published = folder_bytes(output)
    assert not any(token_ids[start : start + 6].tobytes() in published for start in range(0, len(token_ids) - 6, 6))


def test_a_new_run_writes_version_2(target):
    output = target / "new"
    files = {str(file.relative_to(output)) for file in output.rglob("*.*")}
    run_files = ["run.json", "answers-000001.safetensors", "checkpoint.safetensors", "card.md", "log.jsonl"]
    assert files == {"config.json", "model.safetensors", "README.md", *(f"run/{name}" for name in run_files)}

    run = read_run_file(output)
    assert run["format_version"] == 2
    assert run["recipe"] == RECIPE
    assert list(run["origin"]) == ["prompts", "weights", "tokens"]
    assert run["origin"].items() >= PROMPT_DIGESTS.items()
    assert load_file(output / "run/answers-000001.safetensors").keys() == {"index", "tokens"}

    with safe_open(output / "run/checkpoint.safetensors", "pt") as checkpoint:
        assert set(checkpoint.keys()) == set(checkpoint_tensors())
        notes = json.loads(checkpoint.metadata()["notes"])
    assert list(notes) == list(NOTES)
    assert list(notes["log"][0]) == list(LOG_ENTRY)

    config = read_config(output)
    assert list(config) == list(DRAFTER_CONFIG)
    assert list(config["longstride"]) == list(DRAFTER_CONFIG["longstride"])
    assert {name: weight.shape for name, weight in load_file(output / "model.safetensors").items()} == WEIGHT_SHAPES
