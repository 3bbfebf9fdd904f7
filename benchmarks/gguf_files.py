"""GGUF files beside llama.cpp on the same files: token ids, perplexity, speed on a CPU, and memory while loading.

Each file runs in a process of its own for each table. Speeds take turns with llama.cpp on the same threads.
"""

import argparse
import json
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median

import perplexity
import psutil
import torch
from cpu_step import CONTEXT, TURNS, Session, peer_speeds, print_table, ratio_cell

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.frontend.tokenizer import Tokenizer
from longstride.platform.cores import usable_cores
from longstride.startup.build import build_engine

DECODE, PREFILL = (1, 1), (1, CONTEXT)


def tokens_of(file, text):
    return Tokenizer(ModelSource(file)).encode(text.read_bytes().decode())


def ids(args, file):
    """Tokens | The same as llama.cpp's"""
    count, same = 0, True
    for text in args.texts:
        command = [args.llama_bin / "llama-tokenize", "-m", file, "-f", text, "--ids", "--no-escape", "--log-disable"]
        theirs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        count, same = count + len(theirs), same and theirs == tokens_of(file, text)
    return f"{count:,}", "yes" if same else "no"


def accuracy(args, file):
    """Perplexity | llama.cpp | Difference"""
    args.text, size = args.texts[0], perplexity.WINDOW
    tokens, begin = (
        tokens_of(file, args.text),
        Tokenizer(ModelSource(file)).encode(""),
    )  # it begins each window with BOS
    starts = range(0, len(tokens) - size + 1, size)[: args.windows]
    windows = [begin + tokens[start + len(begin) : start + size] for start in starts]
    ours, _ = perplexity.ours(ModelSource(file), {"device": "cpu", "threads": args.threads}, windows)
    theirs, _ = perplexity.theirs(args, file, len(windows))
    return f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}"


def speed(args, file):
    """Decode | llama.cpp | Ratio (range) | Prefill | llama.cpp | Ratio (range)"""
    session, flashes, rounds = Session(file, None, args.threads, 1), {"on", "off"}, {DECODE: [], PREFILL: []}
    for _ in range(args.rounds):
        ours = {PREFILL: CONTEXT / session.prefill(CONTEXT), DECODE: 1 / mean(session.decode(1) for _ in range(TURNS))}
        peers = {flash: peer_speeds(args, file, False, 1, flash) for flash in flashes}
        best = {work: max(peers, key=lambda flash: peers[flash][work]) for work in rounds}
        for work, results in rounds.items():
            results.append((ours[work], peers[best[work]][work]))
        flashes = set(best.values())  # later rounds keep the flash attention that won each work
    for results in rounds.values():
        ours, theirs = zip(*results, strict=True)
        yield from (f"{median(ours):,.0f}", f"{median(theirs):,.0f}", ratio_cell(ours, theirs))


def memory(args, file):
    """File, MiB | Weights, MiB | Peak over the weights"""
    empty = psutil.Process().memory_info().rss
    weights = build_engine(ModelSource(file), EngineOptions(device="cpu", threads=args.threads)).weight_bytes
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    return f"{file.stat().st_size / 2**20:,.0f}", f"{weights / 2**20:,.0f}", f"{(peak - empty) / weights:.2f}"


TABLES = {table.__name__: table for table in (ids, accuracy, speed, memory)}


def row(table, args, file):
    if table is speed:
        torch.set_num_threads(1)  # its own threads would spin beside the engine's
    return file.stem, *table(args, file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--llama-bin", type=Path, required=True, help="the programs of a native build of llama.cpp")
    parser.add_argument("--texts", type=Path, nargs="+", default=[], help="UTF-8 files; the first gives the perplexity")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not args.texts and {"ids", "accuracy"} & set(args.tables):
        parser.error("the tables ids and accuracy need --texts")

    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for table in map(TABLES.get, args.tables):
            print_table(f"File | {table.__doc__}", (pool.submit(row, table, args, f).result() for f in args.files))


if __name__ == "__main__":
    main()
