"""The embedding overlay and M-RoPE, against plain indexing and float64."""

import pytest
import torch

from longstride.kernels.layout import ImageBuffers, Row
from tests.backends import ALL, shared_kernels
from tests.kernels.harness import OpHarness, device_count, same_bits

pytestmark = pytest.mark.parametrize("backend", ALL)

ROWS = [Row(2, 300, 9, 400, 0), Row(0, 70, 1, 5, 1), Row(3, 0, 4, 9, 0)]
NUM_TOKENS = 14
SCALE = 1.25


def test_the_overlay_replaces_only_the_rows_of_real_image_tokens(backend):
    kernels = shared_kernels(backend)
    padded = torch.randn(6, 1104)
    overlay = torch.randn(4, 1030)
    indices = torch.tensor([-1, 3, 0, -1, 2, 1], dtype=torch.int32)
    expected = padded.clone()
    expected[[1, 2], :1030] = overlay[[3, 0]]

    device = kernels.device
    padded = padded.to(device)
    kernels.overlay_embeddings(padded[:, :1030], overlay.to(device), indices.to(device), device_count(kernels, 4))
    assert same_bits(padded.cpu(), expected)


@pytest.mark.parametrize("has_token_offsets", [False, True])
def test_each_frequency_follows_the_position_on_its_axis(backend, has_token_offsets):
    kernels = shared_kernels(backend)
    device = kernels.device
    stage = OpHarness(kernels)
    layout = stage.layout(ROWS)
    inv_freq = torch.rand(11)
    axes = torch.arange(11, dtype=torch.int32) % 3

    slot_offsets = [-40, 1000, -250, 0]
    stage.sequences.rope_offsets.copy_(torch.tensor(slot_offsets))
    positions = []
    for row in ROWS:
        positions += [[row.position + index + slot_offsets[row.slot]] * 3 for index in range(row.length)]
    positions = torch.tensor(positions)
    if has_token_offsets:
        token_offsets = torch.randint(-20, 20, (layout.max_tokens, 3), dtype=torch.int32)
        layout.images = ImageBuffers(None, None, None, token_offsets.to(device))
        positions += token_offsets[:NUM_TOKENS]

    cos_sin = kernels.mrope_cos_sin(inv_freq.to(device), axes.to(device), SCALE, layout)
    angles = (positions[:, axes] * inv_freq).double()
    expected = SCALE * torch.stack([angles.cos(), angles.sin()], dim=1)
    assert torch.allclose(cos_sin[:NUM_TOKENS].cpu().double(), expected, rtol=0, atol=1e-6)


def test_text_gets_the_bits_of_plain_rope(backend):
    kernels = shared_kernels(backend)
    layout = OpHarness(kernels).layout(ROWS)
    zeros = torch.zeros(layout.max_tokens, 3, dtype=torch.int32, device=kernels.device)
    layout.images = ImageBuffers(None, None, None, zeros)
    inv_freq = torch.rand(32).to(kernels.device)
    axes = torch.arange(32, dtype=torch.int32, device=kernels.device) % 3

    multimodal = kernels.mrope_cos_sin(inv_freq, axes, SCALE, layout)
    plain = kernels.rope_cos_sin(inv_freq, SCALE, layout)
    assert same_bits(multimodal[:NUM_TOKENS], plain[:NUM_TOKENS])
