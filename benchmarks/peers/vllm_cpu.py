"""Times engine steps beside those of vLLM's CPU build. All engines take turns on the same cores.

    python -m benchmarks.peers.vllm_cpu MODEL --python VLLM_ENV/bin/python --peer CHECKPOINT DTYPE

Give --peer once for each way in which vLLM is to run the model. Longstride runs MODEL in bf16, int8 and int4.
"""

import statistics
import subprocess
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.common.arguments import new_parser
from benchmarks.common.cpu_engine import BATCH_SIZE, CONTEXT_LENGTH, MODEL_HELP, NUM_STEPS, CpuEngine, Work
from benchmarks.common.tables import format_ratio, print_header, print_row
from longstride.platform.cores import count_usable_cores

WORKER_FILE = Path(__file__).with_name("vllm_worker.py")
PAUSE_SECONDS = 0.3  # in which the last engine's threads fall asleep

Speeds = dict[Work, list[float]]  # one engine's tokens a second in each round


class VllmProcess:
    """Has the timing methods of `CpuEngine`, and passes them on to vllm_worker.py."""

    def __init__(self, python: str, model: str, dtype: str) -> None:
        command = [python, str(WORKER_FILE), model, dtype, str(CONTEXT_LENGTH), str(BATCH_SIZE), str(NUM_STEPS)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.time_decode(1)  # waits for it to start

    def time_prefill(self, num_tokens: int) -> float:
        return self._request(f"prefill {num_tokens}")

    def time_decode(self, num_requests: int) -> float:
        return self._request(f"decode {num_requests}")

    def close(self) -> None:
        self._process.communicate()

    def _request(self, line: str) -> float:
        assert self._process.stdout
        print(line, file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise SystemExit("vLLM has stopped; its log is above")
        return float(reply)


def measure(engines: Mapping[str, CpuEngine | VllmProcess], num_rounds: int) -> dict[str, Speeds]:
    speeds: dict[str, Speeds] = {name: {work: [] for work in Work} for name in engines}

    def take_turns(work: Work) -> None:
        for name, engine in engines.items():
            time.sleep(PAUSE_SECONDS)
            if work is Work.PREFILL:
                seconds = engine.time_prefill(CONTEXT_LENGTH)
            else:
                seconds = engine.time_decode(work.num_requests)
            speeds[name][work].append(work.num_tokens / seconds)

    for _ in range(num_rounds):
        take_turns(Work.PREFILL)
        take_turns(Work.DECODE)

    # The batch comes last, and is started first, since vLLM computes all its prompts.
    for engine in engines.values():
        engine.time_decode(BATCH_SIZE)
    for _ in range(num_rounds):
        take_turns(Work.BATCH_DECODE)
    return speeds


def print_table(speeds: dict[str, Speeds], peer_names: list[str]) -> None:
    print("Tokens a second, and the ratio to vLLM's best for that work, with its range")
    print_header("Engine", *(work.value for work in Work))
    for name in speeds:
        cells = []
        for work in Work:
            cell = f"{statistics.median(speeds[name][work]):,.0f}"
            if name not in peer_names:
                best_peer = max((speeds[peer][work] for peer in peer_names), key=statistics.median)
                cell += f", {format_ratio(speeds[name][work], best_peer)}"
            cells.append(cell)
        print_row(name, *cells)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--python", required=True, help="an interpreter that has vLLM's CPU build")
    parser.add_argument("--peer", nargs=2, action="append", required=True, metavar=("CHECKPOINT", "DTYPE"))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    engines: dict[str, CpuEngine | VllmProcess] = {}
    with ExitStack() as stack:
        for checkpoint, dtype in args.peer:
            peer = VllmProcess(args.python, checkpoint, dtype)
            engines[f"vLLM, {Path(checkpoint).name}, {dtype}"] = stack.enter_context(closing(peer))
        peer_names = list(engines)

        for quantization in (None, "int8", "int4"):
            engine = CpuEngine(
                args.model, quantization=quantization, num_threads=count_usable_cores(), max_requests=BATCH_SIZE
            )
            engines[f"Longstride, {quantization or 'bf16'}"] = engine
        speeds = measure(engines, args.rounds)
    print_table(speeds, peer_names)


if __name__ == "__main__":
    main()
