import json

import pytest
import torch

from benchmarks.shapes import SHAPES
from longstride.bench.step import decode_bytes
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader, open_checkpoint
from longstride.checkpoint.source import ModelSource
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.kernels.weights import WeightFormat, dequantize, quantize
from longstride.models.registry import find_family
from tests.backends import shared_kernels
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import generate, logprob_errors, new_engine, random_prompt

GPTQ = SHAPES["Qwen3.6-35B-A3B-GPTQ-Int4"]


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_experts_are_quantised_and_routers_never(tmp_path, quantization):
    model = write_checkpoint(tmp_path, "qwen3_5_moe")
    for name, tensor in model.named_parameters():
        if tensor.dim() > 1 and not name.endswith(("gate.weight", "conv1d.weight")):
            format = (
                WeightFormat.INT6 if (name, quantization) == ("lm_head.weight", "int4") else WeightFormat(quantization)
            )
            tensor.data = dequantize(*quantize(tensor.data.flatten(0, -2), format)).view_as(tensor)
    engine = new_engine(tmp_path, "reference", quantization=quantization)
    mixture = engine.model.layers[0][1].mixture
    assert {weight.format for weight in (mixture.up, mixture.down, *mixture.shared)} == {WeightFormat(quantization)}
    assert mixture.router.format is WeightFormat.FLOAT32
    [run] = generate(engine, [(random_prompt(60), SamplingParams(max_tokens=1, logprobs=3, prompt_logprobs=3))])
    assert logprob_errors(model, *run).max() < 2e-3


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
    with pytest.raises(LongstrideError, match=cause):
        new_engine(tmp_path)


def test_the_published_shape_packs_only_its_routed_experts(tmp_path):
    config = ModelConfig(GPTQ)
    checkpoint = open_checkpoint(ModelSource(tmp_path), config, "dummy")
    loader = Loader(shared_kernels("reference", torch.bfloat16), checkpoint, dry=True)
    find_family(config)(config, loader)
    assert loader.formats.keys() == {WeightFormat.INT4, WeightFormat.BFLOAT16}
    assert loader.formats[WeightFormat.INT4] == 40 * 256 * 3 * 512 * 2048 * (4 + 16 / 128) / 8


@pytest.fixture
def narrow(tmp_path):
    sizes = {"hidden_size": 128, "vocab_size": 2000, "num_experts": 32, "num_experts_per_tok": 4}
    sizes |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "num_hidden_layers": 20}
    sizes |= {"num_attention_heads": 2, "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "max_position_embeddings": 256}
    (tmp_path / "config.json").write_text(json.dumps(GPTQ | sizes))
    return tmp_path


def test_random_weights_spread_a_prompt_over_the_experts_of_the_last_layer(narrow):
    engine = new_engine(narrow, "reference", load_format="dummy", cudagraph_capture_sizes=[256])
    kernels, last, taken = engine.runner.kernels, engine.model.layers[-1][1], []
    mix = kernels.fused_moe

    def watching(x, mixture, live, **options):
        if mixture is last.mixture:
            scores = kernels.linear(x, mixture.router, live, norm=last.norm)
            taken.append(scores[: int(live), :-1].topk(4).indices)
        return mix(x, mixture, live, **options)

    kernels.fused_moe = watching
    generate(engine, [(random_prompt(128, vocabulary=2000), SamplingParams(max_tokens=1))])
    counts = torch.cat(taken).flatten().bincount(minlength=32)
    assert counts.sum() == 512 and counts.min() > 0 and counts.max() < 3 * 16


def test_a_step_is_expected_to_read_only_the_experts_that_it_takes(narrow):
    engine = new_engine(narrow, load_format="dummy")
    experts = sum(layer.mixture.up.nbytes + layer.mixture.down.nbytes for _, layer in engine.model.layers)
    others = engine.weight_bytes - experts - engine.model.embedding.nbytes
    for requests, share in ((1, 1 / 8), (2, 15 / 64), (200, 1)):
        states = 2 * requests * engine.model.cache_spec.slot_bytes()
        assert decode_bytes(engine, requests, 0) - states == pytest.approx(others + share * experts, abs=20)
