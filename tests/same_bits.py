"""Shows that a change alters no bit of any output: every family, drafter and weight format, before and after.

    python -m tests.same_bits write /tmp/cases                                  # once, with either version
    PYTHONPATH=OLD/src python -m tests.same_bits record /tmp/cases before.json
    python -m tests.same_bits record /tmp/cases after.json
    python -m tests.same_bits compare before.json after.json

`record` uses only the public Python API, so it runs against any release. Both records must come from one device type
and instruction set.
"""

import argparse
import json
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

VOCAB_SIZE = 200
ENGINE_OPTIONS = {
    "context_length": 512,
    "max_running_requests": 4,
    "max_total_tokens": 2048,
    "chunked_prefill_size": 128,
    "cudagraph_capture_sizes": [4],
    "speculative_algorithm": "NONE",
}
# Prompt lengths, each with its sampling parameters.
REQUESTS = {
    150: {"temperature": 0, "prompt_logprobs": 2},
    70: {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 1},
    33: {"temperature": 1.1, "repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.2, "seed": 2},
    1: {"temperature": 0, "logit_bias": {5: 3.0, 7: -100}},
}


def write(folder):
    from tests.same_bits_cases import write_cases  # it imports internal modules, which an older version may lack

    (folder / "cases.json").write_text(json.dumps(write_cases(folder), indent=1))


def record(folder, file, device, workers, only):
    cases = json.loads((folder / "cases.json").read_text())
    cases = {name: case for name, case in cases.items() if only in name}
    if device != "cpu":
        cases = {name: case for name, case in cases.items() if "tp_size" not in case}
    with ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn")) as pool:
        outputs = pool.map(partial(run_case, folder, device), cases.values())
        file.write_text(json.dumps(dict(zip(cases, outputs, strict=True))))
    print(f"recorded {len(cases)} cases")


def run_case(folder, device, case):
    """Runs the requests twice, so that the second pass starts from the prefix cache."""
    from longstride import LLM, SamplingParams

    options = ENGINE_OPTIONS | case
    for key in options.keys() & {"model", "speculative_draft_model_path"}:
        options[key] = str(folder / options[key])
    llm = LLM(device=device, threads=1, **options)
    prompts = [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in REQUESTS]
    params = [SamplingParams(max_tokens=24, logprobs=3, ignore_eos=True, **each) for each in REQUESTS.values()]
    results = llm.generate(prompts, params) + llm.generate(prompts, params)
    llm.close()
    return [logprob_entries(result) for result in results]


def logprob_entries(result):
    """Every scored token with its log-probabilities, which JSON carries exactly."""
    entries = [*(result.prompt_logprobs or ()), *result.outputs[0].logprobs]
    return [[entry.token, entry.logprob, entry.top] for entry in entries if entry is not None]


def compare(before_file, after_file):
    before = json.loads(before_file.read_text())
    after = json.loads(after_file.read_text())
    names = before.keys() | after.keys()
    changed = sorted(name for name in names if before.get(name) != after.get(name))
    if changed:
        sys.exit(f"{len(changed)} of {len(names)} cases differ: {', '.join(changed)}")
    print(f"all {len(names)} cases have the same bits")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("write")
    command.set_defaults(run=write)
    command.add_argument("folder", type=Path)

    command = commands.add_parser("record")
    command.set_defaults(run=record)
    command.add_argument("folder", type=Path)
    command.add_argument("file", type=Path)
    command.add_argument("--device", default="cpu")
    command.add_argument("--workers", type=int, default=1)
    command.add_argument("--only", default="", help="record the cases whose names contain this")

    command = commands.add_parser("compare")
    command.set_defaults(run=compare)
    command.add_argument("before_file", type=Path)
    command.add_argument("after_file", type=Path)

    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
