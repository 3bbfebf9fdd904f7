"""Measures the front end's processor time for each streamed token, behind a fake engine. It needs no GPU.

Usage, in the checkout: python -m benchmarks.server.front_end_cost

The engine offers tokens at a fixed rate. Once the front end cannot write an event for each, it joins a stream's tokens,
so "Tokens an event" rises above 1. The last row has outputs of one token, and so gives the cost of a request.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

from benchmarks.common.model_folder import write_model_folder
from benchmarks.common.tables import print_header, print_row
from benchmarks.server.two_processes import Server, Stream, serve, stream
from benchmarks.shapes import SHAPES

CONFIG = SHAPES["Qwen3.5-9B"] | {"vocab_size": 2**14}
PROMPTS = {
    "/v1/completions": {"prompt": "Write a story."},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Write a story."}]},
}


async def run_streams(server: Server, route: str, num_streams: int, output_len: int) -> list[Stream]:
    fields = {**PROMPTS[route], "max_tokens": output_len}
    return await asyncio.gather(*(stream(server.port, route, fields) for _ in range(num_streams)))


def measure(server: Server, route: str, num_streams: int, output_len: int, offered_rate: int) -> None:
    start = time.monotonic()
    cpu_start = server.cpu_seconds()
    streams = asyncio.run(run_streams(server, route, num_streams, output_len))
    seconds = time.monotonic() - start
    cpu_seconds = server.cpu_seconds() - cpu_start

    num_tokens = sum(each.num_tokens for each in streams)
    num_events = sum(each.num_events for each in streams)
    print_row(
        route,
        output_len,
        f"{offered_rate:,}",
        f"{num_tokens / seconds:,.0f}",
        f"{1e6 * cpu_seconds / num_tokens:.1f}",
        f"{num_tokens / num_events:.2f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--rates", type=int, nargs="+", default=[13_000, 100_000], help="In tokens a second.")
    parser.add_argument("--seconds", type=float, default=4, help="The length of each measurement.")
    args = parser.parse_args()

    print_header("Route", "Output length", "Offered, tokens/s", "Delivered", "Front end, µs a token", "Tokens an event")
    with tempfile.TemporaryDirectory() as folder:
        write_model_folder(CONFIG, Path(folder))
        for rate in args.rates:
            step_seconds = args.streams / rate
            env = {"VOCAB_SIZE": str(CONFIG["vocab_size"]), "STEP_SECONDS": str(step_seconds)}

            with serve(folder, [], "benchmarks.server.fake_engine", env) as server:
                for route in PROMPTS:
                    asyncio.run(run_streams(server, route, args.streams, output_len=20))  # to warm up
                    measure(server, route, args.streams, round(args.seconds / step_seconds), rate)
                if rate == args.rates[-1]:
                    measure(server, "/v1/chat/completions", args.streams, 1, rate)


if __name__ == "__main__":
    main()
