"""The Hopper GEMMs in every tier's tile, against float64 and against the Triton kernels."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import Activation, RMSNorm, WeightFormat
from tests.kernels.harness import assert_near, device_count, same_bits
from tests.kernels.hopper.on_hopper import hopper_kernels
from tests.kernels.matrices import Kind, as_multiplied, random_weight

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]

BLOCK_FP8 = Kind(WeightFormat.FP8_W8A8, 128)
KINDS = [
    BLOCK_FP8,
    Kind(WeightFormat.BFLOAT16),
    Kind(WeightFormat.FLOAT16),
    Kind(WeightFormat.INT4, 128),
    Kind(WeightFormat.INT4_ZEROS, 32),
]
# Each is a tier and its live tokens.
TIERS = [(1, 1), (8, 5), (16, 16), (24, 17), (64, 64), (128, 100), (256, 129), (1024, 3), (2200, 2200)]
MAX_TOKENS = 2200


def block_fp8_weight(kernels, out_features, in_features, gated):
    """Returns a weight with one scale for each block of 128 by 128, and its exact values."""
    values = torch.randn(out_features, in_features).to(torch.float8_e4m3fn)
    block_scales = (0.5 + torch.rand(-(-out_features // 128), in_features // 128)) * in_features**-0.5
    scales = block_scales.repeat_interleave(128, dim=0)[:out_features]
    weight = kernels.new_weight(out_features, in_features, WeightFormat.FP8_W8A8, gated, 128)
    kernels.pack(weight, 0, values.to(kernels.device), scales.to(kernels.device))
    return weight, values.double() * scales.double().repeat_interleave(128, dim=1)


def run_linear(kernels, x, weight, tier, num_tokens, residual=None, norm=None):
    """Returns the live rows of a tier whose padding is NaN."""
    padded = x[:tier].clone()
    padded[num_tokens:] = torch.nan
    out = None if residual is None else residual[:tier].clone()
    out = kernels.linear(padded, weight, device_count(kernels, num_tokens), norm=norm, residual=out)
    if residual is not None:
        assert torch.equal(out[num_tokens:], residual[num_tokens:tier])
    return out[:num_tokens]


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(
    ("out_features", "in_features", "epilogue"),
    [
        (17_152, 768, "swiglu"),
        (8224, 1024, "plain"),
        (2080, 2048, "residual"),
        (5120, 2048, "plain"),
        (288, 2048, "plain"),
    ],
)
def test_every_tier_is_right_and_gives_the_same_bits(kind, out_features, in_features, epilogue):
    from longstride.kernels.triton import TritonKernels

    kernels = hopper_kernels(torch.float16 if kind.format is WeightFormat.FLOAT16 else torch.bfloat16)
    gated = epilogue == "swiglu"
    if kind is BLOCK_FP8:
        weight, exact = block_fp8_weight(kernels, out_features, in_features, gated)
        assert kernels._is_block_fp8(weight)
    else:
        weight, exact = random_weight(kernels, out_features, in_features, kind.format, gated, kind.group_size)
    x = torch.randn(MAX_TOKENS, in_features).to(kernels.device, kernels.dtype)
    residual = torch.randn(MAX_TOKENS, out_features, device=kernels.device) if epilogue == "residual" else None

    expected = as_multiplied(x.cpu(), weight).to(kernels.device) @ exact.to(kernels.device).T
    if gated:
        gate, up = expected.chunk(2, dim=1)
        expected = F.silu(gate) * up
    if residual is not None:
        expected += residual

    whole = run_linear(kernels, x, weight, MAX_TOKENS, MAX_TOKENS, residual)
    assert_near(whole, expected.cpu(), kernels.dtype)
    for tier, num_tokens in TIERS:
        assert same_bits(run_linear(kernels, x, weight, tier, num_tokens, residual), whole[:num_tokens]), tier
    if kind is not BLOCK_FP8:
        triton = TritonKernels(kernels.dtype, kernels.device)
        assert same_bits(run_linear(triton, x, weight, MAX_TOKENS, MAX_TOKENS, residual), whole)


def test_a_16_bit_weight_whose_k_is_split_gives_the_same_bits_in_every_tier():
    test_every_tier_is_right_and_gives_the_same_bits(Kind(WeightFormat.BFLOAT16), 1536, 2048, "residual")


@pytest.mark.parametrize("num_matrices", [3, 20])
def test_a_grouped_fp8_gemm_has_the_bits_of_its_matrices_alone(num_matrices):
    kernels = hopper_kernels()
    matrices = [block_fp8_weight(kernels, 256, 384, gated=False)[0] for _ in range(num_matrices)]
    data = torch.cat([matrix.data for matrix in matrices])
    scales = torch.cat([matrix.scales for matrix in matrices])
    grouped = replace(matrices[0], data=data, scales=scales, num_experts=num_matrices)
    assert kernels._is_block_fp8(grouped)
    x = torch.randn(1024, num_matrices * 384).to(kernels.device, kernels.dtype)

    parts = zip(x.chunk(num_matrices, dim=1), matrices, strict=True)
    expected = torch.cat([run_linear(kernels, part, matrix, 1024, 1024) for part, matrix in parts], dim=1)
    for tier, num_tokens in [(1, 1), (16, 9), (64, 64), (1024, 1000)]:
        assert same_bits(run_linear(kernels, x, grouped, tier, num_tokens), expected[:num_tokens]), tier


@pytest.mark.parametrize(
    ("format", "activation", "gated", "has_bias"),
    [
        (WeightFormat.BFLOAT16, Activation.IDENTITY, False, True),
        (WeightFormat.BFLOAT16, Activation.RELU2, False, False),
        (WeightFormat.BFLOAT16, Activation.SWIGLU_OAI, True, True),
        (WeightFormat.INT4, Activation.GELU_TANH, True, False),
    ],
    ids=str,
)
def test_a_bias_and_an_activation_give_the_bits_of_triton(format, activation, gated, has_bias):
    from longstride.kernels.triton import TritonKernels

    kernels = hopper_kernels()
    weight, _ = random_weight(kernels, 352, 768, format, gated, 128)
    weight.activation = activation
    weight.bias = torch.randn(352, device=kernels.device) if has_bias else None
    x = torch.randn(200, 768).to(kernels.device, kernels.dtype)

    expected = run_linear(TritonKernels(kernels.dtype, kernels.device), x, weight, 200, 200)
    for tier, num_tokens in [(8, 5), (200, 199)]:
        assert same_bits(run_linear(kernels, x, weight, tier, num_tokens), expected[:num_tokens]), tier


def test_an_fp8_gemm_limits_its_swiglu_in_every_tier():
    kernels = hopper_kernels()
    weight, exact = block_fp8_weight(kernels, 512, 256, gated=True)
    weight.swiglu_limit = 0.5
    assert kernels._is_block_fp8(weight)
    x = torch.randn(128, 256).to(kernels.device, kernels.dtype)

    gate, up = (as_multiplied(x.cpu(), weight) @ exact.T).chunk(2, dim=1)
    whole = run_linear(kernels, x, weight, 128, 128)
    assert_near(whole, F.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5), kernels.dtype)
    assert same_bits(run_linear(kernels, x, weight, 8, 5), whole[:5])


def test_the_norm_that_is_fused_with_fp8_rounding_is_right_in_every_tier():
    kernels = hopper_kernels()
    weight, exact = block_fp8_weight(kernels, 512, 640, gated=False)
    x = 3 * torch.randn(MAX_TOKENS, 640, device=kernels.device)
    norm = RMSNorm(1 + 0.3 * torch.randn(640, device=kernels.device), 1e-6)

    whole = run_linear(kernels, x, weight, MAX_TOKENS, MAX_TOKENS, norm=norm)
    normalized = F.rms_norm(x, [640], norm.weight, norm.eps).to(kernels.dtype)
    assert_near(whole, as_multiplied(normalized.cpu(), weight) @ exact.T, kernels.dtype)
    for tier, num_tokens in TIERS:
        assert same_bits(run_linear(kernels, x, weight, tier, num_tokens, norm=norm), whole[:num_tokens]), tier


@pytest.mark.parametrize("has_residual", [False, True])
def test_an_mlp_that_rounds_in_its_first_epilogue_has_the_bits_of_two_linears(has_residual):
    from longstride.kernels.hopper import gemm_tiles

    kernels = hopper_kernels()
    gate_up, _ = block_fp8_weight(kernels, 8448, 256, gated=True)
    down, _ = block_fp8_weight(kernels, 256, 4224, gated=False)
    assert gemm_tiles.many_token_tile(kernels.gpu.num_sms, 2048, gate_up).features == 256
    x = torch.randn(2048, 256, device=kernels.device)
    norm = RMSNorm(torch.ones(256, device=kernels.device), 1e-6)
    num_tokens = device_count(kernels, 1999)

    def run(mlp):
        residual = x.clone() if has_residual else None
        return mlp(kernels, x, gate_up, down, num_tokens, norm=norm, residual=residual)[:1999]

    assert same_bits(run(type(kernels).mlp), run(Kernels.mlp))


@pytest.mark.parametrize("kind", [BLOCK_FP8, Kind(WeightFormat.INT4, 128)], ids=str)
def test_a_narrow_gemm_that_runs_beside_a_wide_one_is_right_in_every_tier(kind):
    kernels = hopper_kernels()
    if kind is BLOCK_FP8:
        wide, _ = block_fp8_weight(kernels, 8192, 2048, gated=False)
    else:
        wide, _ = random_weight(kernels, 8192, 2048, kind.format, False, kind.group_size)
    narrow, exact = random_weight(kernels, 97, 2048, WeightFormat.BFLOAT16)
    x = 3 * torch.randn(256, 2048, device=kernels.device)
    norm = RMSNorm(1 + 0.3 * torch.randn(2048, device=kernels.device), 1e-6)

    def run(tier):
        return kernels.merged_linear(x[:tier], [wide, narrow], device_count(kernels, tier), norm=norm)

    whole_wide, whole_narrow = run(256)
    normalized = F.rms_norm(x, [2048], norm.weight, norm.eps).to(kernels.dtype)
    assert_near(whole_narrow, normalized.cpu().double() @ exact.T, kernels.dtype)
    assert same_bits(whole_wide, run_linear(kernels, x, wide, 256, 256, norm=norm))
    for tier in (1, 4, 16, 32):
        wide_out, narrow_out = run(tier)
        assert same_bits(wide_out, whole_wide[:tier])
        assert same_bits(narrow_out, whole_narrow[:tier])


def test_a_weight_that_is_packed_again_takes_its_new_scales():
    kernels = hopper_kernels()
    weight, _ = block_fp8_weight(kernels, 256, 256, gated=False)
    x = torch.randn(4, 256).to(kernels.device, kernels.dtype)
    run_linear(kernels, x, weight, 4, 4)

    ones = torch.ones(256, 256, device=kernels.device)
    kernels.pack(weight, 0, ones.to(torch.float8_e4m3fn), 2 * ones[:, :2])
    expected = as_multiplied(x.cpu(), weight) @ (2 * ones.double().cpu())
    assert_near(run_linear(kernels, x, weight, 4, 4), expected.cpu(), kernels.dtype)


@pytest.mark.parametrize("kind", [BLOCK_FP8, Kind(WeightFormat.INT4, 128)], ids=str)
@pytest.mark.parametrize("tier", [1, 16, 64])
def test_a_ring_that_wraps_many_times_gives_the_same_bits_on_every_run(kind, tier):
    """TMA refills a stage as soon as it is released, which shows any load from it that was still on its way."""
    kernels = hopper_kernels()
    weight = kernels.new_weight(20_480, 8192, kind.format, False, kind.group_size)
    weight.data.view(torch.uint8).random_(100)
    weight.scales.copy_(torch.rand(1, weight.scales.shape[1], 1))
    x = torch.randn(tier, 8192).to(kernels.device, kernels.dtype)

    outputs = [kernels.linear(x, weight, device_count(kernels, tier)) for _ in range(30)]
    assert all(same_bits(output, outputs[0]) for output in outputs)
