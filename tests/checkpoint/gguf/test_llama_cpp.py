"""Files that llama.cpp's own tools write. LLAMA_CPP names its source, with the programs in build/bin."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file

from longstride.checkpoint.source import ModelSource
from longstride.frontend.tokenizer import Tokenizer
from tests.checkpoint.gguf.files import add_mtp
from tests.checkpoint.gguf.test_weights import FLOATS, JOBS, WIDE, WIDE_DELTA, WIDE_EXPERTS, gap
from tests.checkpoints import SMOLLM, edit_json, write_checkpoint
from tests.engines import answers, new_engine

ROOT = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = [pytest.mark.hub, pytest.mark.skipif(not os.environ.get("LLAMA_CPP"), reason="needs LLAMA_CPP")]

MODELS = {
    "llama": ("llama", WIDE | FLOATS["llama3.2-rope"][1] | {"attention_bias": True}, ["--fuse-qkv"]),
    "qwen3": ("qwen3", FLOATS["qwen3-yarn"][1] | WIDE, []),
    "qwen3-moe": ("qwen3_moe", WIDE | WIDE_EXPERTS | {"norm_topk_prob": True}, []),
    "qwen3.5": ("qwen3_5", WIDE_DELTA | {"linear_key_head_dim": 128}, []),
    "qwen3.5-moe": ("qwen3_5_moe", WIDE_DELTA | WIDE_EXPERTS | {"linear_key_head_dim": 128}, []),
    "qwen3.5-moe-fused": ("qwen3_5_moe", WIDE_DELTA | WIDE_EXPERTS, ["--fuse-gate-up-exps"]),
    "granite": ("granitemoe", WIDE, []),
}


def run(program, *arguments):
    command = [sys.executable, ROOT / program] if program.endswith(".py") else [ROOT / "build/bin" / program]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.fixture(scope="module", params=MODELS)
def pair(request, tmp_path_factory):
    """The converter takes only tokenizers that it knows."""
    (family, sizes, flags), folder = MODELS[request.param], tmp_path_factory.mktemp("model")
    write_checkpoint(folder, family, **sizes | {"vocab_size": 49152, "tie_word_embeddings": True})
    if family.startswith("qwen3_5"):
        add_mtp(folder)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(ModelSource(SMOLLM).require(file), folder)
    unused = {"AutoTokenizer": ["unused.Tokenizer", None]}  # without one, transformers forces the family's class
    edit_json(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend", auto_map=unused)
    run("convert_hf_to_gguf.py", folder, "--outtype", "f32", "--outfile", folder / "F32.gguf", *flags)
    return folder, folder / "F32.gguf"


def test_a_converted_file_agrees_with_its_checkpoint(pair):
    folder, file = pair
    engine, original = (new_engine(model, "reference", speculative_algorithm="auto") for model in (file, folder))
    assert engine.speculator.drafter.algorithm == original.speculator.drafter.algorithm
    assert gap(engine, original).max() < 1e-4
    checkpoint = ModelSource(file).gguf.checkpoint("")
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.startswith("mtp."):
            assert torch.allclose(checkpoint.tensor(name, tuple(tensor.shape)), tensor, rtol=0, atol=1e-6), name


@pytest.mark.parametrize("kind", ["Q3_K_M", "Q4_K_M", "Q5_K_M", "MXFP4_MOE"])
def test_a_quantised_file_agrees_with_its_own_floats_and_its_parts(pair, tmp_path, kind):
    file, floats = tmp_path / "x.gguf", tmp_path / "floats.gguf"
    run("llama-quantize", pair[1], file, kind, "1")
    shutil.copy(pair[1], floats)
    quantised = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for tensor in gguf.GGUFReader(floats, "r+").tensors:
        tensor.data[...] = gguf.dequantize(quantised[tensor.name].data, quantised[tensor.name].tensor_type)
    assert gap(new_engine(file, "reference", dtype="float32"), new_engine(floats, "reference")).max() < 1e-4
    run("llama-gguf-split", "--split-max-tensors", "9", file, tmp_path / f"x-{kind}")
    assert answers(new_engine(f"{tmp_path}:{kind}"), JOBS) == answers(new_engine(file), JOBS)


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "qwen2", "qwen35", "refact", "starcoder", "gpt-2"])
def test_real_vocabularies_give_the_same_ids(tmp_path, name):
    file = ROOT / f"models/ggml-vocab-{name}.gguf"
    cases = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    tokenizer, chance = Tokenizer(ModelSource(file)), random.Random(0)
    pieces = [*"".join(cases), *cases, *tokenizer.named_tokens.values(), "'S", "e\u0301", "\r\n", " " * 37]
    text = "".join([*cases, *chance.choices(pieces, k=20_000), Path(__file__).read_text()])
    (tmp_path / "text").write_bytes(text.encode())
    ids = run("llama-tokenize", "-m", file, "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable")
    assert tokenizer.encode(text) == json.loads(ids)
