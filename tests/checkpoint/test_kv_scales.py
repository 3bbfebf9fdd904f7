"""The scales of an FP8 KV cache."""

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from longstride.config.sampling_params import SamplingParams
from tests.checkpoint.helpers import assert_refused, edit_tensors
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import generate, logprob_errors, new_engine, random_prompt
from tests.speculation.drafters import write_target_and_drafter

FP8_SCHEME = QuantizationArgs(num_bits=8, type="float", strategy="tensor").model_dump(mode="json")
# The K and V scales of each layer. The small ones make values saturate, so swapping two would show.
SCALES = [(0.003, 0.5), (0.25, 0.002)]
BF16_CACHE = {"kv_cache_dtype": "bf16", "dtype": "bfloat16"}


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path, "qwen3")


def store_scales(folder, scales=SCALES, name="{kv}_scale"):
    """A layer may have fewer than two scales."""
    with edit_tensors(folder) as tensors:
        for layer, layer_scales in enumerate(scales):
            for kv, scale in zip("kv", layer_scales, strict=False):
                tensors[f"model.layers.{layer}.self_attn.{name.format(kv=kv)}"] = torch.tensor(scale)


def declare_scheme(folder, **changes):
    config = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": FP8_SCHEME | changes}
    edit_json(folder / "config.json", quantization_config=config)


def loaded_scales(folder, **options):
    """Returns each KV cache's scales, or None for one that is not FP8."""
    engine = new_engine(folder, "reference", **options)
    loaded = []
    for cache in engine.runner.cache.kv:
        loaded.append(cache.scales and tuple(round(scale, 6) for scale in cache.scales))
    return loaded


def round_to_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def fp8_kv_attention(module, q, k, v, *args, **kwargs):
    k_scale, v_scale = SCALES[module.layer_idx]
    return sdpa_attention_forward(module, q, round_to_fp8(k, k_scale), round_to_fp8(v, v_scale), *args, **kwargs)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_logprobs_match_transformers_with_rounded_keys_and_values(tmp_path, model, backend):
    store_scales(tmp_path)
    declare_scheme(tmp_path)
    params = SamplingParams(max_tokens=8, seed=0, logprobs=3, prompt_logprobs=3)

    [(request, updates)] = generate(new_engine(tmp_path, backend), [(random_prompt(40), params)])

    assert logprob_errors(model, request, updates).mean() > 0.05
    transformers.AttentionInterface.register("fp8_kv", fp8_kv_attention)
    model.set_attn_implementation("fp8_kv")
    assert logprob_errors(model, request, updates).mean() < 2e-3


@pytest.mark.parametrize("name", ["{kv}_scale", "attn.{kv}_scale", "{kv}_proj.{kv}_scale", "{kv}_proj.output_scale"])
def test_stored_scales_are_used_unless_the_cache_is_bf16(tmp_path, model, name):
    store_scales(tmp_path, name=name)
    with edit_tensors(tmp_path) as tensors:
        tensors["model.layers.0.self_attn.q_scale"] = torch.ones(1)

    assert loaded_scales(tmp_path) == SCALES
    assert loaded_scales(tmp_path, kv_cache_dtype="fp8_e4m3") == SCALES
    assert loaded_scales(tmp_path, **BF16_CACHE) == [None, None]


def test_one_scale_may_serve_both_keys_and_values(tmp_path, model):
    store_scales(tmp_path, [[0.5], [0.25]], name="kv_scale")
    assert loaded_scales(tmp_path) == [(0.5, 0.5), (0.25, 0.25)]


def test_an_fp8_cache_without_stored_scales_has_scales_of_one(tmp_path, model):
    assert loaded_scales(tmp_path) == [None, None]
    assert loaded_scales(tmp_path, kv_cache_dtype="fp8_e4m3") == [(1, 1), (1, 1)]

    declare_scheme(tmp_path)
    assert loaded_scales(tmp_path, load_format="dummy") == [(1, 1), (1, 1)]


def test_an_mtp_layer_needs_no_scales(tmp_path):
    _, _, options = write_target_and_drafter(tmp_path, "nextn")
    store_scales(tmp_path, [(), (0.5, 0.25)])
    declare_scheme(tmp_path)

    assert loaded_scales(tmp_path, **options) == [(0.5, 0.25), None]
    assert loaded_scales(tmp_path, kv_cache_dtype="fp8_e4m3", **options) == [(0.5, 0.25), (1, 1)]


@pytest.mark.parametrize(
    ("scales", "scheme_changes", "cause"),
    [
        ([], {}, "layers.0.self_attn.k_scale is missing"),
        ([(1.0, 1.0), (1.0,)], None, "layers.1.self_attn.v_scale is missing"),
        ([(1.0, 0.0), (1.0, 1.0)], None, "layers.0.self_attn.v_scale is 0.0"),
        ([([1.0, 2.0], 1.0)], None, r"k_scale is \[2\]"),
        (SCALES, {"type": "int"}, "kv_cache_scheme has type = 'int'"),
        (SCALES, {"strategy": "attn_head"}, "kv_cache_scheme has strategy = 'attn_head'"),
    ],
)
def test_unusable_scales_are_named_and_a_bf16_cache_avoids_them(tmp_path, model, scales, scheme_changes, cause):
    store_scales(tmp_path, scales)
    if scheme_changes is not None:
        declare_scheme(tmp_path, **scheme_changes)

    assert_refused(tmp_path, f"{cause}.*--kv-cache-dtype bf16")
    assert loaded_scales(tmp_path, **BF16_CACHE) == [None, None]


def test_a_float32_model_cannot_have_a_bf16_cache(tmp_path, model):
    assert_refused(tmp_path, "--kv-cache-dtype bf16.*--dtype bfloat16", kv_cache_dtype="bf16")
