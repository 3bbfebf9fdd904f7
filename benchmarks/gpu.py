"""Prints the GPU tables of docs/performance.md, from published shapes with random weights.

Usage: python benchmarks/gpu.py [--plot FILE] [SECTION ...]

Each section runs in a process of its own, and returns the shares of the card's limits that it reached.
"""

import argparse
import logging
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import gpu_deepseek
import gpu_dense
import gpu_moe
import gpu_speculation
from gpu_tools import gpus
from plots import plot

SECTIONS = {
    "bf16": gpu_dense.bfloat16,
    "int4": gpu_dense.int4,
    "attention": gpu_dense.attention,
    "verify": gpu_speculation.cycle_costs,
    "streams": gpu_moe.streams,
    "useless-drafter": gpu_speculation.useless_drafters,
    "skew": gpu_moe.skew,
    "moe-speculation": gpu_moe.speculation,
    "memory": gpu_moe.memory,
    "deepseek": gpu_deepseek.steps,
    "deepseek-ragged": gpu_deepseek.ragged,
}


def run(name):
    logging.basicConfig(level="INFO", format="%(message)s")
    print(f"\n## {name}, on {gpus().api.get_device_name()}", flush=True)
    with tempfile.TemporaryDirectory() as os.environ["LONGSTRIDE_CACHE"]:  # no costs have been learnt
        return SECTIONS[name]() or {}


def draw(file, shares):
    with plot(file, "% of the datasheet's bandwidth (prefill: of its arithmetic)", "") as axes:
        axes.bar_label(axes.barh(list(shares), [100 * share for share in shares.values()]), fmt="%.0f", padding=3)
        axes.set_xlim(0, 100)
        axes.invert_yaxis()
        axes.grid(visible=False, axis="y")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=", ".join(SECTIONS))
    parser.add_argument("--plot", metavar="FILE", help="a bare name goes to docs/images")
    arguments, shares = parser.parse_args(), {}
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(SECTIONS)}")
    for name in arguments.sections:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            shares |= process.submit(run, name).result()
    if arguments.plot:
        draw(arguments.plot, shares)


if __name__ == "__main__":
    main()
