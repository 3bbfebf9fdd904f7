"""The norm that adds to the residual stream, and the soft cap on logits."""

import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.weights import RMSNorm
from tests.backends import ALL, shared_kernels
from tests.kernels.harness import assert_near, device_count

pytestmark = pytest.mark.parametrize("backend", ALL)


@pytest.mark.parametrize("scale", [None, 0.7])
def test_add_rms_norm_adds_to_a_slice_and_scales_the_sum(backend, scale):
    kernels = shared_kernels(backend, torch.bfloat16)
    x = torch.randn(5, 75) * 40
    x[4] = torch.nan
    weight = torch.randn(75)
    before = torch.randn(5, 100)
    residual = before.to(kernels.device, copy=True)
    norm = RMSNorm(weight.to(kernels.device), 1e-3)
    scale_tensor = None if scale is None else torch.tensor([scale], device=kernels.device)

    kernels.add_rms_norm(x.to(kernels.device), norm, device_count(kernels, 4), residual[:, 9:84], scale_tensor)

    expected = before.clone()
    expected[:, 9:84] = (before[:, 9:84] + F.rms_norm(x, [75], weight, 1e-3)) * (scale or 1)
    assert_near(residual[:4], expected[:4], torch.float32)


def test_soft_cap_bounds_finite_logits_and_keeps_an_overflow_visible(backend):
    kernels = shared_kernels(backend)
    before = torch.randn(3, 4099) * 40
    before[0, :2] = torch.tensor([1e30, -1e30])
    before[1, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    logits = before.to(kernels.device, copy=True)

    kernels.soft_cap(logits, 30.0, device_count(kernels, 2))

    expected = 30 * torch.tanh(before / 30)
    expected[1, :3] = torch.nan
    expected[2] = before[2]
    torch.testing.assert_close(logits.cpu(), expected, rtol=0, atol=2e-5, equal_nan=True)
