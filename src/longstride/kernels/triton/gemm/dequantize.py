"""Reads a tile of a matrix that `packing` lays out in units.

On NVIDIA cards two codes in a word are read as two 16-bit floats, which one or two instructions turn into weights.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import num_threads

from longstride.kernels.triton.primitives import device_function, on_nvidia, round_to


@triton.constexpr_function
def tile_scale(dtype):
    """What the values of `load_tile` must be multiplied by."""
    return 2.0**23 if dtype == tl.bfloat16 and on_nvidia(8) else 1.0


@device_function
def load_tile(w, strip, first, INPUTS: tl.constexpr, EVEN: tl.constexpr, dtype: tl.constexpr):
    """The [16 * strips, INPUTS] weights of int64 [strips, 1, 1] from input `first` on. Unless EVEN, they may end."""
    STRIPS: tl.constexpr = strip.shape[0]
    SPAN: tl.constexpr = w.GROUP if w.GROUP > 0 and w.GROUP < INPUTS else INPUTS  # the inputs that share a scale
    unit, group = tl.arange(0, INPUTS // 32)[None, :, None], tl.arange(0, INPUTS // SPAN)[None, :, None]
    words = w.data + (strip * (w.inputs // 32) + unit) * (16 * w.BITS) + first // 32 * (16 * w.BITS)
    inside = None if EVEN else unit * 32 < w.inputs - first
    if w.BITS == 5 or w.BITS == 6:
        pairs = _load_plane(words, inside, 4) | (_load_plane(words + 64, inside, w.BITS - 4) << 4)
    else:
        pairs = _load_plane(words, inside, w.BITS)
    pairs = tl.reshape(pairs, (STRIPS, INPUTS // SPAN, SPAN // 32, 8, 4, 2, 4))
    if w.factors is not None:
        factors = _load_factors(w.factors, strip * (w.inputs // 32) + unit, first // 32, inside, 16)
        factors = tl.reshape(factors, (STRIPS, INPUTS // SPAN, SPAN // 32, 8, 4, 2, 1))

    if w.GROUP:
        place, skipped = strip * (w.inputs // w.GROUP) + group, first // w.GROUP
        inside = None if EVEN else group * SPAN < w.inputs - first
    else:
        place, skipped, inside = strip, 0, None
    MINIMA: tl.constexpr = w.factors is not None and w.BITS < 6
    if not w.EXPONENT:
        header = _load_factors(w.scales, place, skipped, inside, 32 if MINIMA else 16)
        scale = _low_half(header)
    elif w.BITS == 4:
        scale = ((_load_factors(w.scales, place, skipped, inside, 8) & 0xFF) << 23).to(tl.float32, bitcast=True)
    else:
        scale = _load_factors(w.scales, place, skipped, inside, 32).to(tl.float32, bitcast=True)
    scale = scale.to(tl.float32)
    least = None  # what a code of 0 stands for
    if MINIMA:
        scale, least = scale * _low_byte(factors), _low_half(header >> 16).to(tl.float32) * _low_byte(factors >> 8)
    elif w.factors is not None:
        scale *= _low_byte(factors >> tl.arange(0, 4) // 2 * 8)
    zero = tl.full(scale.shape, 0 if w.EXPONENT else 2 ** (w.BITS - 1), tl.float32)
    if w.zeros is not None:
        zero += _load_factors(w.zeros, place, skipped, inside, 8).to(tl.int8).to(tl.float32)

    if tile_scale(dtype) != 1:
        even, odd = _in_bfloat16(w, pairs, scale, zero, least)
    elif dtype == tl.float16 and on_nvidia(8):
        even, odd = _in_float16(w, pairs, scale, zero, least)
    elif MINIMA:
        even = round_to(_number(w, pairs & 0xFFFF) * scale + least, dtype)
        odd = round_to(_number(w, pairs >> 16) * scale + least, dtype)
    else:
        even = round_to((_number(w, pairs & 0xFFFF) - zero) * scale, dtype)
        odd = round_to((_number(w, pairs >> 16) - zero) * scale, dtype)
    return tl.reshape(tl.permute(tl.join(even, odd), (0, 5, 3, 1, 2, 6, 4, 7)), (16 * STRIPS, INPUTS))


@device_function
def _load_plane(words, mask, BITS: tl.constexpr):
    """Pairs of fields: [strips, units, 256]."""
    if BITS == 1:
        thread, pair = tl.arange(0, 32)[None, None, :], tl.arange(0, 8)
        packed = tl.load(words + thread // 2, mask, None if mask is None else 0) >> thread % 2 * 4
        shifts = pair // 4 * 8 + pair % 4
    else:
        packed = tl.load(words + tl.arange(0, 16 * BITS)[None, None, :], mask, None if mask is None else 0)
        shifts = tl.arange(0, 16 // BITS) * BITS
    pairs = (packed[:, :, :, None] >> shifts) & ((2**BITS - 1) * 0x10001)
    return tl.reshape(pairs, (words.shape[0], words.shape[1], 256))


@triton.constexpr_function
def _copies(words, threads):
    """Only a load of whole words, and of one for each thread at least, is pipelined well."""
    return max(1, min(4, threads // words))


@device_function
def _load_factors(words, place, skipped, mask, BITS: tl.constexpr):
    """Scales, zeros or factors as [strips, groups, 1, r, c, h, 1], each in the low bits of a word."""
    COPIES: tl.constexpr = _copies(place.numel * 8, num_threads() if on_nvidia(8) else 0)
    r = tl.arange(0, 8 * COPIES)[None, None, :] // COPIES
    SHARED: tl.constexpr = 2 if BITS == 8 else 1  # the values of r in a word
    words += place * (8 // SHARED) + r // SHARED
    both = tl.load(words + skipped * (8 // SHARED), mask, None if mask is None else 0)
    factors = ((both >> r % SHARED * 16)[:, :, :, None] >> (tl.arange(0, 2) * BITS)).to(tl.int32)
    factors = tl.reshape(factors, (place.shape[0], place.shape[1], 8, COPIES, 1, 2))
    factors = tl.broadcast_to(factors, (place.shape[0], place.shape[1], 8, COPIES, 4 // COPIES, 2))
    return tl.reshape(factors, (place.shape[0], place.shape[1], 1, 8, 4, 2, 1))


@device_function
def _low_half(word):
    return word.to(tl.int16).to(tl.float16, bitcast=True)


@device_function
def _low_byte(word):
    """As a signed number. It becomes the last bits of 2^23, since cards convert integers slowly."""
    return (word & 0xFF ^ 0x4B000080).to(tl.float32, bitcast=True) - (2.0**23 + 128)


@device_function
def _spread(w, pairs, EXPONENT: tl.constexpr):
    """Moves small floats' bits to their places in 16-bit floats with that many bits of exponent."""
    SHIFT: tl.constexpr = 16 - EXPONENT - (w.BITS - w.EXPONENT)
    if SHIFT + 2 * w.BITS <= 16:  # a copy for the sign does not overlap the rest
        kept = ((2 ** (w.BITS - 1) - 1) * 2**SHIFT + 0x8000) * 0x10001
        result = pairs * (2**SHIFT + 2 ** (16 - w.BITS)) & tl.cast(kept, tl.int32)
    else:
        result = (pairs << SHIFT) + (pairs & 2 ** (w.BITS - 1) * 0x10001) * (2 ** (16 - w.BITS) - 2**SHIFT)
    return result


@triton.constexpr_function
def _shrinkage(exponent, wider):
    """How many times too small a float reads after `_spread`."""
    return 2.0 ** (2 ** (wider - 1) - 2 ** (exponent - 1))


@device_function
def _number(w, code):
    if w.EXPONENT:
        number = _low_half(_spread(w, code, 5)).to(tl.float32) * _shrinkage(w.EXPONENT, 5)
    else:
        number = code.to(tl.float32)
    return number


@device_function
def _in_bfloat16(w, pairs, scale, zero, least):
    """An integer code u reads as the tiny number u * 2^-133. The result is the weight times 2^-23, rounded once."""
    if w.EXPONENT:
        pairs = _spread(w, pairs, 8)
    up = tl.full(scale.shape, _shrinkage(w.EXPONENT, 8) * 2.0**-23 if w.EXPONENT else 2.0**110, tl.float32)
    down = zero * -(2.0**-23)
    if w.zeros is None and least is None:  # both are powers of two, so they take the scale without more rounding
        up, down = up * scale, down if w.EXPONENT else down * scale
    else:
        pairs = _fma(pairs, up, down, "bf16")
        up, down = scale, _middle(scale, zero, least) * 2.0**-23
    return _halves(_fma(pairs, up, down, "bf16"), tl.bfloat16)


@device_function
def _in_float16(w, pairs, scale, zero, least):
    """An integer code u is made to read as 1024 + u."""
    nothing, one = tl.full(scale.shape, 0, tl.float32), tl.full(scale.shape, 1, tl.float32)
    if not w.EXPONENT:
        pairs = _fma(pairs | 0x64006400, one, -1024 - zero, "f16")
    elif w.BITS == 4:
        pairs = _fma(_spread(w, pairs, 5), one * _shrinkage(w.EXPONENT, 5), nothing, "f16")
    else:  # FP8's scales are too small for float16 on their own
        pairs, scale = _spread(w, pairs, 5), scale * _shrinkage(w.EXPONENT, 5)
    return _halves(_fma(pairs, scale, _middle(scale, zero, least), "f16"), tl.float16)


@device_function
def _middle(scale, zero, least):
    """What the code `zero` stands for. It is small, so it loses less to rounding than `least` would."""
    return tl.full(scale.shape, 0, tl.float32) if least is None else tl.fma(zero, scale, least)


@device_function
def _fma(pairs, factor, addend, TYPE: tl.constexpr):
    """Both halves of each word, with float32 factors and addends."""
    TWICE: tl.constexpr = "cvt.rn." + TYPE + "x2.f32 $0, $1, $1;"
    factor = tl.inline_asm_elementwise(TWICE, "=r,r", [factor], tl.int32, True, 1)
    addend = tl.inline_asm_elementwise(TWICE, "=r,r", [addend], tl.int32, True, 1)
    FMA: tl.constexpr = "fma.rn." + TYPE + "x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(FMA, "=r,r,r,r", [pairs, factor, addend], tl.int32, True, 1)


@device_function
def _halves(pairs, dtype: tl.constexpr):
    even, odd = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1)
    return even.to(dtype, bitcast=True), odd.to(dtype, bitcast=True)
