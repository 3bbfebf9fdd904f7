"""A GGUF file gives the outputs of the checkpoint that holds the same numbers."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from longstride.bench.step import moe_layers
from longstride.checkpoint.source import ModelSource
from longstride.cli import main
from longstride.config.sampling_params import SamplingParams
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoint.formats.gguf.cases import (
    FLOAT_MODELS,
    GDN,
    JOBS,
    QUANTIZED_MODELS,
    UD_Q4_K_M,
    WIDE_EXPERTS,
    WIDE_GDN,
    logprob_differences,
)
from tests.checkpoint.formats.gguf.converter import convert, write_pair
from tests.checkpoint.helpers import prompt_logprobs, read_tensors
from tests.checkpoints import write_checkpoint
from tests.engines import completions, new_engine, random_prompt
from tests.kernels.harness import assert_near
from tests.models.test_qwen4 import add_qwen4_mtp
from tests.parallel.threads import threaded_engine
from tests.speculation.drafters import TARGET_SETTINGS, replace_proposals, true_sequences, write_drafter


def assert_same_logprobs(file, folder):
    gguf_engine = new_engine(file, "reference", dtype="float32")
    checkpoint_engine = new_engine(folder, "reference", dtype="float32")
    assert logprob_differences(gguf_engine, checkpoint_engine).max() < 1e-4


@pytest.mark.parametrize("model", FLOAT_MODELS.values(), ids=FLOAT_MODELS)
def test_the_converters_changes_are_undone(tmp_path, model):
    folder, file = write_pair(tmp_path, model.family, sizes=model.sizes)

    gguf_engine = new_engine(file, "reference")
    checkpoint_engine = new_engine(folder, "reference")

    assert logprob_differences(gguf_engine, checkpoint_engine).max() < 1e-4
    expected_frequencies = checkpoint_engine.model.rope.inv_freq
    assert torch.allclose(gguf_engine.model.rope.inv_freq, expected_frequencies, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["llama-bias", "qwen3.5-moe"])
def test_fused_tensors_are_split(tmp_path, name):
    model = FLOAT_MODELS[name]
    folder, file = write_pair(tmp_path, model.family, "Q8_0", sizes=model.sizes, fuse=True)
    assert_same_logprobs(file, folder)


@pytest.mark.parametrize("up_type", ["Q8_0", "Q4_0"])
def test_host_experts_of_two_types_take_the_memory_of_their_file(tmp_path, up_type):
    types = {"up_exps": up_type, "": "IQ4_NL"}
    folder, file = write_pair(tmp_path, "granitemoe", types, sizes={"intermediate_size": 64})
    engine = new_engine(file, cpu_moe_layers=1)

    for moe in moe_layers(engine.model):
        gate, up = moe.gate_up.halves
        num_weights = gate.num_experts * gate.out_features * gate.in_features
        assert gate.nbytes * 8 == num_weights * 4.5
        assert up.nbytes * 8 == num_weights * {"Q8_0": 8.5, "Q4_0": 4.5}[up_type]
    assert np.median(logprob_differences(engine, new_engine(folder, "reference"))) < 0.03


class QuantizedFile(NamedTuple):
    path: Path
    checkpoint_engine: object
    expected_formats: set[str]


@pytest.fixture(scope="module", params=QUANTIZED_MODELS.values(), ids=QUANTIZED_MODELS)
def quantized(request, tmp_path_factory):
    model = request.param
    folder, file = write_pair(tmp_path_factory.mktemp("pair"), model.family, model.types, sizes=model.sizes)
    return QuantizedFile(file, new_engine(folder, "reference"), model.formats)


def quantized_formats(engine):
    return {format.value for format in engine.model.builder.loader.bytes_by_format} - {"float32"}


@pytest.mark.parametrize("backend", ["reference", *ISAS[:1], TRITON_ON_GPU])
def test_quantized_weights_stay_packed(quantized, backend):
    engine = new_engine(quantized.path, backend, dtype="float32")

    assert quantized_formats(engine) == quantized.expected_formats
    differences = logprob_differences(engine, quantized.checkpoint_engine)
    if backend == "reference":
        assert differences.max() < 1e-4
    else:  # these round activations to 8 bits
        assert np.median(differences) < 0.03


def test_weights_stay_packed_when_tp_shards_cut_through_blocks(quantized):
    with threaded_engine(quantized.path, "reference", tp=2, dtype="float32") as engine:
        assert quantized_formats(engine) == quantized.expected_formats
        assert logprob_differences(engine, quantized.checkpoint_engine).max() < 2e-4


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
def test_a_mix_of_types_matches_transformers_and_keeps_its_bits_in_a_batch_with_drafts(tmp_path, backend):
    folder, file = write_pair(tmp_path, "qwen3_5", UD_Q4_K_M, sizes=WIDE_GDN)
    prompts = [random_prompt(length, seed=length) * 3 for length in (3, 7, 15)]
    jobs = [(prompt, SamplingParams(max_tokens=12, seed=1, logprobs=2)) for prompt in prompts]

    plain = new_engine(file, backend)
    alone = [completions(plain, [job])[0] for job in jobs]
    drafting = new_engine(file, backend, speculative_algorithm="NGRAM", speculative_verify="fixed")
    replace_proposals(drafting, true_sequences(plain, jobs), 0.7)
    assert completions(drafting, jobs) == alone

    prompt = torch.tensor(JOBS[0][0])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(prompt[None]).logits[0]
    expected = logits.log_softmax(1)[:-1].gather(1, prompt[1:, None]).flatten().numpy()
    assert np.median(abs(prompt_logprobs(plain, JOBS)[:-1] - expected)) < 0.03


def test_a_weight_that_no_packed_format_holds_is_dequantized(tmp_path, caplog):
    sizes = WIDE_GDN | WIDE_EXPERTS | {"linear_num_value_heads": 16, "linear_value_head_dim": 16}
    folder, file = write_pair(tmp_path, "qwen3_5_moe", "Q4_K", sizes=sizes)

    assert_same_logprobs(file, folder)
    assert "out_proj.weight has groups that no kernel takes" in caplog.text


@pytest.mark.parametrize(("type_name", "dtype"), [("BF16", "bfloat16"), ("F16", "float16")])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_16_bit_file_gives_the_same_bits_as_its_checkpoint(tmp_path, type_name, dtype, quantization):
    folder, file = write_pair(tmp_path, "llama", type_name)

    gguf_engine = new_engine(file, quantization=quantization)
    checkpoint_engine = new_engine(folder, dtype=dtype, quantization=quantization)

    assert completions(gguf_engine, JOBS) == completions(checkpoint_engine, JOBS)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_mtp_layer_is_read_and_drafts(tmp_path, family):
    folder, file = write_pair(tmp_path, family, "Q8_0", sizes=GDN, mtp=True)

    checkpoint = ModelSource(file).gguf.open_checkpoint()
    for name, expected in read_tensors(folder).items():
        read = checkpoint.read_dequantized if expected.dim() == 2 else checkpoint.read_tensor
        assert torch.allclose(read(name, tuple(expected.shape)), expected, rtol=0, atol=1e-6), name

    engine = new_engine(file, speculative_algorithm="auto")
    jobs = [([1, 2], SamplingParams(max_tokens=9, seed=0))]
    assert engine.speculator.drafter.algorithm == "NEXTN"
    assert completions(engine, jobs) == completions(new_engine(file), jobs)


def test_flash_nexts_quantized_table_and_joined_matrices_are_read(tmp_path, capsys):
    folder = tmp_path / "model"
    write_checkpoint(folder, "qwen4_exp", ple_embed_dim=256, **GDN)
    tensors = add_qwen4_mtp(folder)
    file = convert(folder, tmp_path / "model.gguf", "qwen4_exp", {"per_layer": "IQ4_NL", "": "Q8_0"}, fuse=True)
    assert_same_logprobs(file, folder)
    assert_check_command_passes(file, capsys, "--speculative-algorithm", "none")

    engine = new_engine(file, "reference", dtype="float32", speculative_algorithm="auto", speculative_mix="none")
    drafter = engine.speculator.drafter
    for weight, name in [(drafter.fc_embedding, "embedding"), (drafter.fc_hidden, "hidden")]:
        assert_near(engine.runner.kernels.unpack(weight), tensors[f"mtp.fc_{name}.weight"], 0.01)


def assert_check_command_passes(file, capsys, *flags):
    assert main(["check", str(file), "--threads", "1", "--context-length", "256", *flags]) == 0
    findings = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["ok", "transformers"] in findings


@pytest.mark.parametrize("name", ["llama3.2-rope", "qwen3-moe", "qwen3.5-moe", "granite"])
def test_the_check_command_compares_a_file_with_transformers(tmp_path, capsys, name):
    model = FLOAT_MODELS[name]
    _, file = write_pair(tmp_path, model.family, sizes=model.sizes)
    assert_check_command_passes(file, capsys, "--speculative-algorithm", "none")


def test_the_check_command_accepts_a_file_with_a_drafter(tmp_path, capsys):
    _, file = write_pair(tmp_path, "qwen3_5", sizes=TARGET_SETTINGS)
    write_drafter(tmp_path / "drafter", "dflash-early")
    assert_check_command_passes(file, capsys, "--speculative-draft-model-path", str(tmp_path / "drafter"))
