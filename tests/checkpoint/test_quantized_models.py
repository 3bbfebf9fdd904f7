"""Whole quantised checkpoints, against the same weights as floats."""

import logging
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from tests.checkpoint.test_loading import edit_tensors
from tests.checkpoint.writers import auto_round, awq, compressed, fp8_blocks, gptq, quantize_folder
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import answers, generate, logprob_errors, new_engine, random_prompt
from tests.speculation.drafters import steer, write_pair

JOBS = [
    (random_prompt(length, length), SamplingParams(max_tokens=10, seed=0, logprobs=3, prompt_logprobs=3))
    for length in (40, 3)
]
TEXT = r"^model\.(?!visual).*"
PROJECTIONS = TEXT + r"(_proj|_qkv|_z|_linear)(\.weight)?$"  # not the routers, nor the two small GDN gates
ROUTED = TEXT + r"\.experts\."


def only(pattern, writer):
    return lambda name: writer if re.search(pattern, name) else None


def worst_error(folder, twin):
    """The reference back end does not round the inputs of integer weights, so the gap is that of float32."""
    config = transformers.AutoConfig.from_pretrained(twin)
    model = getattr(transformers, config.architectures[0]).from_pretrained(twin, dtype=torch.float32)
    runs = generate(new_engine(folder, "reference", dtype="float32"), JOBS)
    return max(logprob_errors(model, *run).max() for run in runs)


def formats(projection):
    return [weight.format.value for weight, _ in projection.runs]


MODELS = {
    "gptq-with-its-head": ("llama", {"vocab_size": 224, "attention_bias": True}, gptq(desc_act=True), "_proj|lm_head"),
    "gptq-experts-reordered": ("qwen3_moe", {}, gptq(group=32, desc_act=True, seed=1), PROJECTIONS),
    "awq": ("qwen3_5_moe", {}, awq(), PROJECTIONS),
    "packed-everywhere": (
        "qwen3_5_moe_multimodal",
        {},
        compressed("pack-quantized", "W4A16_ASYM", group_size=32),
        TEXT + "|lm_head",
    ),
    "fp8-per-tensor": ("qwen3", {}, compressed("float-quantized", "FP8"), PROJECTIONS),
    "fp8-per-channel-fused": ("granitemoe", {}, compressed("float-quantized", "FP8_DYNAMIC"), PROJECTIONS),
    "fp8-blocks-fused": ("qwen3_5_moe", {"fused": True}, fp8_blocks(32), PROJECTIONS),
    "mxfp4": ("qwen3_moe", {}, compressed("mxfp4-pack-quantized", "MXFP4A16"), PROJECTIONS),
}


@pytest.mark.parametrize("name", MODELS)
def test_against_transformers(tmp_path, name):
    family, settings, writer, pattern = MODELS[name]
    write_checkpoint(folder := tmp_path / "model", family, **settings)
    twin = quantize_folder(folder, writer.config, only(pattern, writer))
    assert worst_error(folder, twin) < 2e-3


def test_mixed_bits(tmp_path):
    narrow, wide = auto_round("auto_round:auto_gptq", sym=True), auto_round("auto_round:auto_gptq", 8, 64, sym=True)
    extra = {
        "model.layers.1.self_attn.k_proj": {"bits": 8, "group_size": 64},
        ".*gate": {"bits": 16, "data_type": "fp"},
    }
    write_checkpoint(folder := tmp_path / "model", "qwen3_5_moe")
    twin = quantize_folder(
        folder,
        narrow.config | {"extra_config": extra},
        lambda name: only(r"k_proj|experts\.3\.up", wide)(name) or only(PROJECTIONS, narrow)(name),
    )
    assert worst_error(folder, twin) < 2e-3
    attention, experts = new_engine(folder).model.layers[1]
    assert formats(attention.qkv) == ["int4", "int8", "int4"] and experts.mixture.up.format.value == "int8"


@pytest.mark.parametrize(("flag", "writer"), [("fp8", fp8_blocks(32)), ("int4", awq()), ("int8", gptq(8))])
def test_naming_the_stored_format_leaves_a_checkpoint_as_stored(tmp_path, flag, writer):
    write_checkpoint(folder := tmp_path / "model", "llama", dtype=torch.bfloat16)
    quantize_folder(folder, writer.config, only(PROJECTIONS, writer))
    named = new_engine(folder, quantization=flag)
    assert named.model.lm_head.format.value == named.model.embedding.format.value == "bfloat16"
    assert answers(named, JOBS) == answers(new_engine(folder), JOBS)


@pytest.mark.parametrize("listed", [[], ["in_proj_a", "in_proj_b"]])
def test_gates_left_in_bf16_load_whether_or_not_the_config_says_so(tmp_path, caplog, listed):
    writer = awq(modules_to_not_convert=listed)
    write_checkpoint(folder := tmp_path / "model", dtype=torch.bfloat16)
    twin = quantize_folder(folder, writer.config, only(PROJECTIONS, writer))
    assert worst_error(folder, twin) < 2e-3
    with caplog.at_level(logging.INFO, "longstride"):
        assert formats(new_engine(folder).model.layers[0][0].project) == ["int4-zeros", "bfloat16"]
    assert "bfloat16 + int4-zeros weights" in caplog.text

    packed = new_engine(folder, quantization="int8").model
    assert formats(packed.layers[0][0].project) == ["int4-zeros", "int8"] and packed.head.format.value == "int8"

    gate = "model.layers.0.linear_attn.in_proj_a"
    edit_tensors(folder, lambda tensors: tensors.update({f"{gate}s.weight": tensors[f"{gate}.weight"].clone()}))
    with pytest.raises(LongstrideError, match=f"{gate}s.weight is not used"):
        new_engine(folder)
    edit_tensors(folder, lambda tensors: tensors.pop(f"{gate}.weight"))
    with pytest.raises(LongstrideError, match=f"{gate}.weight is missing"):
        new_engine(folder)


def test_either_prefix_loads_with_a_skip_list_in_the_other_style(tmp_path):
    writer, skipped = fp8_blocks(32), "layers.1.self_attn.k_proj"
    write_checkpoint(folder := tmp_path / "model", "qwen3_5_multimodal", dtype=torch.bfloat16)
    config = writer.config | {"modules_to_not_convert": [f"model.{skipped}"]}
    quantize_folder(folder, config, lambda name: skipped not in name and only(PROJECTIONS, writer)(name))
    stored = load_file(folder / "model.safetensors")[f"model.language_model.{skipped}.weight"].clone()
    multimodal = new_engine(folder)

    edit_tensors(folder, lambda t: t.update({name.replace("language_model.", ""): t.pop(name) for name in list(t)}))
    config = writer.config | {"modules_to_not_convert": [f"model.language_model.{skipped}"]}
    edit_json(folder / "config.json", quantization_config=config, architectures=["Qwen3_5ForCausalLM"])
    text_only = new_engine(folder)

    for engine in (multimodal, text_only):
        projection = engine.model.layers[1][0].qkv
        assert formats(projection) == ["fp8-w8a8", "bfloat16", "fp8-w8a8"]
        assert torch.equal(engine.runner.kernels.unpack(projection.runs[1][0]), stored.float())
    assert answers(multimodal, JOBS) == answers(text_only, JOBS)


def test_a_packed_head_is_used_although_the_config_ties_it(tmp_path):
    write_checkpoint(folder := tmp_path / "model", "llama", vocab_size=224)
    twin = quantize_folder(folder, gptq().config, only("lm_head", gptq()))
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert worst_error(folder, twin) < 2e-3


@pytest.mark.parametrize("name", ["nextn", "dflash-sliding", "dspark-vanilla"])
def test_a_quantised_drafter_drafts_what_its_floats_draft(tmp_path, name):
    _, _, options = write_pair(folder := tmp_path / "model", name)
    drafter = options.get("speculative_draft_model_path")
    writer = compressed("pack-quantized", "W4A16_ASYM", group_size=32)
    twin = quantize_folder(drafter or folder, writer.config, only(r"fc|[qko]_proj|mlp|lm_head|markov", writer))

    def drafts(target, **changes):
        engine, seen = new_engine(target, "reference", speculative_verify="fixed", **options | changes), []
        steer(engine, [], 0, seen)
        generate(engine, JOBS)
        return engine.speculator.drafter.learned.fuse.format.value, [records["token"].tolist() for _, records in seen]

    _, expected = drafts(folder, speculative_draft_model_path=twin) if drafter else drafts(twin)
    assert len(expected) > 10 and drafts(folder) == ("int4-zeros", expected)


# What Qwen's two releases of the 35B-A3B pack, and lists that mislead as theirs do.
EXCLUDED = {f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")}
LISTED = {"lm_head": {}, "model.language_model.embed_tokens": {}} | EXCLUDED
QWEN_GPTQ = gptq(group=128, sym=True, less_one=False, checkpoint_format=None, dynamic=LISTED, modules_to_not_convert=[])
QWEN_FP8 = fp8_blocks()
ABSENT = ["model.embed_tokens", "model.language_model.layers.0.linear_attn.in_proj_ba"]
RELEASES = {
    "GPTQ-Int4": (QWEN_GPTQ, QWEN_GPTQ.config, ROUTED, ["int4", "bfloat16"]),
    "FP8": (
        QWEN_FP8,
        QWEN_FP8.config | {"modules_to_not_convert": ABSENT},
        PROJECTIONS + r"|mtp.*_proj",
        ["fp8-w8a8"] * 2,
    ),
}


def mtp_like_the_last_layer(tensors):
    last = "model.language_model.layers.1."
    mtp = {name.replace(last, "mtp.layers.0."): x.flip(0) for name, x in tensors.items() if name.startswith(last)}
    mtp |= {
        f"mtp.{name}.weight": torch.randn(128) / 4 for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    return mtp | {"mtp.fc.weight": torch.randn(128, 256) / 16}


@pytest.mark.parametrize("release", RELEASES)
def test_qwens_releases_serve_captured_with_their_mtp_layer_and_the_same_bits(tmp_path, release):
    writer, config, pattern, expert_formats = RELEASES[release]
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    sizes |= {"linear_value_head_dim": 64}
    write_checkpoint(folder := tmp_path / "model", "qwen3_5_moe_multimodal", dtype=torch.bfloat16, **sizes)
    edit_tensors(folder, lambda tensors: tensors.update(mtp_like_the_last_layer(tensors)))
    twin = quantize_folder(folder, config, only(pattern, writer))
    assert worst_error(folder, twin) < 2e-3

    plain = new_engine(folder, enforce_eager=True)
    drafting = new_engine(folder, speculative_algorithm="auto", speculative_verify="fixed")
    layers = (drafting.model.layers[0][1], drafting.speculator.drafter.learned.feed_forward)
    assert [layer.mixture.up.format.value for layer in layers] == expert_formats
    expected = [answers(plain, [job])[0] for job in JOBS]
    assert answers(drafting, JOBS) == expected
    steer(drafting, [request.tokens for request, _ in generate(plain, JOBS)], accuracy=0.7)
    assert answers(drafting, JOBS, [0, 2]) == expected and drafting.speculator.tokens > drafting.speculator.rounds
