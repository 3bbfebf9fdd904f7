"""Times decode and prefill on a CPU, beside llama.cpp and the machine's limits.

    python -m benchmarks.engine.cpu_step --llama-bin DIR --compare MODEL Q8_0.gguf Q4_0.gguf [--plot cpu-decode.svg]

MODEL is a hub name, a folder, or a name in shapes.py for random weights, and the GGUF files hold the same model. int8
runs against Q8_0, and int4 against Q4_0. Each has a process of its own, and takes turns with llama.cpp on the same
number of threads. Give --compare once for each model.
"""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.common.arguments import new_parser
from benchmarks.common.cpu_engine import BATCH_SIZE, CONTEXT_LENGTH, NUM_SINGLE_TURNS, CpuEngine, Work
from benchmarks.common.cpu_limits import CpuLimits, CpuProbe
from benchmarks.common.plots import PLOT_HELP, new_plot
from benchmarks.common.processes import run_in_new_process
from benchmarks.common.tables import format_ratio, print_header, print_row
from benchmarks.peers.llama_cpp import LLAMA_BIN_HELP, LlamaCpp, LlamaCppTimer
from longstride.platform.cores import count_usable_cores

BAR_HEIGHT = 0.4


@dataclass
class Comparison:
    """The tokens a second of one model, format and work, with an entry for each round."""

    model: str
    quantization: str
    work: str
    ours: list[float] = field(default_factory=list)
    llama_cpp: list[float] = field(default_factory=list)
    limits: list[float] = field(default_factory=list)
    bound_by: str = ""

    @property
    def short_name(self) -> str:
        return Path(self.model).name.removesuffix("-Instruct").removesuffix("-instruct")

    def share_of_limit(self, speeds: list[float]) -> float:
        return statistics.median(speed / limit for speed, limit in zip(speeds, self.limits, strict=True))


def time_round(engine: CpuEngine, probe: CpuProbe) -> tuple[dict[Work, float], CpuLimits]:
    """Returns the seconds of each work, and the machine's limits meanwhile."""
    seconds = {Work.PREFILL: engine.time_prefill(CONTEXT_LENGTH)}

    # A shared machine's bandwidth drifts within a second, so it is measured between the turns.
    turn_seconds = []
    samples = []
    for _ in range(NUM_SINGLE_TURNS):
        turn_seconds.append(engine.time_decode(1))
        samples.append(probe.measure())
    seconds[Work.DECODE] = statistics.mean(turn_seconds)
    seconds[Work.BATCH_DECODE] = engine.time_decode(BATCH_SIZE)

    limits = CpuLimits(
        bytes_per_second=statistics.mean(sample.bytes_per_second for sample in samples),
        macs_per_second=statistics.mean(sample.macs_per_second for sample in samples),
    )
    return seconds, limits


def compare(model: str, quantization: str | None, llama: LlamaCpp, num_rounds: int) -> list[Comparison]:
    engine = CpuEngine(model, quantization=quantization, num_threads=llama.num_threads, max_requests=BATCH_SIZE)
    probe = CpuProbe(llama.num_threads)
    llama_timer = LlamaCppTimer(llama, list(Work), has_recurrent_state=engine.engine.info.has_recurrent_state)

    comparisons = {work: Comparison(model, quantization or "as stored", work.value) for work in Work}
    for _ in range(num_rounds):
        seconds, limits = time_round(engine, probe)
        llama_speeds = llama_timer.run_round()
        print(
            f"{model}, {quantization}: the limits are {limits.bytes_per_second / 1e9:.1f} GB/s "
            f"and {limits.macs_per_second / 1e9:.0f} GMAC/s; one stream decodes {1 / seconds[Work.DECODE]:.0f} "
            f"tokens/s, and {llama_speeds[Work.DECODE]:.0f} in llama.cpp",
            flush=True,
        )

        for work, comparison in comparisons.items():
            floor = engine.floor(work, limits)
            comparison.ours.append(work.num_tokens / seconds[work])
            comparison.llama_cpp.append(llama_speeds[work])
            comparison.limits.append(work.num_tokens / floor.seconds)
            comparison.bound_by = floor.bound_by
    return list(comparisons.values())


def print_table(work: Work, comparisons: list[Comparison]) -> None:
    """The last column is the ratio that an engine would have if it ran at the machine's limit."""
    columns = ["Weights", "Tokens/s", "llama.cpp", "Ratio (range)", "Share of the limit", "Ratio at the limit"]
    print_header(work.value, *columns)
    for comparison in comparisons:
        if comparison.work != work.value:
            continue
        print_row(
            comparison.short_name,
            comparison.quantization,
            f"{statistics.median(comparison.ours):,.0f}",
            f"{statistics.median(comparison.llama_cpp):,.0f}",
            format_ratio(comparison.ours, comparison.llama_cpp),
            f"{comparison.share_of_limit(comparison.ours):.0%} of {comparison.bound_by}",
            format_ratio(comparison.limits, comparison.llama_cpp),
        )


def draw(comparisons: list[Comparison], file: str) -> None:
    rows = [comparison for comparison in comparisons if comparison.work == Work.DECODE.value]
    positions = range(len(rows))
    our_shares = [100 * row.share_of_limit(row.ours) for row in rows]
    llama_shares = [100 * row.share_of_limit(row.llama_cpp) for row in rows]

    with new_plot(file, xlabel="Decode's share of the limit that memory sets, %") as axes:
        axes.barh([y - BAR_HEIGHT / 2 for y in positions], our_shares, BAR_HEIGHT, label="Longstride")
        axes.barh([y + BAR_HEIGHT / 2 for y in positions], llama_shares, BAR_HEIGHT, label="llama.cpp")
        axes.set_yticks(positions, [f"{row.short_name}, {row.quantization}" for row in rows])
        axes.axvline(100, color="black", linewidth=1)
        axes.set(xlim=(0, 160), xticks=range(0, 101, 25))
        axes.grid(axis="y", visible=False)
        axes.invert_yaxis()


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--llama-bin", type=Path, required=True, help=LLAMA_BIN_HELP)
    parser.add_argument("--compare", nargs=3, action="append", default=[], metavar=("MODEL", "Q8_0", "Q4_0"))
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="a file that keeps results; what it holds is not measured again")
    parser.add_argument("--plot", metavar="FILE", help=PLOT_HELP)
    args = parser.parse_args()

    comparisons = []
    if args.results and args.results.exists():
        comparisons = [Comparison(**values) for values in json.loads(args.results.read_text())]

    for model, q8_file, q4_file in args.compare:
        for quantization, gguf_file in {"int8": q8_file, "int4": q4_file}.items():
            if any(known.model == model and known.quantization == quantization for known in comparisons):
                continue
            llama = LlamaCpp(args.llama_bin, Path(gguf_file), args.threads)
            comparisons += run_in_new_process(compare, model, quantization, llama, args.rounds)
            if args.results:
                args.results.write_text(json.dumps([asdict(comparison) for comparison in comparisons]))

    for work in Work:
        print_table(work, comparisons)
    if args.plot:
        draw(comparisons, args.plot)


if __name__ == "__main__":
    main()
