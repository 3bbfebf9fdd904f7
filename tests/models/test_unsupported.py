"""A setting that changes the maths is computed or refused, in every family."""

import dataclasses
import json

import pytest
import transformers

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.formats.dummy import DummyCheckpoint
from longstride.checkpoint.loader import Loader
from longstride.checkpoint.quantization import Quantization
from longstride.errors import LongstrideError
from longstride.models.registry import find_family
from longstride.models.unsupported import refuse_unsupported
from tests.backends import shared_kernels
from tests.checkpoints import FAMILIES, edit_json, write_checkpoint
from tests.deepseek import write_deepseek
from tests.engines import new_engine

# Settings of transformers' configs that `ModelConfig.used_keys` need not show.
TRAINING_ONLY = {
    "initializer_range",
    "attention_dropout",
    "output_router_logits",
    "router_aux_loss_coef",
    "router_jitter_noise",
    "pretraining_tp",
    "use_cache",
    "num_nextn_predict_layers",
    "hidden_dropout",
    "rescale_prenorm_residual",
    "time_step_min",
    "time_step_max",
    "time_step_floor",
}
# These choose among ways to compute the same thing, or ask for less precision than is used.
IMPLEMENTATION_ONLY = {
    "chunk_size",
    "mamba_chunk_size",
    "use_mamba_kernels",
    "mamba_ssm_cache_dtype",
    "residual_in_fp32",
    "moe_shared_expert_overlap",
    "num_logits_to_keep",
}
TOKEN_IDS = {"pad_token_id", "bos_token_id", "eos_token_id"}
READ_DIRECTLY = {"rope_parameters", "rope_theta", "mlp_only_layers", "compress_rates", "num_experts"}
INACTIVE = {"max_window_layers"}  # without use_sliding_window
INACTIVE |= {"top_k_experts", "moe_intermediate_size", "vocab_size_per_layer_input"}  # in some Gemma 4 models
INACTIVE_IN_FAMILY = {
    "qwen3_next": {"intermediate_size"},  # it has no dense layer
    "qwen4_exp": {"seed", "split_ngram_parts"},  # the checkpoint holds the multipliers and shards that they decide
    "qwen4_moe": {"seed", "split_ngram_parts", "num_mtp_layers", "mtp_layer_types"},  # the drafter reads the last two
    "granitemoehybrid": {"mamba_expand"},  # mamba_d_head says the same
    # The drafter reads the last, and `refuse_unsupported` checks the window. transformers reads neither of the others.
    "nemotron_h": {"expand", "mamba_proj_bias", "sliding_window", "mtp_layers_block_type"},
}
EXEMPT = TRAINING_ONLY | IMPLEMENTATION_ONLY | TOKEN_IDS | READ_DIRECTLY | INACTIVE


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Returns the folder of a small checkpoint of each family."""
    folders = {family: tmp_path_factory.mktemp(family) for family in (*FAMILIES, "deepseek")}
    for family in FAMILIES:
        settings = {"mlp_only_layers": [1]} if family == "qwen3_moe" else {}  # so that it has a dense layer too
        write_checkpoint(folders[family], family, **settings)
    write_deepseek(folders["deepseek"], "v4")
    return folders


def build_and_check(folder, **changes):
    """Builds the folder's model in a dry run with these settings changed, checks its config, and returns that."""
    values = json.loads((folder / "config.json").read_text())
    values.get("text_config", values).update(changes)
    config = ModelConfig(values)

    build = find_family(config)
    build(config, Loader(shared_kernels("reference"), DummyCheckpoint(Quantization()), is_dry_run=True))
    refuse_unsupported(config)
    return config


def field_names(config):
    return {field.name for field in dataclasses.fields(config)}


@pytest.mark.parametrize("family", [*FAMILIES, "deepseek"])
def test_every_setting_of_transformers_is_read_or_checked(folders, family):
    their_config = transformers.AutoConfig.from_pretrained(folders[family]).get_text_config()
    settings = field_names(their_config) - field_names(transformers.PreTrainedConfig)
    assert "hidden_size" in settings

    unread = settings - build_and_check(folders[family]).used_keys
    assert unread - EXEMPT - INACTIVE_IN_FAMILY.get(family, set()) == set()


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5_moe", "output_gate_type", "sigmoid"),
        ("qwen3_5_moe", "scoring_func", "sigmoid"),
        ("qwen3_5", "is_causal", False),
        ("qwen3", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3", "use_sliding_window", True),
        ("qwen3", "tie_word_embeddings", "false"),
        ("qwen3_moe", "dual_chunk_attention_config", {"chunk_size": 64}),
        ("llama", "sliding_window", 16),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "logits_scaling", 8),
        ("llama", "rope_parameters", {"full_attention": {"rope_theta": 500}}),
        ("mistral", "llama_4_scaling_beta", 0.1),
        ("granitemoe", "norm_topk_prob", False),
        ("glm4v", "final_logit_softcapping", 30),
        ("deepseek", "per_layer_config", {"1": {"sliding_window": 4}}),
    ],
    ids=str,
)
def test_a_setting_that_is_not_computed_is_refused_by_its_key(folders, family, key, value):
    with pytest.raises(LongstrideError, match=f"has {key} ="):
        build_and_check(folders[family], **{key: value})


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", {"output_gate_type": "swish", "attn_output_gate": True, "partial_rotary_factor": 0.25}),
        ("qwen3", {"sliding_window": 16, "use_sliding_window": False}),
        ("llama", {"sliding_window": 1024, "rope_interleaved": False, "unsloth_version": "1"}),
    ],
    ids=str,
)
def test_settings_that_change_nothing_pass(folders, family, settings):
    config = build_and_check(folders[family], **settings)
    assert settings.items() <= config.values.items()


def test_an_engine_checks_its_config(tmp_path):
    write_checkpoint(tmp_path, "qwen3_5")
    edit_json(tmp_path / "config.json", output_gate_type="sigmoid")
    with pytest.raises(LongstrideError, match="has output_gate_type = 'sigmoid', where Longstride needs 'silu'"):
        new_engine(tmp_path)
