"""How the fragment layout (see `packing`) stores the eight MXFP4 codes that a thread has of one row, in one word.

An *aligned* pair has its two codes where two bfloat16 numbers have their signs, the last two bits of their exponents
and the first of their fractions. It then reads as the two values, times 2^-126. The word holds four such pairs, each
rotated so that they interlock, and a rotation and a mask bring one back. No four rotations fill a word, so the last
pair's fraction bits have a rotation of their own.

Rotations here are to the left, and lead from the word to the aligned pair.
"""

from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.primitives import device_function

_SIGNS_AND_EXPONENTS = tl.constexpr(0x81808180)
_FRACTIONS = tl.constexpr(0x00400040)
_ROTATIONS = (0, 6, 26, 4)  # of each pair's signs and exponents
_FRACTION_ROTATIONS = (0, 6, 26, 28)
_ROTATION_BYTES = tl.constexpr(int.from_bytes(_ROTATIONS, "little"))
_FRACTION_ROTATION_BYTES = tl.constexpr(int.from_bytes(_FRACTION_ROTATIONS, "little"))
_BOTH_SHIFTS = 2**6 + 2**12  # a code times this has its magnitude and its sign in their places


def pack_words(codes: Tensor) -> Tensor:
    """Packs uint8 codes [..., e, p] into int32 words [...]."""
    first_entries = 256 * torch.arange(4, dtype=torch.int32, device=codes.device)
    entries = first_entries + (codes[..., 0, :] | codes[..., 1, :] << 4)
    parts = _word_parts(codes.device).index_select(0, entries.flatten())
    return parts.view(entries.shape).sum(-1, dtype=torch.int32)


@cache
def _word_parts(device: torch.device) -> Tensor:
    """Returns the bits that a pair sets in its word, for each p and each byte of two codes."""
    both_codes = torch.arange(256, dtype=torch.int32)
    aligned = (both_codes & 15 | both_codes >> 4 << 16) * _BOTH_SHIFTS
    parts = []
    for rotation, fraction_rotation in zip(_ROTATIONS, _FRACTION_ROTATIONS, strict=True):
        part = _rotate(aligned & _as_int32(_SIGNS_AND_EXPONENTS.value), -rotation)
        parts.append(part | _rotate(aligned & _FRACTIONS.value, -fraction_rotation))
    return torch.cat(parts).to(device)


def unpack_words(words: Tensor) -> Tensor:
    """Undoes `pack_words`."""
    pairs = []
    for rotation, fraction_rotation in zip(_ROTATIONS, _FRACTION_ROTATIONS, strict=True):
        aligned = _rotate(words, rotation) & _as_int32(_SIGNS_AND_EXPONENTS.value)
        aligned |= _rotate(words, fraction_rotation) & _FRACTIONS.value
        halves = torch.stack([aligned, aligned >> 16], -1)
        pairs.append((halves >> 6 & 7 | halves >> 12 & 8).byte())
    return torch.stack(pairs, -1)


def _rotate(words: Tensor, distance: int) -> Tensor:
    distance %= 32
    if distance == 0:
        return words
    return words << distance | words >> (32 - distance) & ((1 << distance) - 1)


def _as_int32(bits: int) -> int:
    return (bits ^ 2**31) - 2**31


@device_function
def aligned_pairs(words):
    """Returns the four aligned pairs of each word of [panels, fragments, words], along a new last axis."""
    words = words.to(tl.uint32, bitcast=True)[:, :, :, None]
    pairs = _rotate_for_each_pair(words, _ROTATION_BYTES) & _SIGNS_AND_EXPONENTS
    pairs |= _rotate_for_each_pair(words, _FRACTION_ROTATION_BYTES) & _FRACTIONS
    return pairs.to(tl.int32, bitcast=True)


@device_function
def _rotate_for_each_pair(words, BYTES: tl.constexpr):
    distances = ((tl.cast(BYTES, tl.int32) >> (8 * tl.arange(0, 4))) & 31).to(tl.uint32)
    return (words << distances) | (words >> ((32 - distances) & 31))
