"""Compares n-gram drafts, the default without a drafter, with plain decoding on a CPU.

    python -m benchmarks.speculation.cpu_ngram [--quantization int8]

Two engines in one process take short turns on the prompts of common/texts.py. Each round begins with nothing learnt.
"""

import statistics
from typing import NamedTuple

from benchmarks.common.tables import format_ratio, print_header, print_row
from benchmarks.common.texts import EDIT_PROMPTS, PROSE_PROMPTS
from benchmarks.speculation.real_model import ChatModel, new_model_parser, race
from benchmarks.speculation.simulation import accept_length
from longstride.frontend.datasets.prompt_files import single_turn_chat


class Workload(NamedTuple):
    texts: list[str]
    concurrency: int


WORKLOADS = {
    "repeats or edits its prompt": Workload(EDIT_PROMPTS, concurrency=1),
    "open prose": Workload(PROSE_PROMPTS[::7], concurrency=1),
    "open prose, 32 requests": Workload(PROSE_PROMPTS * 2, concurrency=32),
}


def main() -> None:
    parser = new_model_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    ngram = ChatModel(args, speculative_algorithm="NGRAM")
    plain = ChatModel(args, speculative_algorithm="NONE")

    print_header("Text", "N-gram, tokens/s", "Plain", "Ratio (range)", "Accept length")
    for label, workload in WORKLOADS.items():
        prompts = [single_turn_chat(text) for text in workload.texts]
        ngram_speeds = []
        plain_speeds = []
        for _ in range(args.rounds):
            ngram.forget_policy()
            ngram_speed, plain_speed = race([ngram, plain], prompts, workload.concurrency, args.tokens)
            ngram_speeds.append(ngram_speed)
            plain_speeds.append(plain_speed)

        print_row(
            label,
            f"{statistics.median(ngram_speeds):,.0f}",
            f"{statistics.median(plain_speeds):,.0f}",
            format_ratio(ngram_speeds, plain_speeds),
            f"{accept_length(ngram.engine):.2f}",
        )


if __name__ == "__main__":
    main()
