"""Prints the CPU tables: engine steps beside llama.cpp and the machine's limits, and at ten times the prompt or batch.

A MODEL is a hub name, a folder, or a name from shapes.py (random weights), and its GGUF files hold the same model.
Each model and format runs in a process of its own, taking turns with llama.cpp on the same threads.
"""

import argparse
import json
import math
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

import psutil
import torch
from cpu_kernels import Limits, Machine
from engines import add_request
from plots import plot
from shapes import SHAPES, write_shape

from longstride.bench.step import decode_bytes
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.weights import Weight, WeightFormat
from longstride.models.layers.base import Layer
from longstride.models.layers.linear import MergedLinear
from longstride.platform.cores import usable_cores
from longstride.startup.build import build_engine

CONTEXT, REQUESTS, USUAL_PROMPT = 1024, 16, 512
STEPS, TURNS = 8, 4  # one request is timed for several turns of that many steps
# By requests, and the tokens of each.
WORKS = {(1, 1): "Decode", (REQUESTS, 1): f"Decode of {REQUESTS} requests", (1, CONTEXT): "Prefill"}


class Session:
    """An engine, and the requests that it is answering."""

    def __init__(self, model, quantization, threads, requests):
        options = EngineOptions(
            device="cpu",
            threads=threads,
            quantization=quantization,
            load_format="dummy" if model in SHAPES else "auto",
            speculative_algorithm="NONE",
            disable_radix_cache=True,
            max_running_requests=requests,
            max_total_tokens=requests * (CONTEXT + 128),
        )
        with tempfile.TemporaryDirectory() as scratch:
            self.engine = build_engine(ModelSource(write_shape(model, scratch) if model in SHAPES else model), options)
        self.prefill(256)  # warms it up

    def request(self, tokens):
        params = SamplingParams(temperature=1, top_k=0, top_p=1, ignore_eos=True)
        return add_request(self.engine, random.choices(range(self.engine.info.vocab_size), k=tokens), params)

    def prefill(self, tokens):
        """Replaces all requests with one, and returns the seconds until its first token."""
        for request in list(self.engine.scheduler.running):
            self.engine.abort(request.request_id)
        self.request(tokens)
        began = time.perf_counter()
        while not self.engine.step():
            pass
        return time.perf_counter() - began

    def decode(self, requests):
        """The seconds of a step. As in llama-batched-bench, new requests get a copy of the first one's cache."""
        scheduler, cache = self.engine.scheduler, self.engine.runner.cache
        first, start, allocations = scheduler.running[0], scheduler._start, scheduler.kv_cache.allocations

        def start_with_a_copy(request, hit, plan):
            start(request, hit._replace(num_tokens=CONTEXT), plan)
            assert scheduler.kv_cache.allocate(request, CONTEXT)
            pages = allocations[request].pages
            for table in (half for kv in cache.kv for half in (kv.keys, kv.values)):
                table[pages] = table[allocations[first].pages[: len(pages)]]
            for table in cache.states:
                table[request.slot] = table[first.slot]

        for _ in range(requests - len(scheduler.running)):
            self.request(CONTEXT + 1)
        with patch.object(scheduler, "_start", start_with_a_copy):
            self.engine.step()
        began = time.perf_counter()
        assert sum(len(self.engine.step()) for _ in range(STEPS)) == STEPS * requests
        return (time.perf_counter() - began) / STEPS

    def instructions(self, part):
        """One token's multiply-adds in some weights, counted as the float32 ones that take as many instructions."""
        if isinstance(part, Weight):
            wide = part.format is WeightFormat.INT8 and self.engine.runner.kernels.isa in ("avx2", "avx512", "portable")
            return part.out_features * part.in_features / (2 if wide else 4 if part.format.quantized else 1)
        if isinstance(part, MoEWeights):
            return self.instructions([part.router, part.shared, [part.up, part.down] * part.top_k])
        if isinstance(part, Layer | MergedLinear):
            return self.instructions(list(vars(part).values()))
        return sum(map(self.instructions, part)) if isinstance(part, list | tuple) else 0

    def floor(self, limits, requests, tokens, context):
        """The seconds that requests' last `tokens` take at the machine's limits, and which limit that is."""
        model = self.engine.model
        heads, spec = model.build.config.size("num_attention_heads"), model.cache_spec
        attention = sum(heads * size for _, size, _ in spec.kv) * (2 * context - tokens + 1)
        token = self.instructions(model.layers) + attention + 3 * spec.slot_bytes() / 4
        arithmetic = requests * (tokens * token + self.instructions(model.lm_head)) / limits.products
        return max((arithmetic, "arithmetic"), (decode_bytes(self.engine, requests, context) / limits.bytes, "memory"))


def peer_speeds(args, gguf, hybrid, requests, flash):
    """Tokens a second in the two of WORKS that one run measures."""
    command = [args.llama_bin / "llama-batched-bench", "-m", gguf, "-t", args.threads, "--output-format", "jsonl"]
    steps = STEPS * TURNS if requests == 1 else STEPS
    command += ["-c", requests * (CONTEXT + TURNS * STEPS), "-npp", CONTEXT, "-pps", "-ntg", steps]
    # Its copy of a prompt ends by undoing a token, which a recurrent state cannot. So there requests share the keys.
    command += ["-npl", requests, "-fa", flash, *["-kvu"] * hybrid]
    output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
    speeds = json.loads(re.search(r"\{.*\}", output)[0])
    return {(requests, 1): speeds["speed_tg"], (1, CONTEXT): speeds["speed_pp"]}


def compare(args, model, quantization, gguf):
    """For each of WORKS and each round: our tokens a second, llama.cpp's, the limit's, and which limit that is."""
    session, machine = Session(model, quantization, args.threads, REQUESTS), Machine(args.threads)
    rounds, runs = {work: [] for work in WORKS}, list(product((1, REQUESTS), ("on", "off")))
    for _ in range(args.rounds):
        seconds = {(1, CONTEXT): session.prefill(CONTEXT)}
        # A shared machine's bandwidth drifts within a second, so it is measured between turns.
        turns, samples = zip(*((session.decode(1), machine.limits()) for _ in range(TURNS)), strict=True)
        seconds |= {(1, 1): mean(turns), (REQUESTS, 1): session.decode(REQUESTS)}
        limits = Limits(*map(mean, zip(*samples, strict=True)))
        peers = {run: peer_speeds(args, gguf, bool(session.engine.model.cache_spec.states), *run) for run in runs}
        print(model, quantization, limits, "seconds:", seconds, "llama.cpp:", peers, file=sys.stderr)
        best = {work: max(runs, key=lambda run: peers[run].get(work, 0)) for work in WORKS}
        for work, results in rounds.items():
            (floor, limit), tokens = session.floor(limits, *work, CONTEXT), math.prod(work)
            results.append((tokens / seconds[work], peers[best[work]][work], tokens / floor, limit))
        runs = [best[1, 1], best[REQUESTS, 1]]  # later rounds keep the flash attention that won each work
        if all(flash != best[1, CONTEXT][1] for _, flash in runs):
            runs.append((1, best[1, CONTEXT][1]))
    return list(rounds.values())


def scale(args, model, quantization, work):
    """At the usual size and at ten times that: the arithmetic, the seconds, and the MiB that it takes and must hold."""
    sizes = []
    empty, session = psutil.Process().memory_info().rss, Session(model, quantization, args.threads, 10 * REQUESTS)
    engine, spec = session.engine, session.engine.model.cache_spec
    if work == "requests":
        session.prefill(CONTEXT)
    for times in (1, 10):
        if work == "requests":
            requests, tokens, context = times * REQUESTS, 1, CONTEXT
            seconds = session.decode(requests)
        else:
            requests, tokens, context = 1, times * USUAL_PROMPT, times * USUAL_PROMPT
            seconds = median(session.prefill(tokens) for _ in range(3 if times == 1 else 1))
        held = engine.weight_bytes + requests * (
            context * spec.token_bytes(engine.runner.kernels.dtype) + spec.slot_bytes()
        )
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        arithmetic, _ = session.floor(Limits(math.inf, 1), requests, tokens, context)
        sizes.append((arithmetic, seconds, (peak - empty) / 2**20, held / 2**20))
    return list(zip(*sizes, strict=True))


def results_of(results, measure):
    for key, result in results.items():
        kind, model, *job = json.loads(key)
        if kind == measure.__name__:
            yield Path(model).name.removesuffix("-Instruct").removesuffix("-instruct"), *job, result


def speeds_in(results, work):
    for model, quantization, _, result in results_of(results, compare):
        yield model, quantization, *zip(*result[work], strict=True)


def share(speeds, limits):
    return median(speed / limit for speed, limit in zip(speeds, limits, strict=True))


def print_table(heading, rows):
    print(f"\n| {heading} |\n|" + "---|" * len(heading.split("|")))
    for row in rows:
        print("|", " | ".join(row), "|")


def ratio_cell(ours, theirs):
    """The median of the rounds' ratios, and their range."""
    ratios = sorted(mine / peer for mine, peer in zip(ours, theirs, strict=True))
    return f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def speed_cells(model, quantization, ours, theirs, limits, kinds):
    ratio, used = ratio_cell(ours, theirs), share(ours, limits)
    return model, quantization, f"{median(ours):,.0f}", f"{median(theirs):,.0f}", ratio, f"{used:.0%} of {kinds[0]}"


def growth(usual, tenfold):
    digits = 3 if usual < 1 else 1 if usual < 50 else 0
    return f"{usual:,.{digits}f} to {tenfold:,.{digits}f} ({tenfold / usual:.1f} times)"


def print_tables(results):
    for index, work in enumerate(WORKS.values()):
        rows = (speed_cells(*row) for row in speeds_in(results, index))
        print_table(f"{work} | Weights | Tokens/s | llama.cpp | Ratio (range) | Share of the limit", rows)
    rows = (
        (*job, f"{tenfold / usual:.1f} times", *(growth(*pair) for pair in rest))
        for *job, ((usual, tenfold), *rest) in results_of(results, scale)
    )
    print_table("Model | Weights | Ten times the | Arithmetic | Seconds | Peak MiB | Weights and caches, MiB", rows)


def draw(results, file):
    with plot(file, "Decode's share of the limit that memory sets, %", "") as axes:
        rows = list(speeds_in(results, 0))
        for side, label in enumerate(["Longstride", "llama.cpp"]):
            places = [row + 0.4 * side - 0.2 for row in range(len(rows))]
            axes.barh(places, [100 * share(row[2 + side], row[4]) for row in rows], 0.4, label=label)
        axes.set_yticks(range(len(rows)), [f"{model}, {quantization}" for model, quantization, *_ in rows])
        axes.axvline(100, color="black", linewidth=1)
        axes.set(xlim=(0, 160), xticks=range(0, 101, 25))
        axes.grid(axis="y", visible=False)
        axes.invert_yaxis()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bin", type=Path, help="the programs of a native build of llama.cpp")
    parser.add_argument("--compare", nargs=3, action="append", default=[], metavar=("MODEL", "Q8_0", "Q4_0"))
    parser.add_argument("--scale", nargs=2, action="append", default=[], metavar=("MODEL", "QUANTIZATION"))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="a file that keeps results; what it holds is not measured again")
    parser.add_argument("--plot", help="a file for the plot, which needs matplotlib")
    args = parser.parse_args()
    if args.compare and not args.llama_bin:
        parser.error("--compare needs --llama-bin")

    jobs = [(compare, m, *pair) for m, *files in args.compare for pair in zip(("int8", "int4"), files, strict=True)]
    jobs += [(scale, *pair, work) for pair in args.scale for work in ("prompt", "requests")]
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    for measure, *job in jobs:
        if (key := json.dumps([measure.__name__, *job])) not in results:
            # Torch's own threads would spin beside the engine's after each copy.
            with ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
                results[key] = pool.submit(measure, args, *job).result()
            if args.results:
                args.results.write_text(json.dumps(results))
    print_tables(results)
    if args.plot:
        draw(results, args.plot)


if __name__ == "__main__":
    main()
