"""The flags that Qwen's model cards give for SGLang and vLLM start a small model of the same kind."""

import gc
import json
import shlex
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from longstride import SamplingParams
from longstride.cli import main
from longstride.kernels.weights import WeightFormat
from tests.checkpoint.quantization.writers import fp8_blocks, gptq, quantize_folder
from tests.checkpoints import write_checkpoint
from tests.frontend.vocabularies import VOCAB_SIZE, byte_level, save
from tests.speculation.drafters import add_tensors, new_mtp

CONTEXT = 262144
SGLANG = f"--model-path MODEL --tp-size 1 --mem-fraction-static 0.8 --context-length {CONTEXT} --reasoning-parser qwen3"
VLLM = f"MODEL --tensor-parallel-size 1 --max-model-len {CONTEXT} --reasoning-parser qwen3"
SGLANG_MTP = (
    "--speculative-algo NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
)
VLLM_MTP = """--speculative-config '{"method":"qwen3_next_mtp","num_speculative_tokens":2}'"""
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000000,
    "partial_rotary_factor": 0.25,
    "factor": 4.0,
    "mrope_interleaved": True,
    "mrope_section": [11, 11, 10],
    "original_max_position_embeddings": CONTEXT,
}
YARN_OVERRIDE = shlex.quote(json.dumps({"text_config": {"rope_parameters": YARN}}))


def add_mtp_layer(folder):
    """Adds an MTP layer whose decoder layer is a copy of the model's second."""
    prefix = "model.language_model.layers.1."
    tensors = {name: tensor for name, tensor in new_mtp().items() if ".layers." not in name}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.startswith(prefix):
            tensors[name.replace(prefix, "mtp.layers.0.")] = tensor
    add_tensors(folder, tensors)


def write_small_qwen(folder, expert_writer=None):
    write_checkpoint(
        folder,
        "qwen3_5_moe_multimodal",
        vocab_size=VOCAB_SIZE,
        max_position_embeddings=CONTEXT,
        dtype=torch.bfloat16,
    )
    add_mtp_layer(folder)
    if expert_writer:
        quantize_folder(folder, expert_writer.config, lambda name: expert_writer if ".experts." in name else None)
    save(byte_level(), folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Writes Qwen3.5-35B-A3B's layout with its MTP layer: in bf16, with GPTQ experts and with FP8 experts."""
    root = tmp_path_factory.mktemp("models")
    write_small_qwen(root / "bf16")
    write_small_qwen(root / "gptq", gptq(sym=True))
    write_small_qwen(root / "fp8", fp8_blocks(32))
    yield root
    gc.unfreeze()


@pytest.fixture
def start(models, monkeypatch):
    """Loads what a line asks for, completes one chat in place of listening for one, and returns what was loaded."""

    def run(line, model="bf16"):
        started = SimpleNamespace()

        def complete_one_chat(front_end, listener, settings):
            prompt = front_end.inputs.encode_chat([{"role": "user", "content": "the fox"}])
            state = front_end.inputs.prepare_one(prompt, SamplingParams(max_tokens=4, ignore_eos=True))
            front_end.run([state], lambda delta: None)

            engine = front_end.client.engine
            started.num_output_tokens = state.num_output_tokens
            started.settings = settings
            started.options = engine.options
            started.max_model_len = engine.info.max_model_len
            started.drafter = engine.speculator.drafter
            started.weight_formats = engine.model.builder.loader.bytes_by_format

        monkeypatch.setattr("longstride.server.lifecycle.serve", complete_one_chat)
        argv = [str(models / model) if word == "MODEL" else word for word in shlex.split(line)]
        assert main(["serve", *argv, "--port", "0", "--threads", "1", "--max-num-seqs", "2"]) == 0
        assert started.num_output_tokens == 4
        return started

    return run


@pytest.mark.parametrize(
    "line",
    [
        SGLANG,
        f"{SGLANG} --tool-call-parser qwen3_coder",
        VLLM,
        f"{VLLM} --enable-auto-tool-choice --tool-call-parser qwen3_coder",
        f"{VLLM} --language-model-only",
        f"""{VLLM} --media-io-kwargs '{{"video": {{"num_frames": -1}}}}'""",
    ],
)
def test_the_plain_tool_calling_and_text_only_lines_start(start, line):
    assert start(line).max_model_len == CONTEXT


@pytest.mark.parametrize(("line", "num_drafts"), [(f"{SGLANG} {SGLANG_MTP}", 3), (f"{VLLM} {VLLM_MTP}", 2)])
@pytest.mark.parametrize(
    ("model", "flags", "weight_format"),
    [
        ("bf16", "", WeightFormat.BFLOAT16),
        ("gptq", "--quantization moe_wna16", WeightFormat.INT4),
        ("fp8", "", WeightFormat.FP8_W8A8),
    ],
)
def test_mtp_starts_in_each_published_format(start, line, num_drafts, model, flags, weight_format):
    started = start(f"{line} {flags}", model)
    assert started.drafter.algorithm == "NEXTN"
    assert started.drafter.num_drafts == num_drafts
    assert weight_format in started.weight_formats


@pytest.mark.parametrize(
    "line",
    [
        f"{SGLANG} --json-model-override-args {YARN_OVERRIDE} --context-length 1010000",
        f"{VLLM} --hf-overrides {YARN_OVERRIDE} --max-model-len 1010000",
    ],
)
def test_yarn_reaches_a_million_tokens(start, line):
    assert start(line).max_model_len == 1010000


def test_the_tensor_parallel_line_starts_two_ranks(start):
    started = start(f"{SGLANG} {SGLANG_MTP} --tp-size 2 --ep-size 2 --quantization moe_wna16", "gptq")
    assert started.options.tp_size == 2
    assert started.options.ep_size == 2
