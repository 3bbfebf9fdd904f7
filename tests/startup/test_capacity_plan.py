"""How the memory beside the weights is divided."""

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


def test_a_launch_with_no_room_for_every_window_keeps_all_tokens_instead(caplog):
    kernels = ReferenceKernels(torch.bfloat16)
    spec = CacheSpec(kv=list(SPEC.kv), states=SPEC.states)
    spec.add_windowed_kv(KVSpec(4, 256, None, WindowSpec(2048, kernels.page_size)), kernels)
    needs = ModelNeeds(weight_bytes=100 * MIB, cache_spec=spec, max_model_len=8192)

    def plan_slots(num_slots):
        return plan_capacity(EngineOptions(max_running_requests=num_slots), kernels, needs, 1000 * MIB)

    assert plan_slots(32).recycles_windows
    assert "keep all their tokens" not in caplog.text
    crowded = plan_slots(128)
    assert not crowded.recycles_windows
    assert crowded.max_running_requests == 128
    assert "keep all their tokens" in caplog.text
    with pytest.raises(LongstrideError, match="too little memory for --max-running-requests 256"):
        plan_slots(256)


@pytest.mark.parametrize(
    ("free_mib", "options", "recycles"),
    [
        (100_000, {}, True),
        (4000, {}, False),  # it would leave room for fewer requests
        (4000, {"max_running_requests": 4}, True),
        (1000, {}, True),  # only so does the whole context fit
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

    assert capacity.recycles_windows == recycles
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
