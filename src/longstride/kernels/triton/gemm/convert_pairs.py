"""Converts pairs of quantized codes to weights.

A pair is an int32 with one code in each half. On NVIDIA GPUs the halves are reinterpreted as two 16-bit floats, which
one or two packed FMAs turn into weights with no integer conversion. The float16 form of this trick is from Kim et al.,
"Who Says Elephants Can't Run" (2022). Other GPUs, float32 and the interpreter take the plain way through float32.

Each conversion takes float32 `scale`, `zero` and `minimum` and returns the even and the odd weights. A weight is
(code - zero) * scale, or code * scale + minimum in a format that has a minimum.
"""

import triton
import triton.language as tl

from longstride.kernels.triton.primitives import device_function, round_to

# `pairs_to_bfloat16` returns the weights times this. It reads an integer code u as the subnormal u * 2^-133, and no
# bfloat16 factor is large enough to undo all of that.
BFLOAT16_UNDERSCALE = tl.constexpr(2.0**-23)

_FLOAT16_EXPONENT_BITS = tl.constexpr(5)
_BFLOAT16_EXPONENT_BITS = tl.constexpr(8)


@device_function
def pairs_to_bfloat16(w, pairs, scale, zero, minimum):
    """Returns the weights times BFLOAT16_UNDERSCALE, each rounded once."""
    if w.EXPONENT_BITS:
        pairs = _align_small_floats(w, pairs, _BFLOAT16_EXPONENT_BITS)
    CODE_FACTOR: tl.constexpr = (
        _bias_correction(w.EXPONENT_BITS, _BFLOAT16_EXPONENT_BITS) if w.EXPONENT_BITS else 2.0**133
    )
    factor = tl.full(scale.shape, CODE_FACTOR * BFLOAT16_UNDERSCALE, tl.float32)
    addend = zero * -BFLOAT16_UNDERSCALE

    if minimum is not None:
        # The addend makes up for the scale's rounding, so that the middle code keeps its weight.
        rounded_scale = scale.to(tl.bfloat16).to(tl.float32)
        factor *= scale
        addend = tl.fma(-zero, rounded_scale, _weight_at_zero_point(scale, zero, minimum)) * BFLOAT16_UNDERSCALE
    elif w.zeros is None:
        # The factor is a power of two, and so is the addend unless the format is affine. So one FMA is enough.
        factor *= scale
        if not w.EXPONENT_BITS:
            addend *= scale
    else:
        pairs = _packed_fma(pairs, factor, addend, "bf16")
        factor = scale
        addend = tl.full(scale.shape, 0, tl.float32)
    return _unpack_halves(_packed_fma(pairs, factor, addend, "bf16"), tl.bfloat16)


@device_function
def pairs_to_float16(w, pairs, scale, zero, minimum):
    zeros = tl.full(scale.shape, 0, tl.float32)
    ones = tl.full(scale.shape, 1, tl.float32)
    if not w.EXPONENT_BITS:  # 0x6400 is the float16 1024, whose last place is 1, so a code u reads as 1024 + u
        pairs = _packed_fma(pairs | 0x64006400, ones, zeros - 1024 if w.IS_AFFINE else -1024 - zero, "f16")
        if w.IS_AFFINE:  # its zero point has a fraction, for which 1024 leaves no room
            pairs = _packed_fma(pairs, ones, -zero, "f16")
    else:
        CORRECTION: tl.constexpr = _bias_correction(w.EXPONENT_BITS, _FLOAT16_EXPONENT_BITS)
        pairs = _align_small_floats(w, pairs, _FLOAT16_EXPONENT_BITS)
        if w.BITS == 4:
            pairs = _packed_fma(pairs, ones * CORRECTION, zeros, "f16")
        else:  # without the correction, FP8's scales would be too small for float16
            scale *= CORRECTION

    addend = _weight_at_zero_point(scale, zero, minimum)
    return _unpack_halves(_packed_fma(pairs, scale, addend, "f16"), tl.float16)


@device_function
def pairs_via_float32(w, pairs, scale, zero, minimum, dtype: tl.constexpr):
    even = _code_to_weight(w, pairs & 0xFFFF, scale, zero, minimum)
    odd = _code_to_weight(w, pairs >> 16, scale, zero, minimum)
    return round_to(even, dtype), round_to(odd, dtype)


@device_function
def low_half_as_float16(words):
    return words.to(tl.int16).to(tl.float16, bitcast=True)


@device_function
def _code_to_weight(w, codes, scale, zero, minimum):
    if w.EXPONENT_BITS:
        aligned = _align_small_floats(w, codes, _FLOAT16_EXPONENT_BITS)
        values = low_half_as_float16(aligned).to(tl.float32)
        values *= _bias_correction(w.EXPONENT_BITS, _FLOAT16_EXPONENT_BITS)
    else:
        values = codes.to(tl.float32)
    return (values - zero) * scale if minimum is None else values * scale + minimum


@device_function
def _align_small_floats(w, pairs, EXPONENT_BITS: tl.constexpr):
    """Moves the bits of FP4 or FP8 codes to their places in 16-bit floats with that many exponent bits."""
    SHIFT: tl.constexpr = 16 - EXPONENT_BITS - (w.BITS - w.EXPONENT_BITS)
    SIGN_SHIFT: tl.constexpr = 16 - w.BITS
    SIGN_BIT: tl.constexpr = 2 ** (w.BITS - 1)
    if w.IS_MXFP4:  # its pairs are aligned for bfloat16 already; see `mxfp4_words`
        aligned = pairs + (pairs & 0x01C001C0) * (2 ** (_BFLOAT16_EXPONENT_BITS - EXPONENT_BITS) - 1)
    elif SHIFT + 2 * w.BITS <= 16:  # one multiplication makes both shifted copies, and they do not overlap
        KEPT_BITS: tl.constexpr = ((SIGN_BIT - 1) * 2**SHIFT + 0x8000) * 0x10001
        aligned = (pairs * (2**SHIFT + 2**SIGN_SHIFT)) & tl.cast(KEPT_BITS, tl.int32)
    else:  # shift all bits, then move the sign the rest of its way
        aligned = (pairs << SHIFT) + (pairs & (SIGN_BIT * 0x10001)) * (2**SIGN_SHIFT - 2**SHIFT)
    return aligned


@triton.constexpr_function
def _bias_correction(exponent_bits, wider_exponent_bits):
    """Returns how many times too small a float reads after `_align_small_floats`, as the exponent's bias has grown."""
    return 2.0 ** (2 ** (wider_exponent_bits - 1) - 2 ** (exponent_bits - 1))


@device_function
def _weight_at_zero_point(scale, zero, minimum):
    """Returns the weight that the code `zero` stands for. It is small, so it loses less to rounding than `minimum`."""
    return tl.full(scale.shape, 0, tl.float32) if minimum is None else tl.fma(zero, scale, minimum)


@device_function
def _packed_fma(pairs, factor, addend, PTX_TYPE: tl.constexpr):
    """Returns pairs * factor + addend for both halves of each word. The float32 operands are rounded to PTX_TYPE."""
    DUPLICATE: tl.constexpr = "cvt.rn." + PTX_TYPE + "x2.f32 $0, $1, $1;"
    FMA: tl.constexpr = "fma.rn." + PTX_TYPE + "x2 $0, $1, $2, $3;"
    factor = tl.inline_asm_elementwise(DUPLICATE, "=r,r", [factor], tl.int32, is_pure=True, pack=1)
    addend = tl.inline_asm_elementwise(DUPLICATE, "=r,r", [addend], tl.int32, is_pure=True, pack=1)
    return tl.inline_asm_elementwise(FMA, "=r,r,r,r", [pairs, factor, addend], tl.int32, is_pure=True, pack=1)


@device_function
def _unpack_halves(pairs, dtype: tl.constexpr):
    UNPACK: tl.constexpr = "mov.b32 {$0, $1}, $2;"
    even, odd = tl.inline_asm_elementwise(UNPACK, "=h,=h,r", [pairs], (tl.int16, tl.int16), is_pure=True, pack=1)
    return even.to(dtype, bitcast=True), odd.to(dtype, bitcast=True)
