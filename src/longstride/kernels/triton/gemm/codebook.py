"""Looks up codebook indices in registers, with byte permutations.

A codebook is a compile-time constant: an integer of 16 bytes, of which byte i is the magnitude of entry i. The first
eight entries are negative and the others positive. The results are pairs of unsigned 8-bit codes, each an entry plus
CODEBOOK_ZERO, which `convert_pairs` takes as it does those of int8.
"""

import triton
import triton.language as tl

from longstride.kernels.triton.primitives import device_function, on_nvidia

CODEBOOK_ZERO = tl.constexpr(128)


@device_function
def look_up_words(words, CODEBOOK: tl.constexpr):
    """Turns each word of eight 4-bit indices, [panels, fragments, words], into four pairs on a new last axis."""
    pair = tl.arange(0, 4)  # two pairs share each lookup, which the compiler makes once
    halves = words[:, :, :, None] >> (pair // 2 * 16)
    flipped_halves = (words ^ tl.cast(0x88888888, tl.int32))[:, :, :, None] >> (pair // 2 * 16)

    # A nibble of 8 or more selects 0, so each index finds its entry in just one of the two.
    negative = _look_up_eight(halves, CODEBOOK, FIRST_WORD=0)
    positive = _look_up_eight(flipped_halves, CODEBOOK, FIRST_WORD=2)
    codes = positive - negative + tl.cast(CODEBOOK_ZERO * 0x01010101, tl.int32)
    return _permute_bytes(codes, tl.full(codes.shape, 0, tl.int32), 0x4140 + pair % 2 * 0x202)


@device_function
def _look_up_eight(selectors, CODEBOOK: tl.constexpr, FIRST_WORD: tl.constexpr):
    low = tl.full(selectors.shape, _int32_word(CODEBOOK, FIRST_WORD), tl.int32)
    high = tl.full(selectors.shape, _int32_word(CODEBOOK, FIRST_WORD + 1), tl.int32)
    return _permute_bytes(low, high, selectors)


@triton.constexpr_function
def _int32_word(number, index):
    word = (number >> (32 * index)) % 2**32
    return word - 2**32 if word >= 2**31 else word


@device_function
def _permute_bytes(low, high, selectors):
    """Byte i of the result is the one of the eight in `low` and `high` that nibble i selects.

    A nibble of 8 or more gives 0, provided that the byte which its other bits select is below 128.
    """
    if on_nvidia(8):
        PRMT: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(PRMT, "=r,r,r,r", [low, high, selectors], tl.int32, is_pure=True, pack=1)
    else:
        result = 0
        for i in tl.static_range(4):
            selector = selectors >> (4 * i)
            word = tl.where((selector & 4) == 0, low, high)
            word = tl.where((selector & 8) == 0, word, 0)
            result |= ((word >> ((selector & 3) * 8)) & 0xFF) << (8 * i)
    return result
