"""Measures how far our logprobs are from those of transformers, in float32 on the same dequantized weights.

    python -m benchmarks.peers.transformers_logprobs [--device cuda] [--models MODEL...]

It runs a small random model of each family in float32, two random models with real head sizes over 8,224 tokens in
bf16, int8 and int4, and real models in float32. The errors are of each position's token and of its likeliest ones.
"""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.common.arguments import new_parser
from benchmarks.common.driver import Completion, Driver
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.texts import DEFAULT_MODEL
from benchmarks.shapes import Config
from longstride.bench.check.oracle import compute_logprobs
from longstride.bench.check.weights import FloatWeights
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.startup.build import build_engine

REAL_MODELS = (DEFAULT_MODEL, "ibm-granite/granite-3.1-1b-a400m-instruct")
REAL_TEXT = "The lighthouse keeper counted 1,204 steps.\n\ndef climb(steps):\n    return sum(range(steps))\n" * 6
SHORT_PROMPT_LENGTHS = (70, 1, 9)
SHORT_PARAMS = SamplingParams(max_tokens=6, seed=0, logprobs=5, prompt_logprobs=5, ignore_eos=True)
LONG_OUTPUT_LENGTH = 24
LONG_PARAMS = SamplingParams(max_tokens=LONG_OUTPUT_LENGTH, seed=0, logprobs=1, prompt_logprobs=1, ignore_eos=True)
VOCAB_SIZE = 203

SMALL: Config = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8400,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}
HYBRID: Config = {
    "head_dim": 256,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
MOE: Config = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WIDE: Config = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}

# These are keyed by transformers' model type.
SMALL_MODELS = {
    "llama": SMALL,
    "qwen3": SMALL,
    "qwen3_moe": SMALL | MOE,
    "qwen3_5_text": SMALL | HYBRID,
    "qwen3_5_moe_text": SMALL | HYBRID | MOE | {"shared_expert_intermediate_size": 64},
    "granitemoe": SMALL | {"num_local_experts": 6, "num_experts_per_tok": 3},
}
LONG_MODELS = {
    "qwen3": SMALL | WIDE | {"head_dim": 128},
    "qwen3_5_text": SMALL | WIDE | HYBRID,
}


@torch.no_grad()
def write_random_model(folder: Path, model_type: str, settings: Config, dtype: torch.dtype) -> str:
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-4, 1)
        elif parameter.dim() > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter.add_(0.3 * torch.randn_like(parameter))  # norms start at values that would hide a mistake

    model.to(dtype).save_pretrained(folder)
    return str(folder)


def random_prompt(length: int) -> list[int]:
    generator = torch.Generator().manual_seed(length)
    return torch.randint(VOCAB_SIZE, (length,), generator=generator).tolist()


def measure_errors(model: str, prompts: Sequence[list[int]], params: SamplingParams, **options: Any) -> Tensor:
    """Runs the prompts in one batch, and returns the error of every logprob that the engine reports."""
    source = ModelSource(model)
    with closing(build_engine(source, EngineOptions(speculative_algorithm="NONE", **options))) as engine:
        weights = FloatWeights.of(engine.model)
        driver = Driver(engine)
        completions = [driver.add(prompt, params) for prompt in prompts]
        driver.step_until_done()

    sequences = [completion.token_ids[:-1] for completion in completions]
    expected = compute_logprobs(source.read_json("config.json"), weights, sequences)
    errors = []
    for completion, expected_logprobs in zip(completions, expected, strict=True):
        errors += completion_errors(completion, expected_logprobs)
    return torch.tensor(errors)


def completion_errors(completion: Completion, expected: Tensor) -> list[float]:
    assert completion.prefill
    errors = []
    for entry, row in zip(completion.prefill.prompt_logprobs + completion.logprobs, expected, strict=True):
        for token_id, logprob in [(entry.token, entry.logprob), *entry.top]:
            errors.append(abs(float(row[token_id]) - logprob))
    return errors


def print_small_models(folder: Path, device: str) -> None:
    prompts = [random_prompt(length) for length in SHORT_PROMPT_LENGTHS]
    for model_type, settings in SMALL_MODELS.items():
        model = write_random_model(folder / model_type, model_type, settings, torch.float32)
        errors = measure_errors(model, prompts, SHORT_PARAMS, device=device)
        print_row(f"small random {model_type}", "float32", f"{errors.mean():.1e}", f"{errors.max():.1e}")


def print_long_models(folder: Path, device: str, prompt_length: int) -> None:
    prompts = [random_prompt(prompt_length)]
    for model_type, settings in LONG_MODELS.items():
        model = write_random_model(folder / f"long_{model_type}", model_type, settings, torch.bfloat16)
        label = f"random {model_type}, {prompt_length + LONG_OUTPUT_LENGTH:,} tokens"
        for quantization in (None, "int8", "int4"):
            errors = measure_errors(model, prompts, LONG_PARAMS, device=device, quantization=quantization)
            print_row(label, quantization or "bfloat16", f"{errors.mean():.4f}", f"{errors.max():.3f}")


def print_real_model(model: str, device: str) -> None:
    prompt = Tokenizer(ModelSource(model)).encode(REAL_TEXT)
    options = {"dtype": "float32", "context_length": 1024, "max_total_tokens": 1024}
    errors = measure_errors(model, [prompt], SHORT_PARAMS, device=device, **options)
    print_row(Path(model).name, "float32", f"{errors.mean():.1e}", f"{errors.max():.1e}")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="*", default=REAL_MODELS, help="the real ones")
    parser.add_argument("--long-prompt", type=int, default=8200, help="its tokens")
    args = parser.parse_args()

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    print_header("Checkpoint", "Weights", "Mean error", "Worst error")
    with tempfile.TemporaryDirectory() as folder:
        print_small_models(Path(folder), args.device)
        print_long_models(Path(folder), args.device, args.long_prompt)
    for model in args.models:
        print_real_model(model, args.device)


if __name__ == "__main__":
    main()
