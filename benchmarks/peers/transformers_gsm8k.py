"""Compares `longstride eval gsm8k` on our server with transformers. Both sides are greedy and in float32.

    python -m benchmarks.peers.transformers_gsm8k TEST.jsonl COMPLETIONS.json

transformers is slow on a CPU, so its completions are kept in COMPLETIONS.json, and computed only if that lacks them.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.common.arguments import new_parser
from benchmarks.common.servers import LONGSTRIDE, run_server
from benchmarks.common.tables import print_header, print_row
from longstride.bench import gsm8k
from longstride.checkpoint.source import ModelSource

NUM_SHOTS = 5
SHARED = -1  # the owner of the tokens that all prompts begin with


class Token(NamedTuple):
    owner: int  # the index of its prompt
    position: int
    token_id: int


class PackedSequence:
    """Runs many continuations of one prefix as a single sequence, with a mask that hides each from the others."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = transformers.DynamicCache()
        self._owners = torch.empty(0, dtype=torch.long)

    def append(self, tokens: Sequence[Token], num_outputs: int) -> list[int]:
        """Returns the likeliest token after each of the last `num_outputs` tokens."""
        owners, positions, token_ids = torch.tensor(tokens).T
        num_cached = len(self._owners)
        self._owners = torch.cat([self._owners, owners])
        is_visible = (self._owners == owners.unsqueeze(1)) | (self._owners == SHARED)
        causal_mask = is_visible.tril(diagonal=num_cached)

        output = self._model(
            token_ids.unsqueeze(0),
            attention_mask=causal_mask[None, None],
            position_ids=positions.unsqueeze(0),
            past_key_values=self._cache,
            logits_to_keep=num_outputs,
        )
        return list(output.logits[0].argmax(dim=-1).tolist())

    def keep_only(self, owners: Sequence[int]) -> None:
        is_kept = torch.isin(self._owners, torch.tensor([SHARED, *owners]))
        if is_kept.all():
            return

        self._owners = self._owners[is_kept]
        for layer in self._cache.layers:
            layer.keys = layer.keys[:, :, is_kept]
            layer.values = layer.values[:, :, is_kept]


def shared_prefix_length(prompts: Sequence[list[int]]) -> int:
    """Leaves each prompt at least its last token."""
    length = 0
    max_length = min(len(prompt) for prompt in prompts) - 1
    while length < max_length and all(prompt[length] == prompts[0][length] for prompt in prompts):
        length += 1
    return length


def prefill(packed: PackedSequence, prompts: Sequence[list[int]]) -> list[list[int]]:
    """Returns each prompt's output so far, which is one token."""
    num_shared = shared_prefix_length(prompts)
    shared_tokens = [Token(SHARED, position, prompts[0][position]) for position in range(num_shared)]
    packed.append(shared_tokens, num_outputs=1)

    outputs = []
    for owner, prompt in enumerate(prompts):
        own_tokens = [Token(owner, position, prompt[position]) for position in range(num_shared, len(prompt))]
        outputs.append(packed.append(own_tokens, num_outputs=1))
    return outputs


@torch.inference_mode()
def complete_with_transformers(model_name: str, texts: Sequence[str], max_tokens: int) -> list[str]:
    source = ModelSource(model_name)
    tokenizer_file = str(source.require("tokenizer.json"))
    tokenizer: Any = transformers.PreTrainedTokenizerFast(tokenizer_file=tokenizer_file)  # type: ignore[no-untyped-call]
    folder = source.require("model.safetensors").parent
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def is_finished(output: list[int]) -> bool:
        has_stopped = output[-1] == model.config.eos_token_id or gsm8k.STOP_STRING in tokenizer.decode(output)
        return has_stopped or len(output) >= max_tokens

    packed = PackedSequence(model)
    prompts = [tokenizer.encode(text) for text in texts]
    outputs = prefill(packed, prompts)
    while True:
        running = [owner for owner, output in enumerate(outputs) if not is_finished(output)]
        if not running:
            break
        packed.keep_only(running)

        last_tokens = []
        for owner in running:
            position = len(prompts[owner]) + len(outputs[owner]) - 1
            last_tokens.append(Token(owner, position, outputs[owner][-1]))
        for owner, token_id in zip(running, packed.append(last_tokens, len(running)), strict=True):
            outputs[owner].append(token_id)

    completions = tokenizer.batch_decode(outputs, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return [completion.partition(gsm8k.STOP_STRING)[0] for completion in completions]


def load_or_complete(args: argparse.Namespace, texts: list[str]) -> list[str]:
    """Returns transformers' completions, from the saved file if that is of the same inputs."""
    inputs = {"model": args.model, "prompts": texts, "max_tokens": args.max_tokens}
    if args.completions.exists():
        saved = json.loads(args.completions.read_text())
        if saved.get("inputs") == inputs:
            return list(saved["completions"])

    torch.set_num_threads(1)
    completions = complete_with_transformers(args.model, texts, args.max_tokens)
    args.completions.write_text(json.dumps({"inputs": inputs, "completions": completions}))
    return completions


def evaluate_longstride(args: argparse.Namespace) -> dict[str, Any]:
    server_flags = ["--dtype=float32", "--threads=1", "--max-total-tokens=16384"]
    with run_server(args.model, *server_flags) as server, tempfile.TemporaryDirectory() as folder:
        report_file = Path(folder, "report.json")
        flags = [
            f"--base-url={server.url}",
            f"--dataset-path={args.dataset}",
            f"--num-shots={NUM_SHOTS}",
            f"--num-questions={args.questions}",
            f"--max-tokens={args.max_tokens}",
            f"--output-file={report_file}",
        ]
        subprocess.run([*LONGSTRIDE, "eval", "gsm8k", *flags], check=True)
        return dict(json.loads(report_file.read_text()))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("completions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--questions", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--only-transformers", action="store_true")
    args = parser.parse_args()

    shots, problems = gsm8k.split_few_shot(gsm8k.read_problems(args.dataset), NUM_SHOTS, args.questions)
    texts = [gsm8k.few_shot_prompt(shots, problem, chat=False)["prompt"] for problem in problems]
    completions = load_or_complete(args, texts)
    if args.only_transformers:
        return

    report = evaluate_longstride(args)
    num_correct = 0
    num_identical = 0
    for problem, completion, our_entry in zip(problems, completions, report["answers"], strict=True):
        num_correct += gsm8k.final_number(completion) == problem.number
        num_identical += completion == our_entry["text"]

    print_header("Questions", "Right, Longstride", "Right, transformers", "Identical completions")
    print_row(len(problems), report["correct"], num_correct, num_identical)


if __name__ == "__main__":
    main()
