"""A GGUF file gives the answers of the checkpoint that holds the same numbers."""

import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from longstride.checkpoint.gguf.blocks import PACKINGS
from longstride.checkpoint.source import ModelSource
from longstride.cli import main
from longstride.config.sampling_params import SamplingParams
from longstride.kernels.weights import WeightFormat, dequantize
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoint.gguf.files import encode, write_pair
from tests.engines import answers, new_engine, random_prompt
from tests.models.test_against_transformers import SHAPES
from tests.parallel.test_split_formats import scores
from tests.parallel.threads import threaded_engine
from tests.speculation.drafters import TARGET, write_drafter

JOBS = [(random_prompt(40), SamplingParams(max_tokens=1, temperature=0, logprobs=0, prompt_logprobs=0))]
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 32}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
WIDE_DELTA = WIDE | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 128}
WIDE_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
MEDIUM = {r"^output|_v\.|down": "Q6_K", "ssm_out|attn_qkv": "Q5_K", "alpha|beta": "F32", "": "Q4_K"}
GROWTH = {"Q5_0": 1.18, "Q4_1": 1.1, "Q5_1": 1.083, "Q4_K": 1.028, "Q5_K": 1.023, "Q3_K": 1.91, "IQ4_NL": 1.89}

FLOATS = {
    "llama-bias": ("llama", {"attention_bias": True}),
    "llama-linear-rope": SHAPES["llama-linear-rope"],
    "llama3-rope": ("llama", {"head_dim": 64, "rope_parameters": SHAPES["llama3-rope"][1]["rope_parameters"]}),
    "llama3.2-rope": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}}),
    "qwen3-yarn": SHAPES["qwen3-yarn"],
    "qwen3-moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3.5-tied": ("qwen3_5", DELTA | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe", DELTA),
    "granite": ("granitemoe", {}),
}
# With the formats that they are held in, beside the routers' floats.
QUANTISED = {
    "llama": ("llama", WIDE, MEDIUM, "int4-k int6-k"),
    "qwen3.5-moe": ("qwen3_5_moe", WIDE_DELTA | WIDE_EXPERTS, MEDIUM, "int4-k int5-k int6-k"),
    "qwen3-gate-unlike-up": ("qwen3", WIDE, {"gate": "Q4_K", "": "Q5_K"}, "int5-k"),
    "qwen3.5-small-blocks": (
        "qwen3_5",
        DELTA,
        {"down": "Q4_1", "ssm_out": "Q5_1", "embd": "Q8_0", "attn": "Q5_0", "": "Q4_0"},
        "int4 int6 int8 int4-k int5-k",
    ),
    "granite": ("granitemoe", {"intermediate_size": 64}, {"exps": "MXFP4", "": "Q8_0"}, "mxfp4 int8"),
}


def gap(engine, other):
    return abs(scores(engine, JOBS) - scores(other, JOBS))


@pytest.mark.parametrize("name", PACKINGS)
def test_blocks_are_taken_apart_without_loss(name):
    kind = gguf.GGMLQuantizationType[name]
    stored = encode(torch.randn(5, 512).numpy() / 50, kind)
    rows = PACKINGS[name].rows(torch.from_numpy(stored))
    assert np.array_equal(dequantize(*rows).numpy(), gguf.dequantize(stored, kind))
    format, group, nbytes, _ = PACKINGS[name]
    assert torch.equal(PACKINGS[name].rows(torch.from_numpy(stored[:1, :nbytes])).values, rows.values[:1, :group])
    assert [part.shape for part in rows if part is not None] == format.shapes(5, 512, group)
    assert format.nbytes(5, 512, group) / stored.nbytes == pytest.approx(GROWTH.get(name, 1), abs=0.005)


def test_a_type_that_takes_far_more_memory_is_named(tmp_path, caplog):
    types = {"down": "Q3_K", "attn": "IQ4_NL", "": "Q5_0"}
    folder, file = write_pair(tmp_path, "llama", types, sizes=WIDE)
    assert gap(new_engine(file, "reference", dtype="float32"), new_engine(folder, "reference")).max() < 1e-4
    assert re.findall(r"(\w+) weights take 1.9 times", caplog.text) == ["IQ4_NL", "Q3_K"]


@pytest.mark.parametrize("shape", FLOATS)
def test_the_converters_changes_are_undone(tmp_path, shape):
    family, sizes = FLOATS[shape]
    folder, file = write_pair(tmp_path, family, sizes=sizes)
    engine, original = new_engine(file, "reference"), new_engine(folder, "reference")
    assert gap(engine, original).max() < 1e-4
    assert torch.allclose(engine.model.rope.frequencies, original.model.rope.frequencies, rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", ["llama-bias", "qwen3.5-moe"])
def test_fused_tensors_are_cut_apart(tmp_path, shape):
    family, sizes = FLOATS[shape]
    folder, file = write_pair(tmp_path, family, "Q8_0", sizes=sizes, fuse=True)
    assert gap(*(new_engine(model, "reference", dtype="float32") for model in (file, folder))).max() < 1e-4


@pytest.fixture(scope="module", params=QUANTISED)
def quantised(request, tmp_path_factory):
    family, sizes, types, formats = QUANTISED[request.param]
    folder, file = write_pair(tmp_path_factory.mktemp("pair"), family, types, sizes=sizes)
    return file, new_engine(folder, "reference"), set(map(WeightFormat, formats.split()))


@pytest.mark.parametrize("backend", ["reference", *ISAS[:1], TRITON_ON_GPU])
def test_quantised_weights_stay_packed(quantised, backend):
    file, original, formats = quantised
    engine = new_engine(file, backend, dtype="float32")
    assert set(engine.model.build.loader.formats) - {WeightFormat.FLOAT32} == formats
    errors = gap(engine, original)
    assert errors.max() < 1e-4 if backend == "reference" else np.median(errors) < 0.03  # 8-bit activations


def test_ranks_cut_through_blocks(quantised):
    file, original, formats = quantised
    with threaded_engine(file, "reference", tp=2, dtype="float32") as engine:
        assert set(engine.model.build.loader.formats) - {WeightFormat.FLOAT32} == formats
        assert gap(engine, original).max() < 2e-4


def test_what_no_packed_format_holds_becomes_floats(tmp_path, caplog):
    sizes = WIDE_DELTA | {"linear_num_value_heads": 16, "linear_value_head_dim": 16}
    folder, file = write_pair(tmp_path, "qwen3_5", {"ffn_gate": "Q6_K", "": "Q4_K"}, sizes=sizes)
    assert gap(new_engine(file, "reference", dtype="float32"), new_engine(folder, "reference")).max() < 1e-4
    assert "out_proj.weight has groups that no kernel takes" in caplog.text and "share no packed format" in caplog.text


@pytest.mark.parametrize(("kind", "dtype"), [("BF16", "bfloat16"), ("F16", "float16")])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_halves_give_the_checkpoints_bits(tmp_path, kind, dtype, quantization):
    folder, file = write_pair(tmp_path, "llama", kind)
    engine, original = (
        new_engine(file, quantization=quantization),
        new_engine(folder, dtype=dtype, quantization=quantization),
    )
    assert answers(engine, JOBS) == answers(original, JOBS)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_mtp_layer_drafts(tmp_path, family):
    folder, file = write_pair(tmp_path, family, "Q8_0", sizes=DELTA, mtp=True)
    checkpoint = ModelSource(file).gguf.checkpoint("")
    for name, tensor in load_file(folder / "model.safetensors").items():
        read = checkpoint.floats if tensor.dim() == 2 else checkpoint.tensor
        assert torch.allclose(read(name, tuple(tensor.shape)), tensor, rtol=0, atol=1e-6), name
    engine, jobs = new_engine(file, speculative_algorithm="auto"), [([1, 2], SamplingParams(max_tokens=9, seed=0))]
    assert engine.speculator.drafter.algorithm == "NEXTN"
    assert answers(engine, jobs) == answers(new_engine(file), jobs)


@pytest.mark.parametrize("shape", ["llama3.2-rope", "qwen3-moe", "qwen3.5-moe", "granite", "drafted"])
def test_check_compares_it_with_transformers(tmp_path, capsys, shape):
    family, sizes = FLOATS.get(shape, ("qwen3_5", TARGET))
    _, file = write_pair(tmp_path, family, sizes=sizes)
    flags = ["--threads", "1", "--context-length", "256", "--speculative-algorithm", "none"]
    if shape == "drafted":
        write_drafter(tmp_path / "drafter", "dflash-early", (6, 3))
        flags[-2:] = ["--speculative-draft-model-path", str(tmp_path / "drafter")]
    assert main(["check", str(file), *flags]) == 0
    assert ["ok", "transformers"] in [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
