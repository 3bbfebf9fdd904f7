"""The longest gap in one stream while the server deals with another client's huge request, on a real model.

Usage, in the checkout: python -m benchmarks.stalls
"""

import argparse
import asyncio
import json
import time
from itertools import pairwise

from benchmarks.cpu_speculation import LETTER
from benchmarks.serving import exchange, request, server
from longstride.server.body_limits import MAX_BODY_BYTES, MAX_VALUES

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
TEXT = LETTER * (MAX_BODY_BYTES // len(LETTER) - 1)
MANY = MAX_VALUES - 100
TURN = {"role": "user", "content": "a"}
SCHEMA = {"type": "object", "properties": {f"field{index}": {"type": "integer"} for index in range(500)}}
SCORED = {"messages": [TURN], "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
CASES = {
    "none, for 3 s": None,
    "a prompt of 16 MiB": (COMPLETIONS, {"prompt": TEXT}),
    "4 MiB to `/tokenize`": ("/tokenize", {"prompt": TEXT[: 2**22]}),
    "a million token ids": (COMPLETIONS, {"prompt": [1234] * MANY}),
    "a million values of the wrong type": (COMPLETIONS, {"prompt": [None] * MANY}),
    "130,000 empty lists": (COMPLETIONS, {"prompt": "", "unknown": [[]] * 130_000}),
    "100,000 messages": (CHAT, {"messages": [TURN] * 100_000}),
    "16 MiB of brackets": (COMPLETIONS, b"[" * MAX_BODY_BYTES),
    "a schema of 500 properties": (COMPLETIONS, {"prompt": "a", "max_tokens": 1, "json_schema": SCHEMA}),
    "a reply with 80,000 log-probabilities": (CHAT, SCORED | {"n": 8, "max_tokens": 500}),
}


async def listen(port, arrivals):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request(COMPLETIONS, {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}))
    try:
        while await reader.readuntil(b"\n\n"):
            arrivals.append(time.perf_counter())
    finally:
        writer.close()


async def measure(port, name, case):
    if case and not isinstance(case[1], bytes):
        case = case[0], json.dumps(case[1]).encode()
    arrivals = []
    stream = asyncio.create_task(listen(port, arrivals))
    while not arrivals:
        await asyncio.sleep(0.01)
    began = time.perf_counter()
    status, _ = await (exchange(port, *case) if case else asyncio.sleep(3, ("", None)))
    took = time.perf_counter() - began
    await asyncio.sleep(0.3)  # for what it left to be freed
    assert not stream.done(), "the stream ended too soon"
    stream.cancel()
    gaps = sorted(1000 * (later - earlier) for earlier, later in pairwise([*arrivals, time.perf_counter()]))
    print(f"| {name} | {status} | {took:.1f} | {gaps[len(gaps) // 2]:.0f} | {gaps[-1]:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", default="1", help="One on two cores leaves the server a core for its requests.")
    args = parser.parse_args()

    flags = ["--quantization=int4", "--speculative-algorithm=NONE", "--disable-radix-cache", "--threads", args.threads]
    with server(args.model, *flags) as (port, _):
        print("| The other request | Status | Its time, s | Median gap, ms | Longest gap, ms |\n|---|---|---|---|---|")
        for name, case in CASES.items():
            asyncio.run(measure(port, name, case))


if __name__ == "__main__":
    main()
