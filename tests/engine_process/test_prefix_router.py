"""Where the router sends a request."""

import heapq
import random

from msgspec import structs

from longstride.engine.protocol import EngineRequest, ImageInput, LoraAdapter, SamplingSpec, pack_token_ids
from longstride.engine_process.prefix_router import MEMORY_FACTOR, PrefixRouter, split_into_blocks
from tests.engines import random_prompt

IDLE = {0: 0, 1: 0}


def request_for(prompt):
    return EngineRequest(
        request_id=0, packed_prompt=pack_token_ids(prompt), max_tokens=1, sampling=SamplingSpec(seed=0)
    )


def new_router(dp_size=2, kv_cache_tokens=10**6, max_running_requests=64):
    return PrefixRouter(dp_size, kv_cache_tokens=kv_cache_tokens, max_running_requests=max_running_requests)


def test_new_prompts_are_spread_and_their_next_turns_follow_them():
    router = new_router()
    prompts = [random_prompt(100, seed) for seed in range(4)]
    assert [router.route(request_for(prompt), IDLE) for prompt in prompts] == [0, 1, 0, 1]
    assert [router.route(request_for(prompt + [7] * 50), {0: 2, 1: 1}) for prompt in prompts] == [0, 1, 0, 1]


def test_an_overloaded_full_or_lost_replica_is_passed_over():
    request = request_for(random_prompt(100))
    for num_open, expected in [({0: 12, 1: 8}, 0), ({0: 8, 1: 2}, 1), ({0: 16, 1: 15}, 1), ({0: 20, 1: 16}, 0)]:
        router = new_router(max_running_requests=16)
        assert router.route(request, IDLE) == 0
        assert router.route(request, num_open) == expected
    assert router.route(request, {1: 100}) == 1


def test_prompts_are_forgotten_when_flushed_or_long_evicted():
    request = request_for(random_prompt(128))
    router = new_router(kv_cache_tokens=128)
    router.route(request, {0: 0})
    router.clear()
    assert router.route(request, {0: 1, 1: 0}) == 1

    for seed in range(1, MEMORY_FACTOR + 1):
        router.route(request_for(random_prompt(128, seed)), {1: 0})
    assert router.route(request, {0: 0, 1: 1}) == 0


def test_a_salt_an_adapter_or_an_image_changes_the_blocks_from_there_on():
    request = request_for(random_prompt(100))
    image = ImageInput(digest=b"a", start=40, num_tokens=4, height=1, width=1, pixels=b"", mean=(), std=())

    def count_common_blocks(**changes):
        return len(set(split_into_blocks(request)) & set(split_into_blocks(structs.replace(request, **changes))))

    assert count_common_blocks(max_tokens=2) == 3
    assert count_common_blocks(cache_salt="a") == 0
    assert count_common_blocks(lora=LoraAdapter(digest=b"a", modules={})) == 0
    assert count_common_blocks(images=(image,)) == 1
    assert len(split_into_blocks(request_for([0] * 2**18))) < 220


def test_conversations_with_one_system_prompt_use_every_replica_and_seldom_move():
    """Simulates 32 users, who wait for each reply and then think."""
    rng = random.Random(0)
    router = new_router(dp_size=4)
    prompts = [random_prompt(500) for _ in range(32)]
    arrivals = [(rng.random(), user) for user in range(32)]
    heapq.heapify(arrivals)
    end_times = {dp_rank: [] for dp_rank in range(4)}
    visited = [set() for _ in prompts]

    for _ in range(320):
        now, user = heapq.heappop(arrivals)
        prompts[user] += rng.choices(range(200), k=100)
        num_open = {dp_rank: sum(end > now for end in ends) for dp_rank, ends in end_times.items()}
        dp_rank = router.route(request_for(prompts[user]), num_open)
        visited[user].add(dp_rank)
        end_times[dp_rank].append(now + rng.uniform(0.5, 1.5))
        heapq.heappush(arrivals, (end_times[dp_rank][-1] + rng.random(), user))

    assert min(map(len, end_times.values())) >= 56
    assert sum(len(ranks) - 1 for ranks in visited) <= 24
