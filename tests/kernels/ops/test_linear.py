"""GEMMs and embeddings in every weight format, against float64 on the weights' exact values."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.layout import Row
from longstride.kernels.weights import Activation, RMSNorm, WeightFormat
from tests.backends import ALL, ISAS, TRITON_ON_GPU, shared_kernels
from tests.kernels.harness import OpHarness, assert_near, device_count, same_bits
from tests.kernels.matrices import KINDS, VARIANT_KINDS, Kind, activated, as_multiplied, random_halves, random_weight

FEW_KINDS = [
    Kind(WeightFormat.FLOAT32),
    Kind(WeightFormat.BFLOAT16),
    Kind(WeightFormat.INT4),
    Kind(WeightFormat.FP8_W8A8, 128),
]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=str)
few_kinds = pytest.mark.parametrize("kind", FEW_KINDS, ids=str)


def kernels_for(backend, format):
    return shared_kernels(backend, torch.bfloat16 if format.quantized else format.dtype)


def swiglu_tolerance(kernels, format):
    return 4e-2 if format.quantized else kernels.dtype


def run_linear(kernels, x, weight, padding=2, **options):
    """Runs `linear` on `x` followed by `padding` rows of NaN, and returns the real rows on the host."""
    dtype = torch.float32 if "norm" in options else kernels.activation_dtype
    nan_rows = torch.full((padding, x.shape[1]), torch.nan)
    padded = torch.cat([x, nan_rows]).to(kernels.device, dtype)
    output = kernels.linear(padded, weight, device_count(kernels, len(x)), **options)
    return output[: len(x)].cpu()


@pytest.mark.parametrize("backend", ALL)
@every_kind
@pytest.mark.parametrize(("num_tokens", "out_features", "in_features"), [(1, 200, 96), (5, 7, 32), (70, 83, 544)])
def test_a_gemm_matches_numpy(backend, kind, num_tokens, out_features, in_features):
    kernels = kernels_for(backend, kind.format)
    if kind.format.quantized:
        in_features += -in_features % max(32, kind.group_size)  # up to a whole group
    else:
        in_features += 3  # floats may have any size
    weight, exact = random_weight(kernels, out_features, in_features, kind.format, group_size=kind.group_size)
    x = torch.randn(num_tokens, in_features).to(kernels.dtype)

    expected = np.einsum("mk,nk->mn", as_multiplied(x, weight).numpy(), exact.numpy())
    assert torch.equal(kernels.unpack(weight).cpu(), exact.float())
    assert_near(run_linear(kernels, x.float(), weight), torch.from_numpy(expected), kernels.dtype)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("kind", VARIANT_KINDS, ids=str)
def test_a_variant_of_a_format_is_unpacked_and_multiplied(backend, kind):
    kernels = kernels_for(backend, kind.format)
    weight, exact = random_weight(kernels, 43, 512, kind.format, group_size=kind.group_size)
    x = torch.randn(14, 512).bfloat16().float()

    assert torch.equal(kernels.unpack(weight).cpu(), exact.float())
    output = run_linear(kernels, x, weight)
    assert_near(output, x.double() @ exact.T, kernels.dtype)
    assert backend == "reference" or same_bits(run_linear(kernels, x[:1], weight), output[:1])


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    "kinds",
    [
        (Kind(WeightFormat.IQ4_NL), Kind(WeightFormat.INT8)),
        (Kind(WeightFormat.BFLOAT16), Kind(WeightFormat.INT4_K, 64)),
    ],
    ids=["packed", "floats"],
)
def test_the_halves_of_a_gated_weight_may_differ_in_format(backend, kinds):
    kernels = shared_kernels(backend, torch.bfloat16)
    weight, exact = random_halves(kernels, 2 * 150, 128, kinds)
    weight.bias = torch.randn(2 * 150).to(kernels.device)
    x = torch.randn(70, 128).bfloat16().float()

    output = run_linear(kernels, x, weight)
    assert_near(output, activated(x.double() @ exact.T + weight.bias.cpu(), weight), 4e-2)
    assert backend == "reference" or same_bits(run_linear(kernels, x[:1], weight), output[:1])


@pytest.mark.parametrize("backend", ALL)
@every_kind
@pytest.mark.parametrize("num_tokens", [1, 19])
def test_fused_norm_swiglu_bias_output_scale_and_residual(backend, kind, num_tokens):
    kernels = kernels_for(backend, kind.format)
    x = torch.randn(num_tokens, 128) * 300
    norm_weight = torch.randn(128)
    before = torch.randn(num_tokens + 2, 64)
    norm = RMSNorm(norm_weight.to(kernels.device), 1e-5)
    normed = F.rms_norm(x, [128], norm_weight, 1e-5).to(kernels.activation_dtype)

    # RMSNorm, bias and SwiGLU
    weight, exact = random_weight(kernels, 2 * 44, 128, kind.format, gated=True, group_size=kind.group_size)
    assert torch.equal(kernels.unpack(weight).cpu(), exact.float())
    weight.bias = torch.randn(2 * 44, device=kernels.device)
    multiplied = as_multiplied(normed, weight)
    gate, up = (multiplied @ exact.T + weight.bias.cpu()).chunk(2, 1)
    assert_near(run_linear(kernels, x, weight, norm=norm), F.silu(gate) * up, swiglu_tolerance(kernels, kind.format))

    # RMSNorm and a float32 result, as in an LM head
    weight, exact = random_weight(kernels, 64, 128, kind.format, group_size=kind.group_size)
    logits = run_linear(kernels, x, weight, norm=norm, out_dtype=torch.float32)
    assert logits.dtype == torch.float32
    assert_near(logits, multiplied @ exact.T, kernels.dtype)

    # Bias, output scale and a strided residual
    weight.bias = torch.randn(64, device=kernels.device)
    weight.output_scale = 0.22
    residual = before.repeat(1, 2).to(kernels.device)[:, 64:]
    output = run_linear(kernels, normed.float(), weight, residual=residual)
    assert torch.equal(output, residual[:num_tokens].cpu())
    expected = 0.22 * (multiplied @ exact.T + weight.bias.cpu())
    assert_near(output - before[:num_tokens], expected, kernels.dtype)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("num_tokens", [1, 19])
def test_an_input_permutation_reorders_the_columns(backend, num_tokens):
    kernels = kernels_for(backend, WeightFormat.INT4_ZEROS)
    weight, stored = random_weight(kernels, 40, 256, WeightFormat.INT4_ZEROS, group_size=128)
    permutation = torch.randperm(256)
    weight.input_permutation = permutation[None].int().to(kernels.device)
    exact = stored[:, permutation.argsort()]

    x = torch.randn(num_tokens, 256).bfloat16().float()
    assert_near(run_linear(kernels, x, weight), x.double() @ exact.T, kernels.dtype)

    norm_weight = torch.randn(256)
    norm = RMSNorm(norm_weight.to(kernels.device), 1e-5)
    normed = F.rms_norm(x, [256], norm_weight, 1e-5).double()
    assert_near(run_linear(kernels, x, weight, norm=norm), normed @ exact.T, kernels.dtype)


@pytest.mark.parametrize("backend", ALL)
@few_kinds
def test_a_swiglu_limit_clamps_the_gate_from_above_and_up_from_both_sides(backend, kind):
    kernels = kernels_for(backend, kind.format)
    weight, exact = random_weight(kernels, 2 * 44, 128, kind.format, gated=True, group_size=kind.group_size)
    x = 3 * torch.randn(19, 128).to(kernels.dtype)
    weight.swiglu_limit = 1.5
    weight.bias = torch.randn(2 * 44).to(kernels.device)

    gate, up = (as_multiplied(x, weight) @ exact.T + weight.bias.cpu()).chunk(2, 1)
    expected = F.silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5)
    assert_near(run_linear(kernels, x.float(), weight), expected, swiglu_tolerance(kernels, kind.format))


@pytest.mark.parametrize("backend", ALL)
@few_kinds
@pytest.mark.parametrize(("num_matrices", "out_features", "in_features"), [(3, 24, 128), (2, 80, 2048)])
def test_a_grouped_gemm_gives_each_matrix_its_part_of_a_row(backend, kind, num_matrices, out_features, in_features):
    kernels = kernels_for(backend, kind.format)
    weight, exact = random_weight(
        kernels, out_features, in_features, kind.format, group_size=kind.group_size, num_experts=num_matrices
    )
    weight.output_scale = 0.5
    x = torch.randn(37, num_matrices * in_features).to(kernels.dtype).float()

    inputs = as_multiplied(x, weight).view(37, num_matrices, in_features)
    matrices = exact.view(num_matrices, out_features, in_features)
    expected = 0.5 * torch.einsum("rmk,mnk->rmn", inputs, matrices).flatten(1)
    output = run_linear(kernels, x, weight)
    assert_near(output, expected, kernels.dtype)

    if backend != "reference":
        assert same_bits(run_linear(kernels, x[5:6], weight, padding=0), output[5:6])

    residual = torch.ones(5, num_matrices * out_features, device=kernels.device)
    assert_near(run_linear(kernels, x[:3], weight, residual=residual) - 1, expected[:3], kernels.dtype)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@every_kind
def test_a_token_keeps_its_bits_in_any_batch(backend, kind):
    kernels = kernels_for(backend, kind.format)
    in_features = 1184 if kind.group_size <= 32 else 1152
    weight, _ = random_weight(kernels, 2 * 200, in_features, kind.format, gated=True, group_size=kind.group_size)
    norm = RMSNorm(torch.randn(in_features, device=kernels.device), 1e-6)
    x = torch.randn(2050, in_features)
    whole = run_linear(kernels, x, weight, norm=norm)

    batches = [(0, 1, 0), (2049, 1, 300), (5, 2, 0), (11, 3, 1), (700, 7, 9), (99, 33, 0), (3, 130, 5)]
    for start, num_tokens, padding in batches:
        tokens = slice(start, start + num_tokens)
        assert same_bits(run_linear(kernels, x[tokens], weight, padding, norm=norm), whole[tokens])


@pytest.mark.parametrize("backend", ALL)
@every_kind
def test_an_embedding_reads_the_packed_rows(backend, kind):
    kernels = kernels_for(backend, kind.format)
    stage = OpHarness(kernels, vocab_size=77)
    hidden_size = 96 if kind.group_size <= 32 else 384
    weight, exact = random_weight(kernels, 77, hidden_size, kind.format, group_size=kind.group_size)
    weight.output_scale = 12.0
    layout = stage.layout([Row(1, 4, 30, 50, 0)])

    embeddings = kernels.embed(weight, layout.input_ids, layout.num_tokens)

    token_ids = stage.sequences.tokens[1, 4:34].cpu()
    assert torch.equal(embeddings[:30].cpu(), 12 * exact.float()[token_ids])


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("activation", "gated"), [(Activation.GELU_TANH, True), (Activation.GELU_TANH, False), (Activation.RELU2, False)]
)
def test_an_activation_follows_the_bias(backend, activation, gated):
    kernels = kernels_for(backend, WeightFormat.BFLOAT16)
    weight, exact = random_weight(kernels, 2 * 44, 128, WeightFormat.BFLOAT16, gated=gated)
    weight.activation = activation
    weight.bias = torch.randn(2 * 44).to(kernels.device)
    x = 3 * torch.randn(5, 128).to(kernels.dtype)

    expected = activated(as_multiplied(x, weight) @ exact.T + weight.bias.cpu(), weight)
    assert_near(run_linear(kernels, x.float(), weight), expected, swiglu_tolerance(kernels, weight.format))
