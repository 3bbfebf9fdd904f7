"""The int4 copy of the LM head that a draft model reads, and the format of its other weights."""

import logging

import pytest
import torch

from longstride.kernels.cpu import CpuKernels
from longstride.kernels.weights import WeightFormat, dequantize, quantize
from tests.engines import new_engine
from tests.speculation.drafters import write_target_and_drafter


def draft_head_of(engine):
    return engine.speculator.drafter.draft_model.lm_head


@pytest.mark.parametrize("name", ["nextn", "dflash-sliding"])
def test_a_draft_model_that_would_share_the_head_gets_all_its_rows_in_int4(tmp_path, name, caplog):
    target, _, options = write_target_and_drafter(tmp_path, name)
    with caplog.at_level(logging.INFO, "longstride"):
        engine = new_engine(tmp_path, **options)

    expected = dequantize(*quantize(target.lm_head.weight.detach(), WeightFormat.INT4))
    torch.testing.assert_close(engine.runner.kernels.unpack(draft_head_of(engine)), expected, atol=2e-2, rtol=0)
    assert draft_head_of(engine).format is WeightFormat.INT4
    assert engine.model.lm_head.format is WeightFormat.FLOAT32
    assert "for the draft model's int4 LM head" in caplog.text


@pytest.mark.parametrize("flags", [{"speculative_draft_head": "target"}, {"quantization": "int4"}])
def test_the_head_is_shared_on_request_or_if_it_is_narrow_already(tmp_path, flags):
    _, _, options = write_target_and_drafter(tmp_path, "nextn")
    engine = new_engine(tmp_path, **options, **flags)
    assert draft_head_of(engine) is engine.model.lm_head
    assert not engine.capacity.has_draft_head


def test_the_copy_counts_in_the_memory_plan_and_gives_way_to_a_small_kv_cache(tmp_path, monkeypatch):
    _, _, options = write_target_and_drafter(tmp_path, "nextn", vocab_size=20_000)
    memory = CpuKernels.memory

    def start(free_bytes, head):
        monkeypatch.setattr(CpuKernels, "memory", lambda *args: memory(*args)._replace(free=free_bytes))
        return new_engine(tmp_path, speculative_draft_head=head, max_running_requests=1, **options)

    copied, shared = start(32 << 20, "auto"), start(32 << 20, "target")
    assert 0.9 * shared.capacity.num_pages <= copied.capacity.num_pages < shared.capacity.num_pages

    tight = start(16 << 20, "auto")
    assert draft_head_of(tight) is tight.model.lm_head
    assert tight.capacity == start(16 << 20, "target").capacity


@pytest.mark.parametrize(
    ("quantization", "asked", "expected"),
    [(None, "int8", WeightFormat.INT8), ("int8", "unquant", WeightFormat.FLOAT32), ("int8", "awq", WeightFormat.INT8)],
)
def test_a_draft_model_may_have_a_format_of_its_own(tmp_path, quantization, asked, expected):
    _, _, options = write_target_and_drafter(tmp_path, "nextn")
    engine = new_engine(tmp_path, quantization=quantization, speculative_draft_model_quantization=asked, **options)
    assert engine.speculator.drafter.draft_model.fc.format is expected
    assert engine.model.lm_head.format.value == (quantization or "float32")


def test_a_separate_draft_model_is_int8_by_default_beside_a_16_bit_target(tmp_path):
    _, _, options = write_target_and_drafter(tmp_path, "dflash-sliding")
    for dtype, expected in [("bfloat16", WeightFormat.INT8), ("float32", WeightFormat.FLOAT32)]:
        engine = new_engine(tmp_path, dtype=dtype, **options)
        assert engine.speculator.drafter.draft_model.fc.format is expected
