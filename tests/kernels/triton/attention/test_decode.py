"""Decode attention at positions where its splits wrap around, and in caches whose offsets need 64 bits."""

import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.layout import Row
from tests.backends import shared_kernels
from tests.kernels.harness import OpHarness, assert_near, same_bits

pytestmark = pytest.mark.gpu

NUM_TOKENS = 3
SCALE = 0.2


def decode_row(position, length):
    return Row(slot=0, position=position, length=length, prompt_length=1, num_outputs=0)


def fill_cache(stage, cache, num_positions):
    """Gives slot 0 random vectors at its first positions and NaN after them, and returns all of them by head."""
    kernels = stage.kernels
    _, num_kv_heads, page_size, head_dim = cache.shape
    pages = stage.sequences.page_table[0].long()
    vectors = torch.randn(num_kv_heads, len(pages) * page_size, head_dim, device=kernels.device).to(kernels.dtype)
    vectors[:, num_positions:] = torch.nan
    cache[pages] = vectors.unflatten(1, (-1, page_size)).transpose(0, 1)
    return vectors


def check_decode(stage, kv_cache, num_heads, position):
    """Checks that tokens from `position` on match PyTorch, and have the same bits in one row as in a step each."""
    kernels = stage.kernels
    k = fill_cache(stage, kv_cache.keys, position + NUM_TOKENS)
    v = fill_cache(stage, kv_cache.values, position + NUM_TOKENS)
    num_kv_heads, _, head_dim = k.shape
    q = torch.randn(NUM_TOKENS, num_heads, head_dim, device=kernels.device).to(kernels.dtype)

    layout = stage.layout([decode_row(position, NUM_TOKENS)], NUM_TOKENS)
    together = kernels.paged_attention(q, kv_cache, SCALE, layout)

    for i in range(NUM_TOKENS):
        layout = stage.layout([decode_row(position + i, 1)], 1)
        alone = kernels.paged_attention(q[i : i + 1], kv_cache, SCALE, layout)
        assert same_bits(alone[0], together[i])

        num_keys = position + i + 1
        grouped_q = q[i].double().view(num_kv_heads, -1, head_dim)
        visible_k = k[:, :num_keys].double()
        visible_v = v[:, :num_keys].double()
        expected = F.scaled_dot_product_attention(grouped_q, visible_k, visible_v, scale=SCALE)
        assert_near(alone, expected.view(1, -1).cpu(), kernels.dtype)


def test_a_row_may_cross_the_position_where_the_splits_wrap_around():
    from longstride.kernels.triton.attention.decode import PARTITION_SIZE, num_kv_splits  # Triton is optional

    wrap_position = PARTITION_SIZE * num_kv_splits(num_kv_heads=1)
    stage = OpHarness(shared_kernels("triton"), num_slots=1, max_model_len=wrap_position + 64)
    kv_cache = stage.kernels.new_kv_cache(stage.num_pages, num_kv_heads=1, head_dim=16)
    check_decode(stage, kv_cache, num_heads=2, position=wrap_position - 1)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("num_kv_heads", [2, 4])
def test_140k_tokens_may_lie_past_2_to_the_31_elements_of_the_cache(num_kv_heads):
    head_dim = 256
    stage = OpHarness(shared_kernels("triton", torch.bfloat16), num_slots=1, max_model_len=140_032)
    page_elements = stage.kernels.page_size * num_kv_heads * head_dim
    num_skipped_pages = 2**31 // page_elements
    stage.sequences.page_table += num_skipped_pages

    kv_cache = stage.kernels.new_kv_cache(num_skipped_pages + stage.num_pages, num_kv_heads, head_dim)
    check_decode(stage, kv_cache, num_heads=4 * num_kv_heads, position=140_001)
