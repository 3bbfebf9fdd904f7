"""How the memory beside the weights is divided."""

import re

import pytest
import torch

from longstride.cache.storage import CacheSpec, KVSpec, StateSpec
from longstride.cache.window import WindowSpec
from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError
from longstride.kernels.reference import ReferenceKernels
from longstride.startup.capacity_plan import ModelNeeds, plan_capacity
from longstride.startup.memory_plan import MemoryPlanner

MIB = 2**20
GIB = 2**30
TOKEN_BYTES = 2**14
STATE_BYTES = 4 * MIB
SPEC = CacheSpec(kv=[KVSpec(4, 256, None)] * 4, states=[StateSpec(1, (MIB,))])


def plan(free_mib, weights_mib=100, **keywords):
    options = EngineOptions.from_keywords(keywords)
    needs = ModelNeeds(weight_bytes=weights_mib * MIB, cache_spec=SPEC, max_model_len=8192)
    return plan_capacity(options, ReferenceKernels(torch.bfloat16), needs, free_mib * MIB)


def test_ample_memory_holds_every_request_at_full_length(caplog):
    capacity = plan(100_000)
    assert capacity.max_model_len == 8192
    assert capacity.max_running_requests == 64
    assert capacity.kv_cache_tokens == 64 * 8192
    assert capacity.tiers == (1, 2, 4, 8, 16, 32, 64, 128, 256)
    assert not caplog.text


def test_defaults_are_lowered_with_a_notice_and_fit(caplog):
    capacity = plan(400, gpu_memory_utilization=0.5)
    num_states = capacity.num_slots + capacity.num_snapshots
    assert 98 * MIB < capacity.kv_cache_tokens * TOKEN_BYTES + num_states * STATE_BYTES <= 100 * MIB
    assert capacity.max_model_len == capacity.kv_cache_tokens < 8192
    assert f"context lowered from 8192 to {capacity.kv_cache_tokens}" in caplog.text
    assert f"running requests limited to {capacity.max_running_requests}" in caplog.text


def test_a_given_context_comes_before_the_default_number_of_slots():
    capacity = plan(300, max_model_len=8000)
    assert capacity.max_model_len == 8000
    assert capacity.num_slots == 3
    assert capacity.num_snapshots == 4


def test_the_default_memory_fraction_rises_for_large_weights_but_leaves_scratch_memory():
    capacity = plan(20_000, weights_mib=18_000, max_model_len=8000)
    assert capacity.max_model_len == 8000
    assert capacity.num_slots == 4
    assert capacity.prefix_caching

    with pytest.raises(LongstrideError, match="too little memory"):
        plan(20_000, weights_mib=19_000)
    with pytest.raises(LongstrideError, match="too little memory"):
        plan(20_000, weights_mib=18_000, mem_fraction_static=0.85)


def test_a_hybrid_model_without_room_for_a_snapshot_has_no_prefix_cache(caplog):
    assert not plan(276, max_model_len=8192, max_num_seqs=1).prefix_caching
    assert "prefix cache is off" in caplog.text
    assert plan(9000, disable_radix_cache=True).num_snapshots == 0


def test_the_largest_step_is_always_a_tier_and_holds_a_scan_chunk(caplog):
    assert plan(9000, cudagraph_capture_sizes=[12, 6, 6, 900], max_num_batched_tokens=100).tiers == (6, 12, 100)
    assert plan(9000, chunked_prefill_size=5, max_num_seqs=4).max_batch_tokens == 16 + 3
    assert "raised to 19" in caplog.text


@pytest.mark.parametrize(
    ("free", "options", "cause"),
    [
        (110, {}, r"too little memory: the model needs 104.* 110.0 MiB free.*smaller model"),
        (400, {"max_num_seqs": 64}, "--max-running-requests 64"),
        (400, {"max_total_tokens": 50_000}, "--max-total-tokens 50000; use at most"),
        (260, {"max_model_len": 8000}, "--context-length 8000 is more than"),
        (9000, {"context_length": 8193}, "at most 8192"),
        (9000, {"dtype": "int3"}, "--dtype must be one of auto, bfloat16"),
        (9000, {"threads": 0}, "--threads must be a positive integer"),
        (9000, {"mem_fraction_static": 1.5}, "--mem-fraction-static"),
        (9000, {"cudagraph_capture_sizes": [4, -1]}, "--cudagraph-capture-sizes"),
        (9000, {"quantisation": "int8"}, "nearest is quantization"),
    ],
)
def test_what_cannot_be_met_is_refused_by_flag(free, options, cause):
    with pytest.raises(LongstrideError, match=cause):
        plan(free, **options)


def plan_on_gpu(free_gib, weights_gib, window_size, num_full_layers, **options):
    """Each of 50 sliding layers takes 16 KiB a token, and a full layer half as much, as in Gemma 4 31B."""
    kernels = ReferenceKernels(torch.bfloat16)
    kernels.device = torch.device("cuda")
    kernels.page_size = 64
    kernels.default_max_batch_tokens = 4096
    spec = CacheSpec(kv=[KVSpec(4, 512, None)] * num_full_layers)
    for _ in range(50):
        spec.add_windowed_kv(KVSpec(16, 256, None, WindowSpec(window_size, kernels.page_size)), kernels)
    needs = ModelNeeds(weight_bytes=weights_gib * GIB, cache_spec=spec, max_model_len=262_144)
    capacity = plan_capacity(EngineOptions(**options), kernels, needs, free_gib * GIB)

    if capacity.num_windows == 0:
        spec = spec.without_windows()
    cache_bytes = capacity.kv_cache_tokens * spec.token_bytes(kernels.dtype)
    cache_bytes += capacity.num_windows * spec.window_bytes() + spec.step_bytes(capacity.max_batch_tokens)
    cache_bytes += capacity.num_snapshots * spec.snapshot_bytes()
    return capacity, (weights_gib + cache_bytes / GIB) / free_gib


@pytest.mark.parametrize("max_running_requests", [None, 256])
def test_slots_share_the_windows_that_fit(caplog, max_running_requests):
    capacity, used_fraction = plan_on_gpu(78, 57, 1024, 10, max_running_requests=max_running_requests)

    assert capacity.max_running_requests == (max_running_requests or 64)
    assert 4 < capacity.num_windows < 10
    assert f"limited to {capacity.num_windows} once they fill" in caplog.text
    assert capacity.max_model_len > 60_000
    assert capacity.prefix_caching
    assert capacity.max_batch_tokens == 2048
    assert 0.9 < used_fraction <= 0.92


def test_windows_take_what_the_pages_are_not_given():
    capacity, _ = plan_on_gpu(78, 57, 1024, 10)
    with_few_pages, used_fraction = plan_on_gpu(78, 57, 1024, 10, max_total_tokens=16_384)
    assert with_few_pages.num_windows > 1.5 * capacity.num_windows
    assert used_fraction <= 0.92


def test_a_gpus_default_fraction_stays_where_it_holds_everything_and_a_given_one_never_rises():
    assert 0.8 < plan_on_gpu(900, 57, 1024, 10)[1] <= 0.85
    assert 0.79 < plan_on_gpu(78, 57, 1024, 10, mem_fraction_static=0.8)[1] <= 0.8


def test_a_long_window_that_leaves_few_snapshots_is_recycled_only_for_a_given_context(caplog):
    capacity, _ = plan_on_gpu(78, 40, 4096, 10)
    assert capacity.num_windows == 0
    [context_length] = re.findall(r"--context-length (\d+) also fits", caplog.text)

    longer, _ = plan_on_gpu(78, 40, 4096, 10, context_length=int(context_length))
    assert longer.num_windows > 0
    assert longer.max_model_len > 2 * capacity.max_model_len


@pytest.mark.parametrize(
    ("free_mib", "options", "recycles"),
    [
        (100_000, {}, True),
        (4000, {}, False),  # there is no room for a window and a snapshot for each request
        (4000, {"max_running_requests": 4}, True),
        (1000, {"context_length": 65_536}, True),  # only so does it fit
        (100_000, {"context_length": 8192}, False),  # no token leaves the window
    ],
)
def test_a_long_window_is_recycled_where_that_costs_no_requests_or_lengthens_the_context(free_mib, options, recycles):
    kernels = ReferenceKernels(torch.bfloat16)
    spec = CacheSpec(kv=[KVSpec(4, 256, None)])
    for _ in range(3):
        spec.add_windowed_kv(KVSpec(4, 256, None, WindowSpec(8192, kernels.page_size)), kernels)
    needs = ModelNeeds(weight_bytes=100 * MIB, cache_spec=spec, max_model_len=65_536)

    capacity = plan_capacity(EngineOptions(mem_fraction_static=0.9, **options), kernels, needs, free_mib * MIB)

    assert (capacity.num_windows > 0) == recycles
    assert capacity.max_model_len == options.get("context_length", 65_536)
    assert capacity.prefix_caching


def test_weights_that_only_add_speed_do_not_shorten_a_full_context():
    kernels = ReferenceKernels(torch.bfloat16)
    needs = ModelNeeds(weight_bytes=100 * MIB, cache_spec=CacheSpec(kv=SPEC.kv), max_model_len=16384)

    def can_spare(free_mib):
        options = EngineOptions(max_running_requests=1, mem_fraction_static=0.5)
        planner = MemoryPlanner(options=options, kernels=kernels, device_free=2 * free_mib * MIB, host_free=None)
        return planner.can_spare(needs, 8 * MIB)

    assert [can_spare(free_mib) for free_mib in (340, 360, 380)] == [True, False, True]  # the context takes 256 MiB
