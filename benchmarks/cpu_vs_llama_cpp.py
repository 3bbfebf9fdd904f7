"""Decode and prefill speed beside llama.cpp on the same threads, in interleaved rounds.

MODEL is a hub name, a folder, or a name from shapes.py (random weights). The GGUF files hold the same model.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from shapes import SHAPES, write_shape

from longstride.bench.step import STEPS, time_decode, time_prefill
from longstride.checkpoint.source import Source
from longstride.engine.engine import Engine
from longstride.engine.options import EngineOptions
from longstride.kernels.cpu.cores import usable_cores


def output_of(command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def peer_speed(args, gguf, work):
    """Tokens a second, with flash attention on or off, whichever is faster."""
    command = [args.llama_bin / "llama-bench", "-m", gguf, "-t", args.threads, "-r", 1, "-fa", "on,off", "-o", "json"]
    return max(run["avg_ts"] for run in json.loads(output_of(command + work)))


def peer_batch_speed(args, gguf):
    """Tokens a second over all requests. Their prompt is computed once, and each gets a copy of its cache."""
    command = [args.llama_bin / "llama-batched-bench", "-m", gguf, "-t", args.threads, "--output-format", "jsonl"]
    command += ["-c", args.requests * (args.context + STEPS), "-npp", args.context, "-pps", "-ntg", STEPS]
    outputs = (output_of([*command, "-npl", args.requests, "-fa", flash]) for flash in ("on", "off"))
    return max(float(re.search(r'"speed_tg": ([\d.]+)', output)[1]) for output in outputs)


def compare(args, folder, quantization, gguf):
    load_format = "dummy" if args.model in SHAPES else "auto"
    options = EngineOptions(
        device="cpu",
        threads=args.threads,
        quantization=quantization,
        load_format=load_format,
        speculative_algorithm="NONE",
    )
    engine = Engine(Source(folder), options)
    time_prefill(engine, args.prefill)
    works = {
        f"decode at {args.context}": (
            lambda: 1 / time_decode(engine, 1, args.context),
            lambda: peer_speed(args, gguf, ["-p", 0, "-n", STEPS, "-d", args.context]),
        ),
        f"prefill {args.prefill}": (
            lambda: args.prefill / time_prefill(engine, args.prefill),
            lambda: peer_speed(args, gguf, ["-p", args.prefill, "-n", 0]),
        ),
    }
    if args.requests:
        works[f"decode of {args.requests} at {args.context}"] = (
            lambda: args.requests / time_decode(engine, args.requests, args.context),
            lambda: peer_batch_speed(args, gguf),
        )
    for name, (ours, theirs) in works.items():
        rounds = [(ours(), theirs()) for _ in range(args.rounds)]
        speeds = " | ".join(f"{statistics.median(side):,.1f}" for side in zip(*rounds, strict=True))
        ratios = [mine / peer for mine, peer in rounds]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {quantization} on {engine.runner.kernels.name} | {name} | {speeds} | {spread} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-bin", type=Path, required=True, help="the programs of a native build of llama.cpp")
    parser.add_argument("--q8", type=Path, help="a Q8_0 file, to compare with int8")
    parser.add_argument("--q4", type=Path, help="a Q4_0 file, to compare with int4")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--requests", type=int, help="also decode this many at once; needs llama-batched-bench")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print("| Weights | Work | Longstride, tokens/s | llama.cpp, tokens/s | Ratio (range) |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_shape(args.model, scratch) if args.model in SHAPES else args.model
        for quantization, gguf in (("int8", args.q8), ("int4", args.q4)):
            if gguf:
                compare(args, folder, quantization, gguf)


if __name__ == "__main__":
    main()
