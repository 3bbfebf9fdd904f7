"""SSM states whose offsets need 64 bits."""

import math

import pytest
import torch

from longstride.kernels.layout import Row
from tests.backends import shared_kernels
from tests.kernels.ops.test_recurrent import DeltaRuleCase

pytestmark = pytest.mark.gpu


@pytest.mark.needs_gpu
@pytest.mark.parametrize("shape", [(1, 2, 32, 16), (1, 1, 256, 256)], ids=str)
def test_a_slots_state_may_lie_past_2_to_the_31_elements(shape):
    layer = DeltaRuleCase(shared_kernels("triton", torch.bfloat16), *shape)
    slot = 3
    slot_stride = 2**31 // slot // 16 * 16 + 16
    storage = torch.empty(slot + 1, slot_stride, device=layer.stage.kernels.device)

    def far_apart_states(*size):
        elements_per_slot = math.prod(size[1:])
        return storage[:, :elements_per_slot].view(size).fill_(torch.nan)

    layer.stage.poisoned = far_apart_states

    prefill = Row(slot, position=0, length=70, prompt_length=70, num_outputs=0)
    decode = Row(slot, position=70, length=2, prompt_length=70, num_outputs=0)
    outputs = layer.run([[prefill], [decode]])
    layer.check(slot, outputs[slot])
