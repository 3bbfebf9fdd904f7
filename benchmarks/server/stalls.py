"""Measures the longest gap in one stream while the server handles another client's huge request, on a real model.

python -m benchmarks.server.stalls [MODEL]
"""

import asyncio
import json
import re
import statistics
import time
from itertools import pairwise
from typing import NamedTuple

from benchmarks.common.arguments import new_parser
from benchmarks.common.servers import run_server
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.texts import DEFAULT_MODEL, PARAGRAPH
from benchmarks.server.raw_http import Body, encode_request, fetch
from longstride.server.body_limits import MAX_BODY_BYTES
from longstride.server.json_parser import MAX_VALUES

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
LONG_STREAM = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}
QUIET_SECONDS = 3
CLEANUP_SECONDS = 0.3  # in which the server frees what a request has left


class HugeRequest(NamedTuple):
    route: str
    body: Body


def huge_requests() -> dict[str, HugeRequest]:
    text = PARAGRAPH * (MAX_BODY_BYTES // len(PARAGRAPH) - 1)
    num_values = MAX_VALUES - 100
    message = {"role": "user", "content": "a"}
    schema = {"type": "object", "properties": {f"field{index}": {"type": "integer"} for index in range(500)}}
    with_logprobs = {
        "messages": [message],
        "n": 8,
        "max_tokens": 500,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 20,
    }
    return {
        "a prompt of 16 MiB": HugeRequest(COMPLETIONS, {"prompt": text}),
        "4 MiB to `/tokenize`": HugeRequest("/tokenize", {"prompt": text[: 2**22]}),
        "a million token ids": HugeRequest(COMPLETIONS, {"prompt": [1234] * num_values}),
        "a million values of the wrong type": HugeRequest(COMPLETIONS, {"prompt": [None] * num_values}),
        "130,000 empty lists": HugeRequest(COMPLETIONS, {"prompt": "", "unknown": [[]] * 130_000}),
        "100,000 messages": HugeRequest(CHAT, {"messages": [message] * 100_000}),
        "16 MiB of brackets": HugeRequest(COMPLETIONS, b"[" * MAX_BODY_BYTES),
        "a schema of 500 properties": HugeRequest(COMPLETIONS, {"prompt": "a", "max_tokens": 1, "json_schema": schema}),
        "a reply with 80,000 log-probabilities": HugeRequest(CHAT, with_logprobs),
    }


async def record_event_times(reader: asyncio.StreamReader, times: list[float]) -> None:
    while True:
        await reader.readuntil(b"\n\n")
        times.append(time.perf_counter())


async def measure(port: int, label: str, request: HugeRequest | None) -> None:
    if request and isinstance(request.body, dict):
        request = HugeRequest(request.route, json.dumps(request.body).encode())  # before the stream is timed

    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(encode_request(COMPLETIONS, LONG_STREAM))
    await reader.readuntil(b"\n\n")
    start = time.perf_counter()
    event_times = [start]
    recorder = asyncio.create_task(record_event_times(reader, event_times))

    status = ""
    if request:
        reply = await fetch(port, request.route, request.body)
        status = str(reply.status)
    else:
        await asyncio.sleep(QUIET_SECONDS)
    seconds = time.perf_counter() - start

    await asyncio.sleep(CLEANUP_SECONDS)
    assert not recorder.done(), "the stream ended too soon"
    event_times.append(time.perf_counter())
    recorder.cancel()
    writer.close()

    gaps_ms = [1e3 * (later - earlier) for earlier, later in pairwise(event_times)]
    print_row(label, status, f"{seconds:.1f}", f"{statistics.median(gaps_ms):.0f}", f"{max(gaps_ms):.0f}")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--threads", default="1", help="one on two cores leaves the server a core for its requests")
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression that chooses requests")
    args = parser.parse_args()

    flags = ["--quantization=int4", "--speculative-algorithm=NONE", "--disable-radix-cache", "--threads", args.threads]
    with run_server(args.model, *flags) as server:
        print_header("The other request", "Status", "Its time, s", "Median gap, ms", "Longest gap, ms")
        asyncio.run(measure(server.port, f"none, for {QUIET_SECONDS} s", None))
        for label, request in huge_requests().items():
            if re.search(args.only, label):
                asyncio.run(measure(server.port, label, request))


if __name__ == "__main__":
    main()
