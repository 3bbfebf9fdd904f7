import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from longstride.config.sampling_params import SamplingParams
from tests.checkpoint.test_loading import refused
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import generate, logprob_errors, new_engine, random_prompt
from tests.speculation.drafters import add_tensors, write_pair

SCHEME = QuantizationArgs(num_bits=8, type="float", strategy="tensor").model_dump(mode="json")
SCALES = [(0.003, 0.5), (0.25, 0.002)]  # the small ones clamp, so a swap shows


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path, "qwen3")


def store(folder, spelling="{}_scale", scales=SCALES):
    for layer, pair in enumerate(scales):
        names = (f"model.layers.{layer}.self_attn.{spelling.format(part)}" for part in "kv")
        add_tensors(folder, {name: torch.tensor(scale) for name, scale in zip(names, pair, strict=False)})


def declare(folder, **changes):
    config = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": SCHEME | changes}
    edit_json(folder / "config.json", quantization_config=config)


def scales_of(folder, **options):
    engine = new_engine(folder, "reference", **options)
    return [cache.scales and tuple(round(scale, 6) for scale in cache.scales) for cache in engine.runner.cache.kv]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_against_transformers_with_keys_and_values_rounded(tmp_path, model, backend):
    def rounding(module, q, k, v, *args, **options):
        k, v = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((k, v), SCALES[module.layer_idx], strict=True)
        )
        return sdpa_attention_forward(module, q, k, v, *args, **options)

    store(tmp_path)
    declare(tmp_path)
    params = SamplingParams(max_tokens=8, seed=0, logprobs=3, prompt_logprobs=3)
    [run] = generate(new_engine(tmp_path, backend), [(random_prompt(40), params)])
    assert logprob_errors(model, *run).mean() > 0.05
    transformers.AttentionInterface.register("rounding", rounding)
    model.set_attn_implementation("rounding")
    assert logprob_errors(model, *run).mean() < 2e-3


@pytest.mark.parametrize("spelling", ["{}_scale", "attn.{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale"])
def test_stored_scales_are_followed_unless_the_cache_is_bf16(tmp_path, model, spelling):
    store(tmp_path, spelling)
    add_tensors(tmp_path, {"model.layers.0.self_attn.q_scale": torch.ones(1)})
    assert scales_of(tmp_path) == scales_of(tmp_path, kv_cache_dtype="fp8_e4m3") == SCALES
    assert scales_of(tmp_path, kv_cache_dtype="bf16", dtype="bfloat16") == [None, None]


def test_one_scale_may_serve_keys_and_values(tmp_path, model):
    store(tmp_path, "kv_scale", [[0.5], [0.25]])
    assert scales_of(tmp_path) == [(0.5, 0.5), (0.25, 0.25)]


def test_without_stored_scales_they_are_one(tmp_path, model):
    assert scales_of(tmp_path) == [None, None]
    assert scales_of(tmp_path, kv_cache_dtype="fp8_e4m3") == [(1, 1), (1, 1)]
    declare(tmp_path)
    assert scales_of(tmp_path, load_format="dummy") == [(1, 1), (1, 1)]


def test_an_mtp_layer_needs_no_scales(tmp_path):
    _, _, options = write_pair(tmp_path, "nextn")
    store(tmp_path, scales=[(), (0.5, 0.25)])
    declare(tmp_path)
    assert scales_of(tmp_path, **options) == [(0.5, 0.25), None]
    assert scales_of(tmp_path, kv_cache_dtype="fp8_e4m3", **options) == [(0.5, 0.25), (1, 1)]


@pytest.mark.parametrize(
    ("scales", "scheme", "cause"),
    [
        ([], {}, "layers.0.self_attn.k_scale is missing"),
        ([(1.0, 1.0), (1.0,)], None, "layers.1.self_attn.v_scale is missing"),
        ([(1.0, 0.0), (1.0, 1.0)], None, "layers.0.self_attn.v_scale is 0.0"),
        ([([1.0, 2.0], 1.0)], None, r"k_scale is \[2\]"),
        (SCALES, {"type": "int"}, "kv_cache_scheme has type = 'int'"),
        (SCALES, {"strategy": "attn_head"}, "kv_cache_scheme has strategy = 'attn_head'"),
    ],
)
def test_what_cannot_be_followed_is_named_with_a_way_out(tmp_path, model, scales, scheme, cause):
    store(tmp_path, scales=scales)
    if scheme is not None:
        declare(tmp_path, **scheme)
    refused(tmp_path, f"{cause}.*--kv-cache-dtype bf16")
    assert scales_of(tmp_path, kv_cache_dtype="bf16", dtype="bfloat16") == [None, None]


def test_a_float32_model_has_no_bf16_cache(tmp_path, model):
    refused(tmp_path, "--kv-cache-dtype bf16.*--dtype bfloat16", kv_cache_dtype="bf16")
