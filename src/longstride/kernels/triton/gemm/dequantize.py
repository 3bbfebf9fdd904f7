"""Loads a tile of weights in the fragment layout (see `packing`) and dequantizes it in registers.

1. Load the codes as pairs: one int32 for two neighbouring weights, 16 bits apart. Look up any indices (see `codebook`).
2. Load each group's scale, and its zero point or minimum.
3. Convert the pairs (see `convert_pairs`), and put the results in row-major order. That last step moves no data,
   since the layout already matches the tensor core's.

Between these steps a tile's axes are [panels, groups, fragments of a group, r, c, h, p], in the letters of `packing`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import num_threads

from longstride.kernels import affine
from longstride.kernels.triton.gemm.codebook import CODEBOOK_ZERO, look_up_words
from longstride.kernels.triton.gemm.convert_pairs import (
    BFLOAT16_UNDERSCALE,
    low_half_as_float16,
    pairs_to_bfloat16,
    pairs_to_float16,
    pairs_via_float32,
)
from longstride.kernels.triton.gemm.grid import expand_sub_scales, load_indices
from longstride.kernels.triton.gemm.mxfp4_words import aligned_pairs
from longstride.kernels.triton.gemm.weight_arg import FRAGMENT_K, PANEL_N
from longstride.kernels.triton.primitives import device_function, on_nvidia

_ZERO_POINT_MASK = tl.constexpr(affine.ZERO_POINT_MASK)
_ZERO_POINT_STEP = tl.constexpr(affine.ZERO_POINT_STEP)
_LOWEST_ZERO_POINT = tl.constexpr(affine.LOWEST_ZERO_POINT)


@triton.constexpr_function
def dequantize_scale(dtype):
    """Returns the factor that the values of `load_dequantized` lack. The caller applies it once, to its sums."""
    return 1 / BFLOAT16_UNDERSCALE.value if dtype == tl.bfloat16 and on_nvidia(8) else 1.0


@device_function
def load_dequantized(w, panels, k_start, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr, dtype: tl.constexpr):
    """Returns the weights of `panels`, which is int64 [NUM_PANELS, 1, 1], as [16 * NUM_PANELS, BLOCK_K].

    Unless EVEN_K, the tile may reach past the last input.
    """
    NUM_PANELS: tl.constexpr = panels.shape[0]
    GROUP_K: tl.constexpr = w.GROUP_SIZE if w.GROUP_SIZE > 0 and w.GROUP_SIZE < BLOCK_K else BLOCK_K
    NUM_GROUPS: tl.constexpr = BLOCK_K // GROUP_K
    GROUP_FRAGMENTS: tl.constexpr = GROUP_K // FRAGMENT_K
    offs_fragment = tl.arange(0, BLOCK_K // FRAGMENT_K)[None, :, None]
    offs_group = tl.arange(0, NUM_GROUPS)[None, :, None]

    # Codes and sub-block scales are stored by fragment.
    fragments = panels * (w.in_features // FRAGMENT_K) + offs_fragment
    first_fragment = k_start // FRAGMENT_K
    word_ptrs = w.data + fragments * (PANEL_N * w.BITS) + first_fragment * (PANEL_N * w.BITS)
    fragment_mask = None if EVEN_K else offs_fragment * FRAGMENT_K < w.in_features - k_start
    sub_scales = None
    if w.sub_scales is not None:
        sub_scales = _load_group_params(w.sub_scales, fragments, first_fragment, fragment_mask, 8 * w.NUM_SUB_SCALES)
    if w.grid is None:
        pairs = _load_code_pairs(w, word_ptrs, fragment_mask)
    else:
        stored_bytes = None
        if sub_scales is None:  # signs are loaded again, as a scale is: else Triton would move the tile between layouts
            sign_ptr = w.data.to(tl.pointer_type(tl.int64)) + (w.BITS - 1) * (PANEL_N // 2)
            sub_scales = _load_group_params(sign_ptr, fragments * w.BITS, first_fragment * w.BITS, fragment_mask, 32)
        else:
            stored_bytes = tl.reshape(sub_scales, (NUM_PANELS, BLOCK_K // FRAGMENT_K, 64))
        pairs = look_up_words(load_indices(w, word_ptrs, fragment_mask, stored_bytes), w.CODEBOOK)
        sub_scales = expand_sub_scales(w, sub_scales)

    pairs = tl.reshape(pairs, (NUM_PANELS, NUM_GROUPS, GROUP_FRAGMENTS, 8, 4, 2, 4))
    if sub_scales is not None:
        sub_scales = tl.reshape(sub_scales, (NUM_PANELS, NUM_GROUPS, GROUP_FRAGMENTS, 8, 4, 2, 1))

    # Scales and zero points are stored by group.
    if w.GROUP_SIZE:
        groups = panels * (w.in_features // w.GROUP_SIZE) + offs_group
        first_group = k_start // w.GROUP_SIZE
        group_mask = None if EVEN_K else offs_group * GROUP_K < w.in_features - k_start
    else:
        groups = panels
        first_group = 0
        group_mask = None

    if not w.EXPONENT_BITS:  # integers have a float16 scale, and with mins a second one above it
        scale_bits = _load_group_params(w.scales, groups, first_group, group_mask, 32 if w.HAS_MINS else 16)
        scale = low_half_as_float16(scale_bits & ~_ZERO_POINT_MASK if w.IS_AFFINE else scale_bits).to(tl.float32)
    elif w.IS_MXFP4:  # its scale is the exponent of a float32
        scale_bits = _load_group_params(w.scales, groups, first_group, group_mask, 8)
        scale = ((scale_bits & 0xFF) << 23).to(tl.float32, bitcast=True)
    else:  # FP8's and NVFP4's are float32
        scale_bits = _load_group_params(w.scales, groups, first_group, group_mask, 32)
        scale = scale_bits.to(tl.float32, bitcast=True)

    minimum = None  # the weight that a code of 0 stands for
    if w.HAS_MINS:
        minimum_scale = low_half_as_float16(scale_bits >> 16).to(tl.float32)
        if sub_scales is None:
            minimum = minimum_scale
        elif w.BITS == 2:  # each 16 inputs have a byte of two nibbles
            nibbles = _byte_of_each_half(sub_scales)
            scale *= _low_byte_as_float32(nibbles & 15)
            minimum = minimum_scale * _low_byte_as_float32((nibbles >> 4) & 15)
        else:
            scale *= _low_byte_as_float32(sub_scales)
            minimum = minimum_scale * _low_byte_as_float32(sub_scales >> 8)
    elif sub_scales is not None:
        if w.HAS_SUB_BLOCKS:
            sub_scales = _byte_of_each_half(sub_scales)
        if w.EXPONENT_BITS:
            scale *= _low_byte_as_e4m3(sub_scales)
        else:
            scale = scale * w.CODEBOOK_UNIT * _low_byte_as_float32(sub_scales)

    if w.IS_AFFINE:
        zero = _low_byte_as_float32(scale_bits & _ZERO_POINT_MASK) * _ZERO_POINT_STEP + (8 + _LOWEST_ZERO_POINT)
    elif w.CODEBOOK:
        zero = tl.full(scale.shape, CODEBOOK_ZERO, tl.float32)
    else:
        zero = tl.full(scale.shape, 0 if w.EXPONENT_BITS else 2 ** (w.BITS - 1), tl.float32)
    if w.zeros is not None:
        zero_bits = _load_group_params(w.zeros, groups, first_group, group_mask, 8)
        zero += zero_bits.to(tl.int8).to(tl.float32)

    if dtype == tl.bfloat16 and on_nvidia(8):
        even, odd = pairs_to_bfloat16(w, pairs, scale, zero, minimum)
    elif dtype == tl.float16 and on_nvidia(8):
        even, odd = pairs_to_float16(w, pairs, scale, zero, minimum)
    else:
        even, odd = pairs_via_float32(w, pairs, scale, zero, minimum, dtype)

    # The rows are [panels, h, r], and the columns [groups, fragments, p, c, e].
    weights = tl.permute(tl.join(even, odd), (0, 5, 3, 1, 2, 6, 4, 7))
    return tl.reshape(weights, (NUM_PANELS * PANEL_N, BLOCK_K))


@device_function
def _load_code_pairs(w, word_ptrs, mask):
    """Returns the pairs of codes in the fragments that start at `word_ptrs`, as [panels, fragments, 256]."""
    if w.BITS == 3 or w.BITS == 5 or w.BITS == 6:
        FIRST_BITS: tl.constexpr = 2 if w.BITS == 3 else 4
        first = _load_plane(w, word_ptrs, mask, FIRST_BITS, PLANE=0)
        pairs = first | _load_plane(w, word_ptrs + PANEL_N * FIRST_BITS, mask, w.BITS - FIRST_BITS, PLANE=1)
    elif w.CODEBOOK or w.IS_MXFP4:
        words = _load_or_zero(word_ptrs + tl.arange(0, PANEL_N * w.BITS)[None, None, :], mask)
        pairs = aligned_pairs(words) if w.IS_MXFP4 else look_up_words(words, w.CODEBOOK)
        pairs = tl.reshape(pairs, (word_ptrs.shape[0], word_ptrs.shape[1], 256))
    else:
        pairs = _load_plane(w, word_ptrs, mask, w.BITS, PLANE=0)
    return pairs


@device_function
def _load_plane(w, word_ptrs, mask, BITS: tl.constexpr, PLANE: tl.constexpr):
    """Returns one plane's part of the pairs of codes, as [panels, fragments, 256]."""
    if BITS == 1:  # two threads share a word
        thread = tl.arange(0, 32)[None, None, :]
        words = _load_or_zero(word_ptrs + thread // 2, mask)
        words = words >> (thread % 2 * 4)
    else:
        words = _load_or_zero(word_ptrs + tl.arange(0, PANEL_N * BITS)[None, None, :], mask)

    pair = tl.arange(0, 8 if BITS == 1 else 16 // BITS)
    shifts = pair // 4 * 8 + _byte_of_each_pair(pair, w.PLANE_SHIFTS, PLANE)
    pairs = (words[:, :, :, None] >> shifts) & (_byte_of_each_pair(pair, w.PLANE_MASKS, PLANE) * 0x10001)
    return tl.reshape(pairs, (word_ptrs.shape[0], word_ptrs.shape[1], 256))


@device_function
def _byte_of_each_pair(pair, BYTES: tl.constexpr, PLANE: tl.constexpr):
    return (tl.cast((BYTES >> (32 * PLANE)) % 2**32, tl.int32) >> (pair % 4 * 8)) & 0xFF


@triton.constexpr_function
def _num_redundant_loads(num_words, num_threads):
    """Returns how many threads load each word.

    Triton pipelines a load well only if it reads whole words, and at least one for each thread.
    """
    return max(1, min(4, num_threads // num_words))


@device_function
def _load_group_params(params_ptr, groups, first_group, mask, BITS: tl.constexpr):
    """Loads scales, zero points or sub-block scales of BITS bits, as [panels, groups, 1, r, c, h, 1].

    Each is in the low bits of an int32, whose higher bits may hold anything.
    """
    NUM_PANELS: tl.constexpr = groups.shape[0]
    NUM_GROUPS: tl.constexpr = groups.shape[1]
    COPIES: tl.constexpr = _num_redundant_loads(groups.numel * 8, num_threads() if on_nvidia(8) else 0)
    R_PER_WORD: tl.constexpr = 2 if BITS == 8 else 1  # a word holds both values of h for so many values of r
    GROUP_WORDS: tl.constexpr = 8 // R_PER_WORD

    r = tl.arange(0, 8 * COPIES)[None, None, :] // COPIES
    word_ptrs = params_ptr + (groups * GROUP_WORDS + r // R_PER_WORD)
    words = _load_or_zero(word_ptrs + first_group * GROUP_WORDS, mask)

    both_halves = (words >> (r % R_PER_WORD * 16))[:, :, :, None]
    params = (both_halves >> (tl.arange(0, 2) * BITS)).to(tl.int32)

    # Every c takes the same value.
    params = tl.reshape(params, (NUM_PANELS, NUM_GROUPS, 8, COPIES, 1, 2))
    params = tl.broadcast_to(params, (NUM_PANELS, NUM_GROUPS, 8, COPIES, 4 // COPIES, 2))
    return tl.reshape(params, (NUM_PANELS, NUM_GROUPS, 1, 8, 4, 2, 1))


@device_function
def _load_or_zero(ptrs, mask):
    return tl.load(ptrs, mask, None if mask is None else 0)


@device_function
def _byte_of_each_half(sub_scales):
    """Gives a fragment's first 16 inputs the low byte, and its last 16 the next one."""
    return sub_scales >> (tl.arange(0, 4) // 2 * 8)


@device_function
def _low_byte_as_e4m3(words):
    """Reads a number that is not negative. In a float16's place its bits read 256 times too small."""
    return low_half_as_float16((words & 0x7F) << 7).to(tl.float32) * 256


@device_function
def _low_byte_as_float32(words):
    """Reads the low byte as a signed number.

    GPUs convert integers slowly. So the byte, plus 128, becomes the last bits of the float 2^23, and both are then
    subtracted.
    """
    biased = (words & 0xFF) ^ 0x4B000080
    return biased.to(tl.float32, bitcast=True) - (2.0**23 + 128)
