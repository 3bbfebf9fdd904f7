"""A model that cannot be served is refused from its headers, before its weights are downloaded."""

import json
import re

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError
from longstride.kernels.cpu import CpuKernels
from longstride.platform.memory import Memory
from tests.checkpoint.formats.gguf.cases import FLOAT_MODELS, WIDE
from tests.checkpoint.formats.gguf.converter import convert, write_pair
from tests.checkpoint.helpers import assert_refused, edit_tensors, read_tensors, short_outputs
from tests.checkpoint.quantization.writers import gptq, matching, quantize_folder
from tests.checkpoints import edit_json, write_checkpoint
from tests.deepseek import write_deepseek
from tests.engines import new_engine

REPO = "owner/model"
SMALL = {"context_length": 64, "max_running_requests": 1, "mem_fraction_static": 1.0}
FIRST_GGUF_READ = 2**16


def header_bytes(path):
    return 8 + int.from_bytes(path.read_bytes()[:8], "little")


def assert_only_headers_were_served(hub, folder):
    for path in folder.glob("*.safetensors"):
        assert hub.bytes_served[path.name] == header_bytes(path)


def limit_memory(monkeypatch, num_bytes):
    monkeypatch.setattr(CpuKernels, "memory", lambda *_: Memory(total=num_bytes, free=num_bytes))


def split_in_two(folder):
    tensors = read_tensors(folder)
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({name: tensor for name, tensor in tensors.items() if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_an_unsupported_quantization_is_refused_before_any_weight_is_requested(model_copy, hub):
    edit_json(model_copy / "config.json", quantization_config={"quant_method": "hqq"})
    hub.publish(REPO, model_copy)

    assert_refused(REPO, "quant_method hqq, which is not supported")

    assert any(path.endswith("config.json") for path in hub.requested_paths)
    assert not any("safetensors" in path for path in hub.requested_paths)


def test_an_unknown_tensor_is_refused_from_the_headers(model_copy, hub):
    with edit_tensors(model_copy) as tensors:
        tensors["model.language_model.extra.weight"] = torch.ones(4)
    split_in_two(model_copy)
    hub.publish(REPO, model_copy)

    assert_refused(REPO, "extra.weight is not used")

    assert_only_headers_were_served(hub, model_copy)


@pytest.mark.parametrize("content", [b"", b"\xff" * 64, b"\x02\0\0\0\0\0\0\0[]"])
def test_a_damaged_header_is_named(model_copy, hub, content):
    (model_copy / "model.safetensors").write_bytes(content)
    hub.publish(REPO, model_copy)

    assert_refused(REPO, "model.safetensors is damaged on the hub")


def test_a_model_that_will_not_fit_is_refused_with_a_flag_that_works(model_copy, hub, monkeypatch):
    weight_bytes = new_engine(model_copy).weight_bytes
    limit_memory(monkeypatch, weight_bytes)
    hub.publish(REPO, model_copy)

    assert_refused(REPO, "too little memory.*use --quantization int8", **SMALL)

    assert_only_headers_were_served(hub, model_copy)
    new_engine(REPO, quantization="int8", **SMALL)


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_model_that_passes_is_downloaded_and_then_needs_no_request(model_copy, hub, monkeypatch, serves_ranges):
    with edit_tensors(model_copy) as tensors:  # these are values that a dry run reads
        [k_proj, *_] = [name for name in tensors if name.endswith("self_attn.k_proj.weight") and "mtp" not in name]
        for kv in "kv":
            tensors[k_proj.replace("k_proj.weight", f"{kv}_scale")] = torch.tensor(0.5)
        tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].flip(0)
    split_in_two(model_copy)
    hub.serves_ranges = serves_ranges
    hub.publish(REPO, model_copy)

    assert short_outputs(REPO) == short_outputs(model_copy)

    hub.requested_paths.clear()
    new_engine(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    new_engine(REPO)
    assert not hub.requested_paths


@pytest.mark.parametrize("case", ["reordered inputs", "index and host tables"])
def test_tensors_whose_values_are_checked_do_not_fail_before_the_download(hub, tmp_path, case):
    folder = tmp_path / "model"
    if case == "reordered inputs":
        writer = gptq(desc_act=True, seed=1)
        write_checkpoint(folder, "llama")
        quantize_folder(folder, writer.config, matching("_proj", writer))
    else:
        folder.mkdir()
        write_deepseek(folder, "v41", quantized=True)
    hub.publish(REPO, folder)

    assert short_outputs(REPO) == short_outputs(folder)


def test_a_gguf_file_that_will_not_fit_is_refused_with_the_largest_that_does(hub, tmp_path, monkeypatch):
    checkpoint, _ = write_pair(tmp_path / "pair", "llama", "Q8_0", sizes=WIDE)
    folder = tmp_path / "repo"
    folder.mkdir()
    for file_type in ("F32", "Q8_0", "Q4_0"):
        convert(checkpoint, folder / f"Tiny-{file_type}.gguf", "llama", file_type)
    limit_memory(monkeypatch, (folder / "Tiny-F32.gguf").stat().st_size // 2)
    hub.publish(REPO, folder)

    with pytest.raises(LongstrideError, match="too little memory") as caught:
        new_engine(f"{REPO}:F32", **SMALL)

    assert hub.bytes_served == {"Tiny-F32.gguf": FIRST_GGUF_READ, "Tiny-Q8_0.gguf": FIRST_GGUF_READ}
    advised = re.search(r"use (\S+);", str(caught.value))[1]
    assert advised == f"{REPO}:Tiny-Q8_0.gguf"
    new_engine(advised, **SMALL)


def test_a_long_gguf_header_and_ropes_divisors_are_read_in_ranges(hub, tmp_path):
    family, sizes = FLOAT_MODELS["llama3.2-rope"]
    checkpoint, _ = write_pair(tmp_path / "pair", family, "F32", sizes=sizes | WIDE)
    folder = tmp_path / "repo"
    folder.mkdir()
    template = "long " * FIRST_GGUF_READ
    convert(checkpoint, folder / "Tiny-F32.gguf", family, "F32", metadata={"tokenizer.chat_template": template})
    hub.publish(REPO, folder)

    config = ModelSource(f"{REPO}:F32").read_json("config.json")

    assert config == ModelSource(folder / "Tiny-F32.gguf").read_json("config.json")
    assert config["rope_parameters"]["rope_type"] == "llama3"
    assert hub.bytes_served["Tiny-F32.gguf"] < (folder / "Tiny-F32.gguf").stat().st_size / 2
