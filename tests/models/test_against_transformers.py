"""Every family but DeepSeek against transformers, by the log-probabilities that an engine reports."""

import gc
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from longstride.checkpoint.source import ModelSource
from longstride.checkpoint.weights.rounding import formats_for
from longstride.config.sampling_params import SamplingParams
from longstride.models import registry
from tests.backends import ISAS, TRITON, TRITON_ON_GPU
from tests.checkpoints import SMOLLM, round_as_the_loader_does, write_checkpoint
from tests.engines import generate, logprob_errors, new_engine, random_prompt

FLOAT32_TOLERANCE = 2e-4
WITH_LOGPROBS = SamplingParams(max_tokens=6, seed=0, logprobs=5, prompt_logprobs=5, ignore_eos=True)
SCALED_ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3_ROPE = SCALED_ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 8.0}

# A family, and the settings in which its small random checkpoint differs from the usual one.
SHAPES = {
    "glm-4.1v": ("glm4v", {}),
    "llama-bias": ("llama", {"attention_bias": True, "hidden_size": 40, "intermediate_size": 53}),
    "llama-linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", {"num_attention_heads": 6, "hidden_size": 40}),
    "mistral-no-window": ("mistral", {"sliding_window": None, "head_dim": 48, "num_key_value_heads": 1}),
    "ministral-3": ("ministral3", {"head_dim": 48, "num_attention_heads": 6, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "sliding_window": 5, "num_key_value_heads": 1}),
    "qwen2-sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "gpt-oss": ("gpt_oss", {}),
    "gpt-oss-odd": ("gpt_oss", {"hidden_size": 40, "intermediate_size": 52, "sliding_window": 33, "head_dim": 48}),
    "gemma4-shared-kv-per-layer-embeddings": ("gemma4", {"hidden_size": 40, "hidden_size_per_layer_input": 12}),
    "gemma4-moe-heads-of-512": ("gemma4_moe", {"global_head_dim": 512, "moe_intermediate_size": 24}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": SCALED_ROPE | {"rope_type": "yarn"}, "head_dim": 48}),
    "qwen3-tied-one-kv": ("qwen3", {"tie_word_embeddings": True, "num_attention_heads": 5, "num_key_value_heads": 1}),
    "qwen3.5-ratio-1-tied": ("qwen3_5", {"linear_num_key_heads": 2, "tie_word_embeddings": True}),
    "qwen3.5-ratio-2-one-kv-sharded": (
        "qwen3_5_multimodal",
        {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_key_value_heads": 1, "shard_size": "100KB"},
    ),
    "qwen3.5-ratio-3-tied": (
        "qwen3_5_multimodal",
        {
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
            "linear_key_head_dim": 32,
            "tie_word_embeddings": True,
            "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
            "num_attention_heads": 6,
        },
    ),
    "qwen3.5-moe-per-expert": ("qwen3_5_moe", {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40}),
    "qwen3.5-moe-fused": ("qwen3_5_moe_multimodal", {"fused": True, "num_experts": 9, "num_experts_per_tok": 4}),
    "qwen3-moe-renormalized": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3-moe-every-other": ("qwen3_moe", {"decoder_sparse_step": 2, "fused": True}),
    "qwen3-next": ("qwen3_next", {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 32}),
    "qwen3-next-ratio-1": ("qwen3_next", {"linear_num_key_heads": 2, "hidden_size": 40, "moe_intermediate_size": 24}),
    "qwen4-three-streams": ("qwen4", {"hc_count": 3, "hc_lowrank": 21, "hidden_size": 48, "output_gate_type": None}),
    "qwen4-moe-two-tables": (
        "qwen4_moe",
        {
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "ple_layer_ids": [1, 3],
            "ple_embed_dim": 42,
            "ple_conv_kernel_size": 3,
            "ngram_size": 4,
            "norm_topk_prob": False,
            "tie_word_embeddings": True,
        },
    ),
    "flash-next": (
        "qwen4_exp_multimodal",
        {
            "fused": True,
            "indexer_budget": 20,
            "indexer_compress_ratio": 4,
            "num_experts": 512,
            "num_experts_per_tok": 10,
        },
    ),
    "granite-4-moe": ("granitemoehybrid", {"mamba_n_heads": 2, "mamba_d_state": 48, "shared_intermediate_size": 21}),
    "granite-4-dense-rope": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True, "mamba_conv_bias": False},
    ),
    "nemotron-h": ("nemotron_h", {"hidden_size": 40, "mamba_num_heads": 6, "mamba_head_dim": 80, "n_groups": 3}),
    "nemotron-latent-fused": ("nemotron_h", {"moe_latent_size": 24, "norm_topk_prob": False, "fused": True}),
    "granite-moe-published": ("granitemoe", {}),
    "granite-moe-renamed": ("granitemoe", {"fused": True, "tie_word_embeddings": False, "attention_bias": True}),
}
# These would take a GPU long to compile, and run no kernel that the others do not.
CPU_ONLY_SHAPES = {"mistral", "qwen2", "qwen2-sliding", "gpt-oss", "qwen4-three-streams", "qwen4-moe-two-tables"}
CPU_ONLY_SHAPES |= {"mistral-no-window", "qwen3-next", "qwen3-next-ratio-1", "granite-4-dense-rope", "nemotron-h"}

REAL_HEADS = {
    "qwen3": {"head_dim": 128},
    "qwen3_5": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
LONG_PROMPT_LENGTH = 8200
LONG_OUTPUT_LENGTH = 24


def worst_error(folder, backend, shape, params=WITH_LOGPROBS):
    """Returns the largest log-probability error of a small random model, over three requests in one batch."""
    family, settings = SHAPES[shape]
    model = write_checkpoint(folder, family, **settings)
    jobs = [(random_prompt(length, seed=length), params) for length in (70, 1, 9)]
    runs = generate(new_engine(folder, backend, threads=2), jobs)
    return max(logprob_errors(model, *run).max() for run in runs)


def worst_error_on_real_weights(backend, name=SMOLLM):
    folder = ModelSource(name).require("tokenizer.json").parent
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    text = "The lighthouse keeper counted 1,204 steps.\n\ndef climb(steps):\n    return sum(range(steps))\n" * 6

    engine = new_engine(name, backend, dtype="float32", context_length=1024, max_total_tokens=1024)
    [run] = generate(engine, [(tokenizer.encode(text), WITH_LOGPROBS)])
    del engine
    gc.collect()  # so that only one copy of the weights is held

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return logprob_errors(model, *run).max()


def long_errors(folder, backend, family, quantization):
    """Returns the errors over a long request, two for each token, against transformers on the same rounded weights."""
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8400}
    model = write_checkpoint(folder, family, dtype=torch.bfloat16, **shape, **REAL_HEADS[family])
    engine = new_engine(folder, backend, quantization=quantization)
    kernels = engine.runner.kernels
    if quantization:
        round_matrices(model, kernels, quantization)

    params = SamplingParams(max_tokens=LONG_OUTPUT_LENGTH, seed=0, logprobs=1, prompt_logprobs=1)
    [run] = generate(engine, [(random_prompt(LONG_PROMPT_LENGTH), params)])
    return logprob_errors(model.to(kernels.device), *run)


def round_matrices(model, kernels, quantization):
    """Gives a transformers model the weights that the engine gets by quantizing."""
    format, head_format = formats_for(quantization)
    matrices = {name: parameter for name, parameter in model.named_parameters() if parameter.dim() == 2}
    stored = {name: matrix.data.to(kernels.device, torch.bfloat16) for name, matrix in matrices.items()}
    for name, matrix in matrices.items():
        own_format = head_format if name == "lm_head.weight" else format
        matrix.data = round_as_the_loader_does(name, stored, own_format, kernels)


@pytest.mark.parametrize("backend", ["reference", *ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("shape", SHAPES)
def test_float32_matches_on_odd_shapes(tmp_path, backend, shape):
    if backend == "triton" and shape in CPU_ONLY_SHAPES:
        pytest.skip("other shapes cover its kernels")
    assert worst_error(tmp_path, backend, shape) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("shape", ["qwen3.5-ratio-2-one-kv-sharded", "qwen3.5-moe-per-expert"])
def test_a_float32_hybrid_matches_in_triton_even_without_a_gpu(tmp_path, backend, shape):
    params = replace(WITH_LOGPROBS, max_tokens=3)  # a step takes the interpreter a second
    assert worst_error(tmp_path, backend, shape, params) < FLOAT32_TOLERANCE


def test_the_family_in_the_docs_matches(tmp_path, monkeypatch):
    page = Path(__file__).parents[2] / "docs" / "adding-a-model.md"
    first_code_block = page.read_text().split("```")[1].removeprefix("python")
    example = {}
    exec(first_code_block, example)

    monkeypatch.setitem(registry.FAMILIES, "Qwen2ForCausalLM", example["build"])
    monkeypatch.setitem(SHAPES, "qwen2", ("qwen2", {}))
    assert worst_error(tmp_path, "reference", "qwen2") < FLOAT32_TOLERANCE


@pytest.mark.hub
@pytest.mark.parametrize("backend", ISAS[:1])
def test_float32_matches_on_real_weights(backend):
    assert worst_error_on_real_weights(backend) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
@pytest.mark.parametrize(
    ("quantization", "family"), [(None, "qwen3"), (None, "qwen3_5"), ("int8", "qwen3"), ("int4", "qwen3_5")]
)
def test_narrow_formats_stay_close_at_real_head_sizes_past_8000_tokens(tmp_path, backend, family, quantization):
    errors = long_errors(tmp_path, backend, family, quantization)
    decode_errors = errors[-2 * LONG_OUTPUT_LENGTH :]

    # Integer weights may meet 8-bit activations, which add half a percent of noise in each of the ten GEMMs.
    mean_limit = 0.03 if quantization else 0.015
    assert errors.mean() < mean_limit
    assert decode_errors.mean() < 1.3 * mean_limit

    # This limit does not hold for every first token. At position 0 a Gated DeltaNet's output is (q . k) v, normalized.
    # Where q and k are nearly orthogonal, that magnifies any rounding of them, in transformers too.
    assert errors.max() < 0.3
