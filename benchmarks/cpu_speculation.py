"""Default speculation against plain decoding on a real chat model in int8, greedy, in interleaved rounds.

Speed counts the tokens and the time after every request has its first token. Each round starts a new engine that has
learnt nothing, and the answers must equal the plain ones.
"""

import argparse
import os
import statistics
import tempfile
import time

from longstride.engine.options import EngineOptions
from longstride.engine.params import SamplingParams
from longstride.text.pipeline import Pipeline

TURN = 0.15  # seconds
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
WORK = {  # batches that run one after another
    "repeats or edits its prompt": [[prompt] for prompt in EDITS],
    "open prose": [[prompt] for prompt in PROSE[::7]],
    "open prose, 32 requests": [PROSE],
}


class Run:
    """A batch whose every request has its first token."""

    def __init__(self, pipeline, prompts, params):
        self.engine = engine = pipeline.engine
        chats = [pipeline.chat_prompt([{"role": "user", "content": prompt}]) for prompt in prompts]
        self.requests = [engine.new_request(chat, params) for chat in chats]
        self.tokens = self.seconds = 0
        for request in self.requests:
            engine.submit(request)
        while any(len(request.tokens) == request.prompt_length for request in self.requests):
            engine.step()

    def advance(self):
        began = time.perf_counter()
        while self.engine.busy and time.perf_counter() - began < TURN:
            self.tokens += len(self.engine.step())
        self.seconds += time.perf_counter() - began
        time.sleep(0.005)  # for its threads to stop spinning


def race(pipelines, prompts, params):
    """The run that is behind takes the next turn, so both meet the same noise."""
    runs = [Run(pipeline, prompts, params) for pipeline in pipelines]
    while busy := [run for run in runs if run.engine.busy]:
        min(busy, key=lambda run: run.tokens).advance()
    assert all(a.tokens == b.tokens for a, b in zip(*(run.requests for run in runs), strict=True))
    return runs


def one_round(model, plain, batches, params):
    with tempfile.TemporaryDirectory() as os.environ["LONGSTRIDE_CACHE"]:
        ours = Pipeline(model, EngineOptions(device="cpu", quantization="int8"))
        sides = zip(*(race((ours, plain), prompts, params) for prompts in batches), strict=True)
    rates = [sum(run.tokens for run in runs) / sum(run.seconds for run in runs) for runs in sides]
    return *rates, rates[0] / rates[1], ours.engine.speculator.tokens / ours.engine.speculator.rounds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()

    params = SamplingParams(temperature=0, max_tokens=args.tokens)
    plain = Pipeline(args.model, EngineOptions(device="cpu", quantization="int8", speculative_algorithm="NONE"))
    print(plain.engine.runner.kernels.name)
    print("| Text | Default, tokens/s | Plain, tokens/s | Ratio (range) | Accept length |\n|---|---|---|---|---|")
    for name, batches in WORK.items():
        columns = list(zip(*(one_round(args.model, plain, batches, params) for _ in range(args.rounds)), strict=True))
        ours, usual, ratio, accepted = map(statistics.median, columns)
        spread = f"{ratio:.2f} ({min(columns[2]):.2f} to {max(columns[2]):.2f})"
        print(f"| {name} | {ours:,.0f} | {usual:,.0f} | {spread} | {accepted:.2f} |", flush=True)


if __name__ == "__main__":
    main()
