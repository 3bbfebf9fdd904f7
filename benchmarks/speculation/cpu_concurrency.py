"""Compares adaptive verify with fixed verify and plain decoding on a CPU, by the number of concurrent requests.

    python -m benchmarks.speculation.cpu_concurrency FILE [--prompts 12] [--plot speculation-load.svg]

FILE holds prompts, as for `bench serve`. Three engines in one process take short turns, and each replaces a finished
request at once. Only steps in which all of an engine's requests decode are counted.
"""

from pathlib import Path
from typing import NamedTuple

from benchmarks.common.plots import GREY, PLOT_HELP, new_plot
from benchmarks.common.tables import print_header, print_row
from benchmarks.speculation.real_model import ChatModel, new_drafter_parser, race, read_prompt_file
from longstride.engine.protocol import Stats


class Speeds(NamedTuple):
    plain: float
    fixed: float
    adaptive: float


def format_accept_length(before: Stats, after: Stats) -> str:
    num_tokens = after.num_spec_tokens - before.num_spec_tokens
    num_rounds = after.num_spec_rounds - before.num_spec_rounds
    return f"{num_tokens / num_rounds:.2f}"


def draw(speeds_by_concurrency: dict[int, Speeds], file: str) -> None:
    concurrencies = list(speeds_by_concurrency)
    all_speeds = speeds_by_concurrency.values()
    with new_plot(file, xlabel="Requests at once", ylabel="Speed, times plain decoding") as axes:
        axes.plot(concurrencies, [speeds.adaptive / speeds.plain for speeds in all_speeds], label="adaptive verify")
        axes.plot(concurrencies, [speeds.fixed / speeds.plain for speeds in all_speeds], label="fixed verify")
        axes.axhline(1, color=GREY, linestyle="--", linewidth=1, label="plain")
        axes.set_xscale("log", base=2)
        axes.set_xticks(concurrencies, [str(concurrency) for concurrency in concurrencies])
        axes.set_ylim(bottom=0)


def main() -> None:
    parser = new_drafter_parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--prompts", type=int, default=20, help="at least this many finish")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 4, 16, 32])
    parser.add_argument("--plot", metavar="FILE", help=PLOT_HELP)
    args = parser.parse_args()

    prompts = read_prompt_file(args.file, args)
    plain = ChatModel(args, speculative_algorithm="NONE")
    fixed = ChatModel(args, speculative_draft_model_path=args.drafter, speculative_verify="fixed")
    adaptive = ChatModel(args, speculative_draft_model_path=args.drafter, speculative_verify="adaptive")

    print_header("Requests", "Plain, tokens/s", "Fixed", "Adaptive", "Adaptive / the better", "Accept lengths")
    speeds_by_concurrency = {}
    for concurrency in args.requests:
        num_prompts = max(concurrency, args.prompts) + concurrency - 1
        fixed_before = fixed.engine.stats()
        adaptive_before = adaptive.engine.stats()
        speeds = Speeds(*race([plain, fixed, adaptive], prompts[:num_prompts], concurrency, args.tokens))
        speeds_by_concurrency[concurrency] = speeds

        fixed_length = format_accept_length(fixed_before, fixed.engine.stats())
        adaptive_length = format_accept_length(adaptive_before, adaptive.engine.stats())
        print_row(
            concurrency,
            *(f"{speed:,.0f}" for speed in speeds),
            f"{speeds.adaptive / max(speeds.plain, speeds.fixed):.2f}",
            f"{fixed_length}, {adaptive_length}",
        )

    if args.plot:
        draw(speeds_by_concurrency, args.plot)


if __name__ == "__main__":
    main()
