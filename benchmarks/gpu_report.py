"""Runs the GPU benchmarks of docs/performance.md, each in a process of its own, and plots their shares of the limits.

    python -m benchmarks.gpu_report [--plot gpu-limits.svg] [SECTION ...]

Each section is also a command of its own, whose help says what it measures.
"""

from collections.abc import Callable
from functools import partial

from benchmarks.common.plots import PLOT_HELP, new_plot
from benchmarks.common.processes import run_in_new_process
from benchmarks.common.testbed import Shares, Testbed, new_gpu_parser
from benchmarks.engine import gpu_deepseek, gpu_memory_limit, gpu_moe_step, gpu_step
from benchmarks.kernels import gpu_attention, gpu_moe
from benchmarks.speculation import gpu_moe_mtp, gpu_ragged_verify, gpu_useless_drafter, gpu_verify_cost

SECTIONS: dict[str, Callable[[Testbed], Shares]] = {
    **{name: partial(gpu_step.run, name=name) for name in gpu_step.DEFAULT_MODELS},
    "attention": gpu_attention.run,
    "moe-step": gpu_moe_step.run,
    "moe-layer": gpu_moe.run,
    "memory-limit": gpu_memory_limit.run,
    "deepseek": gpu_deepseek.run,
    "verify-cost": gpu_verify_cost.run,
    "useless-drafter": gpu_useless_drafter.run,
    "moe-mtp": gpu_moe_mtp.run,
    "ragged-verify": gpu_ragged_verify.run,
}
INCHES_PER_BAR = 0.2


def draw(shares: Shares, file: str) -> None:
    percentages = [100 * share for share in shares.values()]
    with new_plot(file, xlabel="% of the datasheet's bandwidth (prefill: of its FLOP/s)") as axes:
        axes.figure.set_figheight(1 + INCHES_PER_BAR * len(shares))
        bars = axes.barh(list(shares), percentages)
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set_xlim(0, 100)
        axes.invert_yaxis()
        axes.grid(visible=False, axis="y")


def main() -> None:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--plot", metavar="FILE", help=PLOT_HELP)
    args = parser.parse_args()
    for name in args.sections:
        if name not in SECTIONS:
            parser.error(f"{name} is not one of {', '.join(SECTIONS)}")

    shares: Shares = {}
    for name in args.sections:
        shares |= run_in_new_process(SECTIONS[name], Testbed(is_trial=args.trial))
    if args.plot:
        draw(shares, args.plot)


if __name__ == "__main__":
    main()
