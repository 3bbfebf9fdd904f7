"""Reads a tile of a matrix in an integer format, as `packing` lays it out."""

import triton
import triton.language as tl

from longstride.kernels.triton.primitives import device_function, narrow, on_nvidia

# Two unsigned codes ($2) and their scale ($3) become two weights in one instruction. Read as bfloat16, a code u is
# the tiny number u * 2^-133, so u * (scale * 2^110) - offset * scale * 2^-23 is the weight times 2^-23, rounded once.
_BFLOAT16_PAIR = tl.constexpr("{ .reg .b32 w; fma.rn.bf16x2 w, $2, $3, $4; mov.b32 {$0, $1}, w; }")
_BFLOAT16_FACTORS = tl.constexpr(
    "{ .reg .b32 s, z; mov.b32 z, 0x80008000; cvt.rn.bf16x2.f32 s, $2, $2;"
    "fma.rn.bf16x2 $0, s, $3, z; fma.rn.bf16x2 $1, s, $4, z; }"
)


@triton.constexpr_function
def tile_scale(dtype):
    """What the values of `load_tile` must be multiplied by."""
    return 2.0**23 if dtype == tl.bfloat16 and on_nvidia(8) else 1.0


@device_function
def load_tile(words, scales, unit, mask, BITS: tl.constexpr, dtype: tl.constexpr):
    """The [16 * strips, 32 * groups] weights of `unit`: [strips, groups, 1] indices of a group in a strip."""
    STRIPS: tl.constexpr = unit.shape[0]
    GROUPS: tl.constexpr = unit.shape[1]
    words += unit * (16 * BITS)
    if BITS == 6:
        pairs = _load_plane(words, mask, 4) | (_load_plane(words + 64, mask, 2) << 4)
    else:
        pairs = _load_plane(words, mask, BITS)
    both = tl.load(scales + unit * 8 + tl.arange(0, 8)[None, None, :], mask, None if mask is None else 0)
    scale = (both[:, :, :, None] >> (16 * tl.arange(0, 2))).to(tl.int16).to(tl.float16, bitcast=True)
    scale = tl.reshape(scale.to(tl.float32), (STRIPS, GROUPS, 8, 1, 2, 1))

    if tile_scale(dtype) != 1:
        up = tl.full(scale.shape, ((127 + 110) << 7) * 0x10001, tl.uint32)
        down = tl.full(scale.shape, (0x8000 | (127 + BITS - 1 - 23) << 7) * 0x10001, tl.uint32)
        factor, offset = tl.inline_asm_elementwise(
            _BFLOAT16_FACTORS, "=r,=r,r,r,r", [scale, up, down], (tl.int32, tl.int32), True, 1
        )
        even, odd = tl.inline_asm_elementwise(
            _BFLOAT16_PAIR, "=h,=h,r,r,r", [pairs, factor, offset], (tl.bfloat16, tl.bfloat16), True, 1
        )
    else:
        even = narrow(((pairs & 0xFFFF) - (1 << BITS - 1)).to(tl.float32) * scale, dtype)
        odd = narrow(((pairs >> 16) - (1 << BITS - 1)).to(tl.float32) * scale, dtype)
    return tl.reshape(tl.permute(tl.join(even, odd), (0, 4, 2, 1, 5, 3, 6)), (16 * STRIPS, 32 * GROUPS))


@device_function
def _load_plane(words, mask, BITS: tl.constexpr):
    """Pairs of fields: [strips, groups, r, c, h, p]."""
    packed = tl.load(words + tl.arange(0, 16 * BITS)[None, None, :], mask, None if mask is None else 0)
    pairs = (packed[:, :, :, None] >> (BITS * tl.arange(0, 16 // BITS))) & (((1 << BITS) - 1) * 0x10001)
    return tl.reshape(pairs, (words.shape[0], words.shape[1], 8, 4, 2, 4))
