"""What a prompt reuses, and that reuse changes no bit."""

import numpy as np
import pytest

from longstride.cache.keys import page_keys, root_key
from longstride.config.sampling_params import SamplingParams
from tests.backends import ISAS, TRITON, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engines import answers, generate, logprob_errors, new_engine, random_prompt, record_batches
from tests.speculation.drafters import steer, write_pair

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
families = pytest.mark.parametrize("family", ["qwen3_5", "llama"])
MODEL = {"dtype": "bfloat16"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {family: tmp_path_factory.mktemp(family) for family in ("llama", "qwen3_5")}
    for family, folder in made.items():
        write_checkpoint(folder, family, max_position_embeddings=4096)
    return made


class Pair:
    """An engine with a prefix cache, whose every answer is compared with that of one without."""

    def __init__(self, folder, backend, **options):
        self.engine = new_engine(folder, backend, **MODEL | options)
        self.cold = new_engine(folder, backend, disable_radix_cache=True, **MODEL)
        self.page, self.batches = self.engine.capacity.page_size, record_batches(self.engine)

    def ask(self, *prompts, length=4, **params):
        """The requests, and how many prompt tokens were computed for them all."""
        work = [(prompt, SamplingParams(max_tokens=length, seed=0, logprobs=2, **params)) for prompt in prompts]
        self.batches.clear()
        runs = generate(self.engine, work)
        assert [(r.prompt_logprobs, [u[1:] for u in updates]) for r, updates in runs] == answers(self.cold, work)
        rows = [row for batch in self.batches for row in batch.rows.values()]
        return [request for request, _ in runs], sum(row.length for row in rows if row.position < row.prompt_length)

    def hit(self, prompt, **params):
        [request], computed = self.ask(prompt, **params)
        assert request.cached_tokens + computed == len(prompt)
        return request.cached_tokens

    def pause(self):
        while self.engine.run_idle_step():
            pass


@backends
@families
@pytest.mark.parametrize("opening", [20, 700])
def test_a_chat_that_drops_its_thinking_computes_from_near_the_first_change(folders, backend, family, opening):
    pair, history, think = Pair(folders[family], backend), random_prompt(opening), [7, 8]
    unchanged = 0
    for turn in range(4):
        history += random_prompt(2 * pair.page - (len(history) + 1) % pair.page, turn)  # an edge falls inside `think`
        [request], computed = pair.ask(history + think, length=90)
        assert 0 <= unchanged - request.cached_tokens < pair.page + 8
        assert computed == len(history) + 2 - request.cached_tokens
        unchanged, history = len(history), [*history, 9, *request.tokens[-30:]]
        pair.pause()


@backends
@families
def test_a_tool_loop_with_pauses_computes_only_what_is_new(folders, backend, family):
    pair, history, new = Pair(folders[family], backend), random_prompt(50), 50
    for turn in range(5):
        [request], computed = pair.ask(history, length=200 + turn * 7)
        assert new <= computed <= new + pair.page
        history = request.tokens + random_prompt(new := 5 + 20 * turn, turn)
        pair.pause()
    assert pair.engine.stats().num_snapshots <= 10  # none is left of an answer's middle


def test_a_pause_does_not_push_out_the_newest_chats(folders):
    pair = Pair(folders["qwen3_5"], "cpu", max_total_tokens=2048)
    chats = [pair.ask(random_prompt(440, seed), length=60)[0][0].tokens for seed in range(10)]
    pair.pause()
    assert [pair.hit(chat) for chat in chats[-2:]] == [480, 480]


def test_a_host_keeps_only_so_much_for_no_request(folders, monkeypatch):
    monkeypatch.setattr("longstride.engine.capacity.HOST_CACHE", 0)
    pair = Pair(folders["llama"], "cpu", context_length=256)
    prompts = [random_prompt(140, seed) for seed in range(3)]
    assert [pair.hit(prompt) for prompt in prompts + prompts[::-1]] == [0, 0, 0, 128, 128, 0]
    assert pair.engine.stats().num_evictable_tokens == 256 < pair.engine.capacity.cache_tokens


def test_an_interrupted_pause_keeps_what_it_reached(folders):
    pair = Pair(folders["qwen3_5"], "cpu")
    [request], _ = pair.ask(random_prompt(40), length=300)
    assert all(pair.engine.run_idle_step() for _ in range(3))
    assert pair.engine.stats().num_used_tokens == 0
    assert pair.hit(request.tokens) == 4 * pair.page


@backends
def test_a_state_is_saved_where_prompts_branch(folders, backend):
    pair, system = Pair(folders["qwen3_5"], backend), random_prompt(1000)
    hits = [pair.hit(system + random_prompt(200, user)) for user in (1, 2, 3)]
    assert hits[0] == 0 and 500 < hits[1] <= hits[2] == 1000 // pair.page * pair.page


@backends
@families
def test_prompts_that_arrive_together_compute_their_common_part_once(folders, backend, family):
    pair, shots = Pair(folders[family], backend), random_prompt(300)
    requests, _ = pair.ask(*(shots + random_prompt(100, question) for question in range(1, 7)))
    assert [request.cached_tokens for request in requests] == [0] + 5 * [300 // pair.page * pair.page]
    assert pair.engine.stats().num_prefix_hit_tokens == sum(request.cached_tokens for request in requests)


@families
def test_each_salt_has_its_own_pages_snapshots_and_idle_prefill(folders, family):
    pair, prompt = Pair(folders[family], "cpu"), random_prompt(80)
    salts = [None, "a", "b", "null", "\ud800"]
    assert [pair.hit(prompt, cache_salt=salt) for salt in salts * 2] == [0] * 5 + [64] * 5
    [request], _ = pair.ask(prompt, length=60, cache_salt="a")
    pair.pause()
    assert [pair.hit(request.tokens, cache_salt=salt) for salt in ("c", None, "a")] == [0, 64, 128]


def test_a_page_key_depends_on_the_salt_and_on_every_token_so_far():
    tokens = random_prompt(13)
    keys = page_keys(root_key("a"), tokens, 4)
    assert len(keys) == 3 and keys[1:] == page_keys(keys[0], tokens[4:], 4)
    assert not set(keys) & set(page_keys(root_key("b"), tokens, 4))
    for place in range(12):
        changed = page_keys(root_key("a"), [*tokens[:place], 999, *tokens[place + 1 :]], 4)
        assert [a == b for a, b in zip(keys, changed, strict=True)] == [page < place // 4 for page in range(3)]


def test_short_prompts_still_share_a_step(folders):
    pair = Pair(folders["qwen3_5"], "cpu")
    pair.ask(*(random_prompt(45, seed) for seed in range(5)))
    assert [[row.length for row in batch.rows.values()] for batch in pair.batches[:2]] == [[32] * 5, [13] * 5]


@families
def test_a_prompt_that_is_scored_or_flushed_or_a_page_long_is_computed(folders, family):
    pair, prompt = Pair(folders[family], "cpu"), random_prompt(150)
    assert [pair.hit(prompt), pair.hit(prompt), pair.hit(prompt, prompt_logprobs=1)] == [0, 128, 0]
    assert pair.hit(prompt[:32]) == 0
    pair.engine.flush_cache()
    stats = pair.engine.stats()
    assert (stats.num_evictable_tokens, stats.num_snapshots, pair.engine.run_idle_step(), pair.hit(prompt)) == (
        0,
        0,
        False,
        0,
    )


@families
def test_the_least_recently_used_prefix_goes_first(folders, family):
    pair = Pair(folders[family], "cpu", max_total_tokens=14 * 32)
    first, second, third, fourth = (random_prompt(140, seed) for seed in range(4))
    assert [pair.hit(prompt) for prompt in (first, second, third, first, fourth)] == [0, 0, 0, 128, 0]
    assert [pair.hit(prompt) for prompt in (first, third)] == [128, 128]
    assert pair.hit(second) < 64


@backends
@pytest.mark.parametrize("name", ["ngram", "nextn", "dflash-sliding"])
def test_no_rejected_draft_reaches_the_next_turn(tmp_path, backend, name):
    _, _, options = write_pair(tmp_path, name)
    pair, history = Pair(tmp_path, backend, speculative_verify="fixed", **options), random_prompt(50)
    steer(pair.engine, truths := [], accuracy=0.7)
    for turn in range(6):
        params = SamplingParams(max_tokens=pair.page + turn, seed=0)
        truths[:] = [generate(pair.cold, [(history, params)])[0][0].tokens]
        [request, _], _ = pair.ask(history, random_prompt(9 + 30 * turn, turn + 1), length=params.max_tokens)
        assert request.cached_tokens > 0 or turn == 0
        history = request.tokens + random_prompt(11, turn)
        if turn % 3 < 2:
            pair.pause()
    stats = pair.engine.stats()
    assert 50 < sum(stats.num_accepted_by_position) < stats.num_draft_tokens


@backends
@pytest.mark.parametrize("name", ["nextn", "dflash-early", "dspark-vanilla"])
def test_a_drafter_drafts_the_same_after_a_hit(tmp_path, backend, name):
    _, _, options = write_pair(tmp_path, name)
    engine = new_engine(tmp_path, backend, speculative_verify="fixed", **MODEL, **options)
    steer(engine, [], 0, seen := [])
    work = [(random_prompt(150), SamplingParams(max_tokens=4, seed=0))]
    assert [generate(engine, work)[0][0].cached_tokens for _ in range(2)] == [0, 128]
    cold, warm = np.split(np.array([(records["token"], records["logprob"]) for _, records in seen]), 2)
    assert len(cold) and np.array_equal(cold, warm)


@backends
@pytest.mark.parametrize("same_slot", [True, False])
def test_a_preempted_request_resumes_from_its_cached_prompt(folders, backend, same_slot):
    engine = new_engine(folders["qwen3_5"], backend, in_flight=1, **MODEL)
    job = (random_prompt(150), SamplingParams(max_tokens=30, seed=0, logprobs=2))
    engine.submit(request := engine.new_request(*job))
    updates, batches = [], record_batches(engine)
    while len(updates) < 10:
        updates += engine.step()
    slot = request.slot
    engine.scheduler.preempt(request)
    if not same_slot:
        engine.scheduler.waiting.appendleft(engine.new_request(random_prompt(9), SamplingParams(max_tokens=30)))
    batches.clear()
    while engine.busy:
        updates += engine.step()
    first = next(batch.rows[request] for batch in batches if request in batch.rows)
    assert (first.position, first.slot == slot, request.cached_tokens) == (128, same_slot, 0)
    [(_, expected)] = answers(new_engine(folders["qwen3_5"], backend, **MODEL), [job])
    assert [update[1:] for update in updates if update.request is request] == expected


@pytest.mark.parametrize("backend", [TRITON])
def test_a_hit_agrees_with_transformers_even_without_a_card(tmp_path, backend):
    model, prompt = write_checkpoint(tmp_path), random_prompt(75)
    engine = new_engine(tmp_path, backend, max_running_requests=1)
    generate(engine, [(prompt, SamplingParams(max_tokens=1))])
    [(request, updates)] = generate(engine, [([*prompt[:66], 1], SamplingParams(max_tokens=1, logprobs=5))])
    assert request.cached_tokens == 64 and logprob_errors(model, request, updates).max() < 2e-3
