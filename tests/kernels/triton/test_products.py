"""What the conformance tests' small matrices do not reach: split sums, and every line of the table of tiles."""

import dataclasses

import pytest
import torch

from longstride.kernels.weights import WeightFormat
from tests.backends import new_kernels, shared_kernels
from tests.kernels.harness import assert_near, dtype_name, same_bits
from tests.kernels.matrices import as_multiplied, random_weight
from tests.kernels.test_linear import product

pytestmark = pytest.mark.gpu


def run(kernels, x, weight, padding):
    """A narrow matrix adds to the stream, as it does in a model."""
    if weight.gated:
        return product(kernels, x, weight, padding)
    stream = torch.full((len(x) + padding, weight.out_features), 0.3, device=kernels.device)
    return product(kernels, x, weight, padding, residual=stream)


def expected(x, exact, gated):
    sums = x.double() @ exact.T
    return torch.nn.functional.silu(sums.chunk(2, 1)[0]) * sums.chunk(2, 1)[1] if gated else sums + 0.3


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_name)
def test_split_sums_agree_whether_one_program_adds_them_or_several(gated, dtype):
    from longstride.kernels.triton.gemm import tiles

    kernels = shared_kernels("triton", dtype)
    weight, exact = random_weight(kernels, 72, 2048, WeightFormat.INT4, gated)
    assert tiles.splits(weight) > 1
    x = torch.randn(3, 2048).to(dtype)
    spread = run(kernels, x, weight, 0)
    assert_near(spread, expected(x, exact, gated), dtype)
    assert same_bits(run(kernels, x, weight, 2000), spread)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("format", ["bfloat16", "int8", "int4", "fp8-w8a8"])
@pytest.mark.parametrize(
    ("outputs", "gated"), [(272, False), (2048, False), (4096, False), (12352, False), (24576, True)]
)
def test_every_tile_gives_the_same_bits(format, outputs, gated):
    kernels, small = shared_kernels("triton", torch.bfloat16), new_kernels("triton", torch.bfloat16)
    small.gpu = dataclasses.replace(small.gpu, shared_memory_bytes=99 * 1024)
    weight, exact = random_weight(kernels, outputs, 2048, WeightFormat(format), gated, 128 if "a8" in format else 32)
    x = torch.randn(2304, 2048).bfloat16()
    whole = run(kernels, x, weight, 0)
    assert_near(whole[::97], expected(as_multiplied(x[::97], weight), exact, gated), torch.bfloat16)
    for backend, tier in [*((kernels, 2**power) for power in range(11)), (small, 8), (small, 100)]:
        rows = slice(tier, tier + max(1, tier - 3))
        assert same_bits(run(backend, x[rows], weight, tier - len(x[rows])), whole[rows]), tier


@pytest.mark.needs_gpu
def test_a_matrix_of_more_than_two_to_the_31_weights():
    kernels = shared_kernels("triton", torch.bfloat16)
    weight = kernels.new_weight(2**19 + 64, 4096, WeightFormat.BFLOAT16)
    last, x = torch.randn(64, 4096).bfloat16(), torch.randn(2, 4096).bfloat16()
    kernels.pack(weight, 2**19, last.to(kernels.device))
    result = product(kernels, x, weight, out_dtype=torch.float32)
    assert not result[:, : 2**19].any()
    assert_near(result[:, 2**19 :], x.double() @ last.double().T, 1e-4)
