"""DeepSeek-V4-Flash's widths on a GPU, with random weights and as many of its first layers as fit.

Long contexts are not computed: the cache holds random numbers, and a request starts near its prompt's end.

A random drafter is never right. So DSpark runs and the host then replaces its chain with one made from the known
answer: the costs are measured, and the acceptance is simulated.
"""

import json
import random
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from engines import add_request
from gpu_moe import serve, simulated_proposer
from gpu_tools import datasheet, experts_taken, gpus, header, line, new_engine
from shapes import SHAPES

from longstride.config.sampling_params import SamplingParams
from longstride.engine.speculator import Speculator
from longstride.speculation.drafters.deepseek import USUAL_DEPTH
from longstride.speculation.policy.cost_model import CostModel
from longstride.speculation.policy.policy import SpeculationPolicy

SHAPE = "DeepSeek-V4-Flash"
LAYER_BYTES = 3.6e9  # of weights
TOKEN_BYTES = 170  # of the average layer's cache
OTHER_BYTES = 9e9  # the embedding, the head, requests' rings and scratch
SPREAD = (0.3, 0.95)  # of the confidences of simulated chains
TAIL = 64  # a request computes at least so much of its prompt


def start(requests, context, algorithm="NONE", **options):
    """An engine with a cache for that many requests. No expert is favoured, so routing is about even."""
    shape, began = SHAPES[SHAPE], time.perf_counter()
    room = (gpus().api.mem_get_info()[0] - OTHER_BYTES) // (LAYER_BYTES + requests * context * TOKEN_BYTES)
    layers = min(shape["num_hidden_layers"], int(room) - USUAL_DEPTH * (algorithm == "DSPARK"))
    changes = {"num_hidden_layers": layers, "compress_ratios": shape["compress_ratios"][:layers]}
    changes |= {"dspark_block_size": 5, "dspark_markov_rank": 256, "dspark_noise_token_id": 0}
    changes |= {"dspark_target_layer_ids": list(range(layers))[-3:]}
    options |= {"context_length": context, "max_running_requests": requests, "mem_fraction_static": 0.98}
    engine = new_engine(SHAPE, algorithm, changes, **options)
    for _, layer in engine.model.layers:
        if layer.mixture.correction_bias is not None:
            layer.mixture.correction_bias.zero_()
    print(f"{layers} of {shape['num_hidden_layers']} layers, started in {time.perf_counter() - began:.0f} s")
    return engine


@contextmanager
def resumed(engine, count, context, tail=TAIL):
    """Requests that take whatever their pages hold for all but the `tail` of their prompts."""
    kv_cache, grid = engine.scheduler.kv_cache, engine.capacity.chunk_alignment
    lock_prefix = kv_cache.lock_prefix

    def skipping(*arguments, **keywords):
        hit = lock_prefix(*arguments, **keywords)
        return hit and hit._replace(num_tokens=(context - tail) // grid * grid)

    prompts = [random.Random(index).choices(range(engine.info.vocab_size), k=context) for index in range(count)]
    requests = [add_request(engine, prompt, SamplingParams(seed=seed)) for seed, prompt in enumerate(prompts)]
    with patch.object(kv_cache, "lock_prefix", skipping):
        yield requests
    for request in requests:
        engine.abort(request.request_id)
    while engine.busy:
        engine.step()


@contextmanager
def answering(engine, count, context):
    with resumed(engine, count, context) as requests:
        while len(requests[-1].tokens) < context + 2:
            engine.step()
        yield


def time_steps(engine, count):
    torch.accelerator.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        engine.step()
    torch.accelerator.synchronize()
    return (time.perf_counter() - began) / count


def weights_read(engine, taken):
    """All but the embedding and the experts that no row took."""
    mixtures = [layer.mixture for _, layer in engine.model.layers]
    idle = sum((1 - taken / mixture.up.num_experts) * (mixture.up.nbytes + mixture.down.nbytes) for mixture in mixtures)
    return engine.weight_bytes - engine.model.embedding.nbytes - idle


def steps(counts=(1, 16), contexts=(4096, 131_072), timed=64):
    engine = start(max(counts), max(contexts) + 2 * timed, cudagraph_capture_sizes=list(counts))
    cache, chunk, shares = engine.runner.cache, engine.capacity.max_batch_tokens, {}
    for table in (*cache.states, *(entries.data for entries in cache.compressed_kv)):
        table.normal_()
    header("Context", "Requests", "Experts a layer", "Weights, GB", "Cache, GB", "ms", "TB/s", "Share of the limit")
    for context in contexts:
        for count in counts:
            with answering(engine, count, context):
                seconds = time_steps(engine, timed)
            taken = experts_taken(engine, count)
            read = weights_read(engine, taken), count * engine.model.cache_traffic(context)
            rate, work = sum(read) / seconds, f"{count} request{'s' * (count > 1)} at {context // 1024}k"
            share = shares[f"V4-Flash, {work}"] = rate / datasheet()[0]
            cells = *(f"{nbytes / 1e9:.2f}" for nbytes in read), f"{seconds * 1e3:.2f}", f"{rate / 1e12:.2f}"
            line(f"{context:,}", count, f"{taken:.1f}", *cells, f"{share:.0%}")

    header(f"A prompt's last {2 * chunk:,} tokens of", "Tokens/s")
    for context in contexts:
        with resumed(engine, 1, context, 2 * chunk):
            line(f"{context:,}", f"{chunk / time_steps(engine, 2):,.0f}")

    for count, context in [(1, min(contexts)), *((count, max(contexts)) for count in counts)]:
        with answering(engine, count, context):
            kernel_table(f"{count} at {context:,} tokens", engine, 4)
    with resumed(engine, 1, max(contexts), chunk):
        kernel_table(f"A prompt's last {chunk:,} of {max(contexts):,} tokens", engine, 1)
    return shares


def traced_kernels(engine, count):
    """The kernels of that many steps, in the order in which they ended."""
    torch.accelerator.synchronize()
    with torch.profiler.profile() as profiler:
        time_steps(engine, count)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(file := str(Path(folder, "trace.json")))
        events = json.loads(Path(file).read_text())["traceEvents"]
    return sorted((event for event in events if event.get("cat") == "kernel"), key=lambda e: e["ts"] + e["dur"])


def kernel_table(title, engine, count):
    """A kernel may start early and wait, so its time counts from the end of the one before. Grids tell uses apart."""
    times, ended = defaultdict(list), 0
    for kernel in (kernels := traced_kernels(engine, count)):
        began, ended = max(ended, kernel["ts"]), kernel["ts"] + kernel["dur"]
        times[kernel["name"][:40], *kernel["args"].get("grid", ())].append(ended - began)
    if not kernels:
        return print(f"\n{title}: the profiler saw no kernels")
    total = sum(map(sum, times.values()))
    header(title, "Grid", "Launches a step", "us each", "Share")
    for (name, *grid), each in sorted(times.items(), key=lambda item: -sum(item[1])):
        if (share := sum(each) / total) >= 0.01:
            line(name, grid, len(each) // count, f"{sum(each) / len(each):.1f}", f"{share:.1%}")
    line(f"All, in {total / count / 1e3:.2f} ms", "", len(kernels) // count, f"{total / len(kernels):.1f}", "")


def ragged(counts=(1, 16, 64), context=256, tokens=256):
    """Rates are of the time in which all requests are being answered. Ragged verify runs once before, to learn."""
    engine = start(max(counts), context + tokens, "DSPARK")
    drafter, stats, costs = engine.speculator.drafter, engine.scheduler.stats, CostModel()
    print(f"Simulated acceptance: each chain's confidence is drawn evenly from {SPREAD[0]} to {SPREAD[1]}")
    print(f"Up to {engine.capacity.draft_tiers[-1]} requests a step get a chain of {drafter.num_drafts} drafts")
    header("Requests", "Verify", "Drafts a round", "Tokens a round", "Tokens/s", "Times plain", "The same tokens")
    for count in counts:
        engine.scheduler.speculator = None
        truth, plain = serve(engine, count, context, tokens)
        line(count, "none", 0, 1, f"{plain:,.0f}", 1, "")
        drafter.proposer = simulated_proposer(truth, drafter.num_drafts, SPREAD)
        for verify in ("full width", "ragged, learning", "ragged"):
            policy, before = SpeculationPolicy(costs, adaptive=verify != "full width"), stats.num_draft_tokens
            engine.scheduler.speculator = speculator = Speculator(drafter, policy, engine.capacity)
            answers, rate = serve(engine, count, context, tokens)
            each = (
                f"{total / speculator.rounds:.2f}" for total in (stats.num_draft_tokens - before, speculator.tokens)
            )
            line(count, verify, *each, f"{rate:,.0f}", f"{rate / plain:.2f}", "yes" if answers == truth else "NO")
