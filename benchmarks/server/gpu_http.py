"""Measures what HTTP costs an engine on a GPU: its throughput, and its longest stall under another client's request.

Usage, in the checkout: python -m benchmarks.server.gpu_http
To try it out on a CPU: python -m benchmarks.server.gpu_http --tiny --device cpu --streams 8 --output-len 200

The library and the server complete the same batch with dummy weights and with no speculation. The server is timed from
the first byte of the first request to the last of the last stream. Then, while the streams run again, another client
sends bodies of 16 MiB, and the engine's own process times the gaps between its steps.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common.model_folder import QWEN_SHAPES, write_model_folder
from benchmarks.common.processes import run_in_new_process
from benchmarks.common.tables import print_header, print_row
from benchmarks.server.two_processes import Server, post, serve, stream
from benchmarks.shapes import SHAPES, shrink
from longstride import SamplingParams
from longstride.config.options import to_flag
from longstride.server.body_limits import MAX_BODY_BYTES
from longstride.server.json_parser import MAX_VALUES

COMPLETIONS = "/v1/completions"
WARM_UP_TOKENS = 8
QUIET_SECONDS = 1.5
WAITING_SECONDS = 3  # that a huge request which is accepted gets to reach the engine, before its client leaves
NUM_CHOICES = 4  # of each of its prompts


class Window(NamedTuple):
    """A span of time in which the other client did one thing."""

    name: str
    outcome: str
    start: float
    end: float


class Run(NamedTuple):
    """One batch over HTTP."""

    start: float
    end: float
    cpu_seconds: float  # of the front end
    num_events: int


def time_library(folder: str, options: dict[str, Any], prompts: list[list[int]], output_len: int) -> float:
    from longstride import LLM

    with closing(LLM(folder, **options)) as llm:
        llm.generate(prompts, SamplingParams(max_tokens=WARM_UP_TOKENS, ignore_eos=True))
        start = time.monotonic()
        llm.generate(prompts, SamplingParams(max_tokens=output_len, ignore_eos=True))
        return time.monotonic() - start


async def run_streams(server: Server, prompts: list[list[int]], output_len: int) -> Run:
    start = time.monotonic()
    cpu_start = server.cpu_seconds()
    requests = [stream(server.port, COMPLETIONS, {"prompt": each, "max_tokens": output_len}) for each in prompts]
    streams = await asyncio.gather(*requests)
    end = time.monotonic()

    assert all(each.num_tokens == output_len for each in streams)
    return Run(start, end, server.cpu_seconds() - cpu_start, sum(each.num_events for each in streams))


def huge_bodies(context_length: int) -> dict[str, bytes]:
    """Returns the other client's requests. The last is valid, so it reaches the engine and waits there for a slot."""
    num_ids = MAX_VALUES - 1000
    prompt = [300] * (context_length - 2)
    num_prompts = min(num_ids // context_length, 64)
    num_accepted = NUM_CHOICES * num_prompts * len(prompt)
    fields_by_name = {
        "a text of 16 MiB": {"prompt": "a b " * (MAX_BODY_BYTES // 4 - 100)},
        "a million token ids": {"prompt": [300] * num_ids},
        f"a batch of {num_accepted:,} prompt tokens": {"prompt": [prompt] * num_prompts, "n": NUM_CHOICES},
    }

    bodies = {}
    for name, fields in fields_by_name.items():
        bodies[name] = json.dumps(fields | {"max_tokens": 1}).encode().ljust(MAX_BODY_BYTES)
    return bodies


async def send_huge_body(server: Server, name: str, body: bytes) -> Window:
    start = time.monotonic()
    outcome = "queued, then left"
    with suppress(TimeoutError):
        response = await asyncio.wait_for(post(server.port, COMPLETIONS, body), WAITING_SECONDS)
        outcome = response.split()[1].decode()

    await asyncio.sleep(0.5)  # for what it leaves to be freed
    return Window(name, outcome, start, time.monotonic())


async def disturb_streams(server: Server, prompts: list[list[int]], context_length: int) -> list[Window]:
    """Sends each huge body while streams hold every slot. They would run until the context is full."""
    bodies = huge_bodies(context_length)
    streams = asyncio.create_task(run_streams(server, prompts, context_length - len(prompts[0])))
    await asyncio.sleep(QUIET_SECONDS)  # past the prefills

    start = time.monotonic()
    await asyncio.sleep(QUIET_SECONDS)
    windows = [Window("none", "", start, time.monotonic())]
    for name, body in bodies.items():
        windows.append(await send_huge_body(server, name, body))

    assert not streams.done(), "the streams ended too soon; raise --context-length"
    streams.cancel()
    return windows


def gaps_ms(step_times: list[float], start: float, end: float) -> list[float]:
    """Returns the gaps between steps that overlap a span of time."""
    return [1000 * (later - earlier) for earlier, later in pairwise(step_times) if earlier < end and later > start]


def print_throughput(num_tokens: int, library_seconds: float, run: Run) -> None:
    server_seconds = run.end - run.start
    print_header("Library, tokens/s", "Server, tokens/s", "Share", "Front end, µs a token", "Tokens an event")
    print_row(
        f"{num_tokens / library_seconds:,.0f}",
        f"{num_tokens / server_seconds:,.0f}",
        f"{library_seconds / server_seconds:.1%}",
        f"{1e6 * run.cpu_seconds / num_tokens:.1f}",
        f"{num_tokens / run.num_events:.2f}",
    )


def print_gaps(step_times: list[float], windows: list[Window]) -> None:
    print_header("The other request", "Outcome", "Steps", "Median gap, ms", "Longest gap, ms")
    for window in windows:
        gaps = gaps_ms(step_times, window.start, window.end)
        print_row(window.name, window.outcome, len(gaps), f"{statistics.median(gaps):.1f}", f"{max(gaps):.1f}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=QWEN_SHAPES, default="Qwen3.5-9B")
    parser.add_argument("--tiny", action="store_true", help="Shrink the shape, to try out the benchmark.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--threads", type=int, help="On a CPU, leave a core to the front end.")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--input-len", type=int, default=32)
    parser.add_argument("--output-len", type=int, default=768)
    parser.add_argument("--context-length", type=int, default=65536, help="It sets the longest prompt in the batch.")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    config = shrink(SHAPES[args.shape]) if args.tiny else SHAPES[args.shape]
    rng = random.Random(0)
    prompts = [rng.choices(range(config["vocab_size"]), k=args.input_len) for _ in range(args.streams)]

    options = {
        "device": args.device,
        "load_format": "dummy",
        "context_length": args.context_length,
        "max_running_requests": args.streams,
        "speculative_algorithm": "NONE",
    }
    if args.threads:
        options["threads"] = args.threads
    flags = [f"{to_flag(name)}={value}" for name, value in options.items()]

    with tempfile.TemporaryDirectory() as folder:
        write_model_folder(config, Path(folder))
        library_seconds = run_in_new_process(time_library, folder, options, prompts, args.output_len)

        times_file = Path(folder, "step_times.json")
        with serve(folder, flags, "benchmarks.server.timed_engine", {"STEP_TIMES": str(times_file)}) as server:
            asyncio.run(run_streams(server, prompts, WARM_UP_TOKENS))
            run = asyncio.run(run_streams(server, prompts, args.output_len))
            print_throughput(args.streams * args.output_len, library_seconds, run)
            windows = asyncio.run(disturb_streams(server, prompts, args.context_length))
        print_gaps(json.loads(times_file.read_text()), windows)


if __name__ == "__main__":
    main()
