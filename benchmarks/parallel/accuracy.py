"""Compares greedy outputs under decode context parallelism (DCP) with those of the same ranks without it.

    python -m benchmarks.parallel.accuracy MODEL RANKS QUESTIONS.jsonl

Each pair of outputs is compared up to the token at which they diverge. For scale, one rank against all shows how far
any other order of summation moves the same outputs.
"""

import argparse
import math
import statistics
from contextlib import closing
from pathlib import Path

from benchmarks.common.arguments import new_parser
from longstride import LLM, SamplingParams
from longstride.frontend.datasets.prompt_files import FlagNames, read_prompts
from longstride.llm.results import PositionLogprobs

Outputs = list[list[PositionLogprobs]]


def generate(args: argparse.Namespace, *, tp_size: int, dcp_size: int) -> Outputs:
    prompts = read_prompts(args.file, chat=True, flags=FlagNames("QUESTIONS", "--chat"))
    chats = [prompt["messages"] for prompt in prompts[: args.questions]]
    params = SamplingParams(temperature=0, max_tokens=args.tokens, ignore_eos=True, logprobs=5)

    llm = LLM(args.model, tp_size=tp_size, dcp_size=dcp_size, dtype=args.dtype, context_length=1024)
    with closing(llm):
        results = llm.chat(chats, params)
    return [result.outputs[0].logprobs or [] for result in results]


def print_comparison(title: str, outputs: Outputs, other_outputs: Outputs) -> None:
    errors = []
    margins = []
    for output, other_output in zip(outputs, other_outputs, strict=True):
        for entry, other_entry in zip(output, other_output, strict=True):
            if entry.token != other_entry.token:
                rival_logprob = dict(entry.top).get(other_entry.token, -math.inf)
                margins.append(round(entry.logprob - rival_logprob, 4))
                break
            errors.append(abs(entry.logprob - other_entry.logprob))

    print(f"{title}, over {len(errors)} tokens:")
    print(f"  difference in log-probability: mean {statistics.mean(errors):.5f}, worst {max(errors):.4f}")
    print(f"  {len(margins)} outputs diverge, where the two tokens are this far apart: {margins}")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("ranks", type=int)
    parser.add_argument("file", type=Path, metavar="QUESTIONS")
    parser.add_argument("--questions", type=int, default=12, help="the first of the file")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--dtype", default="bfloat16")
    args = parser.parse_args()

    one_rank = generate(args, tp_size=1, dcp_size=1)
    with_tp = generate(args, tp_size=args.ranks, dcp_size=1)
    with_dcp = generate(args, tp_size=args.ranks, dcp_size=args.ranks)
    print_comparison(f"TP {args.ranks}, DCP {args.ranks} against DCP 1", with_tp, with_dcp)
    print_comparison(f"TP {args.ranks} against one rank", one_rank, with_tp)


if __name__ == "__main__":
    main()
