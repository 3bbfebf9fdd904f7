"""Checkpoints that NVIDIA's Model Optimizer itself writes. These run after `pip install nvidia-modelopt accelerate`."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.checkpoint.helpers import read_tensors
from tests.checkpoint.quantization.test_models import assert_matches_transformers
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import new_engine

quantization = pytest.importorskip("modelopt.torch.quantization")
export = pytest.importorskip("modelopt.torch.export")

FP8_ATTENTION = [
    {"quantizer_name": f"*{module}.{operand}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
    for module in ("self_attn.?_proj", "linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.out_proj")
    for operand in ("weight", "input")
]


def export_quantized(folder, family, recipe_name, extra_rules):
    source = folder / "source"
    write_checkpoint(source, family, dtype=torch.bfloat16, hidden_size=128)
    [architecture] = transformers.AutoConfig.from_pretrained(source).architectures
    model = getattr(transformers, architecture).from_pretrained(source, dtype=torch.bfloat16)

    recipe = copy.deepcopy(getattr(quantization, recipe_name))
    recipe["quant_cfg"] += extra_rules
    quantization.quantize(model, recipe, lambda model: model(torch.randint(0, 100, (4, 64))))
    export.export_hf_checkpoint(model, export_dir=folder / "quantized")
    return folder / "quantized"


def write_floats(folder):
    """Returns a folder with the weights as Model Optimizer decodes them."""
    stored = read_tensors(folder)
    floats = {name: tensor for name, tensor in stored.items() if not name.endswith(("_scale", "_scale_2"))}
    for name, tensor in floats.items():
        if tensor.dtype == torch.uint8:
            packed = quantization.qtensor.NVFP4QTensor((len(tensor), 2 * tensor.shape[1]), torch.float32, tensor)
            scales = {"scale": stored[f"{name}_scale"], "double_scale": stored[f"{name}_scale_2"]}
            floats[name] = packed.dequantize(block_sizes={-1: 16}, **scales)
        elif tensor.dtype == torch.float8_e4m3fn:
            floats[name] = tensor.float() * stored[f"{name}_scale"].reshape(-1, 1)

    float_folder = folder.with_name("floats")
    float_folder.mkdir()
    save_file(floats, float_folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    edit_json(float_folder / "config.json", **config)
    return float_folder


@pytest.mark.parametrize(
    ("family", "recipe_name", "extra_rules", "formats"),
    [
        ("llama", "FP8_DEFAULT_CFG", [], {"fp8"}),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN_CFG", [], {"fp8"}),
        ("llama", "W4A16_NVFP4_CFG", [], {"nvfp4"}),
        ("qwen3_moe", "NVFP4_DEFAULT_CFG", [], {"nvfp4"}),
        ("qwen3_5_multimodal", "NVFP4_DEFAULT_CFG", FP8_ATTENTION, {"nvfp4", "fp8"}),
        ("qwen3_5_moe_multimodal", "NVFP4_DEFAULT_CFG", FP8_ATTENTION, {"nvfp4", "fp8"}),
    ],
)
def test_an_exported_model_stays_packed_and_matches_transformers(tmp_path, family, recipe_name, extra_rules, formats):
    folder = export_quantized(tmp_path, family, recipe_name, extra_rules)

    loader = new_engine(folder, dtype="float32").model.builder.loader
    assert {format.value for format in loader.bytes_by_format} == formats | {"float32"}
    assert_matches_transformers(folder, write_floats(folder))


def test_an_exported_models_kv_scales_make_the_cache_fp8(tmp_path):
    folder = export_quantized(tmp_path, "llama", "FP8_DEFAULT_CFG", quantization.FP8_KV_CFG["quant_cfg"])
    stored = read_tensors(folder)

    scales = new_engine(folder).model.builder.loader.kv_scales("model.layers.0.self_attn")

    assert scales == tuple(stored[f"model.layers.0.self_attn.{name}_proj.{name}_scale"].item() for name in "kv")
