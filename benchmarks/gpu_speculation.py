"""What speculation costs on a GPU at the Qwen3.5-9B shape with its DFlash drafter, in bf16 with random weights.

A random drafter is never right. So where drafts are to be accepted, the real drafter runs and the host then replaces
its chain with the known answer: the costs are measured, and the acceptance is simulated.
"""

import random
import statistics
import time

from engines import add_request
from gpu_tools import header, line, new_engine

from longstride.config.sampling_params import SamplingParams
from longstride.speculation.drafters.base import Proposal

SHAPE = "Qwen3.5-9B"


def start(algorithm, longest, **options):
    sizes = {"context_length": longest, "max_total_tokens": longest, "max_running_requests": 4}
    return new_engine(SHAPE, algorithm, **sizes, **options)


def answer(engine, context, tokens):
    """One sampled request's tokens, and the mean seconds of the steps that gave all but the first and last."""
    prompt = random.Random(context).choices(range(engine.info.vocab_size), k=context)
    request = add_request(engine, prompt, SamplingParams(max_tokens=tokens, seed=0))
    times = []
    while engine.busy:
        if engine.step():
            times.append(time.perf_counter())
    return request.tokens, (times[-3] - times[1]) / (len(times) - 4)


def accept_the_first(engine, truth, count):
    def propose(tokens, records):
        coming = (truth[len(tokens) :] + [0] * 15)[:15]
        return Proposal([token if place < count else token ^ 1 for place, token in enumerate(coming)], [0.0] * 15)

    engine.speculator.drafter.proposer = lambda: propose


def cycle_costs():
    plain = start("NONE", 2048)
    truth, _ = answer(plain, 1024, 330)
    header("One request at 1,024 tokens", "Drafts accepted", "ms", "Plain steps")
    for work, algorithm in (("verify 16 tokens", "NGRAM"), ("DFlash draft and verify", "DFLASH")):
        engine = start(algorithm, 2048, speculative_verify="fixed")
        for count in (0, 5, 15):
            accept_the_first(engine, truth, count)
            rounds = [(timed_rounds(engine, truth), answer(plain, 1024, 32)[1]) for _ in range(3)]
            seconds, ratio = statistics.median(a for a, _ in rounds), statistics.median(a / b for a, b in rounds)
            line(work, count, f"{seconds * 1e3:.2f}", f"{ratio:.3f}")
        state = engine.model.cache_spec.slot_bytes()
        engine.close()
    usual = plain.model.cache_spec.slot_bytes()
    print(f"\nRecurrent state a request: {usual / 1e6:.1f} MB, and {(state - usual) / 1e6:.1f} MB more for 15 drafts\n")


def timed_rounds(engine, truth, rounds=18):
    request = add_request(engine, truth[:1024], SamplingParams(max_tokens=330, seed=0))
    times = []
    while len(times) < rounds + 2:
        if engine.step():
            times.append(time.perf_counter())
    engine.abort(request.request_id)
    while engine.busy:
        engine.step()
    assert request.tokens == truth[: len(request.tokens)]
    return (times[-1] - times[1]) / rounds


def useless_drafters(contexts=(1024, 32_768, 131_072), tokens=384):
    """The worst case of adaptive verify, learning included."""
    plain, *engines = (start(algorithm, max(contexts) + tokens) for algorithm in ("NONE", "NGRAM", "DFLASH"))
    header("Context", "Plain, ms a token", "Speed with n-gram", "With a useless DFlash")
    for context in contexts:
        truth, seconds = answer(plain, context, tokens)
        runs = [answer(engine, context, tokens) for engine in engines]
        assert all(text == truth for text, _ in runs)
        line(f"{context:,}", f"{seconds * 1e3:.2f}", *(f"{seconds / other:.3f}" for _, other in runs))
