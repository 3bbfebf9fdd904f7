"""A vision tower's ops, against their definitions in float64."""

import pytest
import torch

from tests.backends import TRITON, shared_kernels

pytestmark = [
    pytest.mark.parametrize("backend", ["reference", TRITON]),
    pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)]),
]

NUM_HEADS = 2
NUM_PATCHES = 150
BLOCK = slice(12, 52)


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_norm_is_a_layer_norm_if_it_has_a_bias(backend, dtype, tolerance, has_bias):
    kernels = shared_kernels(backend)
    x = 1 + torch.randn(5, 144)
    weight, bias = torch.randn(2, 144)
    device_bias = bias.to(kernels.device) if has_bias else None
    out = kernels.vision_norm(x.to(kernels.device), weight.to(kernels.device), device_bias, 0.01, dtype)

    centered = x.double() - has_bias * x.double().mean(1, keepdim=True)
    expected = centered / (centered.square().mean(1, keepdim=True) + 0.01).sqrt() * weight + has_bias * bias
    assert out.dtype == dtype
    assert_close(out, expected, tolerance)


@pytest.mark.parametrize("has_rope", [False, True])
def test_the_split_rotates_queries_and_keys_and_writes_only_its_patches(backend, dtype, tolerance, has_rope):
    kernels = shared_kernels(backend)
    projected = torch.randn(40, 3, NUM_HEADS, 72).to(dtype)
    angles = has_rope * torch.randn(40, 36)
    cos_sin = torch.stack([angles.cos(), angles.sin()], dim=1).to(kernels.device) if has_rope else None
    qkv = torch.zeros(3, NUM_HEADS, NUM_PATCHES, 72, dtype=dtype, device=kernels.device)
    kernels.vision_split_qkv(projected.flatten(1).to(kernels.device), cos_sin, qkv[:, :, BLOCK])

    pairs = torch.complex(*projected.double().permute(1, 2, 0, 3).chunk(2, dim=-1))
    pairs[:2] *= torch.exp(1j * angles.double())
    expected = torch.zeros(qkv.shape, dtype=torch.float64)
    expected[:, :, BLOCK] = torch.cat([pairs.real, pairs.imag], dim=-1)
    assert_close(qkv, expected, tolerance)


@pytest.mark.parametrize(("head_dim", "num_patches"), [(72, NUM_PATCHES), (64, 128), (128, 53)])
def test_a_block_of_queries_attends_to_every_key(backend, dtype, tolerance, head_dim, num_patches):
    kernels = shared_kernels(backend)
    qkv = torch.randn(3, NUM_HEADS, num_patches, head_dim).to(dtype)
    q, k, v = qkv.to(kernels.device)
    out = kernels.vision_attention(q[:, BLOCK], k, v)

    q, k, v = qkv.double()
    expected = (q[:, BLOCK] @ k.mT / head_dim**0.5).softmax(-1) @ v
    assert_close(out, expected.transpose(0, 1).flatten(1), tolerance)
