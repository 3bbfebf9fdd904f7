"""The Qwen3.6-35B-A3B shape on a GPU, with random weights: routed experts in 4 bits, and the rest in bf16.

A random drafter is never right. So where drafts are to be accepted, the MTP layer runs and the host then replaces its
chain with one made from the known answer: the costs are measured, and the acceptance is simulated.
"""

import math
import random
import statistics
import time

import torch
from engines import add_request
from gpu_tools import datasheet, experts_taken, gpus, header, line, new_engine, time_replays
from shapes import SHAPES

from longstride.bench.step import decode_bytes, time_decode, time_prefill
from longstride.config.sampling_params import SamplingParams
from longstride.engine.speculator import Speculator
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.select import select_kernels
from longstride.kernels.weights import WeightFormat
from longstride.speculation.drafters.base import NO_PROPOSAL, Proposal
from longstride.speculation.policy.policy import SpeculationPolicy

SHAPE = "Qwen3.6-35B-A3B-GPTQ-Int4"
EXPERTS, TOP, HIDDEN, WIDTH = (
    SHAPES[SHAPE][key] for key in ("num_experts", "num_experts_per_tok", "hidden_size", "moe_intermediate_size")
)
LONGEST = 131_072
CONTEXTS = (8_192, 20_480, 40_960, 81_920, 122_880)
FEW_TIERS = {"cudagraph_capture_sizes": [1, 2, 4], "max_running_requests": 4, "context_length": LONGEST}
ACCEPTANCE = 0.8  # of a simulated draft, if those before it were right


def submit(engine, count, context, tokens):
    prompts = [random.Random(index).choices(range(engine.info.vocab_size), k=context) for index in range(count)]
    requests = [add_request(engine, prompt, SamplingParams(max_tokens=tokens, seed=0)) for prompt in prompts]
    return requests


def serve(engine, count, context, tokens):
    """The requests' tokens, and the tokens a second while all were being answered."""
    requests, marks = submit(engine, count, context, tokens), []
    while engine.busy:
        if engine.step() and all(len(r.tokens) > context + 1 and not r.finished for r in requests):
            marks.append((time.perf_counter(), sum(len(r.tokens) for r in requests)))
    (began, before), (ended, after) = marks[0], marks[-1]
    return [request.tokens for request in requests], (after - before) / (ended - began)


def streams():
    engine = new_engine(SHAPE, **FEW_TIERS)
    peak, shares = datasheet()[0], {}
    header("Combined context", "One stream, tokens/s", "Four", "Ratio", "GB/s, one and four", "Share of datasheet")
    for context in CONTEXTS:
        seconds = {count: time_decode(engine, count, context // count, 128) for count in (1, 4)}
        one, four = (count / step for count, step in seconds.items())
        rates = [decode_bytes(engine, count, context // count) / step for count, step in seconds.items()]
        traffic = ", ".join(f"{rate / 1e9:.0f}" for rate in rates), ", ".join(f"{rate / peak:.0%}" for rate in rates)
        line(f"{context:,}", f"{one:,.0f}", f"{four:,.0f}", f"{four / one:.2f}", *traffic)
        shares = shares or {"35B-A3B, 1 stream": rates[0] / peak, "35B-A3B, 4 streams": rates[1] / peak}
    decoding, even = experts_taken(engine, 4), EXPERTS * (1 - (1 - TOP / EXPERTS) ** 4)

    header("Prefill of", "Tokens/s")
    for tokens in (8_192, 32_768):
        line(f"{tokens:,}", f"{tokens / time_prefill(engine, tokens):,.0f}")
    prefill = experts_taken(engine, engine.capacity.max_batch_tokens)
    print(f"\nA layer takes {decoding:.1f} experts for four streams (even: {even:.1f}), {prefill:.0f} for a prompt")

    truth, _ = serve(engine, 4, 1000, 32)
    engine.close()
    for verify in ("adaptive", "fixed"):
        engine = new_engine(SHAPE, "NEXTN", speculative_verify=verify, **FEW_TIERS)
        assert serve(engine, 4, 1000, 32)[0] == truth
        print(f"With NEXTN and {verify} verify, these tiers give the same tokens")
        engine.close()
    return shares


def random_mixture(kernels, format=WeightFormat.INT4, group=128):
    """Its router copies a row's first numbers, so that the caller chooses the routing."""
    router = kernels.new_weight(EXPERTS, HIDDEN, WeightFormat.BFLOAT16)
    kernels.pack(router, 0, torch.eye(EXPERTS, HIDDEN, dtype=torch.bfloat16, device=kernels.device))
    pair = []
    for outputs, inputs, gated in ((2 * WIDTH, HIDDEN, True), (HIDDEN, WIDTH, False)):
        pair.append(kernels.new_weight(outputs, inputs, format, gated, group, EXPERTS))
        values = torch.randint(-7, 8, (EXPERTS * outputs, inputs), dtype=torch.int8, device=kernels.device)
        scales = torch.full((len(values), inputs // group), inputs**-0.5 / 4, device=kernels.device)
        kernels.pack(pair[-1], 0, values.to(format.dtype), scales.to(format.scale_dtype))
    return MoEWeights(router, *pair, TOP, True)


def routings(rows):
    """A long-tailed choice of experts, a uniformly random one among the same experts, and all rows on the same few."""
    tailed = torch.multinomial((1 / (1.0 + torch.randperm(EXPERTS)) ** 1.2).expand(rows, -1), TOP)
    used = tailed.unique()
    odds, each = torch.rand(rows, len(used)), torch.arange(len(used))
    odds[each % rows, each] = 1  # none is left out
    return tailed, used[odds.topk(TOP).indices], torch.arange(TOP).expand(rows, -1)


def time_mixtures(kernels, mixtures, taken):
    """The mean seconds of a layer. There are several, so that none stays in the cache."""
    x = torch.randn(len(taken), HIDDEN)
    x[:, :EXPERTS] = (-torch.rand(len(taken), EXPERTS)).scatter(1, taken, 1.0)
    x, live = x.to(kernels.device, torch.bfloat16), torch.tensor([len(x)], dtype=torch.int32, device=kernels.device)
    replay = kernels.capture(lambda: [kernels.fused_moe(x, mixture, live) for mixture in mixtures])
    return statistics.median(time_replays(replay, 8) for _ in range(5)) / len(mixtures)


def skew():
    torch.manual_seed(0)
    kernels = select_kernels(gpus().kind, torch.bfloat16, None)
    mixtures = [random_mixture(kernels) for _ in range(8)]
    header("Rows", "Experts taken", "Even, us a layer", "Long-tailed", "Times even", f"The same {TOP} experts")
    for rows in (4, 16, 32, 64, 128, 256, 512, 1024, 2048):
        choices = routings(rows)
        tailed, even, same = (time_mixtures(kernels, mixtures, taken) * 1e6 for taken in choices)
        line(rows, len(choices[0].unique()), f"{even:.1f}", f"{tailed:.1f}", f"{tailed / even:.3f}", f"{same:.1f}")


def simulated_proposer(answers, drafts, spread=(ACCEPTANCE, ACCEPTANCE)):
    """A chain's drafts are each right as often as its confidence says, which is drawn evenly from `spread`."""
    known, chance = {tuple(tokens[:8]): tokens + [0] * drafts for tokens in answers}, random.Random(0)

    def propose(tokens, records):
        if records is None:
            return NO_PROPOSAL
        coming = known[tuple(tokens[:8])][len(tokens) : len(tokens) + drafts]
        confidence = chance.uniform(*spread)
        odds = [math.log(confidence / (1 - confidence))] * drafts
        return Proposal([token ^ (chance.random() > confidence) for token in coming], odds)

    return lambda: propose


def speculation(counts=(1, 8, 32, 128), context=256, tokens=384):
    sizes = {"context_length": 1024, "max_running_requests": max(counts)}
    plain, engine = new_engine(SHAPE, **sizes), new_engine(SHAPE, "NEXTN", **sizes)
    drafter, costs = engine.speculator.drafter, engine.speculator.policy.costs
    useless = drafter.proposer
    header("Requests", "Plain, tokens/s", f"With {ACCEPTANCE:.0%} of drafts right (simulated)", "With none right")
    for count in counts:
        truth, base = serve(plain, count, context, tokens)
        cells = []
        for proposer in (simulated_proposer(truth, drafter.num_drafts), useless):
            drafter.proposer = proposer
            policy = SpeculationPolicy(costs, adaptive=True)  # it keeps only the costs
            engine.scheduler.speculator = speculator = Speculator(drafter, policy, engine.capacity)
            answers, rate = serve(engine, count, context, tokens)
            assert answers == truth
            cells.append(f"{rate / base:.2f} times, {speculator.tokens / speculator.rounds:.2f} tokens a round")
        line(count, f"{base:,.0f}", *cells)


def memory(cap=24 * 10**9):
    """The cap counts all that this process holds on the card, CUDA's own memory included."""
    ballast = torch.empty(gpus().api.mem_get_info()[1] - cap, dtype=torch.uint8, device=gpus().kind)
    engine = new_engine(SHAPE, "NEXTN", quantization="int4", context_length=LONGEST)
    began = time.perf_counter()
    (tokens,), rate = serve(engine, 1, LONGEST - 64, 64)
    print(
        f"\nIn {cap / 1e9:.0f} GB, beside a ballast of {ballast.nbytes / 1e9:.0f} GB: a request of {len(tokens):,} "
        f"tokens in {time.perf_counter() - began:.1f} s, ending at {rate:.0f} tokens/s with "
        f"{gpus().api.mem_get_info()[0] / 1e9:.2f} GB free"
    )
