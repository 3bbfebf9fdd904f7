"""Tests what the small matrices of the conformance tests do not reach: split-K, and every tuned config."""

import dataclasses

import pytest
import torch

from longstride.kernels.weights import WeightFormat
from tests.backends import new_kernels, shared_kernels
from tests.kernels.harness import assert_near, dtype_name, same_bits
from tests.kernels.matrices import as_multiplied, random_weight
from tests.kernels.ops.test_linear import run_linear

pytestmark = pytest.mark.gpu

IN_FEATURES = 2048
RESIDUAL = 0.3


def run_gemm(kernels, x, weight, padding):
    """Runs the GEMM as a model would: one that is not gated adds to the residual."""
    if weight.gated:
        return run_linear(kernels, x, weight, padding)
    residual = torch.full((len(x) + padding, weight.out_features), RESIDUAL, device=kernels.device)
    return run_linear(kernels, x, weight, padding, residual=residual)


def expected_output(x, exact_weight, gated):
    sums = x.double() @ exact_weight.T
    if not gated:
        return sums + RESIDUAL
    gate, up = sums.chunk(2, dim=1)
    return torch.nn.functional.silu(gate) * up


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_name)
def test_split_k_gives_the_same_bits_in_one_program_and_in_several(gated, dtype):
    from longstride.kernels.triton.gemm.configs import choose_split_k

    kernels = shared_kernels("triton", dtype)
    weight, exact_weight = random_weight(kernels, 72, IN_FEATURES, WeightFormat.INT4, gated)
    assert choose_split_k(weight) > 1
    x = torch.randn(3, IN_FEATURES).to(dtype)

    from_parallel_splits = run_gemm(kernels, x, weight, padding=0)
    from_serial_splits = run_gemm(kernels, x, weight, padding=2000)

    assert_near(from_parallel_splits, expected_output(x, exact_weight, gated), dtype)
    assert same_bits(from_serial_splits, from_parallel_splits)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("format_name", ["bfloat16", "int8", "int4", "fp8-w8a8"])
@pytest.mark.parametrize(
    ("out_features", "gated"),
    [(272, False), (2048, False), (4096, False), (12352, False), (24576, True)],
)
def test_every_config_gives_the_same_bits(format_name, out_features, gated):
    kernels = shared_kernels("triton", torch.bfloat16)
    small_tile_kernels = new_kernels("triton", torch.bfloat16)
    small_tile_kernels.gpu = dataclasses.replace(small_tile_kernels.gpu, shared_memory_bytes=99 * 1024)

    format = WeightFormat(format_name)
    group_size = 128 if format is WeightFormat.FP8_W8A8 else 32
    weight, exact_weight = random_weight(kernels, out_features, IN_FEATURES, format, gated, group_size)
    x = torch.randn(2304, IN_FEATURES).bfloat16()

    all_rows = run_gemm(kernels, x, weight, padding=0)
    sampled_x = as_multiplied(x[::97], weight)
    assert_near(all_rows[::97], expected_output(sampled_x, exact_weight, gated), torch.bfloat16)

    cases = [(kernels, 2**power) for power in range(11)]
    cases += [(small_tile_kernels, 8), (small_tile_kernels, 100)]
    for backend, tier in cases:
        num_tokens = max(1, tier - 3)
        rows = slice(tier, tier + num_tokens)
        result = run_gemm(backend, x[rows], weight, padding=tier - num_tokens)
        assert same_bits(result, all_rows[rows]), tier


@pytest.mark.needs_gpu
def test_offsets_do_not_overflow_in_a_matrix_of_more_than_2_to_the_31_weights():
    kernels = shared_kernels("triton", torch.bfloat16)
    num_zero_rows = 2**19
    weight = kernels.new_weight(num_zero_rows + 64, 4096, WeightFormat.BFLOAT16)
    last_rows = torch.randn(64, 4096).bfloat16()
    kernels.pack(weight, num_zero_rows, last_rows.to(kernels.device))
    x = torch.randn(2, 4096).bfloat16()

    result = run_linear(kernels, x, weight, out_dtype=torch.float32)

    assert not result[:, :num_zero_rows].any()
    assert_near(result[:, num_zero_rows:], x.double() @ last_rows.double().T, 1e-4)
