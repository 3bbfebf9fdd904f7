"""Looks up codebook indices in registers, with byte permutations.

A codebook is a compile-time constant: an integer of 16 bytes, of which byte i is entry i plus CODEBOOK_ZERO. So the
results are pairs of unsigned 8-bit codes, which `convert_pairs` takes as it does those of int8.
"""

import triton
import triton.language as tl

from longstride.kernels.triton.primitives import device_function, on_nvidia

CODEBOOK_ZERO = tl.constexpr(128)

_BYTE_PAIR_MASK = tl.constexpr(0x00FF00FF)


@device_function
def look_up_words(words, CODEBOOK: tl.constexpr):
    """Turns each word of eight 4-bit indices, [panels, fragments, words], into four pairs on a new last axis."""
    even = _look_up_nibbles(words, CODEBOOK)[:, :, :, None]
    odd = _look_up_nibbles(words >> 16, CODEBOOK)[:, :, :, None]
    selectors = 0x400 + 0x101 * tl.arange(0, 4)  # byte p of each goes to the low byte of a half
    return _permute_bytes(even, odd, selectors) & _BYTE_PAIR_MASK


@device_function
def look_up_pairs(pairs, CODEBOOK: tl.constexpr):
    """Looks up pairs of 3-bit indices."""
    return _look_up_eight(pairs | (pairs >> 8), CODEBOOK, FIRST_WORD=0) & _BYTE_PAIR_MASK


@device_function
def _look_up_nibbles(words, CODEBOOK: tl.constexpr):
    """Returns a byte for each of the low four nibbles. Their highest bit chooses between the codebook's halves."""
    selectors = words & 0x7777
    from_low_half = _look_up_eight(selectors, CODEBOOK, FIRST_WORD=0)
    from_high_half = _look_up_eight(selectors, CODEBOOK, FIRST_WORD=2)
    return _permute_bytes(from_low_half, from_high_half, (words >> 1) & 0x4444 | 0x3210)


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
    """Byte i of the result is the one of the eight in `low` and `high` that nibble i selects. Nibbles are below 8."""
    if on_nvidia(8):
        PRMT: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(PRMT, "=r,r,r,r", [low, high, selectors], tl.int32, is_pure=True, pack=1)
    else:
        result = 0
        for i in tl.static_range(4):
            selector = selectors >> (4 * i)
            word = tl.where((selector & 4) == 0, low, high)
            result |= ((word >> ((selector & 3) * 8)) & 0xFF) << (8 * i)
    return result
