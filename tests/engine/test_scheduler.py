"""Under random traffic every output equals its solo run, and every slot, page and snapshot comes back."""

import random
import time
from collections import Counter, deque
from dataclasses import replace
from itertools import chain, product, takewhile
from typing import NamedTuple

import pytest

from longstride.cache.offload.copier import CpuCopier, GpuCopier
from longstride.config.sampling_params import SamplingParams
from longstride.engine.request import Request, RequestStatus
from longstride.engine.scheduler import policy
from longstride.startup import capacity_plan, memory_plan, offload_setup
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engine.grammars import ResidueGrammar
from tests.engines import (
    assert_all_free,
    completions,
    drain,
    generate,
    new_engine,
    random_prompt,
    record_batches,
    step,
    submit,
    updates_of,
    without_ids,
)
from tests.speculation.drafters import replace_proposals

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
MODEL = {"dtype": "bfloat16", "context_length": 448}


class SoloRun(NamedTuple):
    """A job, and what it gives when it runs alone."""

    job: tuple
    request: Request
    updates: list


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {family: tmp_path_factory.mktemp(family) for family in ("qwen3_5_moe", "granitemoe")}
    for family, folder in made.items():
        write_checkpoint(folder, family)
    return made


def random_jobs(rng, solo_engine, count):
    """Returns solo runs in which each prompt continues some of an earlier prompt or output."""
    texts = [random_prompt(200)]
    runs = []
    for index in range(count):
        source = rng.choice(texts[-6:])
        num_kept = rng.choice([0, len(source), len(source), rng.randrange(len(source))])
        num_new = rng.choice([1, 5, 31, 32, 33, 70])
        prompt = source[: min(num_kept, 300)] + random_prompt(num_new, rng.random())
        params = SamplingParams(
            max_tokens=rng.choice([1, 7, 40, 75]),
            temperature=rng.choice([0, 1]),
            seed=rng.getrandbits(64),
            frequency_penalty=rng.choice([None, 0.3]),
            repeat_last_n=(None, 9, -1)[index % 3],
            stop_token_ids=rng.choice([None, range(6)]),
            logit_bias=rng.choice([None, None, {3: 2.0, 90: -1.0}]),
            logprobs=1,
            prompt_logprobs=rng.choice([None] * 7 + [0]),
        )
        job = (prompt, params, rng.choice([None, None, None, ResidueGrammar]))

        [(request, updates)] = generate(solo_engine, [job])
        texts.append(request.tokens.tolist())
        runs.append(SoloRun(job, request, without_ids(updates)))
    return runs


def check_bookkeeping(engine):
    """Each page is free, in the tree, or one request's or load's own, and each request is in its status's queue."""
    scheduler = engine.scheduler
    for request in scheduler.requests.values():
        request.check_invariant()
        assert (request in scheduler.running) == (request.status is RequestStatus.RUNNING)
        assert (request in scheduler.waiting) == (request.status is RequestStatus.WAITING)
        assert (request in scheduler.loading) == (request.status is RequestStatus.LOADING)
    assert set(scheduler.kv_cache.allocations) == set(scheduler.running)
    assert len(scheduler.waiting) == len(list(scheduler.waiting))
    priorities = [request.priority for request in scheduler.running]
    assert priorities == sorted(priorities)
    assert dict(scheduler.policy._num_slots) == Counter(request.group_id for request in scheduler.running)

    lock_counts = Counter()
    own_pages = []
    for allocation in scheduler.kv_cache.allocations.values():
        lock_counts.update(allocation.path)
        own_pages += allocation.pages[len(allocation.path) :]

    offloader = scheduler.kv_cache.offloader
    loading_snapshots = []
    for load in offloader._loads.values() if offloader else ():
        lock_counts.update(load.path)
        own_pages += [page.index for page in load.pages]
        loading_snapshots += [load.snapshot.index] if load.snapshot else []
    if offloader and offloader._host:
        host = offloader._host
        assert sorted(chain(host._free, *host.entries.values())) == list(range(host._size))

    tree = scheduler.kv_cache.tree
    assert tree.unsaved.keys() <= tree.evictable.keys()
    assert tree.unsaved_snapshots.keys() <= tree.with_snapshot.keys()
    assert all(node.lock_count == count for node, count in lock_counts.items())
    assert not any(node.lock_count for node in tree.evictable)
    tree_pages = [node.page for node in (*lock_counts, *tree.evictable)]
    assert sorted(tree._free + own_pages + tree_pages) == list(range(tree.size))
    snapshots = tree._snapshots._free + loading_snapshots + [node.snapshot for node in tree.with_snapshot]
    assert sorted(snapshots) == list(range(engine.capacity.num_snapshots))

    for allocator in engine.runner.windows.allocators if engine.runner.windows else ():
        held_pages = [page for held in allocator._slots for page in held.pages]
        assert sorted(allocator.pool._free + held_pages) == list(range(allocator.pool.size))


def limit_windows(monkeypatch, num_windows):
    """Leaves later engines memory for only so many sliding windows."""

    def plan_capacity(*args):
        capacity = capacity_plan.plan_capacity(*args)
        return replace(capacity, num_windows=min(capacity.num_windows, num_windows))

    monkeypatch.setattr(memory_plan, "plan_capacity", plan_capacity)


def run_traffic(engine, solo_runs, rng, flush_rate=0.005):
    """Runs the jobs with random priorities and groups, among aborts, preemptions, flushes and lulls.

    Each is compared with its solo run. Returns their requests.
    """
    coming = deque(solo_runs)
    expected = {}
    updates = []
    while coming or engine.busy:
        while coming and rng.random() < (0.25 if engine.busy else 0.4):
            solo = coming.popleft()
            prompt, params, new_grammar = solo.job
            params = replace(params, priority=rng.choice([None, None, None, -20, 1, 20]))
            group_id = rng.choice([None, -1, -1, -2])
            for _ in range(rng.choice([1, 1, 1, 1, 1, 3])):  # as the choices of one prompt arrive
                expected[submit(engine, prompt, params, new_grammar, group_id=group_id)] = solo

        unfinished = list(engine.scheduler.requests)
        roll = rng.random()
        if roll < 0.02 and unfinished:
            engine.abort(rng.choice(unfinished))
        elif roll < 0.04 and engine.scheduler.running:
            engine.scheduler.preempt(engine.scheduler.running[-1])
        elif flush_rate and roll < 0.04 + flush_rate:
            engine.flush_cache()
        elif roll < 0.06:
            updates += drain(engine)
            while engine.run_idle_step() and rng.random() < 0.8:
                check_bookkeeping(engine)

        updates += step(engine)
        check_bookkeeping(engine)

    for request, solo in expected.items():
        seen = updates_of(request, updates)
        if request.status is RequestStatus.ABORTED:
            assert seen == solo.updates[: len(seen)]
        else:
            assert request.status is RequestStatus.FINISHED
            assert seen == solo.updates
            assert request.prompt_logprobs == solo.request.prompt_logprobs
    return list(expected)


@backends
@pytest.mark.parametrize(
    ("family", "formats"),
    [("qwen3_5_moe", {}), ("qwen3_5_moe", {"quantization": "int4", "kv_cache_dtype": "fp8_e4m3"}), ("granitemoe", {})],
    ids=["hybrid", "hybrid-int4-fp8", "attention"],
)
def test_arrivals_aborts_stops_evictions_and_preemptions_change_no_bit(folders, monkeypatch, backend, family, formats):
    rng = random.Random(0)
    solo_engine = new_engine(folders[family], backend, in_flight=1, disable_radix_cache=True, **MODEL, **formats)
    solo_runs = random_jobs(rng, solo_engine, 40)

    totals = Counter()
    wanted = Counter(rounds=6, hits=3001, preemptions=6, pauses=6, accepted=501)
    while not totals >= wanted:  # the traffic follows the model's tokens, which differ between back ends
        assert totals["rounds"] < 30, totals
        totals["rounds"] += 1
        monkeypatch.setattr(capacity_plan, "MAX_SNAPSHOTS", rng.choice([1, 100]))
        monkeypatch.setattr(policy, "MAX_PASSED_ADMISSIONS", rng.choice([2, 64]))
        monkeypatch.setattr(capacity_plan, "SLOTS_PER_SPARE", 2)
        engine = new_engine(
            folders[family],
            backend,
            in_flight=rng.choice([1, 2]),
            max_running_requests=rng.choice([2, 8]),
            max_total_tokens=rng.choice([448, 640, 1500]),
            chunked_prefill_size=rng.choice([40, 128]),
            long_prefill_token_threshold=rng.choice([0, 0, 50]),
            scheduling_policy=rng.choice(["fair", "fair", "fair", "fcfs"]),
            enable_priority_scheduling=rng.choice([False, True]),
            speculative_algorithm=rng.choice(["NONE", "NGRAM", "NGRAM"]),
            speculative_verify="fixed",
            **MODEL,
            **formats,
        )
        if engine.speculator:
            replace_proposals(engine, [solo.request.tokens.tolist() for solo in solo_runs], accuracy=0.8)
        requests = run_traffic(engine, solo_runs, rng)
        assert_all_free(engine)

        stats = engine.stats()
        totals["pauses"] += sum(request.num_pauses for request in requests)
        totals["hits"] += stats.num_prefix_hit_tokens
        totals["preemptions"] += stats.num_preemptions
        totals["accepted"] += sum(stats.num_accepted_by_position)


@backends
def test_requests_that_share_a_few_sliding_windows_change_no_bit(tmp_path, monkeypatch, backend):
    rng = random.Random(2)
    write_checkpoint(tmp_path, "gemma4_moe", sliding_window=150)
    solo_engine = new_engine(tmp_path, backend, in_flight=1, disable_radix_cache=True, **MODEL)
    solo_runs = random_jobs(rng, solo_engine, 12)
    drafts = {"speculative_algorithm": "NGRAM", "speculative_verify": "fixed", "chunked_prefill_size": 32}
    limit_windows(monkeypatch, 2)
    engine = new_engine(tmp_path, backend, in_flight=2, **drafts, **MODEL)
    replace_proposals(engine, [solo.request.tokens.tolist() for solo in solo_runs], accuracy=0.8)
    run_traffic(engine, solo_runs, rng)

    # Short requests all start at once, and the youngest make way as they grow.
    jobs = [(random_prompt(20, seed), SamplingParams(max_tokens=170, seed=seed, logprobs=1)) for seed in range(6)]
    batches = record_batches(engine)
    assert completions(engine, jobs) == completions(solo_engine, jobs)
    assert max(len(batch.rows) for batch in batches) == len(jobs)
    assert sum(len(batch.admitted) for batch in batches) > len(jobs)
    assert_all_free(engine)

    submit(engine, random_prompt(400), SamplingParams())
    step(engine)
    assert engine.stats().kv_cache_usage(engine.info.kv_cache_tokens) == 1 / 2


def test_a_call_whose_choices_fill_the_sliding_windows_makes_way_for_another(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "mistral")
    limit_windows(monkeypatch, 3)
    engine = new_engine(tmp_path, max_running_requests=64, **MODEL)
    for seed in range(6):
        submit(engine, random_prompt(150), SamplingParams(max_tokens=200, seed=seed), group_id=-1)
    for _ in range(5):
        step(engine)
    assert engine.stats().num_running == 3

    newcomer = submit(engine, random_prompt(9, seed=1), SamplingParams(max_tokens=1))
    for _ in range(3):
        step(engine)
    assert newcomer.finished


@pytest.mark.parametrize(
    ("backend", "family"),
    [
        *product(ISAS[:1], ["qwen3_5_moe", "granitemoe"]),
        pytest.param("triton", "qwen3_5_moe", marks=TRITON_ON_GPU.marks),
    ],
)
def test_host_and_disk_caches_and_restarts_change_no_bit(folders, tmp_path, monkeypatch, backend, family):
    """Each engine starts on the files of those before it, some of which are damaged. Copies take random times."""
    rng = random.Random(1)
    solo_engine = new_engine(folders[family], backend, in_flight=1, disable_radix_cache=True, **MODEL)
    solo_runs = random_jobs(rng, solo_engine, 16)

    monkeypatch.setattr(offload_setup, "MIN_GPU_TOKENS", 1)
    for copier in (CpuCopier, GpuCopier):
        for method in ("copy_in", "copy_out"):
            monkeypatch.setattr(copier, method, delayed(getattr(copier, method), random.Random(0)))

    totals = Counter()
    sizes = [(0.01, 1), (0, 1), (2e-4, 1), (0.01, None), (1e-4, 1e-3)]
    more_sizes = [(0.01, None), (0.01, None), (0.01, 1)] * 8  # hits follow the model's tokens and the copies' times
    for host_gb, disk_gb in chain(sizes, takewhile(lambda _: not (totals["host"] and totals["disk"]), more_sizes)):
        monkeypatch.setattr(capacity_plan, "MAX_SNAPSHOTS", rng.choice([1, 100]))
        engine = new_engine(
            folders[family],
            backend,
            in_flight=rng.choice([1, 2]),
            max_running_requests=rng.choice([2, 8]),
            max_total_tokens=rng.choice([448, 640]),
            prefix_cache_host_gb=host_gb,
            prefix_cache_dir=tmp_path if disk_gb else None,
            prefix_cache_disk_gb=disk_gb,
            **MODEL,
        )
        run_traffic(engine, rng.sample(solo_runs, len(solo_runs)), rng, flush_rate=0.002)
        assert_all_free(engine)
        engine.close()

        stats = engine.stats()
        totals.update(host=stats.num_host_hit_tokens, disk=stats.num_disk_hit_tokens)
        for file in sorted(tmp_path.glob("*/*/*"))[::9]:
            file.write_bytes(file.read_bytes()[::-1])

    assert totals["host"] > 0
    assert totals["disk"] > 0


def delayed(function, rng):
    def call_later(*args):
        time.sleep(rng.choice([0, 0, 0, 0.003]))
        function(*args)

    return call_later


@backends
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_request_is_the_same_alone_among_23_others_in_other_chunks_and_cached(folders, backend, temperature):
    folder = folders["qwen3_5_moe"]
    params = SamplingParams(max_tokens=20, temperature=temperature, seed=5, logprobs=3)
    job = (random_prompt(205), params)
    others = [(random_prompt(3 + 5 * index, index + 1), replace(params, max_tokens=60)) for index in range(23)]
    engine = new_engine(folder, backend, max_running_requests=24, **MODEL)
    [alone] = completions(engine, [job])

    assert completions(engine, [job]) == [alone]
    assert engine.stats().num_prefix_hit_tokens == 192

    engine.flush_cache()
    assert completions(engine, [*others, job])[-1] == alone

    chunked = new_engine(folder, backend, chunked_prefill_size=75, **MODEL)
    assert completions(chunked, [job]) == [alone]
