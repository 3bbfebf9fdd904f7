"""Runs every check of a model. The plain engine, the speculating engine and transformers take turns in memory."""

import gc
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import torch

from longstride.bench.check.against_transformers import check_logprobs, check_tokenization, logprob_tolerance
from longstride.bench.check.exactness import check_accept_length, check_batching_and_caching, check_identical
from longstride.bench.check.result import Finding
from longstride.bench.check.runs import new_jobs, run_one_by_one, with_prompt_logprobs
from longstride.bench.check.stored_format import check_stored_format
from longstride.bench.check.weights import FloatWeights
from longstride.config.options import EngineOptions
from longstride.engine.in_process_client import engine_of
from longstride.errors import LongstrideError
from longstride.frontend.front_end import FrontEnd
from longstride.platform.cores import count_usable_cores
from longstride.startup.adapter_files import open_model
from longstride.startup.tp_worker import run_if_tp_worker

_SPECULATION = "speculation on, off"


def run_checks(model: str, options: EngineOptions) -> Iterator[Finding]:
    """Yields each check's finding as soon as it is known."""
    overrides = {**(options.override_generation_config or {}), "suppress_tokens": []}  # it would change the logprobs
    options = replace(options, override_generation_config=overrides)
    speculates = options.speculative_algorithm != "NONE"
    plain_options = options.without_speculation()
    if open_model(model, options).default_adapter:
        raise LongstrideError(f"{model} is an adapter, which the check does not cover; check its base model")
    run_if_tp_worker(model, plain_options)

    front_end = FrontEnd(model, plain_options)
    engine = engine_of(front_end.client)
    with closing(engine):
        jobs = new_jobs(front_end)
        plain_runs = run_one_by_one(engine, [with_prompt_logprobs(job) for job in jobs])
        weights = FloatWeights.of(engine.model)
        checkpoint = engine.model.builder.loader.checkpoint
        tolerance = logprob_tolerance(engine)
        if not speculates:
            yield Finding(_SPECULATION, "skipped", "--speculative-algorithm is NONE")
            yield from check_batching_and_caching(engine, jobs, plain_runs)
    gc.collect()

    if speculates:
        # Every draft token is verified, whether or not that pays on this machine.
        fixed_options = replace(options, speculative_verify="fixed", speculative_mix="none")
        front_end = FrontEnd(model, fixed_options)
        engine = engine_of(front_end.client)
        with closing(engine):
            speculative_runs = run_one_by_one(engine, jobs)
            yield check_identical(_SPECULATION, speculative_runs, plain_runs)
            yield check_accept_length(engine)
            yield from check_batching_and_caching(engine, jobs, speculative_runs)
        gc.collect()

    yield check_stored_format(checkpoint)
    yield check_tokenization(front_end.source, front_end.tokenizer)
    if options.load_format == "dummy":
        yield Finding("transformers", "skipped", "--load-format dummy stores no weights")
    else:
        torch.set_num_threads(options.threads or count_usable_cores())
        yield check_logprobs(front_end.source, weights, jobs, plain_runs, tolerance)
