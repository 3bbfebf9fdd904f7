"""Builds and drives engines."""

import random
from typing import NamedTuple

import torch
from msgspec import structs

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.protocol import Constraints, TokenLogprobs
from longstride.frontend.request_builder import RequestBuilder
from longstride.frontend.token_limits import TokenLimiter
from longstride.startup.build import build_engine
from tests.backends import new_kernels

MAX_STEPS = 20_000


class TokenUpdate(NamedTuple):
    """One token of an `EngineOutput`. An error is an update of its own, whose token is -1."""

    request_id: int
    token: int
    logprobs: TokenLogprobs | None
    finish_reason: str | None


def new_engine(folder, backend="cpu", *, threads=1, in_flight=None, **options):
    """It has one thread unless asked, since two make a tiny model's steps ten times slower beside other tests."""

    def make_kernels(dtype):
        kernels = new_kernels(backend, dtype, threads)
        if in_flight:
            kernels.max_batches_in_flight = in_flight
        return kernels

    defaults = {"max_running_requests": 8, "speculative_algorithm": "NONE"}
    if backend == "triton":  # few tiers: each costs a compile on a GPU, and an empty step in the interpreter
        defaults |= {"chunked_prefill_size": 128, "cudagraph_capture_sizes": [4]}
    return build_engine(ModelSource(folder), EngineOptions(**defaults | options), backend=make_kernels)


def random_prompt(length, seed=0, vocab_size=203):
    return random.Random(seed).choices(range(vocab_size), k=length)


def new_request(engine, prompt, params):
    """Returns the message for a prompt, which may have images or an adapter, or raises `RequestError`."""
    message = RequestBuilder(engine.info).build(prompt, params)
    return structs.replace(message, images=getattr(prompt, "images", ()), lora=getattr(prompt, "lora", None))


def submit(engine, prompt, params, new_grammar=None, bad_words=None, group_id=None):
    """Adds a request with its constraints ready. Returns the scheduler's own `Request`, for a test to look into."""
    message = structs.replace(new_request(engine, prompt, params), group_id=group_id)
    grammar = new_grammar() if new_grammar else None
    limiter = None
    if message.token_limits:
        limiter = TokenLimiter(message.token_limits, message.stop_token_ids, bad_words, engine.info.vocab_size)

    engine.add(message, Constraints(grammar, limiter))
    return engine.scheduler.requests[message.request_id]


def step(engine):
    """Runs a step, and returns its outputs token by token."""
    updates = []
    for output in engine.step():
        for index, token in enumerate(output.token_ids):
            logprobs = output.logprobs[index] if output.logprobs else None
            updates.append(TokenUpdate(output.request_id, token, logprobs, None))
        if output.error:
            updates.append(TokenUpdate(output.request_id, -1, None, None))
        updates[-1] = updates[-1]._replace(finish_reason=output.finish_reason)
    return updates


def generate(engine, jobs, arrivals=None):
    """Runs jobs, which are arguments of `submit`, each after its number of steps. Returns requests and updates."""
    arrivals = arrivals or [0] * len(jobs)
    requests = [None] * len(jobs)
    updates = {}

    num_steps = 0
    while num_steps <= max(arrivals) or engine.busy:
        for index, (job, arrival) in enumerate(zip(jobs, arrivals, strict=True)):
            if arrival == num_steps:
                requests[index] = submit(engine, *job)
                updates[requests[index].request_id] = []
        for update in step(engine):
            updates[update.request_id].append(update)
        num_steps += 1
        assert num_steps < MAX_STEPS, "the engine makes no progress"
    return [(request, updates[request.request_id]) for request in requests]


def completions(engine, jobs, arrivals=None):
    """Returns all that a caller sees of each job, comparable with ==."""
    seen = []
    for request, updates in generate(engine, jobs, arrivals):
        seen.append((request.prompt_logprobs, without_ids(updates)))
    return seen


def without_ids(updates):
    return [(update.token, update.logprobs, update.finish_reason) for update in updates]


def drain(engine):
    """Steps until the engine is not busy, and returns the updates."""
    updates = []
    while engine.busy:
        updates += step(engine)
    return updates


def updates_of(request, updates):
    """Returns one request's updates, as `completions` gives them."""
    return without_ids(update for update in updates if update.request_id == request.request_id)


def assert_all_free(engine):
    stats = engine.stats()
    assert stats.num_used_tokens == 0
    assert stats.window_usage == 0
    assert stats.num_free_slots == engine.capacity.max_running_requests


def record_errors(engine, monkeypatch):
    """Returns a dict to which each error that a step reports is added, under its request's id."""
    errors = {}
    engine_step = engine.step

    def recording_step():
        outputs = engine_step()
        errors.update({output.request_id: output.error for output in outputs if output.error})
        return outputs

    monkeypatch.setattr(engine, "step", recording_step)
    return errors


def record_batches(engine):
    """Returns a list to which each batch is added as it is launched."""
    batches = []
    launch = engine.runner.launch

    def recording_launch(batch):
        batches.append(batch)
        return launch(batch)

    engine.runner.launch = recording_launch
    return batches


def logprob_errors(model, request, updates, **inputs):
    """Returns how far each log-probability that the engine reported is from that of a transformers model."""
    reported = request.prompt_logprobs + [update.logprobs for update in updates]
    with torch.no_grad():
        input_ids = torch.tensor([request.tokens.tolist()[:-1]], device=model.device)
        logits = model(input_ids, logits_to_keep=len(reported), **inputs).logits[0]
    expected = logits.log_softmax(-1).cpu()

    errors = []
    for row, entry in zip(expected, reported, strict=True):
        for token, logprob in [(entry.token, entry.logprob), *entry.top]:
            errors.append(abs(row[token].item() - logprob))
    return torch.tensor(errors)
