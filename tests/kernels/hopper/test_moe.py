"""The Hopper MoE kernels for very few tokens, against float64 and against the grouped GEMMs of larger steps."""

from dataclasses import replace

import pytest
import torch

from longstride.kernels.weights import WeightFormat
from tests.kernels.harness import assert_near, same_bits
from tests.kernels.hopper.on_hopper import hopper_kernels
from tests.kernels.matrices import Kind
from tests.kernels.ops.test_moe import INT4, MoECase

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]

BFLOAT16 = Kind(WeightFormat.BFLOAT16)
AFFINE = Kind(WeightFormat.INT4_AFFINE)
WITH_ZEROS = Kind(WeightFormat.INT4_ZEROS, 32)


@pytest.mark.parametrize(
    ("kind", "shared_kind", "num_experts", "top_k", "hidden_size", "intermediate_size"),
    [(INT4, BFLOAT16, 40, 8, 2048, 512), (WITH_ZEROS, WITH_ZEROS, 70, 3, 384, 128), (AFFINE, None, 6, 2, 128, 640)],
    ids=str,
)
def test_few_tokens_are_right_and_have_the_bits_of_many(
    kind, shared_kind, num_experts, top_k, hidden_size, intermediate_size
):
    from longstride.kernels.hopper import moe

    kernels = hopper_kernels()
    extras = ("shared", "gain") if shared_kind else ()
    case = MoECase(kernels, kind, num_experts, top_k, hidden_size, intermediate_size, extras=extras)
    if shared_kind:
        case.shared = case.random_experts(kernels, shared_kind, 1, intermediate_size, extras=())
        case.moe = replace(case.moe, shared_expert=case.shared.weights)
    assert moe.supports(case.moe, kernels.dtype)
    check_every_tier(case)


@pytest.mark.parametrize(
    ("top_k", "hidden_size", "intermediate_size", "extras"),
    [(6, 2048, 1024, ("ungated", "gain", "limit")), (1, 256, 256, ())],
    ids=str,
)
def test_few_tokens_of_mxfp4_experts_have_the_bits_of_many(top_k, hidden_size, intermediate_size, extras):
    from longstride.kernels.hopper import moe_mxfp4

    kernels = hopper_kernels()
    case = MoECase(kernels, Kind(WeightFormat.MXFP4), 8, top_k, hidden_size, intermediate_size, extras=extras)
    assert moe_mxfp4.supports(case.moe, kernels.dtype)
    check_every_tier(case)


def check_every_tier(case):
    kernels = case.kernels
    x = case.random_tokens(200)
    x[1, : case.num_experts] = 0.5  # a tie among all experts
    residual = torch.randn(200, case.hidden_size)
    whole = case.run(x)
    whole_sum = case.run(x, residual=residual.to(kernels.device))
    assert_near(whole, case.expected(x), kernels.dtype)

    for tier, num_tokens in [(1, 1), (2, 2), (2, 1), (2, 0), (4, 3), (16, 9)]:
        padded = x[:tier].clone()
        padded[num_tokens:] = torch.nan
        out = case.run(padded, num_tokens)
        assert same_bits(out[:num_tokens], whole[:num_tokens]), tier
        assert not out[num_tokens:].any()

        out = case.run(padded, num_tokens, residual=residual[:tier].to(kernels.device))
        assert same_bits(out[:num_tokens], whole_sum[:num_tokens]), tier
        assert same_bits(out[num_tokens:], residual[num_tokens:tier])
