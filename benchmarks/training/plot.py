"""Plots how often a drafter's first draft token is right, against its training tokens. It needs matplotlib.

python -m benchmarks.training.plot drafters/smollm2-135m/log.jsonl
"""

import json
from pathlib import Path

from benchmarks.common.arguments import new_parser
from benchmarks.common.plots import new_plot


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("log", type=Path, help="the log.jsonl of a training run")
    parser.add_argument("--output", default="training.svg", help="a bare file name goes to docs/images")
    args = parser.parse_args()

    entries = [json.loads(line) for line in args.log.read_text().splitlines()]
    evaluations = [entry for entry in entries if entry["step"] > 1]
    token_counts = [entry["tokens"] for entry in evaluations]
    percentages = [100 * entry["first_hit_rate"] for entry in evaluations]

    with new_plot(args.output, xlabel="training tokens", ylabel="first draft's hit rate, %") as axes:
        axes.semilogx(token_counts, percentages)


if __name__ == "__main__":
    main()
