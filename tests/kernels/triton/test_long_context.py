"""Positions at which attention's splits wrap around, and caches whose offsets need 64 bits."""

import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.layout import Row
from tests.backends import shared_kernels
from tests.kernels.harness import Stage, assert_near, same_bits
from tests.kernels.test_gdn import Recurrence

pytestmark = pytest.mark.gpu


def check_attention(stage, cache, heads, position):
    """Three generated tokens from `position` on, in one row and in three steps."""
    kernels, (_, kv_heads, page, size) = stage.kernels, cache.keys.shape
    pages = stage.sequences.page_table[0].long()
    k, v = torch.randn(2, kv_heads, len(pages) * page, size, device=kernels.device).to(kernels.dtype)
    k[:, position + 3 :] = v[:, position + 3 :] = torch.nan
    cache.keys[pages], cache.values[pages] = (x.unflatten(1, (-1, page)).transpose(0, 1) for x in (k, v))
    q = torch.randn(3, heads, size, device=kernels.device).to(kernels.dtype)

    together = kernels.paged_attention(q, cache, 0.2, stage.layout([Row(0, position, 3, 1, 0)], 3))
    for i in range(3):
        alone = kernels.paged_attention(q[i : i + 1], cache, 0.2, stage.layout([Row(0, position + i, 1, 1, 0)], 1))
        assert same_bits(alone[0], together[i])
        seen = (x[:, : position + i + 1].double() for x in (k, v))
        expected = F.scaled_dot_product_attention(q[i].double().view(kv_heads, -1, size), *seen, scale=0.2)
        assert_near(alone, expected.view(1, -1).cpu(), kernels.dtype)


def test_a_row_across_the_point_where_the_splits_wrap():
    from longstride.kernels.triton.attention.decode import PARTITION_SIZE, num_kv_splits

    wrap = PARTITION_SIZE * num_kv_splits(1)
    stage = Stage(shared_kernels("triton"), slots=1, context=wrap + 64)
    check_attention(stage, stage.kernels.new_kv_cache(stage.pages, 1, 16), heads=2, position=wrap - 1)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("kv_heads", [2, 4])
def test_140k_tokens_at_the_far_end_of_a_huge_cache(kv_heads):
    stage = Stage(shared_kernels("triton", torch.bfloat16), slots=1, context=140_032)
    skipped = 2**31 // (stage.kernels.page_size * kv_heads * 256)
    stage.sequences.page_table += skipped
    cache = stage.kernels.new_kv_cache(skipped + stage.pages, kv_heads, 256)
    check_attention(stage, cache, heads=4 * kv_heads, position=140_001)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("shape", [(1, 2, 32, 16), (1, 1, 256, 256)], ids=str)
def test_a_state_past_two_to_the_31_elements(shape):
    layer = Recurrence(shared_kernels("triton", torch.bfloat16), *shape)
    far_apart = torch.empty(4, 2**31 // 3 // 16 * 16 + 16, device=layer.stage.kernels.device)
    layer.stage.poisoned = lambda *size: far_apart[:, : torch.Size(size[1:]).numel()].view(size).fill_(torch.nan)
    layer.check(3, layer.run([[Row(3, 0, 70, 70, 0)], [Row(3, 70, 2, 70, 0)]])[3])
