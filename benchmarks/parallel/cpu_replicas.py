"""Compares the output rate of replicas on a core each with that of one server on one core.

    python -m benchmarks.parallel.cpu_replicas HuggingFaceTB/SmolLM2-135M-Instruct [--dp-size 2]

It needs Linux. Every replica has the same number of users, each of whom sends a new prompt once the last is answered.
The replicas' front end and this client get no core of their own. The two servers take turns.
"""

import argparse
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2

from benchmarks.common.arguments import new_parser
from benchmarks.common.servers import Server, run_server
from benchmarks.common.tables import format_ratio, print_header, print_row
from longstride.platform.affinity import thread_bound_to
from longstride.platform.cores import physical_core


def measure(server: Server, num_users: int, args: argparse.Namespace) -> float:
    """Returns output tokens a second, as the sum of the users' own rates."""
    deadline = time.perf_counter() + args.seconds

    def run_user(client: httpx2.Client) -> float:
        start = time.perf_counter()
        num_tokens = 0
        while time.perf_counter() < deadline:
            prompt = random.choices(range(100, 1000), k=args.prompt_tokens)
            body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": args.output_tokens, "ignore_eos": True}}
            num_tokens += len(client.post("/generate", json=body).raise_for_status().json()["output_ids"])
        return num_tokens / (time.perf_counter() - start)

    with httpx2.Client(base_url=server.url, timeout=None) as client, ThreadPoolExecutor(num_users) as pool:
        return sum(pool.map(run_user, [client] * num_users))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--dp-size", type=int, default=2)
    parser.add_argument("--users", type=int, default=4, help="for each replica")
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()

    cpu_of_each_core = {physical_core(cpu): cpu for cpu in sorted(os.sched_getaffinity(0))}
    cpus = list(cpu_of_each_core.values())[: args.dp_size]
    if len(cpus) < args.dp_size:
        parser.error(f"--dp-size {args.dp_size} needs as many cores")
    os.sched_setaffinity(0, cpus)
    flags = ["--device=cpu", "--speculative-algorithm=NONE", "--context-length=1024", "--max-total-tokens=8192"]

    with ExitStack() as stack:
        with thread_bound_to({cpus[0]}):
            single = stack.enter_context(run_server(args.model, *flags))
        replicas = stack.enter_context(run_server(args.model, *flags, f"--dp-size={args.dp_size}"))

        single_rates = []
        replica_rates = []
        for _ in range(args.rounds):
            single_rates.append(measure(single, args.users, args))
            replica_rates.append(measure(replicas, args.users * args.dp_size, args))

    print_header("One server, tokens/s", f"--dp-size {args.dp_size}, tokens/s", "Ratio")
    medians = [f"{statistics.median(rates):.1f}" for rates in (single_rates, replica_rates)]
    print_row(*medians, format_ratio(replica_rates, single_rates))


if __name__ == "__main__":
    main()
