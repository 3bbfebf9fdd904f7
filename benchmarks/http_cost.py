"""Throughput through the server, streamed, against the library's, in interleaved rounds on a real model.

Usage, in the checkout: python -m benchmarks.http_cost

Both sides answer the same chats, without speculation or the prefix cache, and are timed from the first byte of the
first request to the last of the last answer. The client shares their cores, so it only reads its sockets, as each event
comes, and looks at the bytes afterwards.
"""

import argparse
import http.client
import io
import selectors
import socket
import statistics
import time
from types import SimpleNamespace

from benchmarks.cpu_speculation import PROSE
from benchmarks.serving import events, request, server
from longstride import LLM, SamplingParams


def through_library(llm, chats, tokens):
    began = time.perf_counter()
    results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
    return time.perf_counter() - began, [result.outputs[0].text for result in results]


def through_server(port, chats, tokens):
    fields = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    # As real clients speak it, so that each event is a chunk.
    version = b"HTTP/1.1\r\nhost: localhost\r\nconnection: close"
    sent = [request("/v1/chat/completions", fields | {"messages": c}).replace(b"HTTP/1.0", version, 1) for c in chats]
    replies = [bytearray() for _ in chats]
    began = time.perf_counter()
    with selectors.DefaultSelector() as selector:
        for data, reply in zip(sent, replies, strict=True):
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(data)
            selector.register(connection, selectors.EVENT_READ, reply)
        while selector.get_map():
            for key, _ in selector.select():
                key.data.extend(data := key.fileobj.recv(2**16))
                if not data:
                    selector.unregister(key.fileobj).fileobj.close()
    return time.perf_counter() - began, [text_of(reply) for reply in replies]


def text_of(reply):
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda mode: io.BytesIO(reply)))
    response.begin()
    return "".join(event["choices"][0]["delta"].get("content") or "" for event in events(response.read()))


def loop_seconds(process):
    """The processor time of the server's main thread, which runs its event loop."""
    return next(thread.user_time + thread.system_time for thread in process.threads() if thread.id == process.pid)


def compare(llm, port, process, requests, tokens, rounds):
    chats = [[{"role": "user", "content": PROSE[index % len(PROSE)]}] for index in range(requests)]
    sides = [lambda: through_library(llm, chats, tokens), lambda: through_server(port, chats, tokens)]
    assert sides[0]()[1] == sides[1]()[1], "the answers differ"
    times, loop = ([], []), loop_seconds(process)
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):
            time.sleep(0.02)  # for the other side's threads to stop spinning
            times[side].append(sides[side]()[0])
    loop = (loop_seconds(process) - loop) / (rounds * requests * tokens)
    library, served = (requests * tokens / statistics.median(side) for side in times)
    low, cost, high = statistics.quantiles([1 - ours / theirs for ours, theirs in zip(*times, strict=True)], n=4)
    print(f"| {requests} | {library:,.1f} | {served:,.1f} | {cost:.1%} ({low:.1%} to {high:.1%}) | {loop * 1e6:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    options = {"context_length": 1024, "speculative_algorithm": "NONE"}
    options |= {"quantization": args.quantization} if args.quantization else {}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with server(args.model, "--disable-radix-cache", *flags) as (port, process):
        llm = LLM(args.model, disable_radix_cache=True, **options)
        print("| Requests | Library, tokens/s | Server, tokens/s | Cost (quartiles) | Event loop, µs a token |")
        print("|---|---|---|---|---|")
        for requests in args.requests:
            compare(llm, port, process, requests, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
