"""The Hopper kernels of Mamba-2, which take heads of 64 and states of 128, against transformers' scan."""

import pytest
import torch

from tests.kernels.harness import dtype_name, one_row_per_step, rows_of
from tests.kernels.hopper.on_hopper import hopper_kernels
from tests.kernels.ops.test_recurrent import Mamba2Case

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=dtype_name)
@pytest.mark.parametrize("ends", [[1], [63], [5, 65], [100, 101, 270]], ids=str)
def test_prefill_split_anywhere_and_then_decode(dtype, ends):
    case = Mamba2Case(hopper_kernels(dtype), 2, 4, 128, 64)
    prompt_length = ends[-1]
    rows = rows_of(2, prompt_length, [*ends, *range(prompt_length + 1, prompt_length + 20)])
    case.check(2, case.run(one_row_per_step(rows))[2])
    assert all(case.is_untouched(slot) for slot in (0, 1, 3))


def test_blocks_that_take_several_items():
    case = Mamba2Case(hopper_kernels(), 8, 80, 128, 64)
    prefill = [rows_of(slot, 127 + slot, [127 + slot])[0] for slot in range(4)]
    decode = [rows_of(slot, 127 + slot, [127 + slot, 150])[1] for slot in range(4)]
    for slot, output in case.run([prefill, decode]).items():
        case.check(slot, output)
