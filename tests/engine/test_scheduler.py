"""Under random traffic every answer equals its solo run, and everything comes back."""

import collections
import dataclasses
import random

import pytest

from longstride.config.sampling_params import SamplingParams
from longstride.engine import capacity
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engine.guides import Residues
from tests.engines import answers, generate, new_engine, new_request, random_prompt
from tests.speculation.drafters import steer

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
MODEL = {"dtype": "bfloat16", "context_length": 448}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {family: tmp_path_factory.mktemp(family) for family in ("qwen3_5_moe", "granitemoe")}
    for family, folder in made.items():
        write_checkpoint(folder, family)
    return made


def random_jobs(chance, solo, count):
    """Each prompt continues some of an earlier prompt or answer. Gives jobs, and each one's tokens and solo run."""
    texts, jobs = [random_prompt(200)], []
    for _ in range(count):
        source = chance.choice(texts[-6:])
        kept = chance.choice([0, len(source), len(source), chance.randrange(len(source))])
        prompt = source[: min(kept, 300)] + random_prompt(chance.choice([1, 5, 31, 32, 33, 70]), chance.random())
        params = SamplingParams(
            max_tokens=chance.choice([1, 7, 40, 75]),
            temperature=chance.choice([0, 1]),
            seed=chance.getrandbits(64),
            frequency_penalty=chance.choice([None, 0.3]),
            repeat_last_n=(None, 9, -1)[len(jobs) % 3],
            stop_token_ids=chance.choice([None, range(6)]),
            logit_bias=chance.choice([None, None, {3: 2.0, 90: -1.0}]),
            logprobs=1,
            prompt_logprobs=chance.choice([None] * 7 + [0]),
        )
        job = (prompt, params, chance.choice([None, None, None, Residues]))
        [(request, updates)] = generate(solo, [job])
        texts.append(request.tokens)
        jobs.append((job, request, [update[1:] for update in updates]))
    return jobs


def check_ownership(engine):
    """Each page is free, or in the tree, or one request's own."""
    tree, running = engine.scheduler.pages, engine.scheduler.running
    users = collections.Counter(node for request in running for node in request.path)
    assert all(node.users == count for node, count in users.items()) and not any(node.users for node in tree.idle)
    own = [page for request in running for page in request.pages[len(request.path) :]]
    assert sorted(tree._free + own + [node.page for node in (*users, *tree.idle)]) == list(range(tree.size))
    checkpoints = tree._checkpoints._free + [node.checkpoint for node in tree.saved]
    assert sorted(checkpoints) == list(range(engine.capacity.num_snapshots))


def run_traffic(engine, jobs, chance):
    coming = collections.deque(jobs)
    expected, got, dropped = {}, collections.defaultdict(list), set()
    while coming or engine.busy:
        while coming and chance.random() < (0.25 if engine.busy else 0.4):
            job, solo, updates = coming.popleft()
            engine.submit(request := new_request(engine, *job))
            expected[request] = solo.prompt_logprobs, updates
        unfinished, roll = [request for request in expected if not request.finished], chance.random()
        if roll < 0.02 and unfinished:
            engine.abort(request := chance.choice(unfinished))
            dropped.add(request)
        elif roll < 0.04 and engine.scheduler.running:
            engine.scheduler.preempt(engine.scheduler.running[-1])
        elif roll < 0.045:
            engine.flush_cache()
        elif roll < 0.06:  # a lull
            while engine.busy:
                for update in engine.step():
                    got[update.request].append(update[1:])
            while engine.run_idle_step() and chance.random() < 0.8:
                check_ownership(engine)
        for update in engine.step():
            got[update.request].append(update[1:])
        check_ownership(engine)
    for request, (scores, updates) in expected.items():
        assert got[request] == (updates[: len(got[request])] if request in dropped else updates)
        assert request in dropped or request.prompt_logprobs == scores


@backends
@pytest.mark.parametrize(
    ("family", "formats"),
    [("qwen3_5_moe", {}), ("qwen3_5_moe", {"quantization": "int4", "kv_cache_dtype": "fp8_e4m3"}), ("granitemoe", {})],
    ids=["hybrid", "hybrid-int4-fp8", "attention"],
)
def test_arrivals_aborts_stops_evictions_and_preemptions(folders, monkeypatch, backend, family, formats):
    chance, totals = random.Random(0), collections.Counter()
    solo = new_engine(folders[family], backend, in_flight=1, disable_radix_cache=True, **MODEL, **formats)
    jobs = random_jobs(chance, solo, 40)
    for _ in range(8):
        monkeypatch.setattr(capacity, "MOST_CHECKPOINTS", chance.choice([1, 100]))
        engine = new_engine(
            folders[family],
            backend,
            in_flight=chance.choice([1, 2]),
            max_running_requests=chance.choice([2, 8]),
            max_total_tokens=chance.choice([448, 640, 1500]),
            chunked_prefill_size=chance.choice([40, 128]),
            speculative_algorithm=chance.choice(["NONE", "NGRAM", "NGRAM"]),
            speculative_verify="fixed",
            **MODEL,
            **formats,
        )
        if engine.speculator:
            steer(engine, [request.tokens for _, request, _ in jobs], accuracy=0.8)
        run_traffic(engine, jobs, chance)
        stats = engine.stats()
        assert (stats.num_used_tokens, engine.scheduler.slots.available) == (0, engine.capacity.num_slots)
        totals.update(
            hits=stats.num_prefix_hit_tokens,
            preemptions=stats.num_preemptions,
            accepted=sum(stats.num_accepted_by_position),
        )
    assert totals["hits"] > 3000 and totals["preemptions"] > 5 and totals["accepted"] > 500


@backends
@pytest.mark.parametrize("temperature", [0, 1])
def test_one_request_alone_among_23_others_in_other_splits_and_from_the_cache(folders, backend, temperature):
    params = SamplingParams(max_tokens=20, temperature=temperature, seed=5, logprobs=3)
    job, folder = (random_prompt(205), params), folders["qwen3_5_moe"]
    others = [(random_prompt(3 + 5 * n, n + 1), dataclasses.replace(params, max_tokens=60)) for n in range(23)]
    engine = new_engine(folder, backend, max_running_requests=24, **MODEL)
    [alone] = answers(engine, [job])
    assert answers(engine, [job]) == [alone] and engine.stats().num_prefix_hit_tokens == 192
    engine.flush_cache()
    assert answers(engine, [*others, job])[-1] == alone
    assert answers(new_engine(folder, backend, chunked_prefill_size=75, **MODEL), [job]) == [alone]
