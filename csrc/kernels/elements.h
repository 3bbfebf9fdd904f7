// Floating-point element types. Each can widen and narrow LANES consecutive elements, and read one vector of a stored
// panel row, in which column c has the index place(c).
#pragma once

#include "simd/vector.h"

namespace longstride::ISA {

constexpr Size PANEL = 2 * LANES;  // the columns of a tile

struct Float32 {
  using Bits = float;
  static INLINE F widen(const Bits* from) { return load(from); }
  static INLINE F narrow(F x) { return x; }
  static INLINE Size place(Size column) { return column; }
  static INLINE F read(const Bits* row, int vector) { return widen(row + vector * LANES); }
};

struct Float16 {
  using Bits = std::uint16_t;
  static INLINE F widen(const Bits* from) { return from_halves(load<Vector<Bits, LANES>>(from)); }
  static INLINE auto narrow(F x) { return to_halves(x); }
  static INLINE Size place(Size column) { return column; }
  static INLINE F read(const Bits* row, int vector) { return widen(row + vector * LANES); }
};

// The two vectors of a panel row are interleaved, so that each widens with a shift or a mask.
struct BFloat16 {
  using Bits = std::uint16_t;
  static INLINE F widen(const Bits* from) {
    return F(__builtin_convertvector(load<Vector<Bits, LANES>>(from), U) << 16);
  }
  static INLINE auto narrow(F x) {
    const U rounded = x == x ? U(x) + 0x7fff + (U(x) >> 16 & 1) : U(x) | 0x400000;
    return __builtin_convertvector(rounded >> 16, Vector<Bits, LANES>);
  }
  static INLINE Size place(Size column) { return column % LANES * 2 + column / LANES; }
  static INLINE F read(const Bits* row, int vector) {
    return F(vector ? load<U>(row) & 0xffff0000 : load<U>(row) << 16);
  }
};

// e4m3, interleaved like bfloat16. It widens by way of float16, whose exponents are 8 lower for the same bits: see
// UNIT. Its NaN widens as a number.
struct Float8 {
  using Bits = std::uint8_t;
  using Shorts = Vector<std::int16_t, LANES>;
  static constexpr float LARGEST = 448;

  static INLINE F from_high_bytes(Shorts x) { return from_halves(Vector<std::uint16_t, LANES>(x >> 1) & 0xbf80); }
  static INLINE F widen(const Bits* from) {
    return from_high_bytes(__builtin_convertvector(load<Vector<Bits, LANES>>(from), Shorts) << 8);
  }
  static INLINE auto narrow(F x) {
    const F size = min(magnitude(x), splat(LARGEST));
    const U normal = (U(size) - (120 << 23) + 0x7ffff + (U(size) >> 20 & 1)) >> 20;
    const U subnormal = U(size + 0x1p14f) & 0xf;  // the last place of 2^14 is worth 2^-9
    return Vector<Bits, LANES>(low_bytes(I((size < 0x1p-6f ? subnormal : normal) | U(x) >> 31 << 7)));
  }
  static INLINE Size place(Size column) { return BFloat16::place(column); }
  static INLINE F read(const Bits* row, int vector) { return from_high_bytes(load<Shorts>(row) << (vector ? 0 : 8)); }

  // The scale that takes the largest of some magnitudes to LARGEST.
  static INLINE float scale_for(F peaks) { return max_of(max(peaks, splat(1e-30f))) / LARGEST; }
};

// What a widened element must still be multiplied by.
template <class Element>
constexpr float UNIT = std::is_same_v<Element, Float8> ? 256 : 1;

INLINE void with_element(Format format, auto visit) {
  if (format == Format::FLOAT32) return visit(Float32{});
  if (format == Format::FLOAT16) return visit(Float16{});
  visit(BFloat16{});
}

}  // namespace longstride::ISA
