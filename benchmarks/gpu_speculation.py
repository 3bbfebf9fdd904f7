"""What speculation costs on a GPU at the Qwen3.5-9B shape with its DFlash drafter, in bf16 with random weights.

A random drafter is never right. So where drafts are to be accepted, the real drafter runs and the host then replaces
its chain with the known answer: the costs are measured, and the acceptance is simulated.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from shapes import write_shape

from longstride.checkpoint.source import Source
from longstride.engine.engine import Engine
from longstride.engine.options import EngineOptions
from longstride.engine.params import SamplingParams
from longstride.speculation.drafter import Chain

SHAPE = "Qwen3.5-9B"


def new_engine(folder, algorithm, longest, **options):
    if algorithm == "DFLASH":
        options["speculative_draft_model_path"] = write_shape(f"{SHAPE}-DFlash", Path(folder, "drafter"))
    sizes = {"context_length": longest, "max_total_tokens": longest, "max_running_requests": 4}
    options["disable_radix_cache"] = True
    options = EngineOptions(
        device="cuda",
        load_format="dummy",
        speculative_algorithm=algorithm,
        speculative_mix="none",
        **sizes,
        **options,
    )
    return Engine(Source(write_shape(SHAPE, folder)), options)


def answer(engine, context, tokens):
    """One sampled request's tokens, and the mean seconds of the steps that gave all but the first and last."""
    prompt = random.Random(context).choices(range(engine.vocabulary_size), k=context)
    engine.submit(request := engine.new_request(prompt, SamplingParams(max_tokens=tokens, seed=0)))
    times = []
    while engine.busy:
        if engine.step():
            times.append(time.perf_counter())
    return request.tokens, (times[-3] - times[1]) / (len(times) - 4)


def accept_the_first(engine, truth, count):
    def propose(tokens, records):
        coming = (truth[len(tokens) :] + [0] * 15)[:15]
        return Chain([token if place < count else token ^ 1 for place, token in enumerate(coming)], np.zeros(15))

    engine.speculator.drafter.proposer = lambda: propose


def cycle_costs(folder, plain):
    truth, _ = answer(plain, 1024, 330)
    print("| One request at 1,024 tokens | Drafts accepted | ms | Plain steps |\n|---|---|---|---|")
    for work, algorithm in (("verify 16 tokens", "NGRAM"), ("DFlash draft and verify", "DFLASH")):
        engine = new_engine(folder, algorithm, 2048, speculative_verify="fixed")
        for count in (0, 5, 15):
            accept_the_first(engine, truth, count)
            rounds = [(timed_rounds(engine, truth), answer(plain, 1024, 32)[1]) for _ in range(3)]
            seconds, ratio = statistics.median(a for a, _ in rounds), statistics.median(a / b for a, b in rounds)
            print(f"| {work} | {count} | {seconds * 1e3:.2f} | {ratio:.2f} |", flush=True)
        state = engine.model.cache_spec.slot_bytes()
        engine.close()
    usual = plain.model.cache_spec.slot_bytes()
    print(f"\nRecurrent state a request: {usual / 1e6:.1f} MB, and {(state - usual) / 1e6:.1f} MB more for 15 drafts\n")


def timed_rounds(engine, truth, rounds=18):
    engine.submit(request := engine.new_request(truth[:1024], SamplingParams(max_tokens=330, seed=0)))
    times = []
    while len(times) < rounds + 2:
        if engine.step():
            times.append(time.perf_counter())
    engine.abort(request)
    while engine.busy:
        engine.step()
    assert request.tokens == truth[: len(request.tokens)]
    return (times[-1] - times[1]) / rounds


def useless_drafters(folder, plain, contexts, tokens):
    """The worst case of adaptive verify, learning included."""
    print("| Context | Plain, ms a token | Speed with n-gram | With a useless DFlash |\n|---|---|---|---|")
    engines = [new_engine(folder, algorithm, plain.context_length) for algorithm in ("NGRAM", "DFLASH")]
    for context in contexts:
        truth, seconds = answer(plain, context, tokens)
        runs = [answer(engine, context, tokens) for engine in engines]
        assert all(text == truth for text, _ in runs)
        ratios = " | ".join(f"{seconds / other:.3f}" for _, other in runs)
        print(f"| {context:,} | {seconds * 1e3:.2f} | {ratios} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="*", default=[1024, 32_768, 131_072])
    parser.add_argument("--tokens", type=int, default=384, help="in each answer of the second table")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plain = new_engine(folder, "NONE", max([2048, *args.contexts]) + args.tokens)
        print(plain.runner.kernels.name)
        cycle_costs(folder, plain)
        if args.contexts:
            useless_drafters(folder, plain, args.contexts, args.tokens)


if __name__ == "__main__":
    main()
