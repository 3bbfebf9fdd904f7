import numpy as np
import pytest
import torch

from longstride.kernels.ops.sampling import BiasAndBitmask
from tests.backends import ALL, shared_kernels


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("vocabulary", [45, 9001])
def test_masks_and_biases_reach_only_their_outputs(backend, vocabulary):
    kernels = shared_kernels(backend)
    allowed = np.random.default_rng(0).random((3, vocabulary + -vocabulary % 32)) < 0.3
    masks = torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little").view(np.int32))
    ids, biases = torch.rand(2, vocabulary).argsort(1)[:, :40].int().contiguous(), torch.randn(2, 40)
    ids[1, 3:] = -1
    outputs = torch.tensor([[2, -1, 0, -1, 1, 1, -1], [-1, 1, 0, -1, 1, 0, -1]], dtype=torch.int32)
    logits = torch.randn(6, vocabulary + -vocabulary % 16)

    expected = logits.clone()
    for row, (mask, bias) in zip(expected[:5, :vocabulary], outputs.T.tolist(), strict=False):
        for token, amount in zip(ids[bias], biases[bias], strict=True):
            row[token] += amount if bias >= 0 and token >= 0 else 0
        if mask >= 0:
            row[~allowed[mask, :vocabulary]] = -torch.inf

    logits, live, *tables = (
        x.to(kernels.device) for x in (logits, torch.tensor([5]).int(), outputs, masks, ids, biases)
    )
    kernels.apply_bias_and_bitmask(logits[:, :vocabulary], BiasAndBitmask(*tables), live)
    assert torch.equal(logits.cpu(), expected)
