"""The budget on simulated machines, whose costs it has to learn from noisy timings."""

import random
from itertools import pairwise

import numpy as np
import pytest

from longstride.speculation.drafters.base import Proposal
from longstride.speculation.policy.budget import Candidates, VerifyBudget
from longstride.speculation.policy.calibrator import Calibrator
from longstride.speculation.policy.cost_model import CostModel, Load, StepTiming
from longstride.speculation.policy.draft_gate import DraftGate
from longstride.speculation.policy.policy import SpeculationPolicy

DRAFTS = 15
MACHINES = {  # seconds for (tokens, the keys that they attend to)
    "gpu": lambda tokens, keys: 4e-3 + 1.5e-5 * max(0, tokens - 32) + 2e-9 * keys,
    "cpu": lambda tokens, keys: max(5e-3, 2e-3 + 9e-4 * tokens) + 3e-7 * keys,
}


def simulate(machine, requests, context, accuracy, draft_cost=0.0, cycles=300, budget=None, rests=None):
    """Tokens a second against plain decoding, and against the best fixed length. Drafts claim to be 80% sure."""
    budget, chance, shared = (
        budget or VerifyBudget(CostModel(), adaptive=True),
        random.Random(1),
        Calibrator.new_shared(),
    )
    rests = rests or DraftGate(budget)
    records = [Calibrator(shared) for _ in range(requests)]
    chain = Proposal([1] * DRAFTS, np.full(DRAFTS, np.log(4)))
    plain = MACHINES[machine](requests, requests * context)
    tokens = seconds = 0
    for _ in range(cycles):
        offers = [Candidates(record.survivals(chain), context) for record in records]
        load = Load(requests, requests * context, requests if draft_cost else 0)
        runs, verifies = rests.choose(load, 256) if draft_cost else (True, True)
        if not runs:
            load, offers = load._replace(num_drafting=0), []
        for offer in offers:
            rests.see(offer.accept_probs)
        lengths = budget.lengths(load, offers, 256 * verifies)
        for record, length in zip(records, lengths, strict=False):
            came = [1] * next(n for n in range(length + 2) if n > length or chance.random() >= accuracy)
            record.learn(chain, [*came, 0][: length + 1])
            tokens += min(len(came), length)
        width = requests + sum(lengths)
        cost = MACHINES[machine](width, width * context) + bool(load.num_drafting) * draft_cost * plain
        tokens, seconds = tokens + requests, seconds + cost
        noise = chance.lognormvariate(0, 0.08) * (6 if chance.random() < 0.02 else 1)
        budget.costs.note(load, sum(lengths), sum(lengths) * context, cost * noise)
        rests.review()

    def fixed(length):
        width = requests * (1 + length)
        gained = requests * sum(accuracy**n for n in range(length + 1))
        return gained / (MACHINES[machine](width, width * context) + bool(length) * draft_cost * plain)

    best = max(fixed(length) for length in range(min(DRAFTS, 256 // requests) + 1))
    return tokens / seconds / fixed(0), tokens / seconds / best


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("requests", "context"), [(1, 1000), (1, 128_000), (16, 4000)])
@pytest.mark.parametrize("accuracy", [0, 0.4, 0.9])
@pytest.mark.parametrize("draft_cost", [0, 0.4])
def test_it_stays_near_plain_decoding_at_worst_and_near_the_best_length(
    machine, requests, context, accuracy, draft_cost
):
    against_plain, against_best = simulate(machine, requests, context, accuracy, draft_cost)
    assert against_plain > 0.95 and against_best > 0.8


def test_room_goes_to_the_likeliest_drafts_of_any_request():
    offers = [Candidates([0.9, 0.3, 0.2], 10), Candidates([], 10), Candidates([0.8, 0.7, 0.001], 10)]
    fixed, adaptive = VerifyBudget(CostModel(), adaptive=False), VerifyBudget(CostModel(), adaptive=True)
    assert fixed.lengths(Load(3, 30), offers, room=3) == [1, 0, 2]
    assert fixed.lengths(Load(3, 30), offers, room=9) == [3, 0, 3]
    assert adaptive.lengths(Load(3, 30), offers, room=9) == [0, 0, 0]  # it times a plain cycle first
    adaptive.costs.learn(Load(3, 30), 0, 0, 0.01)
    assert adaptive.lengths(Load(3, 30), offers, room=9) == [2, 0, 2]
    assert adaptive.lengths(Load(3, 30), offers, room=9) == [3, 0, 2]


def test_many_requests_begin_to_draft_although_a_few_drafts_would_not_repay_the_wait():
    budget, load, offers = (
        VerifyBudget(CostModel(), adaptive=True),
        Load(64, 64_000),
        [Candidates([0.8, 0.64, 0.5], 1000)] * 64,
    )
    for _ in range(100):
        count = sum(budget.lengths(load, offers, 256))
        budget.costs.note(load, count, count * 1000, 10e-3 + bool(count) * 1.5e-3 + count * 5e-6)
    assert sum(budget.lengths(load, offers, 256)) > 90


def test_a_drafter_that_was_dropped_is_tried_again_and_taken_back():
    rests = DraftGate(budget := VerifyBudget(CostModel(), adaptive=True))
    simulate("gpu", 1, 1000, accuracy=0, draft_cost=0.4, budget=budget, rests=rests)
    tries = [rests.choose(Load(1, 1000, 1), 256)[0] for _ in range(200)]
    assert 2 <= sum(tries) <= 6 and (True, True) in pairwise(tries)  # a GPU can time only the second
    rests.see([0.95, 0.9])
    choices = [rests.choose(Load(1, 1000, 1), 256) for _ in range(500)]
    assert choices.count((True, True)) > 450 and (False, False) in choices  # plain cycles are still timed


def test_a_draft_step_that_paid_for_one_request_is_timed_again_for_more():
    rests = DraftGate(budget := VerifyBudget(CostModel(), adaptive=True))
    assert simulate("cpu", 1, 100, accuracy=0.7, draft_cost=0.2, budget=budget, rests=rests)[0] > 1.3
    assert simulate("cpu", 3, 100, accuracy=0.7, draft_cost=0.5, budget=budget, rests=rests)[0] > 0.95


def test_costs_are_kept_for_the_next_start_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path))
    budget = VerifyBudget(CostModel("this machine"), adaptive=True)
    simulate("cpu", 8, 1000, accuracy=0.6, budget=budget)
    budget.costs.save()
    load, weak, sure = Load(8, 8000), [Candidates([0.3, 0.1], 1000)] * 8, [Candidates([0.99], 1000)] * 8
    assert VerifyBudget(CostModel("this machine"), True).lengths(load, weak, 256) == [0] * 8
    assert any(VerifyBudget(CostModel("this machine"), True).lengths(load, sure, 256))
    assert not CostModel("another").known

    [file] = (tmp_path / "costs").iterdir()
    whole = file.read_bytes()
    damages = [b"", whole[:200], b"text", whole[:-1000] + bytes(1000), whole[:500] + b"\xff" * 8 + whole[508:]]
    for array in (np.ones((3, 3)), np.load(file) * np.nan, np.load(file) * -1, np.load(file).astype(str)):
        np.save(file.with_name("other.npy"), array)
        damages.append(file.with_name("other.npy").read_bytes())
    for damaged in damages:
        file.write_bytes(damaged)
        costs = CostModel("this machine")
        assert not costs.known
        costs.note(load, 0, 0, 0.01)
        costs.save()
        assert CostModel("this machine").known


def test_costs_that_cannot_be_saved_leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path))
    costs = CostModel("this machine")
    costs.note(Load(1, 10), 0, 0, 0.01)
    costs.save()
    [file] = (tmp_path / "costs").iterdir()
    file.unlink()
    file.mkdir()
    costs.save()
    assert list(file.parent.iterdir()) == [file] and not CostModel("this machine").known


def test_a_record_corrects_a_drafter_that_is_too_sure_or_too_modest():
    for claimed, accuracy in [(4.0, 0.2), (-2.0, 0.9), (float("nan"), 0.5)]:
        record, chain, chance = (
            Calibrator(Calibrator.new_shared()),
            Proposal([1], np.array([claimed])),
            random.Random(0),
        )
        estimates = []
        for _ in range(400):
            record.learn(chain, [int(chance.random() < accuracy)])
            estimates += record.survivals(chain)
        assert np.mean(estimates[200:]) == pytest.approx(accuracy, abs=0.07)


def test_a_step_that_only_seems_short_because_the_host_was_late_is_not_believed():
    budget = SpeculationPolicy(CostModel(), adaptive=True)
    for delayed in range(3):
        for seconds in [6e-3] * (9 + delayed) + [11e-3, 1e-3, 6e-3, 6e-3]:
            budget.record_step(StepTiming(Load(1, 102), 0, 0, seconds, needs_sync=False, overlapped=True))
            budget.update()
            if budget.costs.known:
                assert budget.costs.curve(Load(1, 100), 0).seconds[0] == pytest.approx(6e-3, rel=0.1)
    assert budget.costs.known
