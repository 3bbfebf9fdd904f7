"""Expands the words of a grid format to 4-bit codebook indices and sub-scales, as `kernels.grids` describes.

Thread 4r + c expands its own word of each of rows r and r + 8: weights 2c and 2c + 1 of the four octets.
"""

import triton.language as tl

from longstride.kernels.triton.gemm.weight_arg import PANEL_N
from longstride.kernels.triton.primitives import device_function


@device_function
def load_indices(w, word_ptrs, mask, stored_bytes):
    """Returns words of eight indices, as [panels, fragments, r c h].

    `stored_bytes` holds the format's sub-scale bytes in that shape, or is None if it has none.
    """
    place = tl.arange(0, 64)[None, None, :]
    c = place // 2 % 4
    row_ptrs = word_ptrs + (place // 8 * 2 + place % 2)
    point_word = c // 2 if w.BITS == 3 else 0
    other: tl.constexpr = None if mask is None else 0
    points = tl.load(row_ptrs + point_word * PANEL_N, mask, other)
    signs = tl.load(row_ptrs + (w.BITS - 1) * PANEL_N, mask, other)

    if w.NUM_SUB_SCALES < 2:
        parities = _byte_parities(signs)
        signs ^= parities << 7

    ranks = 0
    for p in tl.static_range(4):
        point = (points >> (8 * p)) & 0xFF
        if w.NUM_SUB_SCALES == 1:
            point |= ((parities >> (8 * p)) & 1) << 8
        elif w.NUM_SUB_SCALES == 2:
            point |= (stored_bytes >> (2 * p + point_word)) & (0x100 if w.BITS == 3 else 0x300)
        pair = tl.load(w.grid + 2 * point + (c % 2 if w.BITS == 3 else c // 2))
        ranks |= pair.to(tl.int32) << (8 * p)
    if w.BITS == 2:
        ranks = (ranks >> (c % 2 * 2)) & 0x33333333
    return ranks | ((signs << (3 - c)) & tl.cast(0x88888888, tl.int32))


@device_function
def expand_sub_scales(w, stored):
    """Returns words with a sub-scale in each of their two low bytes, from sub-scale bytes or else words of signs."""
    if w.NUM_SUB_SCALES == 0:
        nibbles = ((_byte_parities(stored) * 0x01020408) >> 24) * 0x101
    else:
        nibbles = (stored & 0xF) | ((stored & 0xF0) << 4)
    return 2 * nibbles + 0x101


@device_function
def _byte_parities(words):
    words ^= words >> 4
    words ^= words >> 2
    return (words ^ (words >> 1)) & 0x01010101
