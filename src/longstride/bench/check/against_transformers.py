"""Checks our token ids and logprobs against those of transformers, which is imported only if it is installed."""

from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from longstride.bench.check.result import Finding
from longstride.bench.check.runs import OUTPUT_LENGTH, Job, Run
from longstride.bench.check.weights import FloatWeights
from longstride.checkpoint.source import ModelSource
from longstride.engine.engine import Engine
from longstride.engine.protocol import TokenLogprobs
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.kernels.weights import WeightFormat

# The mean logprob errors that are allowed. They are about three times or more what SmolLM2-135M and Granite 1B-A400M
# show.
_FLOAT32_TOLERANCE = 0.002
_16_BIT_TOLERANCE = 0.05
_8_BIT_TOLERANCE = 0.2
_FP8_KV_CACHE_TOLERANCE = 0.2  # added to one of the others
_MOE_TOLERANCE_FACTOR = 3  # a rounding error now and then routes a token to another expert

# Tokenizers' split patterns and normalizers differ on just such texts.
_SAMPLE_TEXTS = {
    "English": "The keeper's log: it's clear, and THEY'LL sail at dawn.",
    "numbers": "In 2024, 1234567 ships paid $3.50 each.",
    "code": "def area(r):\n\treturn pi * r**2  # of a circle\n\n\nprint(area(radiusOfDisc))\r\n",
    "French": "Où est le café ? Près de l'école.",
    "Hindi": "किताबें मेज़ पर रखी हैं।",
    "Thai": "วันนี้อากาศดีมากที่กรุงเทพ",
    "Chinese": "今天的天气很好。",
    "emoji": "Well done 👍🏽 🦙",
}


def check_tokenization(source: ModelSource, tokenizer: Tokenizer) -> Finding:
    """Compares the token ids of the sample texts."""
    name = "tokenization"
    if not source.find("tokenizer.json"):
        return Finding(name, "skipped", "the model has no tokenizer.json")
    if find_spec("transformers") is None:
        return Finding(name, "skipped", "it needs transformers")

    try:
        from longstride.bench.check import oracle

        expected = oracle.encode(source, list(_SAMPLE_TEXTS.values()))
    except Exception as error:  # transformers may raise anything, and that says nothing about our tokenizer
        cause = _first_sentence(error)
        return Finding(name, "warning", f"transformers could not load it ({cause}); try a newer version")

    for (kind, text), expected_ids in zip(_SAMPLE_TEXTS.items(), expected, strict=True):
        if tokenizer.encode(text, add_special_tokens=False) != expected_ids:
            advice = "give the original model with --tokenizer-path"
            return Finding(name, "FAILED", f"transformers gives the {kind} sample other ids; {advice}")
    return Finding(name, "ok", f"{len(_SAMPLE_TEXTS)} samples of text have transformers' ids")


def check_logprobs(
    source: ModelSource, weights: FloatWeights, jobs: Sequence[Job], runs: Sequence[Run], tolerance: float
) -> Finding:
    """Compares the logprobs at every position of the runs, which must have those of their prompts too."""
    name = "transformers"
    if find_spec("transformers") is None:
        return Finding(name, "skipped", "it is not installed; run `pip install transformers` to compare")

    sequences = [job.prompt + run.output_token_ids[:-1] for job, run in zip(jobs, runs, strict=True)]
    try:
        from longstride.bench.check import oracle

        expected = oracle.compute_logprobs(source.read_json("config.json"), weights, sequences)
    except Exception as error:  # transformers may raise anything, and that says nothing about the engine
        cause = _first_sentence(error)
        return Finding(name, "warning", f"it could not run this model ({cause}); try a newer version")

    # Prefill and decode take different kernels, and a fault in the fewer tokens must not be averaged away.
    prefill_errors = []
    decode_errors = []
    for run, expected_logprobs in zip(runs, expected, strict=True):
        errors = _logprob_errors(run.prompt_logprobs + run.output_logprobs, expected_logprobs)
        prefill_errors.append(errors[:-OUTPUT_LENGTH])
        decode_errors.append(errors[-OUTPUT_LENGTH:])
    prefill_error = float(torch.cat(prefill_errors).mean())
    decode_error = float(torch.cat(decode_errors).mean())

    detail = (
        f"log-probabilities differ by {prefill_error:.2g} in prompts and {decode_error:.2g} in outputs; "
        f"the limit is {tolerance:g}"
    )
    if prefill_error <= tolerance and decode_error <= tolerance:
        return Finding(name, "ok", detail)
    return Finding(name, "FAILED", detail)


def logprob_tolerance(engine: Engine) -> float:
    """Returns the mean logprob error that an engine's number formats allow."""
    builder = engine.model.builder
    loader = builder.loader
    has_8_bit_activations = any(loader.kernels.activation_bits(format) == 8 for format in loader.bytes_by_format)
    # Each rank scales its own part of a row to FP8, and the oracle scales the whole row.
    has_scales_per_rank = loader.quantization == "fp8" and engine.options.tp_size > 1

    if has_8_bit_activations or has_scales_per_rank:
        tolerance = _8_BIT_TOLERANCE
    elif set(loader.bytes_by_format) == {WeightFormat.FLOAT32}:
        tolerance = _FLOAT32_TOLERANCE
    else:
        tolerance = _16_BIT_TOLERANCE

    if any(layer.scales for layer in engine.model.cache_spec.kv):
        tolerance += _FP8_KV_CACHE_TOLERANCE
    if "num_experts_per_tok" in builder.config.values:
        tolerance *= _MOE_TOLERANCE_FACTOR
    return tolerance


def _logprob_errors(reported: Sequence[TokenLogprobs], expected: Tensor) -> Tensor:
    """Returns each position's mean error over its likeliest tokens, which are weighted by their probabilities."""
    top_token_ids = []
    top_logprobs = []
    for entry in reported:
        top_token_ids.append([token_id for token_id, _ in entry.top])
        top_logprobs.append([logprob for _, logprob in entry.top])

    logprobs = torch.tensor(top_logprobs)
    expected_logprobs = expected.gather(1, torch.tensor(top_token_ids))
    errors = (logprobs - expected_logprobs).abs()
    return (errors * logprobs.softmax(dim=1)).sum(dim=1)


def _first_sentence(error: Exception) -> str:
    first_line, _, _ = str(error).strip().partition("\n")
    sentence, _, _ = first_line.partition(". ")
    return sentence
