"""Quantization, as each back end does it while a model loads."""

import pytest
import torch

from longstride.kernels.affine import column_importance
from longstride.kernels.weights import WeightFormat, dequantize, quantize
from tests.backends import ALL, shared_kernels
from tests.kernels.harness import DTYPES, dtype_name

pytestmark = pytest.mark.parametrize("backend", ALL)


def quantize_on(backend, rows, format):
    kernels = shared_kernels(backend, torch.bfloat16)
    values, scales = kernels.quantize(rows.to(kernels.device), format)
    return values.cpu(), scales.cpu()


@pytest.mark.parametrize(
    "format", [WeightFormat.INT8, WeightFormat.INT6, WeightFormat.INT4], ids=lambda format: format.value
)
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_integer_quantization_loses_no_more_than_absmax_rounding(backend, format, dtype):
    rows = (torch.randn(67, 160) * torch.logspace(-2, 1, 67)[:, None]).to(dtype)
    rows[3, :32] = 0
    codes, scales = quantize_on(backend, rows, format)

    limit = 2 ** (format.bits - 1)
    assert int(codes.min()) >= max(-limit, -127)
    assert int(codes.max()) < limit
    restored = dequantize(codes, scales)
    assert not restored[3, :32].any()

    groups = rows.float().view(67, 5, 32)
    absmax_scales = groups.abs().amax(2, keepdim=True).clamp_min(1e-9) / (limit - 1)
    absmax_rounded = ((groups / absmax_scales).round() * absmax_scales).view(67, 160)
    error_ratios = (restored - rows).norm(dim=1) / (absmax_rounded - rows).norm(dim=1)
    assert error_ratios.mean() < 1.02

    plain_codes, _ = quantize(rows, format)
    assert (codes == plain_codes).float().mean() > 0.97


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_affine_quantization_beats_symmetric_and_favours_important_columns(backend, dtype):
    rows = torch.randn(2, 67, 160) * torch.logspace(-2, 1, 67)[:, None]
    rows[0, :, 5::32] /= 20
    rows[1, :, 9::32] /= 20
    rows = rows.flatten(0, 1).to(dtype)
    rows[3, :32] = 0
    rows[4, :32] = -0.5
    importance = column_importance(rows.float().view(1, 2, 67, 160).square().sum(2))

    kernels = shared_kernels(backend, torch.bfloat16)
    on_device = kernels.quantize(rows.to(kernels.device), WeightFormat.INT4_AFFINE, importance.to(kernels.device))
    codes, words = (tensor.cpu() for tensor in on_device)
    restored = dequantize(codes, words)
    assert not restored[3, :32].any()
    assert torch.allclose(restored[4, :32], rows[4, :32].float(), rtol=0.02)

    sizes = rows.float().norm(dim=1, keepdim=True)
    errors = ((restored - rows) / sizes).view(2, 67, 160)
    symmetric_errors = (dequantize(*quantize(rows, WeightFormat.INT4)) - rows) / sizes
    even_importance = torch.ones(1, 160, device=kernels.device)
    even_codes = kernels.quantize(rows.to(kernels.device), WeightFormat.INT4_AFFINE, even_importance)
    even_errors = (dequantize(*even_codes).cpu() - rows) / sizes
    assert even_errors.norm() < 0.95 * symmetric_errors.norm()
    assert errors.norm() < symmetric_errors.norm()  # although the other columns pay for the important ones
    assert errors[0, :, 5::32].std() < 0.4 * errors.std()
    assert errors[1, :, 9::32].std() < 0.4 * errors.std()

    plain_codes, _ = quantize(rows, WeightFormat.INT4_AFFINE, importance)
    assert (codes == plain_codes).float().mean() > 0.97


def test_fp8_quantization_keeps_four_significant_bits(backend):
    rows = (torch.randn(67, 160) * torch.logspace(-4, 1, 67)[:, None]).bfloat16()
    rows[3] = 0
    values, scales = quantize_on(backend, rows, WeightFormat.FP8)

    assert scales.shape == (67, 1)
    errors = (values.float() * scales - rows).abs()
    assert (errors <= rows.abs() / 16 + scales / 1000).all()
