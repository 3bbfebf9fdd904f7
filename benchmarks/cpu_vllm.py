"""Prints engine steps beside those of vLLM's CPU build. All engines take turns on the same cores."""

import argparse
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import torch
from cpu_step import CONTEXT, REQUESTS, STEPS, WORKS, Session, print_table, ratio_cell

from longstride.platform.cores import usable_cores


class Peer(subprocess.Popen):
    """A `Session` of vLLM's."""

    def __init__(self, python, model, dtype):
        command = [python, Path(__file__).with_name("vllm_peer.py"), model, dtype, CONTEXT, REQUESTS, STEPS]
        super().__init__(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.prefill, self.decode = partial(self._ask, "prefill"), partial(self._ask, "decode")
        self.decode(1)  # waits for it to start

    def _ask(self, work, size):
        print(work, size, file=self.stdin, flush=True)
        if not (answer := self.stdout.readline()):
            raise SystemExit("vLLM has stopped; its log is above")
        return float(answer)


def speeds(engines, rounds):
    """Each engine's tokens a second, by work and round. Many requests come last, as vLLM computes all their prompts."""
    results = {name: {work: [] for work in WORKS} for name in engines}

    def take_turns(requests, tokens):
        for name, engine in engines.items():
            time.sleep(0.3)  # the last engine's threads fall asleep
            seconds = engine.prefill(tokens) if tokens > 1 else engine.decode(requests)
            results[name][requests, tokens].append(requests * tokens / seconds)

    for _ in range(rounds):
        take_turns(1, CONTEXT)
        take_turns(1, 1)
    for engine in engines.values():
        engine.decode(REQUESTS)  # so that no prompt comes between two turns
    for _ in range(rounds):
        take_turns(REQUESTS, 1)
    return results


def cell(own, best):
    return f"{median(own):,.0f}, {ratio_cell(own, best)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, a folder, or a name from shapes.py")
    parser.add_argument("--python", required=True, help="an interpreter that has vLLM's CPU build")
    parser.add_argument("--peer", nargs=2, action="append", required=True, metavar=("CHECKPOINT", "DTYPE"))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)  # its own threads would spin beside the engine's

    with ExitStack() as stack:
        peers = {f"vLLM, {Path(m).name}, {t}": stack.enter_context(Peer(args.python, m, t)) for m, t in args.peer}
        formats = (None, "int8", "int4")
        ours = {f"Longstride, {q or 'bf16'}": Session(args.model, q, usable_cores(), REQUESTS) for q in formats}
        results = speeds(peers | ours, args.rounds)
    best = {work: max((results[name][work] for name in peers), key=median) for work in WORKS}
    print("Tokens a second, and the ratio to vLLM's best for that work, with its range")
    rows = [(name, *(f"{median(results[name][work]):,.0f}" for work in WORKS)) for name in peers]
    rows += [(name, *(cell(results[name][work], best[work]) for work in WORKS)) for name in ours]
    print_table(" | ".join(["Engine", *WORKS.values()]), rows)


if __name__ == "__main__":
    main()
