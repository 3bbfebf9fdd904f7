"""Measures the server's memory, and how long /metrics and a short request wait, while many large bodies arrive at once.

python -m benchmarks.server.floods [MODEL]
"""

import asyncio
import json
import time
from typing import Any, NamedTuple

from benchmarks.common.arguments import new_parser
from benchmarks.common.servers import Server, run_server
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.texts import DEFAULT_MODEL, PARAGRAPH
from benchmarks.server.raw_http import Body, fetch

MIB = 2**20
SHORT_REQUEST = {"prompt": "Once", "max_tokens": 1}
POLL_SECONDS = 0.1


class Flood(NamedTuple):
    num_bodies: int
    body_mib: float


FLOODS = (Flood(num_bodies=20, body_mib=0.95), Flood(num_bodies=100, body_mib=0.24))


async def longest_wait(server: Server, flood: asyncio.Future[Any], route: str, body: Body = None) -> float:
    longest = 0.0
    while not flood.done():
        start = time.perf_counter()
        reply = await fetch(server.port, route, body)
        assert reply.status == 200
        longest = max(longest, time.perf_counter() - start)
        await asyncio.sleep(POLL_SECONDS)
    return longest


async def peak_memory(server: Server, flood: asyncio.Future[Any]) -> int:
    peak = 0
    while not flood.done():
        peak = max(peak, server.resident_bytes())
        await asyncio.sleep(POLL_SECONDS)
    return peak


async def measure(server: Server, flood: Flood) -> None:
    num_paragraphs = int(flood.body_mib * MIB / len(json.dumps(PARAGRAPH)))
    body = json.dumps({"prompt": PARAGRAPH * num_paragraphs}).encode()
    await fetch(server.port, "/v1/completions", SHORT_REQUEST)
    bytes_before = server.resident_bytes()

    start = time.perf_counter()
    replies = asyncio.gather(*(fetch(server.port, "/tokenize", body) for _ in range(flood.num_bodies)))
    peak_bytes, metrics_wait, request_wait = await asyncio.gather(
        peak_memory(server, replies),
        longest_wait(server, replies, "/metrics"),
        longest_wait(server, replies, "/v1/completions", SHORT_REQUEST),
    )
    seconds = time.perf_counter() - start
    assert all(reply.status == 200 for reply in replies.result())

    print_row(
        f"{flood.num_bodies} of {flood.body_mib} MiB",
        f"{seconds:.1f}",
        f"{(peak_bytes - bytes_before) / MIB:.0f}",
        f"{metrics_wait:.2f}",
        f"{request_wait:.2f}",
    )


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    args = parser.parse_args()

    print_header("Bodies to `/tokenize`", "Time, s", "More memory, MiB", "`/metrics`, s", "A short request, s")
    for flood in FLOODS:
        with run_server(args.model, "--speculative-algorithm=NONE", "--threads=1") as server:
            asyncio.run(measure(server, flood))


if __name__ == "__main__":
    main()
