import pytest
import torch

from longstride.cache.storage import CacheSpec, State
from longstride.config.options import EngineOptions
from longstride.engine.capacity import plan_capacity
from longstride.errors import LongstrideError
from longstride.kernels.reference import ReferenceKernels
from longstride.platform import cgroup
from longstride.platform.memory import Memory, host_memory

MIB = 2**20
SPEC = CacheSpec(kv=[(4, 256, None)] * 4, states=[State(1, (MIB,), 0)])  # 16 KiB a token and 4 MiB a request


def plan(free_mib, weights_mib=100, **keywords):
    kernels = ReferenceKernels(torch.bfloat16)
    return plan_capacity(
        EngineOptions.from_keywords(keywords),
        kernels,
        SPEC,
        max_context=8192,
        weights=weights_mib * MIB,
        free=free_mib * MIB,
    )


def test_ample_memory_holds_every_request_at_full_length(caplog):
    capacity = plan(100_000)
    assert (capacity.max_model_len, capacity.num_slots, capacity.num_pages * capacity.page_size) == (
        8192,
        64,
        64 * 8192,
    )
    assert capacity.tiers == (1, 2, 4, 8, 16, 32, 64, 128, 256)
    assert not caplog.text


def test_defaults_are_lowered_with_a_notice_and_fit(caplog):
    capacity = plan(400, gpu_memory_utilization=0.5)
    tokens = capacity.num_pages * capacity.page_size
    assert 98 * MIB < tokens * 16384 + (capacity.num_slots + capacity.num_snapshots) * 4 * MIB <= 100 * MIB
    assert capacity.max_model_len == tokens < 8192
    assert f"context lowered from 8192 to {tokens}" in caplog.text
    assert f"running requests limited to {capacity.num_slots}" in caplog.text


def test_a_given_context_comes_before_default_slots_and_the_default_share():
    tight = plan(300, max_model_len=8000)
    assert (tight.max_model_len, tight.num_slots, tight.num_snapshots) == (8000, 3, 4)
    full = plan(20_000, 18_000, max_model_len=8000)
    assert (full.max_model_len, full.num_slots) == (8000, 4) and full.prefix_caching
    for weights, options in ((19_000, {}), (18_000, {"mem_fraction_static": 0.85})):
        with pytest.raises(LongstrideError, match="too little memory"):
            plan(20_000, weights, **options)


def test_a_hybrid_without_room_for_a_checkpoint_has_no_prefix_cache(caplog):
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


@pytest.mark.parametrize(
    ("membership", "folder", "limit_file", "stat"),
    [
        ("0::/pod/box", "pod", "memory.max", "anon 300\nfile 600"),
        ("5:cpu:/other\n4:memory:/pod/box", "memory", "memory.limit_in_bytes", "total_cache 600\ntotal_rss 300"),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, folder, limit_file, stat):
    (tmp_path / folder).mkdir()
    for file, text in {"self": membership, f"{folder}/{limit_file}": "1000\n", f"{folder}/memory.stat": stat}.items():
        (tmp_path / file).write_text(text)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(cgroup, "MOUNT", tmp_path)
    assert host_memory() == Memory(700, 1000)
