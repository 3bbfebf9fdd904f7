"""A tiny hybrid target, and the command line that trains for it."""

import json

from longstride.cli import main
from longstride.config.sampling_params import SamplingParams
from tests.checkpoints import write_checkpoint
from tests.deepseek import VERSIONS, write_deepseek
from tests.engines import generate, new_engine, random_prompt
from tests.speculation.drafters import TARGET

QUICK = {"device": "cpu", "threads": 1, "max_tokens": 20, "answers": 1, "drafts": 4, "epochs": 1, "batch_size": 8}


def write_target(folder, family="qwen3_5", prompts=40, **settings):
    write = write_deepseek if family in VERSIONS else write_checkpoint
    model = write(folder, family, **(TARGET if family == "qwen3_5" else {}) | settings)
    lines = [json.dumps({"prompt": random_prompt(2 + seed % 5, seed)}) for seed in range(prompts)]
    (folder / "prompts.jsonl").write_text("\n".join(lines))
    return model


def line(target, output, **flags):
    flags = {"prompts": target / "prompts.jsonl", "output": output} | QUICK | flags
    return ["draft", "train", str(target), *(f"--{name}={value}" for name, value in flags.items() if value is not None)]


def train(target, output, **flags):
    assert main(line(target, output, **flags)) == 0


def read_log(output):
    return [json.loads(entry) for entry in (output / "run/log.jsonl").read_text().splitlines()]


def with_drafter(target, drafter, backend="cpu", **options):
    drafting = {"speculative_algorithm": "auto", "speculative_verify": "fixed", "speculative_mix": "none"}
    return new_engine(target, backend, threads=1, speculative_draft_model_path=drafter, **drafting | options)


def accept_length(engine, prompts):
    generate(engine, [(prompt, SamplingParams(max_tokens=QUICK["max_tokens"], temperature=0)) for prompt in prompts])
    return engine.speculator.tokens / engine.speculator.rounds
