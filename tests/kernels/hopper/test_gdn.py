"""The Hopper kernels of the gated delta rule, which take heads of 128, against transformers' recurrence."""

import pytest
import torch

from tests.kernels.harness import dtype_name, interleave, one_row_per_step, rows_of, same_bits
from tests.kernels.hopper.on_hopper import hopper_kernels
from tests.kernels.ops.test_recurrent import DeltaRuleCase, check_verify_rows

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]


def new_case(dtype=torch.bfloat16, num_k_heads=2, num_v_heads=6):
    return DeltaRuleCase(hopper_kernels(dtype), num_k_heads, num_v_heads, 128, 128)


@pytest.mark.parametrize(
    ("dtype", "num_k_heads", "num_v_heads"),
    [(torch.bfloat16, 2, 6), (torch.bfloat16, 2, 8), (torch.float16, 3, 3)],
    ids=dtype_name,
)
@pytest.mark.parametrize("ends", [[1], [63], [64], [5, 65], [100, 101, 270]], ids=str)
def test_prefill_split_anywhere_and_then_decode(dtype, num_k_heads, num_v_heads, ends):
    case = new_case(dtype, num_k_heads, num_v_heads)
    prompt_length = ends[-1]
    rows = rows_of(2, prompt_length, [*ends, *range(prompt_length + 1, prompt_length + 20)])
    case.check(2, case.run(one_row_per_step(rows))[2])
    assert all(case.is_untouched(slot) for slot in (0, 1, 3))


def test_a_sigmoid_may_gate_the_output():
    case = new_case()
    case.sigmoid_gate = True
    case.check(2, case.run(one_row_per_step(rows_of(2, 70, [70, 71, 75])))[2])


def test_aligned_chunks_and_other_rows_change_no_bit():
    case = new_case()
    alone = case.run(one_row_per_step(rows_of(1, 193, range(193, 230))))[1]
    state_alone = case.state(1)

    rows = rows_of(1, 193, [64, 192, 193, 198, 229])
    other_rows = rows_of(0, 75, [5, 70, 75, 76, 80])
    assert same_bits(case.run(interleave(rows, other_rows))[1], alone)
    assert same_bits(case.state(1), state_alone)


def test_blocks_that_take_several_items():
    case = new_case(num_k_heads=48, num_v_heads=144)
    prefill = [rows_of(slot, 130 + slot, [130 + slot])[0] for slot in range(4)]
    decode = [rows_of(slot, 130 + slot, [130 + slot, 150])[1] for slot in range(4)]
    for slot, output in case.run([prefill, decode]).items():
        case.check(slot, output)


def test_verify_rows_that_cross_state_writes():
    check_verify_rows(new_case(), [0], [(20, 13), (20, 0), (20, 20), (11, 11)])


def test_a_text_that_repeats_one_token_is_as_accurate_as_in_triton():
    """Equal keys with no decay are the worst case for the triangular solve."""
    from longstride.kernels.triton import TritonKernels

    case = new_case()
    for x in case.inputs.values():
        x[:] = x[:, :1].clone()
    case.inputs["b"][:] = 6
    case.decay_rate[:] = 1e-3
    steps = one_row_per_step(rows_of(1, 150, [150, 190]))
    expected = case.expected(1, 190)[0].flatten(1)

    hopper_error = (case.run(steps)[1] - expected).norm()
    case.stage.kernels = TritonKernels(torch.bfloat16, case.stage.kernels.device)
    triton_error = (case.run(steps)[1] - expected).norm()
    assert hopper_error <= 1.5 * triton_error
