"""Runs the comparisons, and says what each showed."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from longstride.bench.check.runs import ANSWER_TOKENS, TOP, Job, Run, alone, new_jobs, next_turn, together
from longstride.bench.check.weights import FloatWeights
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.engine import Engine
from longstride.engine.in_process_client import engine_of
from longstride.engine.protocol import TokenLogprobs
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.tokenizer import Tokenizer
from longstride.kernels.weights import WeightFormat
from longstride.platform.cores import usable_cores
from longstride.startup.tp_worker import run_if_tp_worker

# The mean gaps allowed, which are about three times or more what SmolLM2-135M and Granite 1B-A400M show.
_FLOAT32_GAP, _HALF_GAP, _NARROW_GAP, _FP8_CACHE_GAP = 0.002, 0.05, 0.2, 0.2
_EXPERTS_FACTOR = 3  # a rounding error now and then routes a token to another expert
_LEAST_ACCEPT_LENGTH = 1.1
# Tokenizers' split patterns and normalisers differ on just such texts.
_SAMPLES = {
    "English": "The keeper's log: it's clear, and THEY'LL sail at dawn.",
    "numbers": "In 2024, 1234567 ships paid $3.50 each.",
    "code": "def area(r):\n\treturn pi * r**2  # of a circle\n\n\nprint(area(radiusOfDisc))\r\n",
    "French": "Où est le café ? Près de l'école.",
    "Hindi": "किताबें मेज़ पर रखी हैं।",
    "Thai": "วันนี้อากาศดีมากที่กรุงเทพ",
    "Chinese": "今天的天气很好。",
    "emoji": "Well done 👍🏽 🦙",
}


class Finding(NamedTuple):
    name: str
    status: Literal["ok", "FAILED", "warning", "skipped"]
    detail: str


def findings(model: str, options: EngineOptions) -> Iterator[Finding]:
    """The plain engine, the speculating one and transformers take turns in memory."""
    plain_options = options.without_speculation()
    run_if_tp_worker(model, plain_options)
    pipeline = FrontEnd(model, plain_options)
    with closing(engine := engine_of(pipeline.client)):
        jobs = new_jobs(pipeline)
        scored = [replace(job, params=replace(job.params, prompt_logprobs=TOP)) for job in jobs]
        plain = alone(engine, scored)
        weights, limit = _float_weights(engine), _gap_limit(engine)
        if options.speculative_algorithm == "NONE":
            yield Finding("speculation on, off", "skipped", "--speculative-algorithm is NONE")
            yield from _self_checks(engine, jobs, plain)
    if options.speculative_algorithm != "NONE":
        gc.collect()
        # Every draft is verified, whether or not that pays on this machine.
        pipeline = FrontEnd(model, replace(options, speculative_verify="fixed", speculative_mix="none"))
        with closing(engine := engine_of(pipeline.client)):
            single = alone(engine, jobs)
            yield _same("speculation on, off", single, plain)
            yield _accept_length(engine)
            yield from _self_checks(engine, jobs, single)
    gc.collect()
    yield tokenization_finding(pipeline.source, pipeline.tokenizer)
    if options.load_format == "dummy":
        yield Finding("transformers", "skipped", "--load-format dummy stores no weights")
    else:
        torch.set_num_threads(options.threads or usable_cores())
        yield _against_transformers(pipeline.source, weights, jobs, plain, limit)


def _self_checks(engine: Engine, jobs: Sequence[Job], single: Sequence[Run]) -> Iterator[Finding]:
    yield _same("batched, alone", together(engine, jobs), single)
    if engine.options.disable_radix_cache:
        yield Finding("cached, cold", "skipped", "--disable-radix-cache is given")
        return
    while engine.run_idle_step():
        pass
    turn = next_turn(jobs[0], single[0])
    warm = together(engine, [*jobs, turn], cold=False)
    finding = _same("cached, cold", warm, [*single, *alone(engine, [turn])])
    hits = sum(run.cached_tokens for run in warm)
    if finding.status == "ok" and not hits:
        yield Finding(finding.name, "warning", "no prompt token came from the cache; raise --max-total-tokens")
    else:
        yield finding._replace(detail=f"{finding.detail}; {hits} prompt tokens came from the cache")


def _same(name: str, runs: Sequence[Run], expected: Sequence[Run]) -> Finding:
    for request, (run, other) in enumerate(zip(runs, expected, strict=True), 1):
        if run != other:
            place = next((n for n, (a, b) in enumerate(zip(run.answer, other.answer, strict=False)) if a != b), None)
            where = "in length" if place is None else f"from token {place + 1}"
            return Finding(name, "FAILED", f"answer {request} differs {where}")
    tokens = sum(len(run.answer) for run in runs)
    return Finding(name, "ok", f"{tokens} tokens and their log-probabilities are identical")


def _accept_length(engine: Engine) -> Finding:
    assert engine.speculator is not None
    drafter, length = engine.speculator.drafter, engine.speculator.tokens / engine.speculator.rounds
    detail = f"{length:.2f} tokens a step with {drafter.algorithm}, of at most {drafter.max_drafts + 1}"
    if length >= _LEAST_ACCEPT_LENGTH:
        return Finding("accept length", "ok", detail)
    remedy = (
        "use one that was trained for this model"
        if drafter.has_draft_model
        else "it pays only where answers repeat text"
    )
    return Finding("accept length", "warning", f"{detail}: the drafter earns nothing; {remedy}")


def _float_weights(engine: Engine) -> FloatWeights:
    loader = engine.model.build.loader
    return FloatWeights(loader.checkpoint, loader.kernels, loader.quantization, engine.model.head_name)


def _gap_limit(engine: Engine) -> float:
    loader = engine.model.build.loader
    if any(format.bits < 8 or format is WeightFormat.FP8_W8A8 for format in loader.formats):
        limit = _NARROW_GAP  # these meet 8-bit activations
    elif engine.model.build.loader.quantization == "fp8" and engine.options.tp_size > 1:
        limit = _NARROW_GAP  # each rank scales its own part of a row, and the oracle the whole
    else:
        limit = _FLOAT32_GAP if set(loader.formats) == {WeightFormat.FLOAT32} else _HALF_GAP
    limit += _FP8_CACHE_GAP * any(scales for *_, scales in engine.model.cache_spec.kv)
    return limit * (_EXPERTS_FACTOR if "num_experts_per_tok" in engine.model.build.config.values else 1)


def tokenization_finding(files: ModelSource, tokenizer: Tokenizer) -> Finding:
    """Compares the token ids of sample texts with transformers'."""
    name = "tokenization"
    if not files.find("tokenizer.json"):
        return Finding(name, "skipped", "the model has no tokenizer.json")
    if find_spec("transformers") is None:
        return Finding(name, "skipped", "it needs transformers")
    try:
        from longstride.bench.check.oracle import token_ids

        expected = token_ids(files, list(_SAMPLES.values()))
    except Exception as error:  # it fails in any of Python's ways, which says nothing about our tokenizer
        return Finding(name, "warning", f"transformers could not load it ({_cause(error)}); try a newer version")
    for (kind, text), ids in zip(_SAMPLES.items(), expected, strict=True):
        if tokenizer.encode(text, add_special_tokens=False) != ids:
            remedy = "give the original model with --tokenizer-path"
            return Finding(name, "FAILED", f"transformers gives the {kind} sample other ids; {remedy}")
    return Finding(name, "ok", f"{len(_SAMPLES)} samples of text have transformers' ids")


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0]


def _against_transformers(
    files: ModelSource, weights: FloatWeights, jobs: Sequence[Job], runs: Sequence[Run], limit: float
) -> Finding:
    if find_spec("transformers") is None:
        return Finding("transformers", "skipped", "it is not installed; run `pip install transformers` to compare")
    texts = [job.prompt + [entry.token for entry in run.answer[:-1]] for job, run in zip(jobs, runs, strict=True)]
    try:
        from longstride.bench.check.oracle import log_probabilities

        expected = log_probabilities(files.json("config.json"), weights, texts)
    except Exception as error:  # it fails in any of Python's ways, which says nothing about the engine
        return Finding("transformers", "warning", f"it could not run this model ({_cause(error)}); try a newer version")
    gaps = [_gaps([*run.prompt, *run.answer], rows) for run, rows in zip(runs, expected, strict=True)]
    # Prompts and answers take different kernels, and a fault in the fewer tokens must not be averaged away.
    prompts = float(torch.cat([each[:-ANSWER_TOKENS] for each in gaps]).mean())
    answers = float(torch.cat([each[-ANSWER_TOKENS:] for each in gaps]).mean())
    detail = (
        f"log-probabilities differ by {prompts:.2g} in prompts and {answers:.2g} in answers; the limit is {limit:g}"
    )
    return Finding("transformers", "ok" if prompts <= limit and answers <= limit else "FAILED", detail)


def _gaps(reported: Sequence[TokenLogprobs], expected: Tensor) -> Tensor:
    """For each position, how far its likeliest tokens are from what is expected, weighted by their probabilities."""
    tokens = torch.tensor([[token for token, _ in entry.top] for entry in reported])
    values = torch.tensor([[value for _, value in entry.top] for entry in reported])
    return ((values - expected.gather(1, tokens)).abs() * values.softmax(1)).sum(1)
