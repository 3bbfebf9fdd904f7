"""A tiny hybrid target, and the command line that trains a drafter for it."""

import hashlib
import json
from array import array

from longstride.cli import main
from longstride.training.completions import Dataset
from longstride.training.run_folder import RunFolder
from tests.checkpoints import write_checkpoint
from tests.deepseek import VERSIONS, write_deepseek
from tests.engines import new_engine, random_prompt
from tests.speculation.drafters import TARGET_SETTINGS

NUM_DRAFTS = 4
MAX_TOKENS = 20
QUICK_FLAGS = {
    "device": "cpu",
    "threads": 1,
    "max_tokens": MAX_TOKENS,
    "answers": 1,
    "drafts": NUM_DRAFTS,
    "epochs": 1,
    "batch_size": 8,
}


def write_prompts(folder, prompts):
    (folder / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))


def write_target(folder, family="qwen3_5", prompts=40, **settings):
    """Saves a random model, and that many short prompts beside it."""
    if family == "qwen3_5":
        settings = TARGET_SETTINGS | settings
    write_model = write_deepseek if family in VERSIONS else write_checkpoint
    model = write_model(folder, family, **settings)
    write_prompts(folder, [random_prompt(2 + seed % 5, seed) for seed in range(prompts)])
    return model


def train_arguments(target, output, **flags):
    """Returns the arguments of a quick run. A flag that is None is left out."""
    flags = {"prompts": target / "prompts.jsonl", "output": output} | QUICK_FLAGS | flags
    arguments = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    return ["draft", "train", str(target), *arguments]


def train(target, output, **flags):
    assert main(train_arguments(target, output, **flags)) == 0


def run_key(target):
    """Returns the key of a run on the prompts beside the target, as docs/training.md defines it."""
    lines = (target / "prompts.jsonl").read_text().splitlines()
    prompts = sorted({array("i", json.loads(line)["prompt"]).tobytes() for line in lines})
    return hashlib.sha256(b"longstride run folder key\x00" + b"\xff".join(prompts)).digest()


def read_dataset(target, output):
    return Dataset.read(RunFolder(output), run_key(target))


def read_log(output):
    return [json.loads(entry) for entry in (output / "run/log.jsonl").read_text().splitlines()]


def read_config(output):
    return json.loads((output / "config.json").read_text())


def new_drafting_engine(target, drafter, backend="cpu", **options):
    """Returns an engine that verifies all of the drafter's tokens, and no others."""
    drafting = {"speculative_algorithm": "auto", "speculative_verify": "fixed", "speculative_mix": "none"}
    drafting["speculative_draft_head"] = "target"
    return new_engine(target, backend, threads=1, speculative_draft_model_path=drafter, **drafting | options)
