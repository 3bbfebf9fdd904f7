"""Each vision tower with its decoder against transformers, and the checkpoints that are served without their tower."""

import json
import logging
import os
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from longstride.checkpoint.source import ModelSource
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import edit_json
from tests.engines import completions, generate, logprob_errors, new_engine, random_prompt
from tests.images import (
    IMAGE_TOKEN_ID,
    TILE_TOKENS,
    ImagePrompt,
    Picture,
    image_input,
    transformers_inputs,
    write_vision_model,
)
from tests.parallel.threads import SHARDABLE_GDN, threaded_engine
from tests.speculation.drafters import (
    TARGET_SETTINGS,
    add_tensors,
    new_mtp,
    replace_proposals,
    report_draft_top_logprobs,
    write_drafter,
)
from tests.speculation.references import block_hidden_states, mtp_hidden_states

FLOAT32_TOLERANCE = 2e-4
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WITH_LOGPROBS = SamplingParams(max_tokens=4, temperature=0, logprobs=3, prompt_logprobs=3, ignore_eos=True)
NEXT_TURN = SamplingParams(max_tokens=4, temperature=0, logprobs=3, ignore_eos=True)
TEXT_JOBS = [(random_prompt(20), WITH_LOGPROBS)]


def two_turns(engine, family, tail=45):
    """Runs a chat whose second turn starts from the prefix cache, beside a request with no image."""
    pictures = [Picture(3, 5), Picture(7, 9, seed=1), Picture(1, 4, seed=2), Picture(6, 1, seed=3)]
    if family == "idefics3":
        pictures = [Picture(TILE_TOKENS, TILE_TOKENS, seed) for seed in range(4)]
    first_parts = [3, pictures[0], 1, pictures[1], tail]
    runs = generate(engine, [(ImagePrompt(9), WITH_LOGPROBS), (ImagePrompt(*first_parts), WITH_LOGPROBS)])

    answer = [update.token for update in runs[1][1]]
    second = ImagePrompt(*first_parts, answer, pictures[2], 2, pictures[0], 1, pictures[3], 2)
    runs += generate(engine, [(second, NEXT_TURN)])
    assert runs[2][0].cached_tokens > 0
    return runs


def errors_of(model, runs):
    return torch.cat([logprob_errors(model, *run, **transformers_inputs(model, run[0])) for run in runs])


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen4_exp", "glm4v", "idefics3"])
def test_float32_matches_with_images_of_odd_sizes_over_two_turns(tmp_path, backend, family):
    model = write_vision_model(tmp_path, family)
    engine = new_engine(tmp_path, backend, chunked_prefill_size=80)
    assert errors_of(model, two_turns(engine, family)).max() < FLOAT32_TOLERANCE


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
def test_bfloat16_stays_close(tmp_path, backend):
    model = write_vision_model(tmp_path, dtype=torch.bfloat16)
    errors = errors_of(model, two_turns(new_engine(tmp_path, backend, dtype="bfloat16"), "qwen3_5"))
    assert errors.mean() < 0.015
    assert errors.max() < 0.3


def test_tp_and_dcp_workers_get_the_images_from_rank_0(tmp_path):
    model = write_vision_model(tmp_path, **SHARDABLE_GDN)
    with threaded_engine(tmp_path, tp=2, dcp=2, chunked_prefill_size=80) as engine:
        runs = two_turns(engine, "qwen3_5", tail=75)
    assert errors_of(model, runs).max() < FLOAT32_TOLERANCE


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
def test_the_mtp_layer_sees_the_embeddings_and_positions_that_the_target_sees(tmp_path, backend):
    model = write_vision_model(tmp_path, head_dim=32)
    tensors = new_mtp()
    add_tensors(tmp_path, tensors)
    engine = new_engine(
        tmp_path,
        backend,
        speculative_algorithm="NEXTN",
        speculative_verify="fixed",
        speculative_draft_head="target",
        chunked_prefill_size=80,
    )
    report_draft_top_logprobs(engine, 5)
    steps = []
    replace_proposals(engine, truths=[], accuracy=0, seen=steps)
    prompt = ImagePrompt(64, Picture(9, 8), 1, Picture(2, 3), 2)  # the first chunk ends just before an image
    [(request, _)] = generate(engine, [(prompt, NEXT_TURN)])

    decoder = model.model.language_model
    seen = {}
    decoder.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    tokens, samples = steps[1]
    inputs = transformers_inputs(model, SimpleNamespace(images=request.images, tokens=[*tokens, 0]))
    with torch.no_grad():
        hidden_states = model.model(torch.tensor([tokens]), **inputs).last_hidden_state
        with_images = SimpleNamespace(
            layers=decoder.layers,
            embed_tokens=lambda _: seen["inputs_embeds"][:, 1:],
            rotary_emb=lambda x, _: decoder.rotary_emb(x, seen["position_ids"][-3:, :, :-1]),
        )
        target = SimpleNamespace(model=with_images, config=decoder.config)
        logits = model.lm_head(mtp_hidden_states(target, tensors, hidden_states[:, :-1], None)[0, -1])
    expected = logits.log_softmax(-1).topk(5).values
    np.testing.assert_allclose(samples["top_logprobs"][0, :5], expected, atol=FLOAT32_TOLERANCE)


@pytest.mark.parametrize(("name", "block_size"), [("dflash-early", 6), ("dspark-rank-0", 5)])
def test_a_block_drafter_sees_an_image_in_the_targets_hidden_states(tmp_path, name, block_size):
    model = write_vision_model(tmp_path, **TARGET_SETTINGS)
    tensors = write_drafter(tmp_path / "drafter", name)
    drafter = {"speculative_draft_model_path": tmp_path / "drafter", "speculative_verify": "fixed"}
    drafter["speculative_draft_head"] = "target"
    engine = new_engine(tmp_path, speculative_algorithm="auto", chunked_prefill_size=80, **drafter)
    report_draft_top_logprobs(engine, 5)
    steps = []
    replace_proposals(engine, truths=[], accuracy=0, seen=steps)
    [(request, _)] = generate(engine, [(ImagePrompt(60, Picture(5, 8), 2), NEXT_TURN)])

    tokens, samples = steps[1]
    target = partial(model, **transformers_inputs(model, SimpleNamespace(images=request.images, tokens=tokens)))
    target.model = model.model.language_model
    with torch.no_grad():
        hidden_states = block_hidden_states(target, tensors, tokens, [1, 0], block_size)
        expected = model.lm_head(hidden_states[-len(samples) :]).log_softmax(-1).topk(5).values
    np.testing.assert_allclose(samples["top_logprobs"][:, :5], expected, atol=FLOAT32_TOLERANCE)


@pytest.mark.hub
@pytest.mark.skipif(not os.environ.get("REAL_VISION"), reason="set REAL_VISION=1 to download SmolVLM")
def test_float32_matches_on_real_smolvlm():
    folder = ModelSource(SMOLVLM).require("config.json").parent
    engine = new_engine(SMOLVLM, dtype="float32", context_length=1024, max_total_tokens=1024)
    vision = engine.info.vision

    prompt = ImagePrompt()
    stripes = np.indices((vision.tile_size, vision.tile_size, 3)).sum(0) // 37 % 2 * 255
    for pixels in (stripes, Picture(64, 64).pixels()):
        prompt += [1, 2683, 42]
        image = image_input(pixels.astype(np.uint8), len(prompt), vision.token_size, (0.5,) * 3, (0.5,) * 3)
        prompt.images += (image,)
        prompt += [vision.image_token_id] * image.num_tokens
    prompt += [1780, 314, 451, 47]
    runs = generate(engine, [(prompt, NEXT_TURN)])

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    assert errors_of(model, runs).max() < FLOAT32_TOLERANCE


@pytest.fixture
def folder(tmp_path):
    write_vision_model(tmp_path)
    return tmp_path


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
def test_text_has_the_same_bits_with_and_without_the_tower(folder, backend):
    with_tower = new_engine(folder, backend)
    completions(with_tower, [(ImagePrompt(2, Picture(4, 5), 2), NEXT_TURN)])  # it must leave nothing behind
    jobs = [*TEXT_JOBS, ([1, IMAGE_TOKEN_ID, 2], NEXT_TURN)]

    text_only = new_engine(folder, backend, language_model_only=True)
    assert text_only.info.vision is None
    assert completions(with_tower, jobs) == completions(text_only, jobs)


def drop_tower_weights(folder):
    file = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if "visual" not in name}, file)


def ask_for_deepstack(folder):
    vision_config = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=vision_config | {"deepstack_visual_indexes": [0]})


@pytest.mark.parametrize(
    ("change", "cause"), [(drop_tower_weights, "patch_embed.proj.weight is missing"), (ask_for_deepstack, "deepstack")]
)
def test_a_checkpoint_whose_tower_cannot_be_loaded_serves_text(folder, caplog, change, cause):
    expected = completions(new_engine(folder), TEXT_JOBS)
    change(folder)
    with caplog.at_level(logging.WARNING, "longstride"):
        engine = new_engine(folder)
    assert engine.info.vision is None
    assert cause in caplog.text
    assert completions(engine, TEXT_JOBS) == expected


def test_the_tower_is_left_out_if_only_the_text_model_fits(folder, caplog, monkeypatch):
    memory = Mock(free=2**26)
    monkeypatch.setattr(Kernels, "memory", lambda *_: memory)
    assert new_engine(folder).info.vision

    memory.free = 3 * 2**20
    with caplog.at_level(logging.WARNING, "longstride"):
        assert new_engine(folder).info.vision is None
    assert "the vision tower needs" in caplog.text


def test_a_quantized_tower_is_dequantized(folder):
    name = "model.visual.blocks.0.attn.qkv.weight"
    weight = load_file(folder / "model.safetensors")[name]
    codes = (weight * 64).to(torch.float8_e4m3fn)
    jobs = [(ImagePrompt(2, Picture(2, 3), 2), NEXT_TURN)]
    add_tensors(folder, {name: codes.float() / 64})
    expected = completions(new_engine(folder), jobs)

    add_tensors(folder, {name: codes, f"{name}_scale": torch.tensor(1 / 64)})
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    assert completions(new_engine(folder), jobs) == expected


def test_dummy_weights_have_a_tower(folder):
    (folder / "model.safetensors").unlink()
    engine = new_engine(folder, load_format="dummy")
    first, second = completions(engine, [(ImagePrompt(2, Picture(2, 3, seed), 2), NEXT_TURN) for seed in (0, 1)])
    assert first[1][-1][2] == "length"
    assert first != second


def test_nan_in_the_tower_is_refused(folder):
    add_tensors(folder, {"model.visual.merger.norm.bias": torch.full((48,), torch.nan)})
    with pytest.raises(LongstrideError, match=r"merger\.norm\.bias holds NaN"):
        new_engine(folder)
