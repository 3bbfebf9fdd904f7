"""A drafter in GGUF drafts as the checkpoint from which it was converted."""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType
from safetensors.torch import save_file

from tests.checkpoint.formats.gguf.converter import GgufTensor, write_gguf
from tests.checkpoint.helpers import assert_refused, read_tensors
from tests.checkpoint.quantization.test_models import record_draft_tokens
from tests.checkpoints import write_checkpoint
from tests.engines import new_engine
from tests.speculation.drafters import CONFIGS, NESTED_KEY, TARGET_SETTINGS, write_drafter

QWEN3_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
# The names that llama.cpp gives the rest, which the gguf package's release does not have yet.
DRAFTER_NAMES = {
    "fc": "fc",
    "d2t": "d2t",
    "hidden_norm": "enc.output_norm",
    "markov_head.": "",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.hidden_projection": "selector_hidden",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
}
METADATA_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    **{key: key for key in ("block_size", "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")},
}


def to_gguf_name(name):
    for module, gguf_module in DRAFTER_NAMES.items():
        if module in name:
            return name.replace(module, gguf_module).replace("layers.", "blk.")
    full_name = name if name.startswith("lm_head") else f"model.{name}"
    return QWEN3_NAMES.get_name(full_name, try_suffixes=(".weight",))


def build_metadata(name):
    config = CONFIGS[name].get(NESTED_KEY, {}) | CONFIGS[name] | CONFIGS[name].get("dflash_config", {})
    metadata = {key: config[config_key] for key, config_key in METADATA_KEYS.items() if config_key in config}
    metadata["rope.freq_base"] = config["rope_parameters"]["rope_theta"]
    metadata["target_layers"] = config.get("aux_hidden_state_layer_ids") or [i + 1 for i in config["target_layer_ids"]]
    if "layer_types" in config:
        metadata["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
    if "dspark" in name:
        metadata["sample_from_anchor"] = NESTED_KEY not in config

    tokenizer = {
        "tokenizer.ggml.tokens": [str(token) for token in range(config["vocab_size"])],
        "tokenizer.ggml.mask_token_id": config["mask_token_id"],
    }
    return {f"dflash.{key}": value for key, value in metadata.items()} | tokenizer


def write_drafter_pair(folder, name, file, metadata=None):
    """Writes a drafter and its Q8_0 file as llama.cpp's converter would. Both hold the same numbers."""
    write_drafter(folder, name)
    tensors = read_tensors(folder)
    tensors.pop("t2d", None)

    gguf_tensors = []
    for tensor_name, tensor in tensors.items():
        if tensor_name == "d2t":
            data, ggml_type = (tensor + torch.arange(len(tensor))).numpy(), GgmlType.I64
        else:
            ggml_type = GgmlType.Q8_0 if tensor.dim() == 2 else GgmlType.F32
            data = gguf.quantize(tensor.numpy(), ggml_type)
            tensors[tensor_name] = torch.from_numpy(gguf.dequantize(data, ggml_type))
        gguf_tensors.append(GgufTensor(to_gguf_name(tensor_name), data, ggml_type))

    save_file(tensors, folder / "model.safetensors")
    return write_gguf(file, "dflash", build_metadata(name) | (metadata or {}), gguf_tensors)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    write_checkpoint(folder, "qwen3_5", **TARGET_SETTINGS)
    return folder


def drafting_with(path):
    return {"speculative_algorithm": "auto", "speculative_verify": "fixed", "speculative_draft_model_path": path}


@pytest.mark.parametrize("name", ["dflash-sliding", "dflash2", "dspark-vanilla", "dspark-rank-0", "speculators-dspark"])
def test_a_drafter_drafts_the_same_tokens_as_its_checkpoint(target, tmp_path, name):
    file = write_drafter_pair(tmp_path / "drafter", name, tmp_path / "drafter.gguf")
    expected = record_draft_tokens(new_engine(target, "reference", **drafting_with(tmp_path / "drafter")))
    assert len(expected) > 10

    engine = new_engine(target, "reference", **drafting_with(file))

    assert engine.speculator.drafter.draft_model.fc.format.value == "int8"
    assert record_draft_tokens(engine) == expected


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"dflash.final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"dflash.hyper_connection.count": 4}, "hyper_connection.count"),
        ({"tokenizer.ggml.tokens": ["a", "b"]}, "its vocab_size is 2"),
    ],
)
def test_a_drafter_that_would_draft_wrongly_is_refused(target, tmp_path, metadata, cause):
    file = write_drafter_pair(tmp_path / "drafter", "dflash-sliding", tmp_path / "drafter.gguf", metadata)
    assert_refused(target, cause, **drafting_with(file))


def test_a_side_file_on_the_hub_is_checked_before_it_is_downloaded(target, hub, tmp_path):
    repo = tmp_path / "repo"
    repo.mkdir()
    (repo / "Tiny-Q8_0.gguf").write_text("the target, which is not read")
    good = write_drafter_pair(tmp_path / "drafter", "speculators-dspark", repo / "dspark-Tiny-Q8_0.gguf")
    wrong_layers = {"dflash.target_layers": [1, 9]}
    bad = write_drafter_pair(tmp_path / "drafter", "speculators-dspark", repo / "dspark-Tiny-F16.gguf", wrong_layers)
    hub.publish("owner/Tiny-GGUF", repo)

    assert_refused(target, "does not fit this model", **drafting_with("owner/Tiny-GGUF:F16"))
    assert hub.bytes_served[bad.name] < bad.stat().st_size

    engine = new_engine(target, **drafting_with("owner/Tiny-GGUF"))
    assert record_draft_tokens(engine) == record_draft_tokens(new_engine(target, **drafting_with(good)))
