"""Times a server from launch to its first token, beside a bare `import torch`, and measures loading's peak memory.

    python -m benchmarks.server.startup MODEL [--rounds 3]

The model must be downloaded already. The memory is that of loading on a CPU, and needs Linux.
"""

import asyncio
import statistics
import subprocess
import sys
import time

from benchmarks.common.arguments import new_parser
from benchmarks.common.memory import MIB, measure_load
from benchmarks.common.processes import run_in_new_process
from benchmarks.common.servers import run_server
from benchmarks.common.tables import format_ratio, print_header, print_row
from benchmarks.server.raw_http import fetch

FIRST_REQUEST = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


def time_torch_import() -> float:
    """Stops the clock at the process's first output, since its exit takes time too."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-u", "-c", "import torch; print()"], stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        return time.perf_counter() - start


def time_first_token(model: str, quantization: str | None) -> float:
    flags = ["--quantization", quantization] if quantization else []
    start = time.perf_counter()
    with run_server(model, *flags) as server:
        reply = asyncio.run(fetch(server.port, "/v1/chat/completions", FIRST_REQUEST))
        seconds = time.perf_counter() - start

    assert reply.status == 200, reply.content
    return seconds


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print_header(
        "Weights", "First token, s", "`import torch`, s", "Ratio (range)", "Weights, MiB", "Peak above the interpreter"
    )
    for quantization in (None, "int8", "int4"):
        memory = run_in_new_process(measure_load, args.model, quantization=quantization)
        server_seconds = []
        import_seconds = []
        for _ in range(args.rounds):
            server_seconds.append(time_first_token(args.model, quantization))
            import_seconds.append(time_torch_import())

        print_row(
            quantization or "as stored",
            f"{statistics.median(server_seconds):.2f}",
            f"{statistics.median(import_seconds):.2f}",
            format_ratio(server_seconds, import_seconds),
            f"{memory.weight_bytes / MIB:.0f}",
            f"{memory.peak_bytes / memory.weight_bytes:.2f} times",
        )


if __name__ == "__main__":
    main()
