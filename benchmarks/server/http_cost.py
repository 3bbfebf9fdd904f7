"""Compares the server's streamed throughput with the library's, in interleaved rounds on a real model.

    python -m benchmarks.server.http_cost [MODEL]

Both sides complete the same chats, without speculation or the prefix cache. The server is timed from the first byte of
the first request to the last byte of the last stream. The client shares its cores, so it only reads its sockets as each
event comes, and parses the bytes afterwards.
"""

import http.client
import io
import selectors
import socket
import statistics
import time
from collections.abc import Callable
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any, NamedTuple

from benchmarks.common.arguments import new_parser
from benchmarks.common.servers import Server, run_server
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.texts import DEFAULT_MODEL, PROSE_PROMPTS
from benchmarks.server.raw_http import encode_request, parse_events
from longstride import LLM, SamplingParams

CONTEXT_LENGTH = 1024
PAUSE_SECONDS = 0.02  # in which the other side's threads stop spinning
RECEIVE_BYTES = 2**16

Chat = list[dict[str, str]]


class Run(NamedTuple):
    seconds: float
    texts: list[str]


def run_library(llm: LLM, chats: list[Chat], max_tokens: int) -> Run:
    start = time.perf_counter()
    results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True))
    seconds = time.perf_counter() - start
    return Run(seconds, [result.outputs[0].text for result in results])


def run_over_http(port: int, chats: list[Chat], max_tokens: int) -> Run:
    requests = []
    for messages in chats:
        body = {"messages": messages, "temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        requests.append(encode_request("/v1/chat/completions", body, chunked_reply=True))

    start = time.perf_counter()
    replies = send_all(port, requests)
    seconds = time.perf_counter() - start
    return Run(seconds, [streamed_text(reply) for reply in replies])


def send_all(port: int, requests: list[bytes]) -> list[bytearray]:
    """Sends each request on a connection of its own, and returns the raw replies."""
    replies = {}
    with selectors.DefaultSelector() as selector:
        for request in requests:
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, data=connection)
            replies[connection] = bytearray()

        while selector.get_map():
            for key, _ in selector.select():
                connection = key.data
                data = connection.recv(RECEIVE_BYTES)
                replies[connection] += data
                if not data:
                    selector.unregister(connection)
                    connection.close()
    return list(replies.values())


def streamed_text(reply: bytearray) -> str:
    recorded_socket: Any = SimpleNamespace(makefile=lambda _mode: io.BytesIO(reply))
    response = http.client.HTTPResponse(recorded_socket)
    response.begin()

    text = ""
    for chunk in parse_events(response.read()):
        [choice] = chunk["choices"]
        text += choice["delta"].get("content") or ""
    return text


def event_loop_seconds(server: Server) -> float:
    """Returns the CPU time of the server's main thread, which runs its event loop."""
    [main_thread] = [thread for thread in server.process.threads() if thread.id == server.process.pid]
    return float(main_thread.user_time + main_thread.system_time)


def compare(llm: LLM, server: Server, num_requests: int, max_tokens: int, num_rounds: int) -> None:
    prompts = islice(cycle(PROSE_PROMPTS), num_requests)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    sides: dict[str, Callable[[], Run]] = {
        "library": lambda: run_library(llm, chats, max_tokens),
        "server": lambda: run_over_http(server.port, chats, max_tokens),
    }
    assert sides["library"]().texts == sides["server"]().texts, "the completions differ"

    seconds: dict[str, list[float]] = {side: [] for side in sides}
    order = list(sides)
    loop_seconds_before = event_loop_seconds(server)
    for _ in range(num_rounds):
        for side in order:
            time.sleep(PAUSE_SECONDS)
            seconds[side].append(sides[side]().seconds)
        order.reverse()
    loop_seconds = event_loop_seconds(server) - loop_seconds_before

    num_tokens = num_requests * max_tokens
    costs = [1 - library / served for library, served in zip(seconds["library"], seconds["server"], strict=True)]
    lower_quartile, median_cost, upper_quartile = statistics.quantiles(costs, n=4)
    print_row(
        num_requests,
        f"{num_tokens / statistics.median(seconds['library']):,.1f}",
        f"{num_tokens / statistics.median(seconds['server']):,.1f}",
        f"{median_cost:.1%} ({lower_quartile:.1%} to {upper_quartile:.1%})",
        f"{loop_seconds / (num_rounds * num_tokens) * 1e6:.0f}",
    )


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=15, help="at least 2")
    args = parser.parse_args()

    flags = [f"--context-length={CONTEXT_LENGTH}", "--speculative-algorithm=NONE", "--disable-radix-cache"]
    if args.quantization:
        flags.append(f"--quantization={args.quantization}")

    with run_server(args.model, *flags) as server:
        llm = LLM(
            args.model,
            context_length=CONTEXT_LENGTH,
            speculative_algorithm="NONE",
            disable_radix_cache=True,
            quantization=args.quantization,
        )
        print_header("Requests", "Library, tokens/s", "Server, tokens/s", "Cost (quartiles)", "Event loop, µs a token")
        for num_requests in args.requests:
            compare(llm, server, num_requests, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
