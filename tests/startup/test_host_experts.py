"""--cpu-moe-layers: which experts stay on the host, what they compute, and the advice when a model does not fit."""

import random
import re
import sys
from types import SimpleNamespace

import pytest

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.kernels.offload import HostWeight, SupportsHostExperts
from longstride.kernels.reference import ReferenceKernels
from longstride.kernels.weights import WeightFormat
from longstride.platform.memory import Memory
from longstride.startup.build import build_engine
from tests.backends import ISAS, TRITON, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.deepseek import in_transformers, write_deepseek
from tests.engines import completions, generate, logprob_errors, new_engine, random_prompt, record_batches, without_ids
from tests.parallel.threads import threaded_engine
from tests.speculation.drafters import replace_proposals

pytestmark = pytest.mark.skipif(not ISAS, reason="needs the C++ kernels")

SMALL = {"max_running_requests": 1, "chunked_prefill_size": 16, "context_length": 16, "cudagraph_capture_sizes": [16]}
SCORED = (random_prompt(6), SamplingParams(max_tokens=1, prompt_logprobs=2, logprobs=2))
KIB = 2**10


def on_host(engine):
    """Returns, for each MoE layer, whether its experts are on the host."""
    return [
        isinstance(layer.weights.gate_up, HostWeight) for layer in engine.model.sublayers if hasattr(layer, "weights")
    ]


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize(
    ("family", "settings", "tp", "placed"),
    [
        ("granitemoe", {}, 1, [True, False]),
        ("qwen3_moe", {"mlp_only_layers": [0]}, 1, [True]),
        ("nemotron_h", {"layers_block_type": ["full_attention", "moe"], "moe_latent_size": 32}, 1, [True]),
        ("qwen3_5_moe", {"layer_types": ["full_attention"], "fused": True}, 2, [True]),
    ],
)
def test_experts_on_the_host_match_transformers(tmp_path, backend, family, settings, tp, placed):
    model = write_checkpoint(tmp_path, family, **settings)
    options = SMALL | {"cpu_moe_layers": 1}
    if tp == 1:
        engine = new_engine(tmp_path, backend, **options)
        [run] = generate(engine, [SCORED])
        assert on_host(engine) == placed
        assert engine.info.num_cpu_threads > 0
    else:
        with threaded_engine(tmp_path, backend, tp=tp, enforce_eager=True, **options) as engine:
            [run] = generate(engine, [SCORED])
            assert on_host(engine) == placed
    assert logprob_errors(model, *run).max() < 2e-3


@pytest.mark.parametrize("backend", [TRITON])
def test_deepseek_routes_to_the_host_by_token_and_by_score(tmp_path, backend):
    few = {"num_hidden_layers": 2, "compress_ratios": [0, 0], "dspark_block_size": 0, "hc_sinkhorn_iters": 2}
    oracle = in_transformers(*write_deepseek(tmp_path, "v4", **few), tmp_path / "oracle")
    engine = new_engine(tmp_path, backend, cpu_moe_layers=2, **SMALL)
    assert on_host(engine) == [True, True]
    assert logprob_errors(oracle, *generate(engine, [SCORED])[0]).max() < 2e-3


@pytest.mark.parametrize("backend", [TRITON])
def test_a_gguf_files_experts_stay_packed(tmp_path, backend):
    files = pytest.importorskip("tests.checkpoint.formats.gguf.converter")
    types = {"down_exps": "Q8_0", "exps": "Q4_K", "": "F32"}
    sizes = {"num_hidden_layers": 1, "hidden_size": 256}
    _, file = files.write_pair(tmp_path, "qwen3_moe", types, sizes=sizes)
    engine = new_engine(file, backend, dtype="float32", cpu_moe_layers=1, **SMALL)
    assert on_host(engine) == [True]
    assert engine.model.sublayers[1].weights.gate_up.format is WeightFormat.INT4_K
    on_cpu = new_engine(file, "cpu", dtype="float32")  # it rounds the experts' inputs to 8 bits too
    [(found, _)] = completions(engine, [SCORED])
    [(expected, _)] = completions(on_cpu, [SCORED])
    assert [entry.logprob for entry in found] == pytest.approx([entry.logprob for entry in expected], abs=2e-3)


@pytest.mark.parametrize("backend", [TRITON])
def test_batches_drafts_and_steps_in_flight_change_no_bit(tmp_path, backend):
    write_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1)
    model = {"dtype": "bfloat16", "quantization": "int4", "cpu_moe_layers": 1, "context_length": 16}
    work = [(random_prompt(3 + seed, seed), SamplingParams(max_tokens=3, seed=seed, logprobs=1)) for seed in range(2)]
    plain = new_engine(tmp_path, backend, enforce_eager=True, **SMALL | model)
    runs = generate(plain, work)
    drafting = {"speculative_algorithm": "NGRAM", "speculative_verify": "fixed", "speculative_num_steps": 2}
    engine = new_engine(tmp_path, backend, in_flight=1, max_running_requests=2, **model, **drafting)
    replace_proposals(engine, [request.tokens.tolist() for request, _ in runs], accuracy=1)
    batches = record_batches(engine)
    assert completions(engine, work) == [([], without_ids(updates)) for _, updates in runs]
    assert any(len(batch.drafts) == 2 for batch in batches)


@pytest.mark.parametrize("backend", [TRITON_ON_GPU])
def test_capture_drafts_and_cached_prefixes_change_no_bit(tmp_path, backend):
    write_checkpoint(tmp_path, "qwen3_5_moe")
    model = {"dtype": "bfloat16", "quantization": "int4", "cpu_moe_layers": 2}
    rng = random.Random(0)
    prompts = [random_prompt(rng.randrange(1, 400), seed % 3) for seed in range(12)]
    work = [(prompt, SamplingParams(max_tokens=40, seed=1, logprobs=2)) for prompt in prompts]
    alone = {"max_running_requests": 1, "disable_radix_cache": True, "enforce_eager": True, "in_flight": 1}
    runs = generate(new_engine(tmp_path, backend, **model, **alone), work)
    for drafting in ({}, {"speculative_algorithm": "NGRAM", "speculative_verify": "fixed"}):
        engine = new_engine(tmp_path, backend, **model, **drafting)
        if drafting:
            replace_proposals(engine, [request.tokens.tolist() for request, _ in runs], accuracy=0.7)
        for _ in range(2):
            found = completions(engine, work, [rng.randrange(30) for _ in work])
            assert found == [([], without_ids(updates)) for _, updates in runs]
        assert engine.stats().num_prefix_hit_tokens > 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "qwen3_moe", num_hidden_layers=4)  # 144 KiB of experts a layer, and 1 KiB a token
    return folder


@pytest.fixture
def start(folder, monkeypatch):
    """Returns a function that starts on a device and a host with so many KiB free, and runs no step."""

    def runner_without_steps(kernels, model, drafter, capacity, *_, **__):
        return SimpleNamespace(kernels=kernels, capacity=capacity, image_encoder=None, routed_experts=None)

    monkeypatch.setattr("longstride.startup.rank_setup.ModelRunner", runner_without_steps)

    def start(free=2**20, host=2**20, offloading=True, model=folder, **keywords):
        bases = (ReferenceKernels, SupportsHostExperts) if offloading else (ReferenceKernels,)

        class Device(*bases):
            def memory(self, ranks=1):
                return Memory(free * KIB, free * KIB)

        monkeypatch.setattr("longstride.startup.rank_planner.host_memory", lambda ranks: Memory(host * KIB, host * KIB))
        options = EngineOptions.from_keywords({"speculative_algorithm": "NONE", "threads": 1} | keywords)
        return build_engine(ModelSource(model), options, backend=Device)

    return start


@pytest.mark.parametrize(
    ("given", "cause", "num_ways"),
    [
        ({"free": 700}, "too little memory", 3),
        ({"free": 300}, "too little memory", 2),
        ({"free": 1500, "context_length": 600}, "--context-length 600", 2),
        ({"free": 1000, "max_total_tokens": 300, "cpu_moe_layers": 1}, "--max-total-tokens", 2),
        ({"free": 900, "host": 400, "cpu_moe_layers": 4}, "too little host memory", 3),
        ({"free": 700, "host": 100}, "too little memory", 2),
        ({"free": 700, "offloading": False}, "too little memory", 2),
        ({"free": 50}, "too little memory.*smaller model", 0),
    ],
)
def test_advice_works_when_followed_and_names_the_fewest_layers(start, given, cause, num_ways):
    with pytest.raises(LongstrideError, match=cause) as refusal:
        start(**given)
    advice = re.findall(r"use (--[^;(]+)(?:\(a context of (\d+) tokens(?:, or (\d+) with (\d))?)?", str(refusal.value))
    assert len(advice) == num_ways, refusal.value
    for words, context, longer_context, more_layers in advice:
        flags = {name.replace("-", "_"): value for name, value in re.findall(r"--(\S+) (\S+)", words)}
        layers = int(flags.pop("cpu_moe_layers", given.get("cpu_moe_layers", 0)))
        engine = start(**given | flags | {"cpu_moe_layers": layers})
        assert sum(on_host(engine)) == layers
        expected_context = context or given.get("context_length") or given.get("max_total_tokens", 1024)
        assert engine.info.max_model_len == int(expected_context)
        if more_layers:
            roomier = start(**given | flags | {"cpu_moe_layers": int(more_layers)})
            assert roomier.info.max_model_len == int(longer_context)
        if layers:
            with pytest.raises(LongstrideError):
                start(**given | flags | {"cpu_moe_layers": layers - 1})


def test_a_count_that_cannot_be_met_gets_a_notice(start, tmp_path, caplog):
    write_checkpoint(tmp_path, "llama")
    assert on_host(start(n_cpu_moe=9)) == [True] * 4
    assert "lowered to 4" in caplog.text
    assert not any(on_host(start(cpu_moe_layers=2, offloading=False)))
    assert "whole model is on the CPU" in caplog.text
    assert not on_host(start(model=tmp_path, cpu_moe_layers=2))
    assert "has no experts" in caplog.text


def test_the_hosts_layers_are_spread(start):
    assert on_host(start(cpu_moe_layers=2)) == [True, False, True, False]


def test_what_the_host_lacks_is_named(start, monkeypatch):
    for wrong in (-1, 1.5, True):
        with pytest.raises(LongstrideError, match="--cpu-moe-layers must be 0 or a positive integer"):
            start(cpu_moe_layers=wrong)
    with pytest.raises(LongstrideError, match="instruction set sse1"):
        start(cpu_moe_layers=1, cpu_isa="sse1")
    monkeypatch.setitem(sys.modules, "longstride.kernels.cpu", None)
    with pytest.raises(LongstrideError, match="--cpu-moe-layers needs, are not built"):
        start(cpu_moe_layers=1)
