"""The Hopper back end for tests, which are skipped on any other GPU."""

import pytest
import torch

from tests.backends import shared_kernels


def hopper_kernels(dtype=torch.bfloat16):
    kernels = shared_kernels("triton", dtype)
    if not kernels.gpu.fits_hopper_tiles:
        pytest.skip("needs a Hopper GPU")
    assert type(kernels).__name__ == "HopperKernels"
    return kernels
