"""Whole quantized checkpoints, compared with the same weights as floats."""

import logging
import re
from typing import NamedTuple

import pytest
import torch
import transformers

from longstride.config.sampling_params import SamplingParams
from tests.checkpoint.helpers import assert_refused, edit_tensors, read_tensors
from tests.checkpoint.quantization.cases import PROJECTIONS, QUANTIZED_MODELS, ROUTED_EXPERTS
from tests.checkpoint.quantization.writers import (
    Writer,
    auto_round,
    awq,
    compressed_tensors,
    fp8_blocks,
    gptq,
    matching,
    quantize_folder,
)
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import completions, generate, logprob_errors, new_engine, random_prompt
from tests.speculation.drafters import replace_proposals, write_target_and_drafter

PARAMS = SamplingParams(max_tokens=10, seed=0, logprobs=3, prompt_logprobs=3)
JOBS = [(random_prompt(length, seed=length), PARAMS) for length in (40, 3)]


@pytest.fixture
def folder(tmp_path):
    """A model's folder, beside which there is room for its floats."""
    return tmp_path / "model"


def assert_matches_transformers(folder, float_folder):
    """The reference back end does not round the activations of integer weights, so only float32's errors remain."""
    config = transformers.AutoConfig.from_pretrained(float_folder)
    model_class = getattr(transformers, config.architectures[0])
    model = model_class.from_pretrained(float_folder, dtype=torch.float32)

    engine = new_engine(folder, "reference", dtype="float32")
    for request, updates in generate(engine, JOBS):
        assert logprob_errors(model, request, updates).max() < 2e-3


def format_names(merged_linear):
    return [gemm.weight.format.value for gemm in merged_linear.gemms]


@pytest.mark.parametrize("case", QUANTIZED_MODELS.values(), ids=QUANTIZED_MODELS)
def test_logprobs_match_transformers(folder, case):
    write_checkpoint(folder, case.family, **case.overrides)
    float_folder = quantize_folder(folder, case.writer.config, matching(case.pattern, case.writer))
    assert_matches_transformers(folder, float_folder)


def test_a_gate_and_an_up_projection_in_different_orders_stay_packed(folder):
    writer = gptq(desc_act=True)
    write_checkpoint(folder, "llama")
    quantize_folder(folder, writer.config, matching("_proj", writer))

    mlp = new_engine(folder).model.layers[0].sublayers[1]
    assert [proj.weight.format.value for proj in mlp.gate_up_projs] == ["int4-zeros", "int4-zeros"]


def test_modules_may_have_different_bit_widths(folder):
    int4 = auto_round("auto_round:auto_gptq", sym=True)
    int8 = auto_round("auto_round:auto_gptq", 8, 64, sym=True)
    extra_config = {
        "model.layers.1.self_attn.k_proj": {"bits": 8, "group_size": 64},
        ".*gate": {"bits": 16, "data_type": "fp"},
    }

    def choose_writer(name):
        if re.search(r"k_proj|experts\.3\.up", name):
            return int8
        return int4 if re.search(PROJECTIONS, name) else None

    write_checkpoint(folder, "qwen3_5_moe")
    float_folder = quantize_folder(folder, int4.config | {"extra_config": extra_config}, choose_writer)

    assert_matches_transformers(folder, float_folder)
    layer = new_engine(folder).model.layers[1]
    assert format_names(layer.sublayers[0].qkv_proj) == ["int4", "int8", "int4"]
    assert [half.format.value for half in layer.sublayers[1].weights.gate_up.halves] == ["int4", "int8"]


@pytest.mark.parametrize(("quantization", "writer"), [("fp8", fp8_blocks(32)), ("int4", awq()), ("int8", gptq(8))])
def test_naming_the_stored_format_leaves_a_checkpoint_as_it_is(folder, quantization, writer):
    write_checkpoint(folder, "llama", dtype=torch.bfloat16)
    quantize_folder(folder, writer.config, matching(PROJECTIONS, writer))

    engine = new_engine(folder, quantization=quantization)

    assert engine.model.lm_head.format.value == "bfloat16"
    assert engine.model.embedding.format.value == "bfloat16"
    assert completions(engine, JOBS) == completions(new_engine(folder), JOBS)


@pytest.mark.parametrize("modules_to_not_convert", [[], ["in_proj_a", "in_proj_b"]])
def test_gdn_gates_in_bf16_load_whether_or_not_the_config_lists_them(folder, caplog, modules_to_not_convert):
    writer = awq(modules_to_not_convert=modules_to_not_convert)
    write_checkpoint(folder, dtype=torch.bfloat16)
    float_folder = quantize_folder(folder, writer.config, matching(PROJECTIONS, writer))
    assert_matches_transformers(folder, float_folder)

    with caplog.at_level(logging.INFO, "longstride"):
        model = new_engine(folder).model
    assert format_names(model.layers[0].sublayers[0].in_proj) == ["int4-zeros", "bfloat16"]
    assert "bfloat16 + int4-zeros weights" in caplog.text

    # --quantization applies to what is still in floats.
    model = new_engine(folder, quantization="int8").model
    assert format_names(model.layers[0].sublayers[0].in_proj) == ["int4-zeros", "int8"]
    assert model.lm_head.format.value == "int8"

    # The gates are still checked by name.
    gate = "model.layers.0.linear_attn.in_proj_a"
    with edit_tensors(folder) as tensors:
        tensors[f"{gate}s.weight"] = tensors[f"{gate}.weight"].clone()
    assert_refused(folder, f"{gate}s.weight is not used")
    with edit_tensors(folder) as tensors:
        del tensors[f"{gate}.weight"]
    assert_refused(folder, f"{gate}.weight is missing")


def test_either_prefix_loads_with_an_ignore_list_that_uses_the_other(folder):
    writer = fp8_blocks(32)
    skipped = "layers.1.self_attn.k_proj"

    def choose_writer(name):
        return writer if re.search(PROJECTIONS, name) and skipped not in name else None

    write_checkpoint(folder, "qwen3_5_multimodal", dtype=torch.bfloat16)
    quantize_folder(folder, writer.config | {"modules_to_not_convert": [f"model.{skipped}"]}, choose_writer)
    k_proj = read_tensors(folder)[f"model.language_model.{skipped}.weight"]
    multimodal_engine = new_engine(folder)

    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.replace("language_model.", "")] = tensors.pop(name)
    config = writer.config | {"modules_to_not_convert": [f"model.language_model.{skipped}"]}
    edit_json(folder / "config.json", quantization_config=config, architectures=["Qwen3_5ForCausalLM"])
    text_only_engine = new_engine(folder)

    for engine in (multimodal_engine, text_only_engine):
        qkv = engine.model.layers[1].sublayers[0].qkv_proj
        assert format_names(qkv) == ["fp8-w8a8", "bfloat16", "fp8-w8a8"]
        loaded_k_proj = qkv.gemms[1].weight
        assert torch.equal(engine.runner.kernels.unpack(loaded_k_proj), k_proj.float())
    assert completions(multimodal_engine, JOBS) == completions(text_only_engine, JOBS)


def test_a_quantized_lm_head_is_used_although_the_config_ties_it(folder):
    writer = gptq()
    write_checkpoint(folder, "llama", vocab_size=224)
    float_folder = quantize_folder(folder, writer.config, matching("lm_head", writer))
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(folder, float_folder)


def record_draft_tokens(engine):
    draft_steps = []
    replace_proposals(engine, [], 0, draft_steps)
    generate(engine, JOBS)
    return [samples["token"].tolist() for _, samples in draft_steps]


@pytest.mark.parametrize("drafter", ["nextn", "dflash-sliding", "dspark-vanilla"])
def test_a_quantized_drafter_drafts_the_same_tokens_as_its_floats(folder, drafter):
    _, _, options = write_target_and_drafter(folder, drafter)
    options["speculative_verify"] = "fixed"
    options["speculative_draft_head"] = "target"  # else only the float head would get an int4 copy
    drafter_folder = options.get("speculative_draft_model_path")
    writer = compressed_tensors("pack-quantized", "W4A16_ASYM", group_size=32)
    choose_writer = matching(r"fc|[qko]_proj|mlp|lm_head|markov", writer)
    float_folder = quantize_folder(drafter_folder or folder, writer.config, choose_writer)

    if drafter_folder:
        float_engine = new_engine(folder, "reference", **options | {"speculative_draft_model_path": float_folder})
    else:
        float_engine = new_engine(float_folder, "reference", **options)
    expected = record_draft_tokens(float_engine)
    assert len(expected) > 10

    engine = new_engine(folder, "reference", **options)
    assert engine.speculator.drafter.draft_model.fc.format.value == "int4-zeros"
    assert record_draft_tokens(engine) == expected


class Release(NamedTuple):
    """What one of Qwen's releases of the 35B-A3B quantizes, with ignore lists that mislead as its own do."""

    writer: Writer
    pattern: str
    expert_format: str
    mtp_expert_format: str


GPTQ_DYNAMIC = {
    "lm_head": {},
    "model.language_model.embed_tokens": {},
    "-:.*attn.*": {},
    "-:.*shared_expert.*": {},
    "-:.*mtp.*": {},
    "-:.*visual.*": {},
}
NONEXISTENT_MODULES = ["model.embed_tokens", "model.language_model.layers.0.linear_attn.in_proj_ba"]
QWEN_RELEASES = {
    "GPTQ-Int4": Release(
        gptq(4, 128, sym=True, v1=False, checkpoint_format=None, dynamic=GPTQ_DYNAMIC, modules_to_not_convert=[]),
        ROUTED_EXPERTS,
        expert_format="int4",
        mtp_expert_format="bfloat16",
    ),
    "FP8": Release(
        fp8_blocks().with_settings(modules_to_not_convert=NONEXISTENT_MODULES),
        PROJECTIONS + r"|mtp.*_proj",
        expert_format="fp8-w8a8",
        mtp_expert_format="fp8-w8a8",
    ),
}
QWEN_SIZES = {
    "hidden_size": 128,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "linear_value_head_dim": 64,
}


def add_mtp_like_the_last_layer(folder):
    last_layer = "model.language_model.layers.1."
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith(last_layer)]:
            tensors[name.replace(last_layer, "mtp.layers.0.")] = tensors[name].flip(0)
        for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
            tensors[f"mtp.{norm}.weight"] = torch.randn(128) / 4
        tensors["mtp.fc.weight"] = torch.randn(128, 256) / 16


@pytest.mark.parametrize("release", QWEN_RELEASES.values(), ids=QWEN_RELEASES)
def test_qwens_releases_give_the_same_bits_with_capture_and_their_mtp_layer(folder, release):
    write_checkpoint(folder, "qwen3_5_moe_multimodal", dtype=torch.bfloat16, **QWEN_SIZES)
    add_mtp_like_the_last_layer(folder)
    float_folder = quantize_folder(folder, release.writer.config, matching(release.pattern, release.writer))
    assert_matches_transformers(folder, float_folder)

    eager_engine = new_engine(folder, enforce_eager=True)
    engine = new_engine(folder, speculative_algorithm="auto", speculative_verify="fixed")
    mtp = engine.speculator.drafter.draft_model
    assert engine.model.layers[0].sublayers[1].weights.gate_up.format.value == release.expert_format
    assert mtp.feed_forward.weights.gate_up.format.value == release.mtp_expert_format

    expected = [completions(eager_engine, [job])[0] for job in JOBS]
    assert completions(engine, JOBS) == expected

    # A random MTP layer is seldom right, so most of its drafts are now replaced by the right tokens.
    replace_proposals(engine, [request.tokens.tolist() for request, _ in generate(eager_engine, JOBS)], accuracy=0.7)
    assert completions(engine, JOBS, arrivals=[0, 2]) == expected
    assert sum(engine.stats().num_accepted_by_position) > 0
