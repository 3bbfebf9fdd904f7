"""Builds and drives engines."""

import random

import torch

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.engine import Engine
from tests.backends import new_kernels


def new_engine(folder, backend="cpu", *, threads=2, in_flight=None, **options):
    def kernels(dtype):
        made = new_kernels(backend, dtype, threads)
        made.max_batches_in_flight = in_flight or made.max_batches_in_flight
        return made

    defaults = {"max_running_requests": 8, "speculative_algorithm": "NONE"}
    if backend == "triton":  # few tiers: each costs a compile on a card, and an empty step in the interpreter
        defaults |= {"chunked_prefill_size": 128, "cudagraph_capture_sizes": [4]}
    return Engine(ModelSource(folder), EngineOptions(**defaults | options), backend=kernels)


def random_prompt(length, seed=0, vocabulary=203):
    return random.Random(seed).choices(range(vocabulary), k=length)


def new_request(engine, prompt, params, new_guide=None):
    request = engine.new_request(prompt, params)
    request.guide = new_guide and new_guide()
    return request


def generate(engine, jobs, arrivals=None):
    """Runs jobs for `new_request`, each submitted after its number of steps. Returns their requests and updates."""
    requests = [new_request(engine, *job) for job in jobs]
    updates = {request: [] for request in requests}
    arrivals = arrivals or [0] * len(jobs)
    step = 0
    while step <= max(arrivals) or engine.busy:
        for request, arrival in zip(requests, arrivals, strict=True):
            if arrival == step:
                engine.submit(request)
        for update in engine.step():
            updates[update.request].append(update)
        step += 1
        assert step < 20_000, "the engine makes no progress"
    return list(updates.items())


def answers(engine, jobs, arrivals=None):
    """All that a caller sees of each job, comparable with ==."""
    return [
        (request.prompt_logprobs, [update[1:] for update in updates])
        for request, updates in generate(engine, jobs, arrivals)
    ]


def record_batches(engine):
    batches, launch = [], engine.runner.launch
    engine.runner.launch = lambda batch: batches.append(batch) or launch(batch)
    return batches


def logprob_errors(model, request, updates):
    """How far each log-probability that the engine reported is from that of a transformers model."""
    reported = request.prompt_logprobs + [update.logprobs for update in updates]
    with torch.no_grad():
        tokens = torch.tensor([request.tokens[:-1]], device=model.device)
        expected = model(tokens, logits_to_keep=len(reported)).logits[0].log_softmax(-1).cpu()
    pairs = [[(entry.token, entry.logprob), *entry.top] for entry in reported]
    return torch.tensor([abs(row[t].item() - p) for row, known in zip(expected, pairs, strict=True) for t, p in known])
