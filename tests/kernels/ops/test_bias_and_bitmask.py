"""Logit biases and grammar bitmasks."""

import numpy as np
import pytest
import torch

from longstride.kernels.ops.sampling import BiasAndBitmask
from tests.backends import ALL, shared_kernels
from tests.kernels.harness import device_count


def round_up(size, multiple):
    return size + -size % multiple


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("vocab_size", [45, 9001])
def test_bitmasks_and_biases_reach_only_their_own_outputs(backend, vocab_size):
    kernels = shared_kernels(backend)
    is_allowed = np.random.default_rng(0).random((3, round_up(vocab_size, 32))) < 0.3
    bitmasks = torch.from_numpy(np.packbits(is_allowed, axis=1, bitorder="little").view(np.int32))
    bias_token_ids = torch.rand(2, vocab_size).argsort(1)[:, :40].int().contiguous()
    bias_token_ids[1, 3:] = -1
    biases = torch.randn(2, 40)

    num_outputs = 5  # the sixth row is padding
    bitmask_indices = [2, -1, 0, -1, 1, 1, -1]
    bias_indices = [-1, 1, 0, -1, 1, 0, -1]
    logits = torch.randn(6, round_up(vocab_size, 16))

    expected = logits.clone()
    for output in range(num_outputs):
        row = expected[output, :vocab_size]
        bias_index = bias_indices[output]
        for token_id, bias in zip(bias_token_ids[bias_index], biases[bias_index], strict=True):
            if bias_index >= 0 and token_id >= 0:
                row[token_id] += bias
        if bitmask_indices[output] >= 0:
            row[~is_allowed[bitmask_indices[output], :vocab_size]] = -torch.inf

    device = kernels.device
    arguments = BiasAndBitmask(
        indices=torch.tensor([bitmask_indices, bias_indices], dtype=torch.int32, device=device),
        bitmasks=bitmasks.to(device),
        bias_token_ids=bias_token_ids.to(device),
        biases=biases.to(device),
    )
    logits = logits.to(device)
    kernels.apply_bias_and_bitmask(logits[:, :vocab_size], arguments, device_count(kernels, num_outputs))
    assert torch.equal(logits.cpu(), expected)
