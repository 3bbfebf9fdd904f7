"""Who waits for whom, counted in steps and tokens. The real scheduler runs with no model."""

import logging
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.engine.fair_scheduling import CPU, GPU, JOBS, Simulation, new_capacity, run
from longstride.config.options import EngineOptions
from longstride.engine.request import RequestStatus
from longstride.engine.scheduler.policy import MAX_PASSED_ADMISSIONS, MAX_PASSED_STEPS

ATTENTION = new_capacity(page_size=32, max_batch_tokens=256, chunk_alignment=1)
ONE_SLOT = replace(CPU, num_slots=1, num_spare_slots=0)
capacities = pytest.mark.parametrize("capacity", [CPU, GPU, ATTENTION], ids=["cpu", "gpu", "attention"])


def simulate(capacity, **flags):
    return Simulation(capacity, EngineOptions.from_keywords(flags))


def take_steps(simulation, num_steps):
    return [simulation.step() for _ in range(num_steps)]


@pytest.mark.parametrize("capacity", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("job", JOBS)
def test_a_short_request_passes_a_large_job_at_little_cost(capacity, job):
    fcfs = run(capacity, "fcfs", JOBS[job], arrival_steps=[7])
    fair = run(capacity, "fair", JOBS[job], arrival_steps=[7])

    assert fair.steps_to_first_token <= 3 < fcfs.steps_to_first_token
    assert fair.num_steps < 1.03 * fcfs.num_steps
    assert fair.num_tokens < 1.03 * fcfs.num_tokens


@capacities
def test_choices_take_turns_to_pause_for_short_requests_and_lose_nothing(capacity):
    simulation = simulate(capacity)
    choices = simulation.add([simulation.random_prompt(500)] * 64, max_tokens=128)
    take_steps(simulation, 15)
    for _ in range(32):
        short = simulation.add_one(50, max_tokens=2)
        batches = take_steps(simulation, 3)
        assert len(short.tokens) > 50
        assert {len(batch.rows) for batch in batches} == {64}

    assert simulation.scheduler.stats.num_preemptions == 0
    assert max(choice.num_pauses for choice in choices) <= 2


@pytest.mark.parametrize("prompt_length", [20, 200, 400, 1500])
@pytest.mark.parametrize("arrival_step", range(1, 4))
def test_a_short_request_passes_a_batch_that_only_prefills(prompt_length, arrival_step):
    simulation = simulate(CPU)
    simulation.add([simulation.random_prompt(prompt_length) for _ in range(60)], max_tokens=1)
    take_steps(simulation, arrival_step)
    assert simulation.step_until_output(simulation.add_one(50)) <= 3


def test_a_short_request_gets_pages_from_a_batch_that_holds_them_all():
    simulation = simulate(new_capacity(page_size=32, max_batch_tokens=256, chunk_alignment=16, num_tokens=4096))
    simulation.add([simulation.random_prompt(65) for _ in range(100)], max_tokens=30)
    take_steps(simulation, 20)
    assert simulation.scheduler.slots.available
    assert simulation.step_until_output(simulation.add_one(90)) <= 3


@pytest.mark.parametrize("chunk_alignment", [1, 64])
def test_equal_requests_are_scheduled_as_in_order_of_arrival(chunk_alignment):
    def step_sizes(policy):
        capacity = new_capacity(page_size=64, max_batch_tokens=4096, chunk_alignment=chunk_alignment)
        simulation = simulate(capacity, scheduling_policy=policy)
        for _ in range(60):
            while len(simulation.scheduler.requests) < 64:
                simulation.add_one(1024, max_tokens=32)
            simulation.step()
        return simulation.step_sizes

    sizes = step_sizes("fair")
    assert sizes == step_sizes("fcfs")
    assert min(sizes[:15]) > 4096 - 64


def test_a_cached_conversation_passes_several_long_prompts():
    simulation = simulate(CPU)
    history = simulation.random_prompt(9000)
    simulation.add([history], max_tokens=1)
    simulation.step_until_done()

    for _ in range(5):
        simulation.add_one(5000)
    simulation.step()
    [next_turn] = simulation.add([history + simulation.random_prompt(100)], max_tokens=1)
    assert simulation.step_until_output(next_turn) <= 3


@capacities
def test_a_shorter_prompt_waits_for_the_part_that_a_longer_one_is_computing(capacity):
    simulation = simulate(capacity)
    system = simulation.random_prompt(6400)
    simulation.add([system + simulation.random_prompt(9000)], max_tokens=1)
    simulation.add([system + simulation.random_prompt(100)], max_tokens=1)
    simulation.step_until_done()
    assert sum(simulation.step_sizes) == 6400 + 9000 + 100


@capacities
@pytest.mark.parametrize("threshold", [0, 100])
def test_choices_compute_their_prompt_once_but_for_its_last_page(capacity, threshold):
    simulation = simulate(capacity, long_prefill_token_threshold=threshold)
    simulation.add_one(9000)
    simulation.step()
    choices = simulation.add([simulation.random_prompt(3210)] * 16, max_tokens=1)
    simulation.step_until_done()

    assert [choice.cached_tokens for choice in choices] == [0] + 15 * [3200]
    assert sum(simulation.step_sizes) == 9000 + 3200 + 16 * 10


def test_a_stream_that_passed_a_long_prefill_gets_a_token_in_every_step():
    simulation = simulate(CPU, long_prefill_token_threshold=64)
    long = simulation.add_one(5000)
    simulation.step()
    stream = simulation.add_one(10, max_tokens=100)
    simulation.step_until_output(stream)

    for batch in take_steps(simulation, 20):
        assert batch.rows[stream].length == 1
        assert batch.rows[long].length == 64


def test_a_flood_of_short_prompts_starves_no_long_one():
    simulation = simulate(ATTENTION)
    running = simulation.add_one(2560)
    waiting = simulation.add_one(2560)
    for _ in range(20 * (MAX_PASSED_STEPS + 1)):
        simulation.step()
        for _ in range(3):
            simulation.add_one(128)
    assert running.finished
    assert waiting.finished


def test_a_flood_of_urgent_requests_starves_nobody():
    simulation = simulate(ONE_SLOT)
    patient = simulation.add_one(10, max_tokens=5, priority=100)
    for _ in range(MAX_PASSED_ADMISSIONS + 5):
        simulation.add_one(10)
        simulation.step()
    assert patient.finished


def test_two_batches_come_to_share_the_slots_evenly():
    simulation = simulate(GPU)
    for _ in range(2):
        simulation.add([simulation.random_prompt(10) for _ in range(300)], max_tokens=20)
        take_steps(simulation, 15)

    for batch in take_steps(simulation, 30):
        num_rows = Counter(request.group_id for request in batch.rows)
        assert list(num_rows.values()) == [32, 32]
    assert simulation.scheduler.stats.num_preemptions <= 8
    assert min(simulation.step_sizes) >= 64  # no slot was idle meanwhile


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, [-1, None, 1, 2]),
        ({"scheduling_policy": "priority"}, [-1, None, 1, 2]),
        ({"scheduling_policy": "fcfs"}, [1, None, 2, -1]),
        ({"enable_priority_scheduling": True, "schedule_policy": "fcfs"}, [2, 1, -1, None]),
        ({"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}, [-1, 1, 2, None]),
        ({"enable_priority_scheduling": True, "default_priority_value": 5}, [None, 2, 1, -1]),
    ],
)
def test_priorities_have_the_sign_of_the_server_whose_flags_are_given(flags, expected):
    simulation = simulate(ONE_SLOT, **flags)
    for priority in (1, None, 2, -1):
        simulation.add_one(10, priority=priority)

    order = []
    for batch in take_steps(simulation, 4):
        [request] = batch.rows
        order.append(request.asked_priority)
    assert order == expected


@pytest.mark.parametrize(
    ("flags", "priority", "preempts"),
    [
        ({}, -11, True),
        ({}, -10, False),
        ({"priority_scheduling_preemption_threshold": 0}, -1, True),
        ({"disable_priority_preemption": True}, -99, False),
    ],
)
def test_a_much_more_urgent_request_preempts(flags, priority, preempts):
    simulation = simulate(ONE_SLOT, **flags)
    running = simulation.add_one(10, max_tokens=50)
    simulation.step()
    simulation.add_one(10, priority=priority)
    simulation.step()
    assert (running.status is RequestStatus.WAITING) == preempts


def test_an_urgent_prompt_passes_a_shorter_running_one():
    simulation = simulate(ATTENTION)
    simulation.add_one(1000)
    simulation.step()
    urgent = simulation.add_one(2000, priority=-1)
    assert list(simulation.step().rows) == [urgent]


def test_another_policy_of_sglang_gets_a_notice(caplog):
    with caplog.at_level(logging.WARNING, "longstride"):
        assert EngineOptions.from_keywords({"schedule_policy": "lpm"}).scheduling_policy == "fair"
    assert "lpm is ignored" in caplog.text
