"""Speculation against plain decoding on a real chat model. Configurations take turns, and start with no learnt costs.

    python -m benchmarks.cpu_speculation serve FILE...   n-gram, the learned drafter and both, through `bench serve`
    python -m benchmarks.cpu_speculation load FILE       adaptive against fixed verify and plain, by count of requests
    python -m benchmarks.cpu_speculation noise FILE...   the accept length at temperature 1, by how drafts are sampled
    python -m benchmarks.cpu_speculation ngram           n-gram alone, on the prompts in this file

A FILE is as for `bench serve`. An answer *loops* if any stretch of 48 characters occurs three times in it.
"""

import argparse
import io
import json
import operator
import os
import statistics
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

from benchmarks.engines import add_message
from benchmarks.plots import plot
from benchmarks.serving import server
from longstride import cli
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.prompt_files import Flags, asked, read_prompts
from longstride.kernels.sampling import SAMPLING_RECORD

TURN = 0.15  # seconds
LOOP, TIMES = 48, 3
WARM_UPS = 3
CODE = """class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(f"not enough of {name} in stock")
        self.items[name] -= count

    def report(self):
        for name, count in sorted(self.items.items()):
            print(f"{name}: {count}")
"""
LETTER = (
    "The harbour committee met on Tuesday to discuss the repair of the northern pier, which was damaged in the "
    "storms of last winter. The surveyor reported that eleven of the forty wooden piles must be replaced, and that "
    "the work would take about six weeks. Several fishermen asked that it begin after the herring season, and the "
    "committee agreed to ask for three quotes before its next meeting. The treasurer said that the reserve fund "
    "would cover half of the cost."
)
RECORDS = "\n".join(
    f'{{"city": "{city}", "river": "{river}", "bridges": {bridges}}}'
    for city, river, bridges in [
        ("Basel", "Rhine", 7),
        ("Linz", "Danube", 5),
        ("Lyon", "Rhone", 28),
        ("Turin", "Po", 12),
    ]
)
EDITS = [
    f"Rewrite this code with `items` renamed to `stock`:\n\n```python\n{CODE}```",
    f"Add a docstring to each method:\n\n```python\n{CODE}```",
    f"Repeat this text exactly:\n\n{LETTER}",
    f"Correct the spelling in this text:\n\n{LETTER.replace('committee', 'comittee').replace('weeks', 'weaks')}",
    f"Copy these records, and change the key bridges to crossings:\n\n{RECORDS}",
]
TOPICS = ["the sea", "an old clock", "learning to cook", "a desert town", "glaciers", "a night train", "bees", "maps"]
FORMS = ["Write a short story about {}.", "Explain to a child: {}.", "Write an essay on {}.", "Describe {} in detail."]
PROSE = [form.format(topic) for form in FORMS for topic in TOPICS]
WORK = {  # prompts, and how many run at once
    "repeats or edits its prompt": (EDITS, 1),
    "open prose": (PROSE[::7], 1),
    "open prose, 32 requests": (PROSE * 2, 32),
}


def head(*columns):
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def prompts_of(file, args):
    return read_prompts(file, chat=args.chat or None, flags=Flags("FILE", "--chat"))


def forget_costs(args):
    os.environ["LONGSTRIDE_CACHE"] = tempfile.mkdtemp(dir=args.folder)


# Through a server


def bench_serve(port, prompt, warm_ups, args):
    """The report of `longstride bench serve` on one prompt."""
    dataset, report = Path(args.folder, "prompts.jsonl"), Path(args.folder, "report.json")
    dataset.write_text("".join(json.dumps(each) + "\n" for each in [prompt, *warm_ups]))
    flags = f"--port {port} --num-prompts 1 --warmup-requests {len(warm_ups)} --max-concurrency 1".split()
    flags += ["--max-tokens", str(args.tokens), "--dataset-path", str(dataset), "--output-file", str(report)]
    with redirect_stdout(io.StringIO()):
        assert cli.main(["bench", "serve", *flags]) == 0
    return json.loads(report.read_text())


def loops(text):
    return max(Counter(text[i : i + LOOP] for i in range(len(text) - LOOP + 1)).values(), default=0) >= TIMES


def totals(reports):
    """Tokens a second with the prompts' time, and after the first token the milliseconds and the tokens a round."""
    later = [(report["total_output_tokens"] - 1, report) for report in reports if report["total_output_tokens"] > 1]
    count = sum(tokens for tokens, _ in later)
    return (
        sum(report["total_output_tokens"] for report in reports) / sum(report["duration"] for report in reports),
        sum(tokens * report["mean_tpot_ms"] for tokens, report in later) / count,
        count / sum(tokens / report.get("accept_length", 1) for tokens, report in later),
    )


def serve(args):
    common = [
        "--device",
        "cpu",
        "--disable-radix-cache",
        *(["--quantization", args.quantization] * bool(args.quantization)),
    ]
    learned = ["--speculative-draft-model-path", args.drafter]
    kinds = {
        "plain": ["--speculative-algorithm", "NONE"],
        "n-gram": ["--speculative-algorithm", "NGRAM"],
        "learned": [*learned, "--speculative-mix", "none"],
        "mixed": learned,
    }
    head("Prompts", "Answers", "Drafts", "Tokens/s", "ms a token", "Accept length", "Same text")
    with ExitStack() as stack:
        ports = {}
        for kind, flags in kinds.items():
            forget_costs(args)
            ports[kind], _ = stack.enter_context(server(args.model, *common, *flags))
        for file in args.files:
            pool, turns = prompts_of(file, args), []
            for index, prompt in enumerate(pool[: args.prompts]):
                order = [*kinds, *kinds][index % len(kinds) :][: len(kinds)]
                warm_ups = [] if index else pool[-WARM_UPS:]
                turns.append({kind: bench_serve(ports[kind], prompt, warm_ups, args) for kind in order})
            looping = [loops(turn["plain"]["answers"][0]["text"]) for turn in turns]
            for name, wanted in {"all": (False, True), "do not loop": (False,), "loop": (True,)}.items():
                group = [turn for turn, looped in zip(turns, looping, strict=True) if looped in wanted]
                for kind in kinds if group else ():
                    (rate, pace, accepted), plain = (totals([turn[k] for turn in group]) for k in (kind, "plain"))
                    same = sum(turn[kind]["answers"] == turn["plain"]["answers"] for turn in group)
                    speeds = f"{rate:.0f} ({rate / plain[0]:.2f})", f"{pace:.2f} ({plain[1] / pace:.2f})"
                    row(file.stem, f"{len(group)} {name}", kind, *speeds, f"{accepted:.2f}", same)


# In this process, where turns can be shorter


def new_pipeline(args, **options):
    forget_costs(args)
    return FrontEnd(
        args.model, EngineOptions(device="cpu", quantization=args.quantization, disable_radix_cache=True, **options)
    )


def new_request(pipeline, prompt, params):
    return pipeline.inputs.prepare_one(
        prompt.get("prompt") or pipeline.inputs.encode_chat(prompt["messages"]), params
    ).request


class Run:
    """Keeps `count` requests running while the prompts last. Only steps in which all of them answer are counted."""

    def __init__(self, pipeline, prompts, count, params):
        self.engine, self.count = pipeline.client.engine, count
        self.waiting = [new_request(pipeline, prompt, params) for prompt in reversed(prompts)]
        self.requests, self.running = [], []
        self.tokens = self.seconds = 0

    def refill(self):
        self.running = [request for request in self.running if not request.finished]
        while self.waiting and len(self.running) < self.count:
            self.requests.append(add_message(self.engine, self.waiting.pop()))
            self.running.append(self.requests[-1])
        return len(self.running) == self.count

    def advance(self):
        until = time.perf_counter() + TURN
        while self.refill() and time.perf_counter() < until:
            answering = all(len(request.tokens) > request.prompt_length for request in self.running)
            began, tokens = time.perf_counter(), sum(len(output.token_ids) for output in self.engine.step())
            if answering:
                self.tokens, self.seconds = self.tokens + tokens, self.seconds + time.perf_counter() - began
        time.sleep(0.005)  # for its threads to stop spinning


def race(pipelines, prompts, count, args):
    """Each one's tokens a second. The run that is behind takes the next turn, so all meet the same noise."""
    runs = [Run(each, prompts, count, SamplingParams(temperature=0, max_tokens=args.tokens)) for each in pipelines]
    while busy := [run for run in runs if run.refill()]:
        min(busy, key=lambda run: run.tokens).advance()
    for run in runs:
        for request, first in zip(run.requests, runs[0].requests, strict=False):
            assert all(map(operator.eq, request.tokens, first.tokens))
        for request in run.running:
            run.engine.abort(request.request_id)
    return [run.tokens / run.seconds for run in runs]


def accept_length(pipeline):
    """Since the last call."""
    speculator = pipeline.client.engine.speculator
    length, speculator.tokens, speculator.rounds = speculator.tokens / speculator.rounds, 0, 0
    return f"{length:.2f}"


def load(args):
    [pool], rates = (prompts_of(file, args) for file in args.files), {}
    pipelines = [new_pipeline(args, speculative_algorithm="NONE")]
    for verify in ("fixed", "adaptive"):
        pipelines.append(new_pipeline(args, speculative_draft_model_path=args.drafter, speculative_verify=verify))
    head("Requests", "Plain, tokens/s", "Fixed", "Adaptive", "Adaptive / the better", "Accept lengths")
    for count in args.requests:
        prompts = pool[: max(count, args.prompts) + count - 1]
        rates[count] = plain, fixed, adaptive = race(pipelines, prompts, count, args)
        lengths = ", ".join(map(accept_length, pipelines[1:]))
        row(count, *(f"{rate:,.0f}" for rate in rates[count]), f"{adaptive / max(plain, fixed):.2f}", lengths)
    if args.plot:
        with plot(args.plot, "Requests at once", "Speed, times plain decoding") as axes:
            for index, name in ((2, "adaptive verify"), (1, "fixed verify")):
                axes.plot(list(rates), [each[index] / each[0] for each in rates.values()], label=name)
            axes.axhline(1, color="#777777", linestyle="--", linewidth=1, label="plain")
            axes.set_xscale("log", base=2)
            axes.set_xticks(list(rates), map(str, rates))
            axes.set_ylim(0)


def noise(args):
    """The engine has no flag for this, so the drafter's sampling settings are changed on their way to the device."""
    options = {"speculative_verify": "fixed", "speculative_mix": "none", "chunked_prefill_size": 1024}
    pipeline = new_pipeline(args, speculative_draft_model_path=args.drafter, **options)
    runner, upload, changes = pipeline.client.engine.runner, pipeline.client.engine.runner.kernels.upload, {}
    drafters = {settings.data_ptr() for settings in runner.draft_settings}

    def changing(target, values):
        for name, value in changes.items() if target.data_ptr() in drafters else ():
            values.view(SAMPLING_RECORD)[name] = value
        upload(target, values)

    runner.kernels.upload = changing
    ways = {"Shared noise": {}, "Noise of its own": {"seed_high": 1}, "Greedy drafts": {"temperature": 0}}
    params = [SamplingParams(temperature=1, seed=seed, max_tokens=args.tokens) for seed in range(args.prompts)]
    head("Prompts", *ways)
    for file in args.files:
        lengths, texts = [], []
        for way in ways.values():
            changes.clear()
            changes.update(way)
            messages = map(partial(new_request, pipeline), prompts_of(file, args), params)
            requests = [add_message(pipeline.client.engine, message) for message in messages]
            while pipeline.client.engine.busy:
                pipeline.client.engine.step()
            lengths.append(accept_length(pipeline))
            texts.append([request.tokens for request in requests])
        assert all(each == texts[0] for each in texts)
        row(file.stem, *lengths)


def ngram(args):
    plain = new_pipeline(args, speculative_algorithm="NONE")
    head("Text", "N-gram, tokens/s", "Plain", "Ratio (range)", "Accept length")
    for name, (texts, count) in WORK.items():
        rounds = []
        for _ in range(args.rounds):
            ours = new_pipeline(args, speculative_algorithm="NGRAM")
            rounds.append(race((ours, plain), list(map(asked, texts)), count, args))
        ratios = [fast / usual for fast, usual in rounds]
        rates = (f"{statistics.median(column):,.0f}" for column in zip(*rounds, strict=True))
        row(
            name,
            *rates,
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            accept_length(ours),
        )


def main():
    sections = {section.__name__: section for section in (serve, load, noise, ngram)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("section", choices=sections)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafter", default=str(Path(__file__).parents[1] / "drafters" / "smollm2-135m"))
    parser.add_argument("--quantization")
    parser.add_argument("--chat", action="store_true", help="send a `prompt` through the chat template too")
    parser.add_argument(
        "--prompts", type=int, default=20, help="the first of each file; for load, at least this many finish"
    )
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 4, 16, 32], help="for load")
    parser.add_argument("--plot", help="for load: a file name, which needs matplotlib")
    parser.add_argument("--rounds", type=int, default=3, help="for ngram")
    args = parser.parse_args()
    if (args.section != "ngram" and not args.files) or (args.section == "load" and len(args.files) > 1):
        parser.error("serve and noise need at least one FILE, and load exactly one")
    with tempfile.TemporaryDirectory() as args.folder:
        sections[args.section](args)


if __name__ == "__main__":
    main()
