"""Two engines at once, each confined to half of the allowed CPUs: where their threads may run, and their speeds.

Usage: python benchmarks/cpu_two_servers.py MODEL [QUANTIZATION]
"""

import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context


def run(model, quantization, cpus, barrier):
    os.sched_setaffinity(0, cpus)  # before any library starts a thread, as taskset would
    from longstride.bench.step import time_decode
    from longstride.checkpoint.source import ModelSource
    from longstride.config.options import EngineOptions
    from longstride.startup.build import build_engine

    options = EngineOptions(device="cpu", quantization=quantization, disable_radix_cache=True).without_speculation()
    engine, seconds = build_engine(ModelSource(model), options), []
    for _ in range(5):
        barrier.wait()
        seconds.append(time_decode(engine, 1, 1024))
    used = set().union(*(os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")))
    return engine.runner.kernels.name, sorted(used), 1 / statistics.median(seconds)


def main(model, quantization=None):
    cpus, context = sorted(os.sched_getaffinity(0)), get_context("spawn")
    halves = [cpus[: len(cpus) // 2], cpus[len(cpus) // 2 :]]
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        barrier = manager.Barrier(2)
        results = [job.result() for job in [pool.submit(run, model, quantization, half, barrier) for half in halves]]
    for half, (name, used, speed) in zip(halves, results, strict=True):
        print(f"Allowed {half}: {name}, threads on {used}, {speed:.1f} tokens/s")
    print(f"The slower has {min(r[2] for r in results) / max(r[2] for r in results):.3f} of the faster's speed")


if __name__ == "__main__":
    main(*sys.argv[1:])
