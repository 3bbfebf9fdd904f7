"""GSM8K through our server and `longstride eval gsm8k`, beside transformers: greedy, in float32 on both sides.

Usage, in the checkout: python -m benchmarks.gsm8k_vs_transformers test.jsonl answers.json

transformers is slow on a CPU, so its answers are kept in answers.json and computed only if that lacks them.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers

from longstride.bench import gsm8k
from longstride.checkpoint.source import ModelSource
from tests.server import running

SHARED = -1


class Pack:
    """Many continuations of one prefix as a single sequence, with a mask that hides each from the others."""

    def __init__(self, model):
        self.model, self.cache = model, transformers.DynamicCache()
        self.owners = torch.empty(0, dtype=torch.long)

    def feed(self, entries, outputs):
        """Takes (owner, position, token) entries, and gives the likeliest token after each of the last few."""
        owners, positions, tokens = torch.tensor(entries).T
        self.owners = torch.cat([self.owners, owners])
        seen = ((self.owners == owners[:, None]) | (self.owners == SHARED)).tril(len(self.owners) - len(owners))
        inputs = {"attention_mask": seen[None, None], "position_ids": positions[None], "past_key_values": self.cache}
        return self.model(tokens[None], logits_to_keep=outputs, **inputs).logits[0].argmax(-1).tolist()

    def keep(self, owners):
        kept = torch.isin(self.owners, torch.tensor([SHARED, *owners]))
        if not kept.all():
            self.owners = self.owners[kept]
            for layer in self.cache.layers:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]


@torch.inference_mode()
def transformers_answers(name, prompts, max_tokens):
    folder = ModelSource(name).require("model.safetensors").parent
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(ModelSource(name).require("tokenizer.json")))
    pack = Pack(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    shared = next(n for n, column in enumerate(zip(*ids, strict=False)) if len(set(column)) > 1)
    pack.feed([(SHARED, *entry) for entry in enumerate(ids[0][:shared])], 1)
    answers = [pack.feed([(n, *entry) for entry in enumerate(each[shared:], shared)], 1) for n, each in enumerate(ids)]

    def goes_on(answer):
        ended = answer[-1] == pack.model.config.eos_token_id or gsm8k.STOP_STRING in tokenizer.decode(answer)
        return not ended and len(answer) < max_tokens

    while live := [n for n, answer in enumerate(answers) if goes_on(answer)]:
        pack.keep(live)
        tokens = pack.feed([(n, len(ids[n]) + len(answers[n]) - 1, answers[n][-1]) for n in live], len(live))
        for n, token in zip(live, tokens, strict=True):
            answers[n].append(token)
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return [text.partition(gsm8k.STOP_STRING)[0] for text in texts]


def our_report(options):
    running.PATIENCE = 3600
    serve = ["serve", options.model, "--dtype", "float32", "--threads", "1", "--max-total-tokens", "16384"]
    with running.server_process(running.LONGSTRIDE + serve) as (_, address, _), tempfile.TemporaryDirectory() as folder:
        flags = ["--base-url", address, "--dataset-path", options.dataset, "--output-file", f"{folder}/report.json"]
        flags += ["--num-questions", str(options.questions), "--max-tokens", str(options.max_tokens)]
        subprocess.run([*running.LONGSTRIDE, "eval", "gsm8k", *flags], check=True)
        return json.loads(Path(folder, "report.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("kept", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--questions", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--only-transformers", action="store_true")
    options = parser.parse_args()

    shots, problems = gsm8k.split(gsm8k.read_problems(options.dataset), 5, options.questions)
    asked = [options.model, [gsm8k.prompt(shots, each, chat=False)["prompt"] for each in problems], options.max_tokens]
    if not options.kept.exists() or json.loads(options.kept.read_text())["asked"] != asked:
        torch.set_num_threads(1)
        options.kept.write_text(json.dumps({"asked": asked, "answers": transformers_answers(*asked)}))
    if options.only_transformers:
        return
    theirs, report = json.loads(options.kept.read_text())["answers"], our_report(options)
    right = sum(gsm8k.final_number(text) == each.number for text, each in zip(theirs, problems, strict=True))
    same = sum(text == ours["text"] for text, ours in zip(theirs, report["answers"], strict=True))
    print("| Questions | Right, Longstride | Right, transformers | Identical answers |\n|---|---|---|---|")
    print(f"| {len(problems)} | {report['correct']} | {right} | {same} |")


if __name__ == "__main__":
    main()
