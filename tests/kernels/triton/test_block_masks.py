"""The bit masks with which a dense kernel computes Qwen4's sparse attention."""

import pytest
import torch

from longstride.kernels.layout import Row
from tests.backends import TRITON, shared_kernels
from tests.kernels.harness import OpHarness


@pytest.mark.parametrize("backend", [TRITON])
def test_a_mask_has_the_chosen_blocks_and_the_unfinished_one(backend):
    from longstride.kernels.triton.qwen4.block_masks import block_masks
    from longstride.kernels.triton.qwen4.block_sparse_attention import ChosenBlocks

    kernels = shared_kernels(backend)
    layout = OpHarness(kernels).layout([Row(0, 5, 1, 200, 0), Row(1, 127, 2, 200, 0)], tier=3)
    indices = torch.tensor([[0, 1, 2], [0, 31, 33], [2, 3, 63]], dtype=torch.int32, device=kernels.device)

    words = block_masks(kernels.gpu, ChosenBlocks(indices, 2), layout, num_pages=3).words.tolist()

    assert words[0][:1] == [-1]
    assert words[1][:2] == [1 - 2**31, 0b10]
    assert words[2] == [0b1100, -(2**31), 1]
