"""Greedy answers with the KV cache split among all ranks, against the same ranks without.

Usage: python benchmarks/ranks_accuracy.py MODEL RANKS QUESTIONS.jsonl

It answers the first 12 questions with 64 tokens each, and compares each pair of answers up to where they part. One rank
against all shows how far any other order of sums moves the same answers.
"""

import json
import statistics
import sys
from contextlib import closing
from itertools import islice

from longstride import LLM, SamplingParams

PARAMS = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True, logprobs=5)


def answer(model, ranks, dcp, questions):
    with closing(LLM(model, tp_size=ranks, dcp_size=dcp, dtype="bfloat16", context_length=1024)) as llm:
        results = llm.chat([[{"role": "user", "content": question}] for question in questions], PARAMS)
    return [result.outputs[0].logprobs for result in results]


def compare(title, first, second):
    gaps, margins = [], []
    for pair in zip(first, second, strict=True):
        for ours, theirs in zip(*pair, strict=True):
            if ours.token != theirs.token:
                margins.append(round(ours.logprob - dict(ours.top).get(theirs.token, -float("inf")), 4))
                break
            gaps.append(abs(ours.logprob - theirs.logprob))
    print(f"{title}, over {len(gaps)} tokens:")
    print(f"  gap in log-probability: mean {statistics.mean(gaps):.5f}, worst {max(gaps):.4f}")
    print(f"  {len(margins)} answers part, where the two tokens are this far apart: {margins}")


def main(model, ranks, file):
    with open(file) as lines:
        questions = [json.loads(line)["question"] for line in islice(lines, 12)]
    ranks = int(ranks)
    alone, whole, split = (answer(model, *layout, questions) for layout in ((1, 1), (ranks, 1), (ranks, ranks)))
    compare(f"TP {ranks}, DCP {ranks} against 1", whole, split)
    compare(f"TP {ranks} against one rank", alone, whole)


if __name__ == "__main__":
    main(*sys.argv[1:])
