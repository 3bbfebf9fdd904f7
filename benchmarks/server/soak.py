"""Sends mixed traffic to a server on a tiny hybrid MoE model, with speculation and a KV cache too small for it.

    python -m benchmarks.server.soak [--requests 10000]

A tenth of the requests are dropped or malformed. Every other completion must equal that of a server without speculation
or a prefix cache, which gets the requests one at a time. Memory must stay flat, and every page and slot must come back.
"""

import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.common.arguments import new_parser
from benchmarks.common.servers import Server, run_tiny_server
from benchmarks.server.raw_http import encode_request, fetch
from benchmarks.server.soak_traffic import MALFORMED_COMPLETIONS, Completion, Job, new_jobs, parse_completion

NUM_SLOTS = 64
SOLO_FLAGS = ["--context-length=1024", "--threads=1", "--speculative-algorithm=NONE", "--disable-radix-cache"]
CROWDED_FLAGS = [
    "--context-length=1024",
    "--speculative-algorithm=NGRAM",
    "--speculative-verify=fixed",
    "--max-total-tokens=4096",
    f"--max-running-requests={NUM_SLOTS}",
]

DROPPED_SHARE = 0.05
MALFORMED_SHARE = 0.05
LOST_AFTER_SECONDS = 300

NUM_MEMORY_SAMPLES = 10
FIRST_STEADY_SAMPLE = 2  # by then, three tenths of the requests are done
MAX_MEMORY_GROWTH = 0.02

# The traffic must move each of these counters, and leave each of these gauges at zero.
COUNTERS = (
    "vllm:prompt_tokens_total",
    "vllm:generation_tokens_total",
    "vllm:prefix_cache_hits_total",
    "vllm:spec_decode_num_accepted_tokens_total",
    "vllm:num_preemptions_total",
)
GAUGES = ("sglang:num_queue_reqs", "sglang:num_used_tokens", "sglang:kv_evictable_tokens")
FREE_SLOTS = "sglang:mamba_available_tokens"


@dataclass
class Soak:
    """Sends the jobs again and again, and counts what becomes of them."""

    server: Server
    jobs: list[Job]
    expected: list[Completion]
    outcomes: Counter[str] = field(default_factory=Counter)
    memory_mib: list[float] = field(default_factory=list)

    async def run(self, num_requests: int, concurrency: int) -> None:
        unsent_numbers = iter(range(num_requests))
        sample_interval = num_requests // NUM_MEMORY_SAMPLES

        async def run_client() -> None:
            for number in unsent_numbers:
                try:
                    outcome = await asyncio.wait_for(self._send(number), LOST_AFTER_SECONDS)
                except Exception as error:
                    outcome = f"lost ({error!r})"

                self.outcomes[outcome] += 1
                if self.outcomes.total() % sample_interval == 0:
                    self.memory_mib.append(self.server.resident_bytes() / 2**20)

        await asyncio.gather(*(run_client() for _ in range(concurrency)))

    async def _send(self, number: int) -> str:
        """Sends one request, and returns its outcome."""
        rng = random.Random(number)
        index = number % len(self.jobs)
        route, body = self.jobs[index]
        body = body | {"stream": rng.random() < 0.5}

        draw = rng.random()
        if draw < DROPPED_SHARE:
            await self._drop(encode_request(route, body), rng)
            return "dropped"
        if draw < DROPPED_SHARE + MALFORMED_SHARE:
            reply = await fetch(self.server.port, "/v1/completions", rng.choice(MALFORMED_COMPLETIONS))
            return "refused" if reply.status == 400 else f"malformed, and given a {reply.status}"

        reply = await fetch(self.server.port, route, body)
        if reply.status != 200:
            return f"given a {reply.status}"
        return "equal" if parse_completion(reply.content) == self.expected[index] else "wrong"

    async def _drop(self, request: bytes, rng: random.Random) -> None:
        moment = rng.choice(["in the body", "at random", "at the first event"])
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        writer.write(request[:-5] if moment == "in the body" else request)

        if moment == "at the first event":
            await reader.readuntil(b"{")
        else:
            await asyncio.sleep(rng.random())
        writer.close()


async def complete_one_by_one(port: int, jobs: list[Job]) -> list[Completion]:
    completions = []
    for job in jobs:
        reply = await fetch(port, job.route, job.body)
        assert reply.status == 200, reply.content
        completions.append(parse_completion(reply.content))
    return completions


async def metrics_after_flush(port: int) -> dict[str, int]:
    await asyncio.sleep(1)  # for the last drops to be noticed
    await fetch(port, "/flush_cache")
    reply = await fetch(port, "/metrics")

    values = {}
    for family in text_string_to_metric_families(reply.content.decode()):
        for sample in family.samples:
            if sample.name in (*COUNTERS, *GAUGES, FREE_SLOTS):
                values[sample.name] = int(sample.value)
    return values


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--distinct", type=int, default=2_500, help="how many differ; each needs a solo run")
    parser.add_argument("--concurrency", type=int, default=256)
    args = parser.parse_args()

    jobs = new_jobs(min(args.distinct, args.requests))
    with run_tiny_server(*SOLO_FLAGS) as server:
        expected = asyncio.run(complete_one_by_one(server.port, jobs))

    with run_tiny_server(*CROWDED_FLAGS) as server:
        soak = Soak(server, jobs, expected)
        start = time.perf_counter()
        asyncio.run(soak.run(args.requests, args.concurrency))
        seconds = time.perf_counter() - start
        metrics = asyncio.run(metrics_after_flush(server.port))

    counters = {name: metrics[name] for name in COUNTERS}
    held = {name: metrics[name] for name in GAUGES}
    held["slots"] = NUM_SLOTS - metrics[FREE_SLOTS]
    print(f"{soak.outcomes.total():,} requests in {seconds:.0f} s:", dict(soak.outcomes))
    print("Memory after each tenth, MiB:", *(f"{size:.1f}" for size in soak.memory_mib))
    print("Counters:", counters)
    print("Held after a flush:", held)

    steady_memory = soak.memory_mib[FIRST_STEADY_SAMPLE:]
    assert set(soak.outcomes) == {"equal", "dropped", "refused"}, "a request was lost or wrong"
    assert max(steady_memory) < steady_memory[0] * (1 + MAX_MEMORY_GROWTH), "memory grew"
    assert not any(held.values()), "a page or a slot did not come back"
    assert all(counters.values()), "the traffic left a feature idle"
    server.check_no_traceback()


if __name__ == "__main__":
    main()
