"""The policy on simulated machines, whose costs it has to learn from noisy timings."""

import math
import random
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

from longstride.speculation.drafters.base import NO_PROPOSAL, Proposal
from longstride.speculation.policy.budget import Candidates
from longstride.speculation.policy.cost_model import CostModel, Load, StepTiming
from longstride.speculation.policy.draft_gate import DRAFT_AND_VERIFY, PLAIN
from longstride.speculation.policy.policy import SpeculationPolicy

NUM_DRAFTS = 15
TOKEN_BUDGET = 256
RIGHT_TOKEN = 1
WRONG_TOKEN = 0
EIGHTY_PERCENT_SURE = Proposal([RIGHT_TOKEN] * NUM_DRAFTS, [math.log(4)] * NUM_DRAFTS)


def gpu_seconds(num_tokens, context_len):
    return 4e-3 + 1.5e-5 * max(0, num_tokens - 32) + 2e-9 * num_tokens * context_len


def cpu_seconds(num_tokens, context_len):
    return max(5e-3, 2e-3 + 9e-4 * num_tokens) + 3e-7 * num_tokens * context_len


class Speed(NamedTuple):
    over_plain: float
    over_best_fixed: float  # the best fixed number of draft tokens


def new_policy(identity=None):
    return SpeculationPolicy(CostModel(identity), adaptive=True)


def propose_if_drafted(token_ids, samples):
    """Passes on the "samples", which in these tests are the proposal itself."""
    return samples or NO_PROPOSAL


def verify(rng, num_drafts, accuracy):
    """Returns the tokens that a verify row yields, if each draft token is right with that probability."""
    new_token_ids = []
    while len(new_token_ids) <= num_drafts and WRONG_TOKEN not in new_token_ids:
        new_token_ids.append(RIGHT_TOKEN if rng.random() < accuracy else WRONG_TOKEN)
    return new_token_ids


def simulate(policy, machine, num_requests, context_len, accuracy, draft_cost=0.0, num_steps=300):
    """Serves requests whose drafter always claims to be 80% sure. A draft step takes `draft_cost` plain steps."""
    rng = random.Random(1)
    draft_seconds = draft_cost * machine(num_requests, context_len)
    proposer = propose_if_drafted if draft_cost else lambda token_ids, samples: EIGHTY_PERCENT_SURE
    requests = [policy.new_request(proposer) for _ in range(num_requests)]
    num_tokens = 0
    total_seconds = 0

    for _ in range(num_steps):
        load = Load(num_requests, num_requests * context_len)
        token_budget = TOKEN_BUDGET
        if draft_cost:
            plan = policy.plan_draft_step(load._replace(num_drafting=num_requests), TOKEN_BUDGET)
            load = load._replace(num_drafting=num_requests if plan.run_draft_step else 0)
            token_budget = TOKEN_BUDGET if plan.verify else 0
        candidates = [Candidates(drafts.accept_probs, context_len) for drafts in requests]
        draft_counts = policy.choose_num_drafts(load, candidates, token_budget)

        samples = EIGHTY_PERCENT_SURE if load.num_drafting else None
        for drafts, num_drafts in zip(requests, draft_counts, strict=True):
            new_token_ids = verify(rng, num_drafts, accuracy)
            num_tokens += len(new_token_ids)
            policy.propose(drafts, [], new_token_ids, samples, NUM_DRAFTS)

        num_drafts = sum(draft_counts)
        seconds = machine(num_requests + num_drafts, context_len) + (draft_seconds if load.num_drafting else 0)
        total_seconds += seconds
        noise = rng.lognormvariate(0, 0.08) * (6 if rng.random() < 0.02 else 1)
        policy.record_step(StepTiming(load, num_drafts, num_drafts * context_len, seconds * noise))
        policy.update()

    def fixed_rate(num_drafts):
        tokens = num_requests * sum(accuracy**index for index in range(num_drafts + 1))
        seconds = machine(num_requests * (1 + num_drafts), context_len)
        return tokens / (seconds + draft_seconds if num_drafts else seconds)

    rate = num_tokens / total_seconds
    max_drafts = min(NUM_DRAFTS, TOKEN_BUDGET // num_requests)
    return Speed(rate / fixed_rate(0), rate / max(map(fixed_rate, range(max_drafts + 1))))


@pytest.mark.parametrize("machine", [gpu_seconds, cpu_seconds])
@pytest.mark.parametrize(("num_requests", "context_len"), [(1, 1000), (1, 128_000), (16, 4000)])
@pytest.mark.parametrize("accuracy", [0, 0.4, 0.9])
@pytest.mark.parametrize("draft_cost", [0, 0.4])
def test_speed_is_near_plain_decoding_at_worst_and_near_the_best_fixed_width(
    machine, num_requests, context_len, accuracy, draft_cost
):
    speed = simulate(new_policy(), machine, num_requests, context_len, accuracy, draft_cost)
    assert speed.over_plain > 0.95
    assert speed.over_best_fixed > 0.8


def test_the_token_budget_goes_to_the_likeliest_drafts_of_any_request():
    load = Load(3, 30)
    candidates = [Candidates([0.9, 0.3, 0.2], 10), Candidates([], 10), Candidates([0.8, 0.7, 0.001], 10)]
    fixed = SpeculationPolicy(CostModel(), adaptive=False)
    assert fixed.choose_num_drafts(load, candidates, token_budget=3) == [1, 0, 2]
    assert fixed.choose_num_drafts(load, candidates, token_budget=9) == [3, 0, 3]

    adaptive = new_policy()
    assert adaptive.choose_num_drafts(load, candidates, token_budget=9) == [0, 0, 0]  # it times a plain step first
    adaptive.costs.record(StepTiming(load, 0, 0, 0.01))
    assert adaptive.choose_num_drafts(load, candidates, token_budget=9) == [2, 0, 2]
    assert adaptive.choose_num_drafts(load, candidates, token_budget=9) == [3, 0, 2]


def test_many_requests_begin_to_draft_although_a_few_drafts_would_not_repay_the_sync():
    policy = new_policy()
    load = Load(64, 64_000)
    candidates = [Candidates([0.8, 0.64, 0.5], 1000)] * 64
    for _ in range(100):
        num_drafts = sum(policy.choose_num_drafts(load, candidates, TOKEN_BUDGET))
        sync_seconds = 1.5e-3 if num_drafts else 0
        policy.costs.record(StepTiming(load, num_drafts, num_drafts * 1000, 10e-3 + sync_seconds + num_drafts * 5e-6))
    assert sum(policy.choose_num_drafts(load, candidates, TOKEN_BUDGET)) > 90


def test_a_draft_model_that_was_switched_off_is_probed_and_switched_on_again():
    policy = new_policy()
    load = Load(1, 1000, num_drafting=1)
    simulate(policy, gpu_seconds, 1, 1000, accuracy=0, draft_cost=0.4)
    drafted = [policy.plan_draft_step(load, TOKEN_BUDGET).run_draft_step for _ in range(200)]
    assert 2 <= sum(drafted) <= 6
    assert (True, True) in pairwise(drafted)  # a GPU can time only the second step of a probe

    good_proposal = Proposal([1, 1], [6, 6], draft_model_probs=[0.95, 0.9])
    policy.propose(policy.new_request(propose_if_drafted), [], [], good_proposal, NUM_DRAFTS)
    plans = [policy.plan_draft_step(load, TOKEN_BUDGET) for _ in range(500)]
    assert plans.count(DRAFT_AND_VERIFY) > 450
    assert PLAIN in plans  # plain steps are still timed


def test_a_draft_step_that_paid_for_one_request_is_timed_again_for_more():
    policy = new_policy()
    assert simulate(policy, cpu_seconds, 1, 100, accuracy=0.7, draft_cost=0.2).over_plain > 1.3
    assert simulate(policy, cpu_seconds, 3, 100, accuracy=0.7, draft_cost=0.5).over_plain > 0.95


def test_a_forecast_follows_the_request_and_lets_the_draft_model_stand_in_for_a_broken_lookahead():
    policy = SpeculationPolicy(CostModel(), adaptive=False, runs_ahead=True)
    sure = policy.new_request(propose_if_drafted)
    unsure = policy.new_request(propose_if_drafted)
    for _ in range(40):
        policy.propose(sure, [], [], Proposal([1, 1], [0, 0], draft_model_probs=[0.9, 0.8]), NUM_DRAFTS)
        policy.propose(unsure, [], [], Proposal([1, 1], [0, 0], draft_model_probs=[0.2]), NUM_DRAFTS)
    assert policy.forecast(sure, 2, num_model_drafts=2) == pytest.approx([0.9, 0.8], abs=1e-3)
    assert policy.forecast(unsure, 2, num_model_drafts=2) == pytest.approx([0.2, 0], abs=1e-3)
    assert not policy.forecast(sure, 2, num_model_drafts=0)

    # Each token is right half of the time, so the lookahead holds through one draft token and the anchor in a quarter.
    sure.proposal = Proposal([], [], lookahead=Proposal([1] * 5, [0] * 5))
    expected = [1 / 8 + 0.75 * 0.9, 1 / 16 + 0.75 * 0.8, 1 / 32]
    assert policy.forecast(sure, 1, num_model_drafts=2) == pytest.approx(expected, abs=1e-3)


def test_saved_costs_guide_the_first_step_after_a_restart(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path))
    policy = new_policy("this machine")
    simulate(policy, cpu_seconds, 8, 1000, accuracy=0.6)
    policy.costs.save()

    def first_choice(accept_probs):
        candidates = [Candidates(accept_probs, 1000)] * 8
        return new_policy("this machine").choose_num_drafts(Load(8, 8000), candidates, TOKEN_BUDGET)

    assert not np.any(first_choice([0.3, 0.1]))
    assert np.any(first_choice([0.99]))
    assert not CostModel("another machine").has_timings
