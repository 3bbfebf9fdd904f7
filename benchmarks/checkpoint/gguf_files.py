"""Compares Longstride with llama.cpp on the same GGUF files: token ids, perplexity and speed on a CPU.

    python -m benchmarks.checkpoint.gguf_files FILE... --llama-bin DIR --texts TEXT... [--ik-bin DIR] [--windows 8]

For speed, the engines take turns on the same number of threads. A last table has our peak memory while loading. Each
row has a process of its own.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import gguf

from benchmarks.checkpoint.perplexity import WINDOW_LENGTH, encode_file, measure_perplexity, read_windows
from benchmarks.common.arguments import new_parser
from benchmarks.common.cpu_engine import CONTEXT_LENGTH, NUM_SINGLE_TURNS, CpuEngine, Work
from benchmarks.common.memory import MIB, measure_load
from benchmarks.common.processes import run_in_new_process
from benchmarks.common.tables import format_ratio, print_header, print_row
from benchmarks.peers.llama_cpp import LLAMA_BIN_HELP, IkLlamaCppTimer, LlamaCpp, LlamaCppTimer
from longstride.platform.cores import count_usable_cores


class Table(NamedTuple):
    columns: tuple[str, ...]
    measure_row: Callable[[LlamaCpp, argparse.Namespace], list[str]]


def compare_token_ids(llama: LlamaCpp, args: argparse.Namespace) -> list[str]:
    num_tokens = 0
    are_same = True
    for text_file in args.texts:
        expected = llama.tokenize(text_file)
        num_tokens += len(expected)
        if encode_file(str(llama.gguf_file), text_file) != expected:
            are_same = False
    return [f"{num_tokens:,}", "yes" if are_same else "no"]


def compare_perplexity(llama: LlamaCpp, args: argparse.Namespace) -> list[str]:
    model = str(llama.gguf_file)
    text_file = args.texts[0]
    windows = read_windows(model, text_file, args.windows)

    ours = measure_perplexity(model, windows, device="cpu", threads=args.threads).value
    theirs = llama.perplexity(text_file, window_length=WINDOW_LENGTH, num_windows=len(windows)).value
    return [f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}"]


def compare_speed(llama: LlamaCpp, args: argparse.Namespace) -> list[str]:
    works = (Work.DECODE, Work.PREFILL)
    engine = CpuEngine(str(llama.gguf_file), num_threads=args.threads, max_requests=1)
    timers: list[LlamaCppTimer | IkLlamaCppTimer] = [LlamaCppTimer(llama, works)]
    if args.ik_bin:
        timers.append(IkLlamaCppTimer(replace(llama, bin_folder=args.ik_bin)))

    our_rounds = []
    peer_rounds = []
    for _ in range(args.rounds):
        prefill_seconds = engine.time_prefill(CONTEXT_LENGTH)
        decode_seconds = statistics.mean(engine.time_decode(1) for _ in range(NUM_SINGLE_TURNS))
        our_rounds.append({Work.PREFILL: CONTEXT_LENGTH / prefill_seconds, Work.DECODE: 1 / decode_seconds})
        peer_rounds.append([timer.run_round() for timer in timers])

    cells = []
    for work in works:
        ours = [speeds[work] for speeds in our_rounds]
        cells.append(f"{statistics.median(ours):,.0f}")
        for rounds in zip(*peer_rounds, strict=True):
            theirs = [speeds[work] for speeds in rounds]
            cells.append(f"{statistics.median(theirs):,.0f}: {format_ratio(ours, theirs)}")
        if not args.ik_bin:
            cells.append("")
    return cells


def measure_memory(llama: LlamaCpp, args: argparse.Namespace) -> list[str]:
    weight_bytes, peak_bytes = measure_load(str(llama.gguf_file), threads=args.threads)
    file_bytes = sum(tensor.n_bytes for tensor in gguf.GGUFReader(llama.gguf_file).tensors)
    return [f"{file_bytes / MIB:,.1f}", f"{weight_bytes / file_bytes:.3f}", f"{peak_bytes / weight_bytes:.2f}"]


PEER_COLUMNS = ("llama.cpp: ratio (range)", "ik_llama.cpp: ratio (range)")
TABLES = {
    "ids": Table(("Tokens", "The same as llama.cpp's"), compare_token_ids),
    "accuracy": Table(("Perplexity", "llama.cpp", "Difference"), compare_perplexity),
    "speed": Table(("Decode", *PEER_COLUMNS, "Prefill", *PEER_COLUMNS), compare_speed),
    "memory": Table(("The file's tensors, MiB", "Weights over those", "Peak over the weights"), measure_memory),
}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--llama-bin", type=Path, required=True, help=LLAMA_BIN_HELP)
    parser.add_argument("--ik-bin", type=Path, help="the same for ik_llama.cpp, which joins the table of speed")
    parser.add_argument("--texts", type=Path, nargs="+", default=[], help="UTF-8 files; the first gives the perplexity")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    needs_texts = "ids" in args.tables or "accuracy" in args.tables
    if needs_texts and not args.texts:
        parser.error("the tables ids and accuracy need --texts")

    for name in args.tables:
        table = TABLES[name]
        print_header("File", *table.columns)
        for file in args.files:
            llama = LlamaCpp(args.llama_bin, file, args.threads)
            print_row(file.stem, *run_in_new_process(table.measure_row, llama, args))


if __name__ == "__main__":
    main()
