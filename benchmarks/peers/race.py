"""Races two OpenAI-compatible servers on this machine, at a published shape with random weights.

    python -m benchmarks.peers.race write models Qwen3.5-27B-FP8
    longstride serve models/Qwen3.5-27B-FP8 FLAGS --speculative-algorithm NONE --port 30000
    vllm serve models/Qwen3.5-27B-FP8 FLAGS --language-model-only --host 127.0.0.1 --port 8000
    python -m benchmarks.peers.race load longstride=http://127.0.0.1:30000 vllm=http://127.0.0.1:8000 -o race.json

FLAGS are `--load-format dummy --max-model-len 33000 --no-enable-prefix-caching --max-num-seqs 256`.

Servers that are loaded together take turns. If only one fits in memory at a time, load each into a file of its own, and
then run `python -m benchmarks.peers.race compare FIRST.json SECOND.json`.

A cell is one kind of load. Each server runs it once to warm up, and then --repeats times; the table has the medians.

    decode          one stream's output tokens a second, from its first token to its last
    prefill-TOKENS  a prompt's tokens a second, from the request to its first output token
    clients-COUNT   all clients' output tokens over the whole time; below 128 clients, each sends two requests in turn
    round           as decode, and also the time of a round: the median gap between the stream's bursts of events

With speculation a round is one verify step and one draft step, whatever they accept. To get it in plain steps, race a
server against itself without speculation. Random weights accept little, so make Longstride verify regardless, with
`--speculative-verify fixed --speculative-mix none`.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

from benchmarks.common.arguments import new_parser
from benchmarks.common.model_folder import RACE_SHAPES, write_model_folder
from benchmarks.common.tables import print_header, print_row
from benchmarks.peers.http_load import Cell, LoadClient, LoadError, Workload, new_session, served_model
from benchmarks.shapes import SHAPES, shrink

DEFAULT_CELLS = ("decode", "prefill-4096", "prefill-32000", "clients-16", "clients-64", "clients-256")
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
MAX_CLIENT_CPU_SHARE = 0.8


class Server(NamedTuple):
    label: str
    url: str


@dataclass
class ServerResults:
    """What the results file holds for one server."""

    label: str
    model: str
    workload: dict[str, int]
    cells: dict[str, list[dict[str, float]]] = field(default_factory=dict)  # the `Measurement` of each repeat

    def median(self, cell: str, key: str) -> float:
        return statistics.median(measurement[key] for measurement in self.cells[cell])


def write(args: argparse.Namespace) -> None:
    for shape in args.shapes:
        config = shrink(SHAPES[shape]) if args.tiny else SHAPES[shape]
        write_model_folder(config, args.folder / shape)
        print(args.folder / shape)


def load(args: argparse.Namespace) -> None:
    try:
        results = asyncio.run(load_servers(args))
    except (LoadError, aiohttp.ClientError) as error:
        sys.exit(f"error: {error}")
    except TimeoutError:
        sys.exit(f"error: a request took more than {args.timeout:g} s; raise --timeout")
    print_results(results)


async def load_servers(args: argparse.Namespace) -> list[ServerResults]:
    workload = Workload(args.input_len, args.output_len, args.max_token_id)
    seed = random.getrandbits(32)  # a new one for each run, so that no prefix cache knows the prompts

    async with new_session(args.timeout) as session:
        clients = []
        results = []
        for server in args.servers:
            model = await served_model(session, server.url)
            clients.append(LoadClient(session, server.url, model, workload, seed))
            results.append(ServerResults(server.label, model, asdict(workload)))

        for cell in args.cells:
            for client in clients if args.warm_up else []:
                await client.run(cell)  # a server may compile kernels for this load
            for _ in range(args.repeats):
                for client, server_results in zip(clients, results, strict=True):
                    await measure(client, cell, server_results)
                    save(results, args.output)
    return results


async def measure(client: LoadClient, cell: Cell, results: ServerResults) -> None:
    measurement = await client.run(cell)
    results.cells.setdefault(str(cell), []).append(asdict(measurement))

    message = f"{results.label}, {cell}: {measurement.tokens_per_second:,.1f} tokens/s"
    if measurement.client_cpu_share > MAX_CLIENT_CPU_SHARE:
        message += f"; the client was {measurement.client_cpu_share:.0%} busy, so the server may be faster"
    print(message, file=sys.stderr)


def save(results: Sequence[ServerResults], file: Path) -> None:
    file.write_text(json.dumps([asdict(server_results) for server_results in results], indent=2))


def compare(args: argparse.Namespace) -> None:
    results = []
    for file in args.files:
        results += [ServerResults(**values) for values in json.loads(file.read_text())]
    if any(other.workload != results[0].workload for other in results):
        sys.exit("error: these runs differ in --input-len, --output-len or --max-token-id")
    print_results(results)


def print_results(results: Sequence[ServerResults]) -> None:
    """Prints the cells that all servers ran, with the first server's speed as a ratio to each other one's."""
    first, *others = results
    speed_columns = [f"{server.label}, tokens/s" for server in results]
    ratio_columns = [f"{first.label} / {other.label}" for other in others]
    ttft_columns = [f"{server.label}, TTFT in ms" for server in results]
    print_header("Cell", *speed_columns, *ratio_columns, *ttft_columns)

    for cell in first.cells:
        if any(cell not in other.cells for other in others):
            continue
        speeds = [server.median(cell, "tokens_per_second") for server in results]
        speed_cells = [f"{speed:,.0f}" for speed in speeds]
        ratio_cells = [f"{speeds[0] / speed:.2f}" for speed in speeds[1:]]
        ttft_cells = [f"{server.median(cell, 'median_ttft_ms'):,.0f}" for server in results]
        print_row(cell, *speed_cells, *ratio_cells, *ttft_cells)

    if all("round" in server.cells for server in results):
        print_rounds(results)


def print_rounds(results: Sequence[ServerResults]) -> None:
    first_ms = results[0].median("round", "median_round_ms")
    print_header("Server", "ms a round", f"In rounds of {results[0].label}", "Tokens a round")
    for server in results:
        round_ms = server.median("round", "median_round_ms")
        tokens_per_round = server.median("round", "tokens_per_round")
        print_row(server.label, f"{round_ms:.2f}", f"{round_ms / first_ms:.2f}", f"{tokens_per_round:.2f}")


def parse_server(text: str) -> Server:
    label, _, url = text.rpartition("=")
    address = urlsplit(url)
    if address.scheme != "http" or address.hostname not in LOOPBACK_HOSTS:
        raise argparse.ArgumentTypeError(f"{url} is not a loopback URL such as http://127.0.0.1:30000")
    return Server(label or address.netloc, url.rstrip("/").removesuffix("/v1"))


def parse_cell(text: str) -> Cell:
    try:
        return Cell.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_load_arguments(parser: argparse.ArgumentParser) -> None:
    default_cells = [Cell.parse(name) for name in DEFAULT_CELLS]
    parser.add_argument("servers", type=parse_server, nargs="+", metavar="[LABEL=]URL")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a JSON file, saved after each measurement")
    parser.add_argument("--cells", type=parse_cell, nargs="+", default=default_cells, help=" ".join(DEFAULT_CELLS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--warm-up", action=argparse.BooleanOptionalAction, default=True, help="for each cell")
    parser.add_argument("--input-len", type=int, default=1024, help="of a prompt, in the decode and clients cells")
    parser.add_argument("--output-len", type=int, default=256)
    parser.add_argument("--max-token-id", type=int, default=248_000, help="in prompts; give 360 for a tiny model")
    parser.add_argument("--timeout", type=float, default=600, help="the seconds that one request may take")


def main(argv: Sequence[str] | None = None) -> None:
    parser = new_parser(__doc__)
    commands = parser.add_subparsers(required=True)

    write_parser = commands.add_parser("write", help="write a folder for each shape")
    write_parser.add_argument("folder", type=Path)
    write_parser.add_argument("shapes", nargs="+", choices=RACE_SHAPES)
    write_parser.add_argument("--tiny", action="store_true", help="shrink the shapes, to try out a race on a CPU")
    write_parser.set_defaults(command=write)

    load_parser = commands.add_parser("load", help="measure one server or several")
    add_load_arguments(load_parser)
    load_parser.set_defaults(command=load)

    compare_parser = commands.add_parser("compare", help="print the table of saved results")
    compare_parser.add_argument("files", type=Path, nargs="+")
    compare_parser.set_defaults(command=compare)

    args = parser.parse_args(argv)
    args.command(args)


if __name__ == "__main__":
    main()
