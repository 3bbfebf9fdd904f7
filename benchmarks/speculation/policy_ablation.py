"""Measures what each part of the speculation policy gains, by replaying recorded traces against a table of step costs.

    python -m benchmarks.speculation.policy_ablation record TRACES.json FILE...   run the real model once
    python -m benchmarks.speculation.policy_ablation replay TRACES.json   simulate, with each part removed in turn

A request's tokens do not depend on speculation, and neither does what the draft model proposes after them. So `record`
runs the draft model at every position, and `replay` can run the real proposers and policy with no model and no clock.
Its speeds are simulated. They leave out prefill, the host's own work, and the overlap of steps on a GPU.

A FILE is as for `bench serve`.
"""

import argparse
import json
import random
import statistics
import time
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.common.texts import EDIT_PROMPTS, PROSE_PROMPTS
from longstride import LLM, SamplingParams
from longstride.frontend.datasets.prompt_files import FlagNames, read_prompts, single_turn_chat
from longstride.speculation.drafters import mixed
from longstride.speculation.drafters.base import NO_PROPOSAL, Drafter, Proposal
from longstride.speculation.drafters.mixed import MixedDrafter
from longstride.speculation.drafters.ngram import NgramDrafter
from longstride.speculation.policy.budget import Candidates, VerifyBudget, rank_drafts
from longstride.speculation.policy.calibrator import Calibrator
from longstride.speculation.policy.cost_model import CostModel, Load, StepTiming
from longstride.speculation.policy.draft_gate import DRAFT_AND_VERIFY, DraftGate
from longstride.speculation.policy.policy import SpeculationPolicy

PROMPTS_PER_FILE = 12
MAX_TOKENS = 112
SAMPLE_EVERY = 3  # one prompt in this many is sampled at temperature 0.8, and the others are greedy
TIMED_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 16, 32)

MAX_STEP_TOKENS = 256
MIN_TOKENS_PER_SLOT = 400  # a replay repeats the traces until each concurrent request has had this many
TIMING_NOISE = 0.08
STALL_PROBABILITY = 0.02
STALL_FACTOR = 6


@dataclass(frozen=True)
class Machine:
    """Step costs in milliseconds. Tables are interpolated, and grow in proportion past their last entry."""

    target_ms: dict[int, float]  # by the tokens in the step
    draft_ms: dict[int, float]  # by the requests in the draft step
    request_ms: float = 0  # for each request after the first
    sync_ms: float = 0  # for a step behind which the host cannot launch the next

    def seconds(self, load, num_drafts):
        ms = look_up(self.target_ms, load.num_requests + num_drafts) + self.request_ms * (load.num_requests - 1)
        if load.num_drafting:
            ms += look_up(self.draft_ms, load.num_drafting)
        if load.num_drafting or num_drafts:
            ms += self.sync_ms
        return ms / 1000


def look_up(table, size):
    largest = max(table)
    if size > largest:
        return table[largest] * size / largest
    return float(np.interp(size, list(table), list(table.values())))


# The target's costs are from docs/performance.md: SmolLM2-135M on two cores, Qwen3.5-9B's shape on an H200, and
# 35B-A3B's on an H100. Of the draft steps, only the H200's for one request was timed. The others are assumed: on a GPU
# the same 0.29 of a dense step of their size, and on the CPU 1.4 of the target's tokens a request, by their weights.
MACHINES = {
    "older CPU": Machine({1: 9.8, 4: 10.5, 16: 32.9, 32: 70.6}, {1: 3.1, 32: 99}),
    "dense GPU": Machine({1: 4.28, 16: 4.58, 64: 5.5, 4096: 110}, {1: 1.24, 32: 3.0}, request_ms=0.034, sync_ms=0.13),
    "MoE GPU": Machine({1: 2.62, 8: 4.34, 32: 8.77, 128: 15.6}, {1: 0.76, 32: 1.9}, sync_ms=0.13),
}


def record(args):
    prompts = [single_turn_chat(text) for text in EDIT_PROMPTS + PROSE_PROMPTS[::3]]
    for file in args.files:
        prompts += read_prompts(file, chat=None, flags=FlagNames("FILE", "--chat"))[:PROMPTS_PER_FILE]

    options = {"device": "cpu", "threads": 1, "context_length": 1024, "max_running_requests": max(TIMED_BATCH_SIZES)}
    plain = LLM(args.model, speculative_algorithm="NONE", **options)
    drafting = LLM(
        args.model,
        speculative_draft_model_path=args.drafter,
        speculative_verify="fixed",
        speculative_mix="none",
        **options,
    )
    traces = record_traces(drafting, prompts)

    target_ms = {size: step_ms(plain, size) for size in TIMED_BATCH_SIZES}
    draft_ms = {size: step_ms(drafting, size) - target_ms[size] for size in (1, 4, 16)}
    recording = {"traces": traces, "target_ms": list(target_ms.items()), "draft_ms": list(draft_ms.items())}
    args.traces.write_text(json.dumps(recording))


def record_traces(llm, prompts):
    """Withholds every proposal from the engine, so that the draft model runs after each token."""
    front_end = llm._front_end
    drafter = front_end.client.engine.speculator.drafter
    propose = drafter.new_proposer()
    traces = []

    def new_proposer():
        trace = {"proposals": {}}
        traces.append(trace)

        def record_proposal(token_ids, samples):
            trace.setdefault("prompt_len", len(token_ids) - 1)
            trace["token_ids"] = list(token_ids)
            if samples is not None:
                proposal = propose(token_ids, samples)
                trace["proposals"][len(token_ids)] = [proposal.token_ids, list(proposal.log_odds)]
            return NO_PROPOSAL

        return record_proposal

    drafter.new_proposer = new_proposer
    inputs = [prompt.get("prompt") or front_end.inputs.encode_chat(prompt["messages"]) for prompt in prompts]
    params = [
        SamplingParams(max_tokens=MAX_TOKENS, temperature=0 if seed % SAMPLE_EVERY else 0.8, seed=seed)
        for seed in range(len(inputs))
    ]
    llm.generate(inputs, params)
    return list(traces)


def step_ms(llm, batch_size):
    """Returns the median CPU time of a decode step. Unlike wall time, it leaves out other programs' turns."""
    engine = llm._front_end.client.engine
    for index in range(batch_size):
        engine.add(llm._front_end.request_builder.build([100 + index], SamplingParams(max_tokens=12, ignore_eos=True)))
    times = []
    while engine.busy:
        start = time.process_time()
        engine.step()
        times.append(time.process_time() - start)
    return 1000 * statistics.median(times)


class RecordedDrafter(Drafter):
    """Stands in for the draft model. Its "samples" are the recorded proposal."""

    algorithm = "DSPARK"
    has_draft_model = True

    def __init__(self, num_drafts):
        self.num_drafts = num_drafts

    def new_proposer(self):
        return lambda token_ids, samples: samples or NO_PROPOSAL


class MiswiredDrafter(RecordedDrafter):
    """Is as confident as the real draft model, and never right, like one that was trained for another target."""

    def new_proposer(self):
        def propose(token_ids, samples):
            if samples is None:
                return NO_PROPOSAL
            return Proposal([token + 1 for token in samples.token_ids], samples.log_odds)

        return propose


class ReplayedRequest:
    def __init__(self, trace, drafts):
        self.trace = trace
        self.drafts = drafts
        self.token_ids = trace["token_ids"][: trace["prompt_len"] + 1]

    @property
    def num_remaining(self):
        return len(self.trace["token_ids"]) - len(self.token_ids)

    def verify(self, num_drafts):
        """Appends and returns the accepted draft tokens, and the target's own token after them."""
        coming = self.trace["token_ids"][len(self.token_ids) :]
        num_accepted = 0
        while num_accepted < num_drafts and self.drafts.token_ids[num_accepted] == coming[num_accepted]:
            num_accepted += 1
        new_token_ids = coming[: num_accepted + 1]
        self.token_ids += new_token_ids
        return new_token_ids

    def draft_samples(self):
        recorded = self.trace["proposals"].get(str(len(self.token_ids)))
        return Proposal(*recorded) if recorded else None


def simulate(traces, drafter, machine, concurrency, seed):
    """Returns the speed as a multiple of plain decoding. The policy starts with nothing learnt."""
    rng = random.Random(seed)
    policy = SpeculationPolicy(CostModel(), adaptive=True)
    waiting = cycle(rng.sample(traces, len(traces)))
    trace_tokens = sum(len(trace["token_ids"]) - trace["prompt_len"] - 1 for trace in traces)
    running = []
    num_tokens = 0
    seconds = 0

    while num_tokens < max(trace_tokens, MIN_TOKENS_PER_SLOT * concurrency):
        running = [request for request in running if request.num_remaining]
        while len(running) < concurrency:
            request = ReplayedRequest(next(waiting), policy.new_request(drafter.new_proposer()))
            if request.num_remaining:
                running.append(request)

        load, draft_counts = plan_step(policy, drafter, running)
        step_seconds = machine.seconds(load, sum(draft_counts))
        seconds += step_seconds

        draft_context_len = 0
        for request, num_drafts in zip(running, draft_counts, strict=True):
            draft_context_len += num_drafts * len(request.token_ids)
            new_token_ids = request.verify(num_drafts)
            num_tokens += len(new_token_ids)
            samples = request.draft_samples() if load.num_drafting else None
            policy.propose(request.drafts, request.token_ids, new_token_ids, samples, request.num_remaining - 1)

        noise = rng.lognormvariate(0, TIMING_NOISE)
        if rng.random() < STALL_PROBABILITY:
            noise *= STALL_FACTOR
        policy.record_step(StepTiming(load, sum(draft_counts), draft_context_len, step_seconds * noise))
        policy.update()

    plain_rate = concurrency / machine.seconds(Load(concurrency, 0), 0)
    return num_tokens / seconds / plain_rate


def plan_step(policy, drafter, running):
    """Asks the policy as the engine does. Returns the step's load and each request's number of draft tokens."""
    load = Load(len(running), sum(len(request.token_ids) for request in running))
    token_budget = MAX_STEP_TOKENS - len(running)
    if drafter.has_draft_model:
        drafting_load = load._replace(num_drafting=len(running))
        plan = policy.plan_draft_step(drafting_load, token_budget)
        if plan.run_draft_step:
            load = drafting_load
        if not plan.verify:
            token_budget = 0

    candidates = [
        Candidates(request.drafts.accept_probs[: request.num_remaining - 1], len(request.token_ids))
        for request in running
    ]
    return load, policy.choose_num_drafts(load, candidates, token_budget)


def verify_everything(budget, load, candidates, token_budget):
    return rank_drafts(candidates, min_prob=0, limit=token_budget)


# Each removes one part of the policy while it is entered.
ABLATIONS = {
    "the verify budget": patch.object(VerifyBudget, "choose", verify_everything),
    "the calibrator": patch.object(Calibrator, "learn", lambda *_: None),
}
DRAFT_MODEL_ABLATIONS = {
    "the draft gate": patch.object(DraftGate, "plan", lambda *_: DRAFT_AND_VERIFY),
    "the mixer's regression": patch.object(mixed, "MIX_LEARNING_RATE", 0),
}


def replay(args):
    recording = json.loads(args.traces.read_text())
    traces = recording["traces"]
    machines = {"this CPU": Machine(dict(recording["target_ms"]), dict(recording["draft_ms"]))} | MACHINES
    num_drafts = max(len(tokens) for trace in traces for tokens, _ in trace["proposals"].values())
    drafters = {
        "n-gram": lambda: NgramDrafter(None),
        "draft model and n-gram": lambda: MixedDrafter(RecordedDrafter(num_drafts)),
        "miswired draft model and n-gram": lambda: MixedDrafter(MiswiredDrafter(num_drafts)),
        "miswired draft model alone": lambda: MiswiredDrafter(num_drafts),
    }
    cases = [(name, concurrency) for name in machines for concurrency in args.requests]

    def speeds(new_drafter, ablation):
        with ablation:
            return [
                statistics.mean(
                    simulate(traces, new_drafter(), machines[name], concurrency, seed) for seed in range(args.seeds)
                )
                for name, concurrency in cases
            ]

    for drafter_name, new_drafter in drafters.items():
        print_row(f"Simulated: {drafter_name}", [f"{name}, {concurrency}" for name, concurrency in cases])
        print_row("---", ["---"] * len(cases))
        whole = speeds(new_drafter, nullcontext())
        print_row("Times plain decoding", [f"{speed:.2f}" for speed in whole])
        ablations = ABLATIONS | DRAFT_MODEL_ABLATIONS if new_drafter().has_draft_model else ABLATIONS
        for part, ablation in ablations.items() if args.ablate else ():
            gains = np.divide(whole, speeds(new_drafter, ablation)) - 1
            print_row(f"Gain from {part}", [f"{gain:+.1%}" for gain in gains])
        print()


def print_row(title, cells):
    print("|", " | ".join([title, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["record", "replay"])
    parser.add_argument("traces", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafter", default="drafters/smollm2-135m")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 4, 32], help="at most 32")
    parser.add_argument("--seeds", type=int, default=1, help="orders of the traces, each with its own timing noise")
    parser.add_argument("--ablate", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    {"record": record, "replay": replay}[args.command](args)


if __name__ == "__main__":
    main()
