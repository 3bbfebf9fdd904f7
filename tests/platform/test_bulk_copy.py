"""Copies between the host and a GPU through pinned pieces."""

import pytest
import torch

from longstride.platform.bulk_copy import bulk_to

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]


@pytest.mark.parametrize("columns", [slice(None), slice(7, 3000)])
def test_a_tensor_of_many_pieces_goes_there_and_back(columns):
    original = torch.randint(2**31 - 1, (5003, 4099), dtype=torch.int32)
    source = original.clone()[:, columns]

    on_gpu = bulk_to(source, torch.accelerator.current_accelerator())
    source.zero_()
    assert torch.equal(on_gpu.cpu(), original[:, columns])
    assert torch.equal(bulk_to(on_gpu, torch.device("cpu")), original[:, columns])
