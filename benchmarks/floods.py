"""The server's memory, and the waits of /metrics and of a short request, while many large bodies arrive at once.

Usage, in the checkout: python -m benchmarks.floods
"""

import argparse
import asyncio
import json
import time

from benchmarks.cpu_speculation import LETTER
from benchmarks.serving import exchange, server

FLOODS = [(20, 0.95), (100, 0.24)]  # how many bodies, and the MiB of each
SHORT = {"prompt": "Once", "max_tokens": 1}
PAUSE_SECONDS = 0.1


async def longest_wait(port, flood, route, body=None):
    waits = []
    while not flood.done():
        began = time.perf_counter()
        status, _ = await exchange(port, route, body)
        assert status == 200
        waits.append(time.perf_counter() - began)
        await asyncio.sleep(PAUSE_SECONDS)
    return max(waits)


async def peak_memory(process, flood):
    peak = 0
    while not flood.done():
        peak = max(peak, process.memory_info().rss)
        await asyncio.sleep(PAUSE_SECONDS)
    return peak


async def measure(port, process, count, mebibytes):
    text = LETTER * int(mebibytes * 2**20 / len(json.dumps(LETTER)))
    body = json.dumps({"prompt": text}).encode()
    await exchange(port, "/v1/completions", SHORT)
    before = process.memory_info().rss
    began = time.perf_counter()
    flood = asyncio.gather(*(exchange(port, "/tokenize", body) for _ in range(count)))
    peak, metrics, short = await asyncio.gather(
        peak_memory(process, flood),
        longest_wait(port, flood, "/metrics"),
        longest_wait(port, flood, "/v1/completions", SHORT),
    )
    assert all(status == 200 for status, _ in await flood)
    took = time.perf_counter() - began
    growth = (peak - before) / 2**20
    print(f"| {count} of {mebibytes} MiB | {took:.1f} | {growth:.0f} | {metrics:.2f} | {short:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()

    print("| Bodies to `/tokenize` | Time, s | More memory, MiB | `/metrics`, s | A short request, s |")
    print("|---|---|---|---|---|")
    for count, mebibytes in FLOODS:
        with server(args.model, "--speculative-algorithm=NONE", "--threads=1") as (port, process):
            asyncio.run(measure(port, process, count, mebibytes))


if __name__ == "__main__":
    main()
