"""Compares n-gram drafts, a trained drafter and both with plain decoding on a CPU, one request at a time over HTTP.

    python -m benchmarks.speculation.cpu_single_stream FILE... [--quantization int8]

Each FILE holds prompts, as for `bench serve`, whose load test sends each prompt to four servers in turn. Outputs are
greedy. An output *loops* if any stretch of 48 characters occurs three times in it, which makes it easy to draft.
"""

import argparse
import math
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.common.servers import run_server
from benchmarks.common.tables import print_header, print_row
from benchmarks.speculation.real_model import new_drafter_parser, read_prompt_file
from longstride.bench.client import Json, OpenAIClient
from longstride.bench.load_test import LoadTest, run_load_test
from longstride.frontend.datasets.prompt_files import PromptBody

LOOP_LENGTH = 48
LOOP_REPEATS = 3
NUM_WARMUP_PROMPTS = 3
WARMUP_TOKENS = 32
TIMEOUT_SECONDS = 600
PLAIN = "plain"

Reports = dict[str, Json]  # one prompt's load test on each server


class Totals(NamedTuple):
    tokens_per_second: float  # with the time of the prefills
    tpot_ms: float
    accept_length: float


def server_flags(args: argparse.Namespace) -> dict[str, list[str]]:
    common = ["--device=cpu", "--disable-radix-cache"]
    if args.quantization:
        common.append(f"--quantization={args.quantization}")

    drafter = f"--speculative-draft-model-path={args.drafter}"
    return {
        PLAIN: [*common, "--speculative-algorithm=NONE"],
        "n-gram": [*common, "--speculative-algorithm=NGRAM"],
        "learned": [*common, drafter, "--speculative-mix=none"],
        "mixed": [*common, drafter],
    }


def run_prompts(
    clients: dict[str, OpenAIClient], prompts: Sequence[PromptBody], args: argparse.Namespace
) -> list[Reports]:
    """Runs a file's first prompts, after a warm-up on its last. Each prompt begins with another server."""
    order = deque(clients)
    warmup_prompts = prompts[-NUM_WARMUP_PROMPTS:]

    all_reports = []
    for prompt in prompts[: args.prompts]:
        traffic = LoadTest(
            prompts=[prompt],
            warmup_prompts=warmup_prompts,
            warmup_max_tokens=min(args.tokens, WARMUP_TOKENS),
            common_fields={"max_tokens": args.tokens, "temperature": 0},
            max_concurrency=1,
            request_rate=math.inf,
            seed=0,
        )
        reports = {name: run_load_test(clients[name], None, traffic) for name in order}
        assert not any(report["failed"] for report in reports.values()), reports
        all_reports.append(reports)

        order.rotate(-1)
        warmup_prompts = []
    return all_reports


def loops(reports: Reports) -> bool:
    [completion] = reports[PLAIN]["answers"]
    text = completion["text"]
    counts = Counter(text[start : start + LOOP_LENGTH] for start in range(len(text) - LOOP_LENGTH + 1))
    return max(counts.values(), default=0) >= LOOP_REPEATS


def add_up(reports: Sequence[Json]) -> Totals:
    num_decode_tokens = 0
    decode_ms = 0.0
    num_rounds = 0.0
    for report in reports:
        num_tokens = report["total_output_tokens"] - 1  # the first comes from the prefill
        if num_tokens > 0:
            num_decode_tokens += num_tokens
            decode_ms += num_tokens * report["mean_tpot_ms"]
            num_rounds += num_tokens / report.get("accept_length", 1)

    num_output_tokens = sum(report["total_output_tokens"] for report in reports)
    seconds = sum(report["duration"] for report in reports)
    return Totals(num_output_tokens / seconds, decode_ms / num_decode_tokens, num_decode_tokens / num_rounds)


def print_group(file: Path, label: str, group: Sequence[Reports], names: Sequence[str]) -> None:
    plain = add_up([reports[PLAIN] for reports in group])
    for name in names:
        totals = add_up([reports[name] for reports in group])
        num_same = sum(reports[name]["answers"] == reports[PLAIN]["answers"] for reports in group)
        print_row(
            file.stem,
            f"{len(group)} {label}",
            name,
            f"{totals.tokens_per_second:.0f} ({totals.tokens_per_second / plain.tokens_per_second:.2f})",
            f"{totals.tpot_ms:.2f} ({plain.tpot_ms / totals.tpot_ms:.2f})",
            f"{totals.accept_length:.2f}",
            num_same,
        )


def main() -> None:
    parser = new_drafter_parser(__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--prompts", type=int, default=20, help="the first of each file")
    args = parser.parse_args()

    with ExitStack() as stack:
        clients = {}
        for name, flags in server_flags(args).items():
            server = stack.enter_context(run_server(args.model, *flags))
            clients[name] = OpenAIClient(server.url, None, TIMEOUT_SECONDS)

        print_header("Prompts", "Outputs", "Drafts", "Tokens/s", "ms a token", "Accept length", "Same text")
        for file in args.files:
            all_reports = run_prompts(clients, read_prompt_file(file, args), args)
            groups = {
                "all": all_reports,
                "do not loop": [reports for reports in all_reports if not loops(reports)],
                "loop": [reports for reports in all_reports if loops(reports)],
            }
            for label, group in groups.items():
                if group:
                    print_group(file, label, group, list(clients))


if __name__ == "__main__":
    main()
