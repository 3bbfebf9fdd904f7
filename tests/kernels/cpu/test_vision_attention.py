"""The shapes and scores at the edges of the CPU's vision attention. tests/kernels/ops has the usual ones."""

import pytest
import torch

from tests.backends import ISAS, shared_kernels
from tests.kernels.harness import assert_near, same_bits

NUM_HEADS = 2
NUM_PATCHES = 145  # two tasks of queries, and a last chunk of one key


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("head_dim", [5, 6, 34, 512])
def test_odd_shapes_and_huge_scores_are_right_in_any_block(isa, dtype, tolerance, head_dim):
    projected = torch.randn(NUM_PATCHES, 3, NUM_HEADS, head_dim).to(dtype)
    projected[:, 0, 0] *= 64  # the first head's scores would overflow without the running maximum
    attention = shared_kernels(isa, dtype).new_vision_attention(NUM_PATCHES, NUM_HEADS, head_dim, dtype)
    image = slice(0, NUM_PATCHES)
    attention.store(image, projected.flatten(1), None)
    out = attention.attend(image)

    q, k, v = projected.double().permute(1, 2, 0, 3)
    expected = (q @ k.mT / head_dim**0.5).softmax(-1) @ v
    assert_near(out, expected.transpose(0, 1).flatten(1), tolerance)
    assert same_bits(attention.attend(slice(125, 132)), out[125:132])
