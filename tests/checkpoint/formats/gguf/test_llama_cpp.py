"""Files that llama.cpp's own tools write. LLAMA_CPP names its source folder, with the programs in build/bin."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import gguf
import pytest
import torch

from longstride.checkpoint.source import ModelSource
from longstride.frontend.tokenization.tokenizer import Tokenizer
from tests.checkpoint.formats.gguf.cases import FLOAT_MODELS, JOBS, WIDE, WIDE_EXPERTS, WIDE_GDN, logprob_differences
from tests.checkpoint.formats.gguf.converter import add_mtp
from tests.checkpoint.helpers import read_tensors
from tests.checkpoints import SMOLLM, edit_json, write_checkpoint
from tests.engines import completions, new_engine

LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = [pytest.mark.hub, pytest.mark.skipif(not os.environ.get("LLAMA_CPP"), reason="needs LLAMA_CPP")]


class Conversion(NamedTuple):
    family: str
    sizes: dict
    flags: tuple[str, ...] = ()


CONVERSIONS = {
    "llama": Conversion(
        "llama", WIDE | FLOAT_MODELS["llama3.2-rope"].sizes | {"attention_bias": True}, ("--fuse-qkv",)
    ),
    "qwen3": Conversion("qwen3", FLOAT_MODELS["qwen3-yarn"].sizes | WIDE),
    "qwen3-moe": Conversion("qwen3_moe", WIDE | WIDE_EXPERTS | {"norm_topk_prob": True}),
    "qwen3.5": Conversion("qwen3_5", WIDE_GDN | {"linear_key_head_dim": 128}),
    "qwen3.5-moe": Conversion("qwen3_5_moe", WIDE_GDN | WIDE_EXPERTS | {"linear_key_head_dim": 128}),
    "qwen3.5-moe-fused": Conversion("qwen3_5_moe", WIDE_GDN | WIDE_EXPERTS, ("--fuse-gate-up-exps",)),
    "granite": Conversion("granitemoe", WIDE),
    "qwen2": Conversion("qwen2", WIDE),
    "gpt-oss": Conversion("gpt_oss", WIDE | {"swiglu_limit": 7.0}),
}


def run_tool(program, *args):
    command = [LLAMA_CPP / "build/bin" / program]
    if program.endswith(".py"):
        command = [sys.executable, LLAMA_CPP / program]
    process = subprocess.run([*command, *args], capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stderr[-2000:]
    return process.stdout


@pytest.fixture(scope="module", params=CONVERSIONS.values(), ids=CONVERSIONS)
def pair(request, tmp_path_factory):
    """A checkpoint and the float32 file that the converter makes of it."""
    conversion = request.param
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, conversion.family, **conversion.sizes | {"vocab_size": 49152, "tie_word_embeddings": True})
    if conversion.family.startswith("qwen3_5"):
        add_mtp(folder)

    # The converter accepts only tokenizers that it knows. Without an auto_map, transformers forces the family's class.
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(ModelSource(SMOLLM).require(name), folder)
    auto_map = {"AutoTokenizer": ["unused.Tokenizer", None]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend", auto_map=auto_map)

    file = folder / "F32.gguf"
    run_tool("convert_hf_to_gguf.py", folder, "--outtype", "f32", "--outfile", file, *conversion.flags)
    return folder, file


def test_a_converted_file_agrees_with_its_checkpoint(pair):
    folder, file = pair
    gguf_engine = new_engine(file, "reference", speculative_algorithm="auto")
    checkpoint_engine = new_engine(folder, "reference", speculative_algorithm="auto")

    assert gguf_engine.speculator.drafter.algorithm == checkpoint_engine.speculator.drafter.algorithm
    assert logprob_differences(gguf_engine, checkpoint_engine).max() < 1e-4

    checkpoint = ModelSource(file).gguf.open_checkpoint()
    for name, expected in read_tensors(folder).items():
        if name.startswith("mtp."):
            tensor = checkpoint.read_tensor(name, tuple(expected.shape))
            assert torch.allclose(tensor, expected, rtol=0, atol=1e-6), name


@pytest.mark.parametrize("file_type", ["Q3_K_M", "Q4_K_M", "Q5_K_M", "MXFP4_MOE"])
def test_a_quantized_file_agrees_with_its_own_floats_and_with_its_split_parts(pair, tmp_path, file_type):
    _, float32_file = pair
    file = tmp_path / "x.gguf"
    run_tool("llama-quantize", float32_file, file, file_type, "1")

    dequantized_file = shutil.copy(float32_file, tmp_path / "floats.gguf")
    quantized_tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for tensor in gguf.GGUFReader(dequantized_file, "r+").tensors:
        quantized = quantized_tensors[tensor.name]
        tensor.data[...] = gguf.dequantize(quantized.data, quantized.tensor_type)

    engine = new_engine(file, "reference", dtype="float32")
    assert logprob_differences(engine, new_engine(dequantized_file, "reference")).max() < 1e-4

    run_tool("llama-gguf-split", "--split-max-tensors", "9", file, tmp_path / f"x-{file_type}")
    assert completions(new_engine(f"{tmp_path}:{file_type}"), JOBS) == completions(new_engine(file), JOBS)


@pytest.mark.parametrize(
    "name", ["llama-bpe", "llama-spm", "qwen2", "qwen35", "refact", "starcoder", "gpt-2", "gemma-4"]
)
def test_real_vocabularies_give_llama_cpps_ids(tmp_path, name):
    file = LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(ModelSource(file))
    cases = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")

    pieces = [*"".join(cases), *cases, *tokenizer.named_tokens.values(), "'S", "e\u0301", "\r\n", " " * 37]
    random_pieces = random.Random(0).choices(pieces, k=20_000)
    text = "".join([*cases, *random_pieces, Path(__file__).read_text()])
    text_file = tmp_path / "text"
    text_file.write_bytes(text.encode())

    ids = run_tool("llama-tokenize", "-m", file, "-f", text_file, "--ids", "--no-escape", "--log-disable")
    assert tokenizer.encode(text) == json.loads(ids)
