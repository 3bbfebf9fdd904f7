"""What a prompt reuses, and that reuse changes no bit."""

import numpy as np
import pytest

from longstride.config.sampling_params import SamplingParams
from tests.backends import ISAS, TRITON, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engines import (
    completions,
    drain,
    generate,
    logprob_errors,
    new_engine,
    random_prompt,
    record_batches,
    step,
    submit,
    updates_of,
    without_ids,
)
from tests.speculation.drafters import replace_proposals, write_target_and_drafter

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
families = pytest.mark.parametrize("family", ["qwen3_5", "llama"])
MODEL = {"dtype": "bfloat16"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {family: tmp_path_factory.mktemp(family) for family in ("llama", "qwen3_5")}
    for family, folder in made.items():
        write_checkpoint(folder, family, max_position_embeddings=4096)
    return made


class CachedAndCold:
    """An engine with a prefix cache, whose every output is compared with that of an engine without one."""

    def __init__(self, folder, backend, **options):
        self.engine = new_engine(folder, backend, **MODEL | options)
        self.cold = new_engine(folder, backend, disable_radix_cache=True, **MODEL)
        self.page_size = self.engine.capacity.page_size
        self.batches = record_batches(self.engine)

    def ask(self, *prompts, length=4, **fields):
        """Returns the requests, and how many prompt tokens were computed for them all."""
        params = SamplingParams(max_tokens=length, seed=0, logprobs=2, **fields)
        jobs = [(prompt, params) for prompt in prompts]
        self.batches.clear()
        runs = generate(self.engine, jobs)
        seen = [(request.prompt_logprobs, without_ids(updates)) for request, updates in runs]
        assert seen == completions(self.cold, jobs)

        num_computed = 0
        for batch in self.batches:
            num_computed += sum(row.length for row in batch.rows.values() if row.position < row.prompt_length)
        return [request for request, _ in runs], num_computed

    def hit(self, prompt, **fields):
        """Returns how many tokens of a prompt come from the cache."""
        [request], num_computed = self.ask(prompt, **fields)
        assert request.cached_tokens + num_computed == len(prompt)
        return request.cached_tokens

    def pause(self):
        """Lets idle prefill finish."""
        while self.engine.run_idle_step():
            pass


@backends
@families
@pytest.mark.parametrize("opening_length", [20, 700])
def test_a_chat_that_drops_its_reasoning_computes_from_near_the_first_change(folders, backend, family, opening_length):
    pair = CachedAndCold(folders[family], backend)
    history = random_prompt(opening_length)
    generation_prompt = [7, 8]
    num_unchanged = 0
    for turn in range(4):
        # A page ends inside the generation prompt.
        history += random_prompt(2 * pair.page_size - (len(history) + 1) % pair.page_size, turn)
        prompt = history + generation_prompt
        [request], num_computed = pair.ask(prompt, length=90)
        assert 0 <= num_unchanged - request.cached_tokens < pair.page_size + 8
        assert num_computed == len(prompt) - request.cached_tokens

        num_unchanged = len(history)
        history = [*history, 9, *request.tokens.tolist()[-30:]]
        pair.pause()


@backends
@families
def test_a_tool_loop_with_pauses_computes_only_what_is_new(folders, backend, family):
    pair = CachedAndCold(folders[family], backend)
    num_new = 50
    history = random_prompt(num_new)
    for turn in range(5):
        [request], num_computed = pair.ask(history, length=200 + turn * 7)
        assert num_new <= num_computed <= num_new + pair.page_size

        num_new = 5 + 20 * turn
        history = request.tokens.tolist() + random_prompt(num_new, turn)
        pair.pause()
    assert pair.engine.stats().num_snapshots <= 10  # none is left in an output's middle


def test_idle_prefill_does_not_push_out_the_newest_chats(folders):
    pair = CachedAndCold(folders["qwen3_5"], "cpu", max_total_tokens=2048)
    chats = []
    for seed in range(10):
        [request], _ = pair.ask(random_prompt(440, seed), length=60)
        chats.append(request.tokens.tolist())
    pair.pause()
    assert [pair.hit(chat) for chat in chats[-2:]] == [480, 480]


def test_a_host_caches_only_so_much_for_no_request(folders, monkeypatch):
    monkeypatch.setattr("longstride.startup.capacity_plan.HOST_CACHE_BYTES", 0)
    pair = CachedAndCold(folders["llama"], "cpu", context_length=256)
    prompts = [random_prompt(140, seed) for seed in range(3)]
    assert [pair.hit(prompt) for prompt in prompts] == [0, 0, 0]
    assert [pair.hit(prompt) for prompt in reversed(prompts)] == [128, 128, 0]
    assert pair.engine.stats().num_evictable_tokens == 256
    assert pair.engine.capacity.kv_cache_tokens > 256


def test_interrupted_idle_prefill_keeps_what_it_reached(folders):
    pair = CachedAndCold(folders["qwen3_5"], "cpu")
    [request], _ = pair.ask(random_prompt(40), length=300)
    for _ in range(3):
        assert pair.engine.run_idle_step()
    assert pair.engine.stats().num_used_tokens == 0
    assert pair.hit(request.tokens.tolist()) == 4 * pair.page_size


@backends
def test_a_snapshot_is_saved_where_prompts_branch(folders, backend):
    pair = CachedAndCold(folders["qwen3_5"], backend)
    system = random_prompt(1000)
    first, second, third = (pair.hit(system + random_prompt(200, user)) for user in (1, 2, 3))
    assert first == 0
    assert 500 < second <= third
    assert third == 1000 // pair.page_size * pair.page_size


@backends
@families
def test_prompts_that_arrive_together_compute_their_common_part_once(folders, backend, family):
    pair = CachedAndCold(folders[family], backend)
    examples = random_prompt(300)
    prompts = [examples + random_prompt(100, question) for question in range(1, 7)]
    requests, _ = pair.ask(*prompts)

    hits = [request.cached_tokens for request in requests]
    assert hits == [0] + 5 * [300 // pair.page_size * pair.page_size]
    assert pair.engine.stats().num_prefix_hit_tokens == sum(hits)


@families
def test_each_salt_has_its_own_pages_snapshots_and_idle_prefill(folders, family):
    pair = CachedAndCold(folders[family], "cpu")
    prompt = random_prompt(80)
    salts = [None, "a", "b", "null", "\U0001f30a"]
    assert [pair.hit(prompt, cache_salt=salt) for salt in salts] == [0] * 5
    assert [pair.hit(prompt, cache_salt=salt) for salt in salts] == [64] * 5

    [request], _ = pair.ask(prompt, length=60, cache_salt="a")
    pair.pause()
    assert [pair.hit(request.tokens.tolist(), cache_salt=salt) for salt in ("c", None, "a")] == [0, 64, 128]


def test_short_prompts_still_share_a_step(folders):
    pair = CachedAndCold(folders["qwen3_5"], "cpu")
    pair.ask(*(random_prompt(45, seed) for seed in range(5)))
    first, second, *_ = pair.batches
    assert [row.length for row in first.rows.values()] == [32] * 5
    assert [row.length for row in second.rows.values()] == [13] * 5


@families
def test_a_prompt_that_is_scored_or_flushed_or_a_page_long_is_computed(folders, family):
    pair = CachedAndCold(folders[family], "cpu")
    prompt = random_prompt(150)
    assert pair.hit(prompt) == 0
    assert pair.hit(prompt) == 128
    assert pair.hit(prompt, prompt_logprobs=1) == 0
    assert pair.hit(prompt[:32]) == 0

    pair.engine.flush_cache()
    stats = pair.engine.stats()
    assert stats.num_evictable_tokens == 0
    assert stats.num_snapshots == 0
    assert not pair.engine.run_idle_step()
    assert pair.hit(prompt) == 0


@families
def test_the_least_recently_used_prefix_is_evicted_first(folders, family):
    pair = CachedAndCold(folders[family], "cpu", max_total_tokens=14 * 32)
    first, second, third, fourth = (random_prompt(140, seed) for seed in range(4))
    assert [pair.hit(prompt) for prompt in (first, second, third, first, fourth)] == [0, 0, 0, 128, 0]
    assert [pair.hit(prompt) for prompt in (first, third)] == [128, 128]
    assert pair.hit(second) < 64


@backends
@pytest.mark.parametrize("name", ["ngram", "nextn", "dflash-sliding"])
def test_no_rejected_draft_token_reaches_the_next_turn(tmp_path, backend, name):
    _, _, options = write_target_and_drafter(tmp_path, name)
    pair = CachedAndCold(tmp_path, backend, speculative_verify="fixed", **options)
    truths = []
    replace_proposals(pair.engine, truths, accuracy=0.7)

    history = random_prompt(50)
    for turn in range(6):
        length = pair.page_size + turn
        [(truth, _)] = generate(pair.cold, [(history, SamplingParams(max_tokens=length, seed=0))])
        truths[:] = [truth.tokens.tolist()]
        [request, _], _ = pair.ask(history, random_prompt(9 + 30 * turn, turn + 1), length=length)
        assert request.cached_tokens > 0 or turn == 0

        history = request.tokens.tolist() + random_prompt(11, turn)
        if turn % 3 < 2:
            pair.pause()
    stats = pair.engine.stats()
    assert 50 < sum(stats.num_accepted_by_position) < stats.num_draft_tokens


@backends
@pytest.mark.parametrize("name", ["nextn", "dflash-early", "dspark-vanilla"])
def test_a_drafter_drafts_the_same_after_a_hit(tmp_path, backend, name):
    _, _, options = write_target_and_drafter(tmp_path, name)
    engine = new_engine(tmp_path, backend, speculative_verify="fixed", **MODEL, **options)
    proposals = []
    replace_proposals(engine, [], 0, proposals)

    job = (random_prompt(150), SamplingParams(max_tokens=4, seed=0))
    for expected_hit in (0, 128):
        [(request, _)] = generate(engine, [job])
        assert request.cached_tokens == expected_hit
    drafts = np.array([(samples["token"], samples["logprob"]) for _, samples in proposals])
    cold, warm = np.split(drafts, 2)
    assert len(cold)
    assert np.array_equal(cold, warm)


@backends
@pytest.mark.parametrize("keeps_slot", [True, False])
def test_a_preempted_request_resumes_from_its_cached_prompt(folders, backend, keeps_slot):
    engine = new_engine(folders["qwen3_5"], backend, in_flight=1, **MODEL)
    job = (random_prompt(150), SamplingParams(max_tokens=30, seed=0, logprobs=2))
    request = submit(engine, *job)
    updates = []
    while len(updates) < 10:
        updates += step(engine)

    old_slot = request.slot
    engine.scheduler.preempt(request)
    if not keeps_slot:
        submit(engine, random_prompt(9), SamplingParams(max_tokens=30, priority=-1))
    batches = record_batches(engine)
    updates += drain(engine)

    first_row = next(batch.rows[request] for batch in batches if request in batch.rows)
    assert first_row.position == 128
    assert (first_row.slot == old_slot) == keeps_slot
    assert request.cached_tokens == 0
    [(_, expected)] = completions(new_engine(folders["qwen3_5"], backend, **MODEL), [job])
    assert updates_of(request, updates) == expected


@pytest.mark.parametrize("backend", [TRITON])
def test_a_hit_agrees_with_transformers_even_without_a_gpu(tmp_path, backend):
    model = write_checkpoint(tmp_path)
    prompt = random_prompt(75)
    engine = new_engine(tmp_path, backend, max_running_requests=1)
    generate(engine, [(prompt, SamplingParams(max_tokens=1))])

    [(request, updates)] = generate(engine, [([*prompt[:66], 1], SamplingParams(max_tokens=1, logprobs=5))])
    assert request.cached_tokens == 64
    assert logprob_errors(model, request, updates).max() < 2e-3
