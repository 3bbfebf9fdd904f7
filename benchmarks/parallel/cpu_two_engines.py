"""Runs two engines at once, each confined to half of the allowed CPUs. It prints where their threads may run.

    python -m benchmarks.parallel.cpu_two_engines MODEL [--quantization int8]

It needs Linux. Neither engine should leave its half, or be slower than the other.
"""

import argparse
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from threading import Barrier
from typing import NamedTuple

from benchmarks.common.arguments import new_parser


class Result(NamedTuple):
    backend: str
    thread_cpus: list[int]  # on which any of the process's threads may run
    tokens_per_second: float


def run_engine(args: argparse.Namespace, cpus: list[int], barrier: Barrier) -> Result:
    # As with taskset, the process is confined before any library can start a thread.
    os.sched_setaffinity(0, cpus)
    from longstride.bench.step import time_decode
    from longstride.checkpoint.source import ModelSource
    from longstride.config.options import EngineOptions
    from longstride.startup.build import build_engine

    options = EngineOptions(
        device="cpu", quantization=args.quantization, disable_radix_cache=True, speculative_algorithm="NONE"
    )
    engine = build_engine(ModelSource(args.model), options)

    step_seconds = []
    for _ in range(args.rounds):
        barrier.wait()
        step_seconds.append(time_decode(engine, 1, args.context))

    thread_cpus: set[int] = set()
    for thread_id in os.listdir("/proc/self/task"):
        thread_cpus |= os.sched_getaffinity(int(thread_id))
    return Result(engine.runner.kernels.name, sorted(thread_cpus), 1 / statistics.median(step_seconds))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    cpus = sorted(os.sched_getaffinity(0))
    middle = len(cpus) // 2
    halves = [cpus[:middle], cpus[middle:]]

    spawn = get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(halves), spawn) as pool:
        barrier = manager.Barrier(len(halves))
        futures = [pool.submit(run_engine, args, half, barrier) for half in halves]
        results = [future.result() for future in futures]

    for half, result in zip(halves, results, strict=True):
        print(
            f"Allowed {half}: {result.backend}, threads on {result.thread_cpus}, "
            f"{result.tokens_per_second:.1f} tokens/s"
        )
    slower, faster = sorted(result.tokens_per_second for result in results)
    print(f"The slower has {slower / faster:.3f} of the faster's speed")


if __name__ == "__main__":
    main()
