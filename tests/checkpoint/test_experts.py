"""Loading the experts and routers of MoE models."""

import json

import pytest
import torch

from benchmarks.shapes import SHAPES
from longstride.bench.step import decode_bytes
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader, open_checkpoint
from longstride.checkpoint.source import ModelSource
from longstride.checkpoint.weights.rounding import formats_for
from longstride.config.sampling_params import SamplingParams
from longstride.kernels.weights import WeightFormat
from longstride.models.registry import find_family
from tests.backends import shared_kernels
from tests.checkpoint.helpers import assert_refused
from tests.checkpoints import edit_json, round_as_the_loader_does, write_checkpoint
from tests.engines import generate, logprob_errors, new_engine, random_prompt

QWEN_GPTQ_CONFIG = SHAPES["Qwen3.6-35B-A3B-GPTQ-Int4"]
NUM_EXPERTS = 32
TOP_K = 4
NARROW_SIZES = {
    "hidden_size": 128,
    "vocab_size": 2000,
    "num_hidden_layers": 20,
    "max_position_embeddings": 256,
    "num_experts": NUM_EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_attention_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


@pytest.fixture
def narrow_model(tmp_path):
    """The folder of a deep and narrow model, which has only a config."""
    (tmp_path / "config.json").write_text(json.dumps(QWEN_GPTQ_CONFIG | NARROW_SIZES))
    return tmp_path


def round_matrices(model, format, head_format):
    stored = {name: parameter.data for name, parameter in model.named_parameters()}
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and not name.endswith(("gate.weight", "conv1d.weight")):
            parameter.data = round_as_the_loader_does(name, stored, head_format if name == "lm_head.weight" else format)


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_experts_are_quantized_and_routers_are_not(tmp_path, quantization):
    format, head_format = formats_for(quantization)
    model = write_checkpoint(tmp_path, "qwen3_5_moe")
    round_matrices(model, format, head_format)

    engine = new_engine(tmp_path, "reference", quantization=quantization)

    moe = engine.model.layers[0].sublayers[1].weights
    assert {weight.format for weight in (moe.gate_up, moe.down, *moe.shared_expert)} == {format}
    assert moe.router.weight.format is WeightFormat.FLOAT32

    params = SamplingParams(max_tokens=1, logprobs=3, prompt_logprobs=3)
    [(request, updates)] = generate(engine, [(random_prompt(60), params)])
    assert logprob_errors(model, request, updates).max() < 2e-3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts_per_tok": 7}, "num_experts_per_tok = 7.*at most the 6"),
        ({"num_experts": 7}, "experts.6.gate_proj.weight is missing"),
        ({"moe_intermediate_size": 64}, r"experts.0.gate_proj.weight is \[32, 64\], not \[64, 64\]"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_a_config_that_does_not_fit_the_experts_is_refused(tmp_path, changes, cause):
    write_checkpoint(tmp_path, "qwen3_5_moe")
    edit_json(tmp_path / "config.json", **changes)
    assert_refused(tmp_path, cause)


def test_dummy_weights_of_qwens_gptq_release_quantize_only_the_routed_experts(tmp_path):
    config = ModelConfig(QWEN_GPTQ_CONFIG)
    checkpoint = open_checkpoint(ModelSource(tmp_path), config, "dummy")
    loader = Loader(shared_kernels("reference", torch.bfloat16), checkpoint, is_dry_run=True)

    find_family(config)(config, loader)

    num_expert_weights = 40 * 256 * 3 * 512 * 2048
    bits_per_weight = 4 + 16 / 128
    assert loader.bytes_by_format.keys() == {WeightFormat.INT4, WeightFormat.BFLOAT16}
    assert loader.bytes_by_format[WeightFormat.INT4] == num_expert_weights * bits_per_weight / 8


def test_dummy_weights_spread_a_prompt_over_the_experts_of_the_last_layer(narrow_model):
    engine = new_engine(narrow_model, "reference", load_format="dummy", cudagraph_capture_sizes=[256])
    kernels = engine.runner.kernels
    last_layer = engine.model.layers[-1].sublayers[1]
    fused_moe = kernels.fused_moe
    topk_ids = []

    def recording_fused_moe(x, moe, num_tokens, **kwargs):
        if moe is last_layer.weights:
            router_logits = kernels.linear(x, moe.router.weight, num_tokens, norm=last_layer.norm)
            topk_ids.append(router_logits[: int(num_tokens), :NUM_EXPERTS].topk(TOP_K).indices)
        return fused_moe(x, moe, num_tokens, **kwargs)

    kernels.fused_moe = recording_fused_moe
    prompt = random_prompt(128, 0, NARROW_SIZES["vocab_size"])
    generate(engine, [(prompt, SamplingParams(max_tokens=1))])

    tokens_per_expert = torch.cat(topk_ids).flatten().bincount(minlength=NUM_EXPERTS)
    even_share = len(prompt) * TOP_K // NUM_EXPERTS
    assert tokens_per_expert.sum() == len(prompt) * TOP_K
    assert tokens_per_expert.min() > 0
    assert tokens_per_expert.max() < 3 * even_share


def test_a_decode_step_is_expected_to_read_only_the_experts_that_it_routes_to(narrow_model):
    engine = new_engine(narrow_model, load_format="dummy")
    moes = [layer.sublayers[1].weights for layer in engine.model.layers]
    expert_bytes = sum(moe.gate_up.nbytes + moe.down.nbytes for moe in moes)
    other_bytes = engine.weight_bytes - expert_bytes - engine.model.embedding.nbytes

    for num_requests, share_of_experts in {1: 1 / 8, 2: 15 / 64, 200: 1}.items():
        state_bytes = 2 * num_requests * engine.model.cache_spec.slot_bytes()
        weight_bytes = decode_bytes(engine, num_requests, 0) - state_bytes
        assert weight_bytes == pytest.approx(other_bytes + share_of_experts * expert_bytes, abs=20)
