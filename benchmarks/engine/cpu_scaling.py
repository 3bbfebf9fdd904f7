"""Measures how a CPU's time and memory grow with ten times the prompt, and with ten times the requests.

python -m benchmarks.engine.cpu_scaling MODEL [--quantization int8]
"""

import statistics
from typing import NamedTuple

import psutil

from benchmarks.common.arguments import new_parser
from benchmarks.common.cpu_engine import BATCH_SIZE, CONTEXT_LENGTH, MODEL_HELP, CpuEngine
from benchmarks.common.memory import MIB, peak_resident_bytes
from benchmarks.common.processes import run_in_new_process
from benchmarks.common.tables import print_header, print_row
from longstride.platform.cores import count_usable_cores

FACTOR = 10
PROMPT_LENGTH = 512


class Cost(NamedTuple):
    num_macs: float
    seconds: float
    peak_mib: float  # above the interpreter's own
    needed_mib: float  # for the weights and the requests' caches


class CostMeter:
    """Holds an engine. Make it in a new process, since a peak never falls."""

    def __init__(self, model: str, quantization: str | None, num_threads: int) -> None:
        self._interpreter_bytes = psutil.Process().memory_info().rss
        self.cpu = CpuEngine(
            model, quantization=quantization, num_threads=num_threads, max_requests=FACTOR * BATCH_SIZE
        )

    def prefill(self, num_tokens: int, num_rounds: int) -> Cost:
        seconds = statistics.median(self.cpu.time_prefill(num_tokens) for _ in range(num_rounds))
        num_macs = self.cpu.count_macs(num_tokens, num_tokens)
        return Cost(num_macs, seconds, self._peak_mib(), self._needed_mib(1, num_tokens))

    def decode(self, num_requests: int) -> Cost:
        seconds = self.cpu.time_decode(num_requests)
        num_macs = num_requests * self.cpu.count_macs(1, CONTEXT_LENGTH)
        return Cost(num_macs, seconds, self._peak_mib(), self._needed_mib(num_requests, CONTEXT_LENGTH))

    def _peak_mib(self) -> float:
        return (peak_resident_bytes() - self._interpreter_bytes) / MIB

    def _needed_mib(self, num_requests: int, context_length: int) -> float:
        engine = self.cpu.engine
        spec = engine.model.cache_spec
        request_bytes = context_length * spec.token_bytes(engine.runner.kernels.dtype) + spec.slot_bytes()
        request_bytes += spec.window_bytes()
        return (engine.weight_bytes + num_requests * request_bytes) / MIB


def scale_prompt(model: str, quantization: str | None, num_threads: int) -> tuple[Cost, Cost]:
    meter = CostMeter(model, quantization, num_threads)
    usual = meter.prefill(PROMPT_LENGTH, num_rounds=3)
    larger = meter.prefill(FACTOR * PROMPT_LENGTH, num_rounds=1)
    return usual, larger


def scale_requests(model: str, quantization: str | None, num_threads: int) -> tuple[Cost, Cost]:
    meter = CostMeter(model, quantization, num_threads)
    meter.cpu.time_prefill(CONTEXT_LENGTH)
    usual = meter.decode(BATCH_SIZE)
    larger = meter.decode(FACTOR * BATCH_SIZE)
    return usual, larger


def format_growth(usual: float, larger: float, digits: int) -> str:
    return f"{usual:,.{digits}f} to {larger:,.{digits}f} ({larger / usual:.1f} times)"


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    args = parser.parse_args()

    print_header("Ten times the", "Arithmetic", "Seconds", "Peak MiB", "Weights and caches, MiB")
    for label, scale in {"prompt": scale_prompt, "requests": scale_requests}.items():
        usual, larger = run_in_new_process(scale, args.model, args.quantization, args.threads)
        print_row(
            label,
            f"{larger.num_macs / usual.num_macs:.1f} times",
            format_growth(usual.seconds, larger.seconds, digits=3),
            format_growth(usual.peak_mib, larger.peak_mib, digits=0),
            format_growth(usual.needed_mib, larger.needed_mib, digits=0),
        )


if __name__ == "__main__":
    main()
