"""The Hopper GEMM in each format of block_decoder.cuh, against float64 and against the Triton kernel."""

import pytest
import torch

from longstride.kernels.weights import WeightFormat
from tests.kernels.harness import assert_near, device_count, same_bits
from tests.kernels.hopper.on_hopper import hopper_kernels
from tests.kernels.hopper.test_gemm import run_linear
from tests.kernels.matrices import WHOLE_ROW, Kind, random_weight

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]

KINDS = [
    *(Kind(format, 256) for format in WeightFormat if format.has_super_groups),
    Kind(WeightFormat.INT5_K, 128),
    Kind(WeightFormat.INT8, 128),
    Kind(WeightFormat.INT6),
    Kind(WeightFormat.INT4_AFFINE),
    Kind(WeightFormat.INT4_MINS),
    Kind(WeightFormat.IQ4_NL),
    Kind(WeightFormat.FP8, WHOLE_ROW),
]
# One format for each rule of rounding, since Triton's kernels take long to compile.
COMPARED_WITH_TRITON = (WeightFormat.INT4_AFFINE, WeightFormat.INT4_K, WeightFormat.IQ3_XXS, WeightFormat.NVFP4)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_few_and_many_tokens_are_right_and_have_the_bits_of_triton(kind):
    from longstride.kernels.triton import TritonKernels

    kernels = hopper_kernels()
    weight, exact = random_weight(kernels, 200, 2048, kind.format, group_size=kind.group_size)
    assert kernels._dequantizes(weight)
    x = torch.randn(300, 2048).to(kernels.device, kernels.dtype)

    whole = run_linear(kernels, x, weight, 300, 300)
    assert_near(whole, x.cpu().double() @ exact.T, kernels.dtype)
    assert same_bits(run_linear(kernels, x, weight, 8, 5), whole[:5])
    if kind.format in COMPARED_WITH_TRITON:
        assert same_bits(run_linear(TritonKernels(kernels.dtype, kernels.device), x, weight, 16, 16), whole[:16])


def test_projections_that_divide_the_sms_have_the_bits_of_each_alone():
    kernels = hopper_kernels()
    parts = [(WeightFormat.INT5_K, 10_240), (WeightFormat.IQ4, 6144), (WeightFormat.IQ3_S, 96)]
    weights = [random_weight(kernels, size, 2048, format, group_size=256)[0] for format, size in parts]
    x = torch.randn(64, 2048).to(kernels.device, kernels.dtype)
    expected = [run_linear(kernels, x, weight, 64, 64) for weight in weights]

    for tier in (1, 16):
        outputs = kernels.merged_linear(x[:tier], weights, device_count(kernels, tier))
        assert all(same_bits(out, alone[:tier]) for out, alone in zip(outputs, expected, strict=True))
