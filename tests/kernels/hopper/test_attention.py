"""The Hopper kernels for attention, in rows of every size, against PyTorch."""

import pytest
import torch

from longstride.kernels.ops.attention import AttentionMask
from tests.kernels.harness import assert_near, interleave, one_row_per_step, rows_of, same_bits
from tests.kernels.hopper.on_hopper import hopper_kernels
from tests.kernels.ops.test_attention import MIXED_STEPS, AttentionCase, RecyclingCase, run_and_check

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]


@pytest.mark.parametrize("kv_scales", [None, (0.02, 0.03)], ids=["bf16", "fp8"])
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "prompt_length"),
    [(24, 4, 256, 100), (4, 4, 128, 100), (6, 3, 64, 4070), (8, 4, 128, 4070)],
)
def test_rows_of_any_length_are_right_and_have_the_bits_of_single_tokens(
    kv_scales, num_heads, num_kv_heads, head_dim, prompt_length
):
    """The rows cross pages, partitions and the splits' wrap, and fill one warpgroup, both, and several items."""
    shape = (num_heads, num_kv_heads, head_dim, 32)
    case = AttentionCase(hopper_kernels(), *shape, True, num_slots=2, max_model_len=4224, kv_scales=kv_scales)
    end = prompt_length + 100
    alone = case.run(one_row_per_step(rows_of(1, prompt_length, range(prompt_length, end + 1))))[1]
    assert_near(alone, case.expected(1, end), torch.bfloat16)

    rows = rows_of(1, prompt_length, [prompt_length + length for length in (0, 4, 20, 36, 37, 100)])
    other_rows = rows_of(0, 700, [700, 701, 717, 718, 719, 720])
    assert same_bits(case.run(interleave(rows, other_rows))[1], alone)


@pytest.mark.parametrize("kv_scales", [None, (0.02, 0.03)], ids=["bf16", "fp8"])
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "window"),
    [(16, 2, 64, 128), (14, 2, 128, 200), (4, 2, 256, 256), (8, 2, 512, 0)],
)
def test_windows_odd_groups_and_wide_heads_are_right_and_keep_their_bits(
    kv_scales, num_heads, num_kv_heads, head_dim, window
):
    """The windows begin in either page of a partition, and in some rows the tokens see different splits."""
    shape = (num_heads, num_kv_heads, head_dim, 32)
    options = {"mask": AttentionMask(sliding_window=window), "kv_scales": kv_scales, "has_sinks": True}
    case_class = RecyclingCase if window else AttentionCase
    case = case_class(hopper_kernels(), *shape, True, num_slots=2, max_model_len=768, **options)
    alone = run_and_check(case, one_row_per_step(rows_of(1, 570, range(570, 661))))[1]

    rows = rows_of(1, 570, [1, 333, 448, 570, 573, 589, 590, 630, 660])
    other_rows = rows_of(0, 100, [7, 100, 101, 117, 140, 141, 142, 143, 144])
    assert same_bits(case.run(interleave(rows, other_rows))[1], alone)


@pytest.mark.parametrize(
    ("head_dim", "dtype"), [(64, torch.bfloat16), (72, torch.bfloat16), (72, torch.float16), (128, torch.bfloat16)]
)
def test_a_vision_tower_attends_to_every_patch_whatever_the_block(head_dim, dtype):
    kernels = hopper_kernels(dtype)
    num_patches, num_heads = 2100, 16
    projected = torch.randn(num_patches, 3, num_heads, head_dim, dtype=kernels.dtype, device=kernels.device)
    projected[500::400, 1, :4] *= 8  # these keys raise their queries' maximum a little,
    projected[500::400, 1, 4:8] *= 64  # and these by far
    projected[:, 1, 8:10, 0] += 1000  # all of a query's scores are very large, or very small
    attention = kernels.new_vision_attention(num_patches, num_heads, head_dim, kernels.dtype)
    attention.store(slice(0, num_patches), projected.flatten(1), None)
    whole = attention.attend(slice(0, num_patches))

    q, k, v = projected.double().permute(1, 2, 0, 3)
    q = (q.float() * attention.query_scale).to(dtype).double() / attention.query_scale  # it is rounded once scaled
    expected = (q @ k.mT / head_dim**0.5).softmax(-1) @ v
    assert_near(whole, expected.transpose(0, 1).flatten(1).cpu(), kernels.dtype)
    assert same_bits(attention.attend(slice(2000, 4000)), whole[2000:])


def test_sinks_take_part_in_the_softmax():
    run_and_check(AttentionCase(hopper_kernels(), 8, 1, 64, 64, has_sinks=True), MIXED_STEPS)
