"""A vision tower's ops, against their definitions in float64."""

import pytest
import torch

from tests.backends import ALL, shared_kernels

pytestmark = [
    pytest.mark.parametrize("backend", ALL),
    pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)]),
]

NUM_HEADS = 2
BLOCK_SIZE = 100


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("has_bias", "has_addend"), [(False, False), (True, True)])
def test_the_norm_is_a_layer_norm_if_it_has_a_bias(backend, dtype, tolerance, has_bias, has_addend):
    kernels = shared_kernels(backend)
    x = 1 + torch.randn(5, 144)
    weight, bias = torch.randn(2, 144)
    device_bias = bias.to(kernels.device) if has_bias else None
    addend = torch.randn(5, 144, dtype=dtype)
    device_addend = addend.to(kernels.device) if has_addend else None
    residual = x.to(kernels.device, copy=True)
    out = kernels.vision_norm(residual, device_addend, weight.to(kernels.device), device_bias, 0.01, dtype)

    x += has_addend * addend
    assert torch.equal(residual.cpu(), x)
    centered = x.double() - has_bias * x.double().mean(1, keepdim=True)
    expected = centered / (centered.square().mean(1, keepdim=True) + 0.01).sqrt() * weight + has_bias * bias
    assert out.dtype == dtype
    assert_close(out, expected, tolerance)


@pytest.mark.parametrize(
    ("head_dim", "num_patches", "has_rope"), [(72, 150, True), (64, 128, False), (128, 52, True), (24, 4, True)]
)
def test_each_block_of_patches_attends_to_the_whole_image(backend, dtype, tolerance, head_dim, num_patches, has_rope):
    kernels = shared_kernels(backend, dtype)
    projected = torch.randn(num_patches, 3, NUM_HEADS, head_dim).to(dtype)
    angles = has_rope * torch.randn(num_patches, head_dim // 2)
    cos_sin = torch.stack([angles.cos(), angles.sin()], dim=1).to(kernels.device)

    attention = kernels.new_vision_attention(num_patches, NUM_HEADS, head_dim, dtype)
    blocks = [slice(start, start + BLOCK_SIZE) for start in range(0, num_patches, BLOCK_SIZE)]
    for block in blocks:
        attention.store(block, projected[block].flatten(1).to(kernels.device), cos_sin[block] if has_rope else None)
    out = torch.cat([attention.attend(block) for block in blocks])

    pairs = torch.complex(*projected.double().permute(1, 2, 0, 3).chunk(2, dim=-1))
    pairs[:2] *= torch.exp(1j * angles.double())
    q, k, v = torch.cat([pairs.real, pairs.imag], dim=-1)
    expected = (q @ k.mT / head_dim**0.5).softmax(-1) @ v
    assert_close(out, expected.transpose(0, 1).flatten(1), tolerance)


@pytest.mark.parametrize("activation", [None, "gelu_pytorch_tanh"])
def test_a_linear_layer_applies_its_bias_and_then_its_activation(backend, dtype, tolerance, activation):
    kernels = shared_kernels(backend, dtype)
    x = torch.randn(37, 144).to(dtype)
    weight = (torch.randn(80, 144) / 12).to(dtype)
    bias = torch.randn(80).to(dtype).float()
    out = kernels.new_vision_gemm(weight.to(kernels.device), bias.to(kernels.device))(x.to(kernels.device), activation)

    expected = x.double() @ weight.double().T + bias
    if activation:
        expected *= torch.sigmoid((8 / torch.pi) ** 0.5 * (expected + 0.044715 * expected**3))
    assert_close(out, expected, tolerance)
