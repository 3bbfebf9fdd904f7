"""The flags that Qwen's model cards give for SGLang and vLLM start a small model of the same kind."""

import gc
import json
import shlex

import pytest
import torch
from safetensors.torch import load_file

from longstride import SamplingParams
from longstride.cli import main
from longstride.kernels.weights import WeightFormat
from tests.checkpoint.writers import fp8_blocks, gptq, quantize_folder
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
YARN = {"rope_type": "yarn", "rope_theta": 10000000, "partial_rotary_factor": 0.25, "factor": 4.0}
YARN |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "original_max_position_embeddings": CONTEXT}
LONG = shlex.quote(json.dumps({"text_config": {"rope_parameters": YARN}}))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Qwen3.5-35B-A3B's layout with its MTP layer, in bf16 and with GPTQ and FP8 experts."""
    root = tmp_path_factory.mktemp("models")
    for name, writer in {"bf16": None, "gptq": gptq(sym=True), "fp8": fp8_blocks(32)}.items():
        settings = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": CONTEXT, "dtype": torch.bfloat16}
        write_checkpoint(folder := root / name, "qwen3_5_moe_multimodal", **settings)
        stored, prefix = load_file(folder / "model.safetensors"), "model.language_model.layers.1."
        layer = {key.replace(prefix, "mtp.layers.0."): x for key, x in stored.items() if key.startswith(prefix)}
        add_tensors(folder, layer | {key: x for key, x in new_mtp().items() if ".layers." not in key})
        if writer:
            quantize_folder(folder, writer.config, lambda key, writer=writer: ".experts." in key and writer)
        save(byte_level(), folder)
    yield root
    gc.unfreeze()


@pytest.fixture
def start(models, monkeypatch):
    """Loads what a line asks for and answers a chat, in place of listening for one."""

    def run(line, model="bf16"):
        seen = {}

        def serve(pipeline, listener, settings):
            prompt = pipeline.inputs.encode_chat([{"role": "user", "content": "the fox"}])
            answer = pipeline.inputs.prepare_one(prompt, SamplingParams(max_tokens=4, ignore_eos=True))
            pipeline.run([answer], lambda piece: None)
            engine = pipeline.client.engine
            seen.update(names=list(settings.model_names), keys=list(settings.api_keys))
            seen.update(context=engine.info.max_model_len, tokens=answer.num_output_tokens)
            seen.update(
                drafter=engine.speculator.drafter, formats=engine.model.build.loader.formats, options=engine.options
            )

        monkeypatch.setattr("longstride.server.lifecycle.serve", serve)
        words = [str(models / model) if word == "MODEL" else word for word in shlex.split(line)]
        assert main(["serve", *words, "--port", "0", "--threads", "1", "--max-num-seqs", "2"]) == 0
        assert seen["tokens"] == 4
        return seen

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
def test_plain_tools_and_text_only(start, line):
    assert start(line)["context"] == CONTEXT


@pytest.mark.parametrize(("line", "drafts"), [(f"{SGLANG} {SGLANG_MTP}", 3), (f"{VLLM} {VLLM_MTP}", 2)])
@pytest.mark.parametrize(
    ("model", "flags", "format"),
    [
        ("bf16", "", WeightFormat.BFLOAT16),
        ("gptq", "--quantization moe_wna16", WeightFormat.INT4),
        ("fp8", "", WeightFormat.FP8_W8A8),
    ],
)
def test_mtp_on_each_release(start, line, drafts, model, flags, format):
    seen = start(f"{line} {flags}", model)
    assert (seen["drafter"].algorithm, seen["drafter"].num_drafts) == ("NEXTN", drafts) and format in seen["formats"]


@pytest.mark.parametrize(
    "line",
    [
        f"{SGLANG} --json-model-override-args {LONG} --context-length 1010000",
        f"{VLLM} --hf-overrides {LONG} --max-model-len 1010000",
    ],
)
def test_yarn_reaches_a_million_tokens(start, line):
    assert start(line)["context"] == 1010000


def test_two_ranks(start):
    assert (
        start(f"{SGLANG} {SGLANG_MTP} --tp-size 2 --ep-size 2 --quantization moe_wna16", "gptq")["options"].tp_size == 2
    )


def test_several_names_and_keys(start, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "usual")
    seen = start("MODEL --served-model-name a b --api-key x y --max-model-len 1k")
    assert (seen["names"], seen["keys"]) == (["a", "b"], ["x", "y"])
    seen = start("--served-model-name a MODEL --max-model-len 1k")
    assert (seen["names"], seen["keys"]) == (["a"], ["usual"])
