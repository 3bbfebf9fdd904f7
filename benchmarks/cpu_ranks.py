"""Decoding on two ranks against one, and with the KV cache split against whole, in interleaved turns on the same cores.

Usage: python benchmarks/cpu_ranks.py MODEL [--context 4096] [--batches 1 4 16] [--quantization int8]

Each layout has a process of its own, which sleeps between its turns.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context

from engines import add_request
from rich.console import Console
from rich.table import Table

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.startup.build import build_engine

LAYOUTS = {
    "one rank": {},
    "TP 2": {"tp_size": 2},
    "DCP 2, a2a": {"tp_size": 2, "dcp_size": 2},
    "DCP 2, ag_rs": {"tp_size": 2, "dcp_size": 2, "dcp_comm_backend": "ag_rs"},
}
STEPS, ROOM = 4, 1024


def load(args, layout):
    global engine, requests
    options = EngineOptions(
        device="cpu",
        quantization=args.quantization,
        load_format=args.load_format,
        speculative_algorithm="NONE",
        disable_radix_cache=True,
        context_length=args.context + ROOM,
        max_running_requests=max(args.batches),
        max_total_tokens=max(args.batches) * (args.context + ROOM),
        mem_fraction_static=1.0,
        **layout,
    )
    engine, requests = build_engine(ModelSource(args.model), options), []
    return len(engine.model.cache_spec.kv)


def grow(count, context):
    """Until that many distinct prompts are being answered."""
    while len(requests) < count:
        prompt = random.choices(range(engine.info.vocab_size), k=context)
        requests.append(add_request(engine, prompt, SamplingParams(temperature=1, top_k=0, top_p=1, ignore_eos=True)))
    while len(requests[-1].tokens) < context + 2:
        engine.step()


def turn():
    engine.step()  # wakes the threads
    began = time.perf_counter()
    for _ in range(STEPS):
        engine.step()
    assert len(engine.scheduler.running) == len(requests)
    return (time.perf_counter() - began) / STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--quantization")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    table = Table("Requests", "Layout", "ms a step", "Speed", "Against", "More for each attention layer, us")
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in LAYOUTS}
        [layers] = {pool.submit(load, args, LAYOUTS[name]).result() for name, pool in pools.items()}
        for batch in sorted(args.batches):
            for pool in pools.values():
                pool.submit(grow, batch, args.context).result()
            rounds = [{name: pool.submit(turn).result() for name, pool in pools.items()} for _ in range(args.rounds)]
            for name in LAYOUTS:
                base = "TP 2" if name.startswith("DCP") else "one rank"
                ratio = statistics.median(times[base] / times[name] for times in rounds)
                extra = statistics.median(times[name] - times[base] for times in rounds) / layers
                seconds = statistics.median(times[name] for times in rounds)
                merge = f"{extra * 1e6:.0f}" if base == "TP 2" else ""
                table.add_row(str(batch), name, f"{seconds * 1e3:.1f}", f"{ratio:.3f}", base, merge)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
