"""Times decode steps on two CPU ranks against one, and with decode context parallelism (DCP) against without.

    python -m benchmarks.parallel.cpu_decode MODEL [--context 4096] [--batches 1 4 16] [--quantization int8]

Each setup has a process of its own. They take turns on the same cores, and sleep between their turns.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

from benchmarks.common.arguments import new_parser
from benchmarks.common.driver import ENDLESS, Completion, Driver
from benchmarks.common.processes import new_worker
from benchmarks.common.tables import print_header, print_row
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.startup.build import build_engine

STEPS_PER_TURN = 4
MAX_OUTPUT_LENGTH = 1024


class Setup(NamedTuple):
    options: dict[str, Any]
    baseline: str  # the setup that it is compared with


SETUPS = {
    "one rank": Setup({}, baseline="one rank"),
    "TP 2": Setup({"tp_size": 2}, baseline="one rank"),
    "DCP 2, a2a": Setup({"tp_size": 2, "dcp_size": 2}, baseline="TP 2"),
    "DCP 2, ag_rs": Setup({"tp_size": 2, "dcp_size": 2, "dcp_comm_backend": "ag_rs"}, baseline="TP 2"),
}

# A worker process keeps its engine and its requests here, from one call to the next.
_driver: Driver
_completions: list[Completion] = []


def load_engine(args: argparse.Namespace, setup: Setup) -> int:
    """Returns the number of the model's attention layers."""
    global _driver
    max_model_len = args.context + MAX_OUTPUT_LENGTH
    options = EngineOptions(
        device="cpu",
        quantization=args.quantization,
        load_format=args.load_format,
        speculative_algorithm="NONE",
        disable_radix_cache=True,
        context_length=max_model_len,
        max_running_requests=max(args.batches),
        max_total_tokens=max(args.batches) * max_model_len,
        mem_fraction_static=1.0,
        **setup.options,
    )
    _driver = Driver(build_engine(ModelSource(args.model), options))
    return len(_driver.engine.model.cache_spec.kv)


def grow_batch(batch_size: int, context_length: int) -> None:
    while len(_completions) < batch_size:
        _completions.append(_driver.add(_driver.random_prompt(context_length), ENDLESS))
    _driver.step_until_decoding(_completions[-1])


def time_turn() -> float:
    _driver.step()  # wakes the threads

    start = time.perf_counter()
    for _ in range(STEPS_PER_TURN):
        _driver.step()
    seconds = time.perf_counter() - start

    assert all(completion.is_decoding for completion in _completions)
    return seconds / STEPS_PER_TURN


def print_rows(batch_size: int, rounds: list[dict[str, float]], num_layers: int) -> None:
    for name, setup in SETUPS.items():
        step_seconds = statistics.median(seconds[name] for seconds in rounds)
        speedup = statistics.median(seconds[setup.baseline] / seconds[name] for seconds in rounds)

        merge_cell = ""
        if "dcp_size" in setup.options:
            extra_seconds = statistics.median(seconds[name] - seconds[setup.baseline] for seconds in rounds)
            merge_cell = f"{extra_seconds / num_layers * 1e6:.0f}"
        print_row(batch_size, name, f"{step_seconds * 1e3:.1f}", f"{speedup:.3f}", setup.baseline, merge_cell)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--quantization")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    with ExitStack() as stack:
        workers = {name: stack.enter_context(new_worker()) for name in SETUPS}
        for name, worker in workers.items():
            num_layers = worker.submit(load_engine, args, SETUPS[name]).result()

        print_header("Requests", "Setup", "ms a step", "Speed", "Against", "More for each attention layer, us")
        for batch_size in sorted(args.batches):
            for worker in workers.values():
                worker.submit(grow_batch, batch_size, args.context).result()

            rounds = []
            for _ in range(args.rounds):
                rounds.append({name: worker.submit(time_turn).result() for name, worker in workers.items()})
            print_rows(batch_size, rounds, num_layers)


if __name__ == "__main__":
    main()
