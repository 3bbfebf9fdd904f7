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
from tests.frontend.vocabularies import save, sentencepiece
from tests.models.test_mamba2 import add_nemotron_mtp
from tests.models.test_qwen4 import add_qwen4_mtp

LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = [pytest.mark.hub, pytest.mark.skipif(not os.environ.get("LLAMA_CPP"), reason="needs LLAMA_CPP")]


class Conversion(NamedTuple):
    family: str
    sizes: dict
    flags: tuple[str, ...] = ()


NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 256}
ONLY_ATTENTION = {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"}
NEMOTRON_MOE = {
    "layers_block_type": ["linear_attention", "moe", "full_attention"],
    "moe_latent_size": 32,
    "num_nextn_predict_layers": 1,
}
GEMMA_VOCAB_SIZE = 290
REJOINED_WEIGHTS = ("fc_embedding.weight", "fc_hidden.weight", "index_qk_proj.weight")  # these keep other names
CONVERSIONS = {
    "llama": Conversion(
        "llama", WIDE | FLOAT_MODELS["llama3.2-rope"].sizes | {"attention_bias": True}, ("--fuse-qkv",)
    ),
    "qwen3": Conversion("qwen3", FLOAT_MODELS["qwen3-yarn"].sizes | WIDE),
    "qwen3-moe": Conversion("qwen3_moe", WIDE | WIDE_EXPERTS | {"norm_topk_prob": True}),
    "qwen3.5": Conversion("qwen3_5", WIDE_GDN | {"linear_key_head_dim": 128}),
    "qwen3.5-moe": Conversion("qwen3_5_moe", WIDE_GDN | WIDE_EXPERTS | {"linear_key_head_dim": 128}),
    "qwen3.5-moe-fused": Conversion("qwen3_5_moe", WIDE_GDN | WIDE_EXPERTS, ("--fuse-gate-up-exps",)),
    "qwen3-next": Conversion("qwen3_next", WIDE_GDN | WIDE_EXPERTS),
    "flash-next": Conversion("qwen4_exp", WIDE_GDN | WIDE_EXPERTS | {"ple_embed_dim": 640}),
    "granite": Conversion("granitemoe", WIDE),
    "granite-4": Conversion("granitemoehybrid", WIDE),
    "granite-4-dense": Conversion("granitemoehybrid", WIDE | NO_EXPERTS),
    "granite-4-attention": Conversion("granitemoehybrid", WIDE | NO_EXPERTS | ONLY_ATTENTION),
    "nemotron": Conversion("nemotron_h", WIDE | NEMOTRON_MOE),
    "qwen2": Conversion("qwen2", WIDE),
    "mistral": Conversion("mistral", WIDE | {"sliding_window": None}),
    "ministral-3": Conversion("ministral3", WIDE),
    "gemma4": Conversion("gemma4", WIDE | {"vocab_size_per_layer_input": GEMMA_VOCAB_SIZE}),
    "gemma4-moe": Conversion("gemma4_moe", WIDE | {"moe_intermediate_size": 256}),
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
    is_tied = conversion.family != "nemotron_h"
    is_gemma = conversion.family.startswith("gemma4")
    sizes = {"vocab_size": GEMMA_VOCAB_SIZE if is_gemma else 49152, "tie_word_embeddings": is_tied}
    write_checkpoint(folder, conversion.family, **conversion.sizes | sizes)
    if conversion.family.startswith(("qwen3_5", "qwen3_next")):
        add_mtp(folder)
    if conversion.family == "qwen4_exp":  # the converter knows only the published name of its attention layers
        add_qwen4_mtp(folder)
        edit_json(folder / "config.json", layer_types=["linear_attention", "full_attention"], mtp_num_hidden_layers=1)
    if conversion.family == "nemotron_h":
        add_nemotron_mtp(folder)
    if conversion.family == "granitemoehybrid":  # the converter knows only the published name of this type
        config_file = folder / "config.json"
        config_file.write_text(config_file.read_text().replace("full_attention", "attention"))

    # The converter accepts only tokenizers that it knows. Without an auto_map, transformers forces the family's class.
    if is_gemma:
        save(sentencepiece(), folder)
    else:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(ModelSource(SMOLLM).require(name), folder)
    runs_remote_code = conversion.family == "nemotron_h"  # the converter would then look for that module
    auto_map = {} if runs_remote_code else {"AutoTokenizer": ["unused.Tokenizer", None]}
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
        if name.startswith("mtp.") and not name.endswith(REJOINED_WEIGHTS):
            read = checkpoint.read_dequantized if expected.dim() == 2 else checkpoint.read_tensor
            tensor = read(name, tuple(expected.shape))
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
