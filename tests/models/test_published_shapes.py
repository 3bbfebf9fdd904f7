"""Dry runs of published models: their tensors' names, and their caches' sizes."""

import copy
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.shapes import SHAPES, write_config
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.formats.safetensors.checkpoint import SafetensorsCheckpoint
from longstride.checkpoint.formats.safetensors.files import SafetensorsIndex
from longstride.checkpoint.loader import Loader
from longstride.checkpoint.quantization import read_quantization
from longstride.checkpoint.source import ModelSource
from longstride.checkpoint.tensors import TensorEntry
from longstride.models.registry import find_family
from longstride.models.unsupported import refuse_unsupported
from longstride.speculation.drafters.select import DrafterChoice
from tests.backends import shared_kernels

CONTEXT = 131_072
FLASH_NEXT_MTP_INPUTS = {
    "mtp.fc_embedding.weight": ((2560, 2560), "BF16"),
    "mtp.fc_hidden.weight": ((2560, 2560), "BF16"),
    "mtp.pre_fc_norm_embedding.weight": ((2560,), "BF16"),
    "mtp.pre_fc_norm_hidden.weight": ((10_240,), "BF16"),
}
GRANITE_NAMES = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}


def one_tensor_per_expert(name, shape):
    """Returns the shapes, by name, into which a tensor is split if it holds all of a layer's experts."""
    experts, _, projection = name.rpartition(".")
    if not experts.endswith(".experts"):
        return {name: shape}
    num_experts, out_features, in_features = shape
    parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
    part_shape = (out_features // len(parts), in_features)
    return {f"{experts}.{index}.{part}.weight": part_shape for index in range(num_experts) for part in parts}


def flash_next_tensors(name, tensor):
    """Returns what Flash-Next stores for a tensor. Its MTP layer is shaped like its last layer and output mixer."""
    stored_name = name.replace("model.", "model.language_model.", 1)
    if name.endswith("ngram_embedding.weight"):
        names = [stored_name.replace(".weight", f".shard_{index}.weight") for index in range(128)]
        return dict.fromkeys(names, ((2_500_012, 160), "BF16"))

    mtp_name = name.replace("model.layers.47.", "mtp.layers.0.").replace("model.hyper_", "mtp.hyper_")
    names = [stored_name, mtp_name] if mtp_name != name else [stored_name]
    return dict.fromkeys(names, (tensor.shape, "BF16" if tensor.is_floating_point() else "I64"))


def published_tensors(values):
    """Returns each stored tensor's shape and type by its name, which is transformers' except where it is said."""
    settings = {key: value for key, value in copy.deepcopy(values).items() if key != "quantization_config"}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))

    tensors = {}
    for name, tensor in model.state_dict().items():
        if values["model_type"] == "gemma4_text":  # it is published with its towers, and without its tied head
            if name != "lm_head.weight":
                tensors[name.replace("model.", "model.language_model.", 1)] = (tensor.shape, "BF16")
            tensors["model.embed_vision.embedding_projection.weight"] = ((values["hidden_size"], 1152), "BF16")
        elif values["model_type"] in ("nemotron_h", "qwen3_next"):
            published_name = name.replace("model.", "backbone.") if values["model_type"] == "nemotron_h" else name
            for part_name, shape in one_tensor_per_expert(published_name, tensor.shape).items():
                tensors[part_name] = (shape, "BF16")
        elif values["model_type"] == "qwen4_exp_text":
            tensors |= flash_next_tensors(name, tensor) | FLASH_NEXT_MTP_INPUTS
        elif values["model_type"] == "granitemoehybrid":
            for saved, published in GRANITE_NAMES.items():
                name = name.replace(saved, published)
            if name != "lm_head.weight":
                tensors[name] = (tensor.shape, "BF16")
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):  # gpt-oss's, in MXFP4
            num_experts, in_features, out_features = tensor.shape
            tensors[f"{name}_blocks"] = ((num_experts, out_features, in_features // 32, 16), "U8")
            tensors[f"{name}_scales"] = ((num_experts, out_features, in_features // 32), "U8")
        else:
            tensors[name] = (tensor.shape, "BF16")
    return tensors


def dry_run(folder, values):
    index = SafetensorsIndex([])
    index.is_preview = True
    for name, (shape, dtype) in published_tensors(values).items():
        index._add(TensorEntry(Path("model.safetensors"), 0, name, tuple(shape), dtype))

    if values["model_type"] == "gemma4_text":
        values = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "text_config": values}
    source = ModelSource(write_config(values, folder))
    config = ModelConfig.read(source)
    checkpoint = SafetensorsCheckpoint(index, read_quantization(source, config))
    loader = Loader(shared_kernels("reference", torch.bfloat16), checkpoint, is_dry_run=True)
    model = find_family(config)(config, loader)
    loader.checkpoint.check_all_used()
    refuse_unsupported(config)
    return model


# The sizes are those of the published files, less any towers and MTP layers.
@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("Qwen2.5-7B", 15.2),
        ("Mistral-7B-v0.1", 14.5),
        ("Qwen3-Next-80B-A3B", 159.4),
        ("Nemotron-3-Nano-30B-A3B", 63.2),
        ("Nemotron-3-Super-120B-A12B", 241.3),
        ("granite-4.0-h-tiny", 13.9),
        ("gpt-oss-120b", 65.3),
        ("gemma-4-E2B", 9.3),
        ("gemma-4-31B", 61.4),
    ],
)
def test_every_published_tensor_is_used(tmp_path, name, gigabytes):
    model = dry_run(tmp_path, SHAPES[name])
    assert model.builder.loader.nbytes == pytest.approx(gigabytes * 1e9, rel=0.01)


def test_flash_next_and_its_mtp_layer_use_every_published_tensor(tmp_path):
    model = dry_run(tmp_path, SHAPES["Qwen3.8-Flash-Next"])
    built = DrafterChoice(model.builder.config, "NEXTN", None, None, "auto", mixed=False).build(model)
    table = model.per_layer_embeddings[1].ngram_table.table

    assert sum(shard.nbytes for shard in table.shards) == pytest.approx(102.4e9, rel=0.01)
    assert model.builder.loader.nbytes == pytest.approx(251.5e9, rel=0.01)
    assert built.weight_bytes == pytest.approx(5.2e9, rel=0.01)
    assert model.cache_spec.token_bytes(torch.bfloat16) == 12 * (2 * 2 * 256 + 128 // 4) * 2


@pytest.mark.parametrize(
    ("name", "full_token_bytes", "window_bytes"),
    [
        ("gpt-oss-20b", 12 * 8 * 64 * 4, 12 * 8 * 64 * 4 * 128),
        ("gemma-4-26B-A4B", 5 * 2 * 512 * 4, 25 * 8 * 256 * 4 * 1024),
    ],
)
def test_a_long_request_holds_little_more_than_its_windows_need(tmp_path, name, full_token_bytes, window_bytes):
    spec = dry_run(tmp_path, SHAPES[name]).cache_spec
    needed_bytes = CONTEXT * full_token_bytes + window_bytes
    held_bytes = CONTEXT * spec.token_bytes(torch.bfloat16) + spec.window_bytes()
    assert needed_bytes <= held_bytes < 1.02 * needed_bytes
