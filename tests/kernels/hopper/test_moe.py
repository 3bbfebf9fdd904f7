"""The Hopper MoE kernels in every tier, against float64 and against the bits of Triton's grouped GEMMs."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.ops.moe import Scoring
from longstride.kernels.weights import Activation, RMSNorm, WeightFormat
from tests.kernels.harness import assert_near, device_count, same_bits
from tests.kernels.hopper.on_hopper import hopper_kernels
from tests.kernels.matrices import Kind, random_weight
from tests.kernels.ops.test_moe import INT4, MoECase

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]

BFLOAT16 = Kind(WeightFormat.BFLOAT16)
MXFP4 = Kind(WeightFormat.MXFP4)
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
    from longstride.kernels.hopper import moe_int4

    kernels = hopper_kernels()
    extras = ("shared", "gain") if shared_kind else ()
    case = MoECase(kernels, kind, num_experts, top_k, hidden_size, intermediate_size, extras=extras)
    if shared_kind:
        case.shared = case.random_experts(kernels, shared_kind, 1, intermediate_size, extras=())
        case.moe = replace(case.moe, shared_expert=case.shared.weights)
    assert moe_int4.supports(case.moe)
    check_every_tier(case)


def gpt_oss_case(kernels):
    return MoECase(kernels, MXFP4, 8, 4, 960, 448, extras=("bias", "limit"), activation=Activation.SWIGLU_OAI)


def deepseek_case(kernels):
    case = MoECase(kernels, MXFP4, 8, 6, 2048, 1024, extras=("ungated", "gain", "limit"))
    return with_router(case, scoring=Scoring.SQRT_SOFTPLUS)


def nemotron_case(kernels):
    case = MoECase(kernels, BFLOAT16, 40, 6, 384, 192, extras=("gain",), activation=Activation.RELU2)
    case.shared = case.random_experts(kernels, BFLOAT16, 1, 384, extras=())
    case.moe = replace(case.moe, shared_expert=case.shared.weights)
    return with_router(case, scoring=Scoring.SIGMOID, correction_bias=torch.rand(40, device=kernels.device) / 4)


def gemma_case(kernels):
    case = MoECase(kernels, BFLOAT16, 3, 2, 256, 704, renormalize=False, activation=Activation.GELU_TANH)
    return with_router(case, expert_scales=torch.rand(3, device=kernels.device) + 0.5)


def mixed_case(kernels):
    """Int4 experts beside a bfloat16 one of another width. No width is a multiple of a tile's."""
    case = MoECase(kernels, INT4, 24, 4, 640, 384, extras=("gain",))
    case.shared = case.random_experts(kernels, BFLOAT16, 1, 192, extras=())
    case.moe = replace(case.moe, shared_expert=case.shared.weights)
    return case


def with_router(case, **settings):
    case.moe = replace(case.moe, router=replace(case.moe.router, **settings))
    return case


@pytest.mark.parametrize("new_case", [gpt_oss_case, deepseek_case, nemotron_case, gemma_case, mixed_case])
def test_the_experts_have_tritons_bits_in_every_tier(new_case, monkeypatch):
    from longstride.kernels.hopper import moe_gemm, moe_stream

    case = new_case(hopper_kernels())
    with_shared = new_case is not deepseek_case
    assert moe_gemm.supports(case.moe, torch.bfloat16, with_shared=with_shared)
    assert moe_stream.supports(case.moe, torch.bfloat16, with_shared=with_shared) == (new_case is not mixed_case)
    x, whole = check_every_tier(case)

    monkeypatch.setattr(moe_gemm, "supports", lambda *arguments, **keywords: False)
    assert same_bits(case.run(x), whole)


@pytest.mark.parametrize(("num_experts", "hidden_size", "has_bias"), [(32, 2880, True), (257, 512, False)])
def test_the_routers_norm_and_logits_have_the_same_bits_in_every_tier(num_experts, hidden_size, has_bias):
    from longstride.kernels.hopper.moe_router import norm_and_logits

    kernels = hopper_kernels()
    weight, exact = random_weight(kernels, num_experts, hidden_size, WeightFormat.BFLOAT16)
    weight.bias = torch.randn(num_experts, device=kernels.device) if has_bias else None
    norm = RMSNorm(torch.rand(hidden_size, device=kernels.device) + 0.5, 1e-5)
    x = torch.randn(2000, hidden_size, device=kernels.device)

    normalized, logits = norm_and_logits(kernels.gpu, x, norm, weight, device_count(kernels, 2000))
    assert_near(normalized, F.rms_norm(x, [hidden_size], norm.weight, norm.eps).cpu(), kernels.dtype)
    expected = normalized.cpu().double() @ exact.T + (weight.bias.cpu() if has_bias else 0)
    assert_near(logits, expected, 1e-5)

    for tier in (1, 13, 59, 131):
        few = norm_and_logits(kernels.gpu, x[:tier], norm, weight, device_count(kernels, tier))
        assert same_bits(few.normalized, normalized[:tier]), tier
        assert same_bits(few.logits, logits[:tier]), tier


def check_every_tier(case):
    """Returns some tokens and their outputs."""
    kernels = case.kernels
    x = case.random_tokens(600)
    x[1, : case.num_experts] = 0.5  # a tie among all experts
    residual = torch.randn(600, case.hidden_size)
    whole = case.run(x)
    whole_sum = case.run(x, residual=residual.to(kernels.device))
    assert_near(whole, case.expected(x), kernels.dtype)

    for tier, num_tokens in [(1, 1), (2, 2), (2, 1), (2, 0), (4, 3), (16, 9), (16, 0), (24, 24), (96, 90), (600, 7)]:
        padded = x[:tier].clone()
        padded[num_tokens:] = torch.nan
        out = case.run(padded, num_tokens)
        assert same_bits(out[:num_tokens], whole[:num_tokens]), tier
        assert not out[num_tokens:].any()

        out = case.run(padded, num_tokens, residual=residual[:tier].to(kernels.device))
        assert same_bits(out[:num_tokens], whole_sum[:num_tokens]), tier
        assert same_bits(out[num_tokens:], residual[num_tokens:tier])
    return x, whole
