// The floating-point types in which weights and caches are stored. Each gives:
//
//   Storage      the C++ type of one element
//   widen        loads LANES consecutive elements as float32
//   narrow       rounds a vector of float32 to elements
//   panel_index  where a column lies in one row of a panel
//   load_panel   loads vector 0 or 1 of such a row as float32
#pragma once

#include "simd/vector.h"

namespace longstride::ISA {

// The right operand of a GEMM is stored in *panels* of this many columns, which is the width of a register tile.
constexpr Size PANEL_WIDTH = 2 * LANES;

struct Float32 {
  using Storage = float;

  static INLINE VecF widen(const Storage* from) { return load(from); }
  static INLINE VecF narrow(VecF x) { return x; }
  static INLINE Size panel_index(Size column) { return column; }
  static INLINE VecF load_panel(const Storage* row, int vector) { return widen(row + vector * LANES); }
};

struct Float16 {
  using Storage = std::uint16_t;

  static INLINE VecF widen(const Storage* from) { return half_to_float(load<Vector<Storage, LANES>>(from)); }
  static INLINE auto narrow(VecF x) { return float_to_half(x); }
  static INLINE Size panel_index(Size column) { return column; }
  static INLINE VecF load_panel(const Storage* row, int vector) { return widen(row + vector * LANES); }
};

struct BFloat16 {
  using Storage = std::uint16_t;

  static INLINE VecF widen(const Storage* from) { return VecF(widen_u16(load<Vector<Storage, LANES>>(from)) << 16); }

  // Rounds to the nearest, and a tie to even. A NaN stays a NaN.
  static INLINE auto narrow(VecF x) {
    const VecU rounded = VecU(x) + 0x7fff + (VecU(x) >> 16 & 1);
    const VecU quiet_nan = VecU(x) | 0x400000;
    const VecU bits = x == x ? rounded : quiet_nan;
    return __builtin_convertvector(bits >> 16, Vector<Storage, LANES>);
  }

  // The two vectors of a panel's row are interleaved, so that each widens with one shift or one mask.
  static INLINE Size panel_index(Size column) { return column % LANES * 2 + column / LANES; }
  static INLINE VecF load_panel(const Storage* row, int vector) {
    return VecF(vector ? load<VecU>(row) & 0xffff0000 : load<VecU>(row) << 16);
  }
};

// FP8 e4m3. It widens by way of float16, whose exponents are 8 lower for the same bits: see WIDEN_SCALE. Its NaN widens
// as a number. It has no `load_panel`: a GEMM first expands a piece to float16, in the L1 cache.
struct Float8 {
  using Storage = std::uint8_t;
  static constexpr float MAX_VALUE = 448;

  // Takes e4m3 bytes that are sign-extended to 16 bits.
  template <class Shorts>
  static INLINE Shorts to_float16(Shorts bytes) {
    return bytes << 7 & 0xbf80;
  }

  // `count` is a multiple of 8 * PANEL_WIDTH.
  static INLINE void expand_to_float16(const void* from, Size count, Float16::Storage* to) {
    const auto* bytes = static_cast<const Storage*>(from);
    for (Size i = 0; i < count; i += 8 * PANEL_WIDTH) {
      UNROLL
      for (Size j = 0; j < 8 * PANEL_WIDTH; j += PANEL_WIDTH) {
        store(to + i + j, to_float16(load_i8_as_i16(bytes + i + j)));
      }
    }
  }

  static INLINE VecF widen(const Storage* from) {
    const auto bytes = load<Vector<std::int8_t, LANES>>(from);
    return half_to_float(to_float16(__builtin_convertvector(bytes, Vector<Float16::Storage, LANES>)));
  }

  // Saturates, and rounds to the nearest, and a tie to even.
  static INLINE auto narrow(VecF x) {
    constexpr int REBIAS = 120 << 23;  // float32's exponent bias less e4m3's
    const VecF magnitude = min(abs(x), splat(MAX_VALUE));
    const VecU normal = (VecU(magnitude) - REBIAS + 0x7ffff + (VecU(magnitude) >> 20 & 1)) >> 20;
    const VecU subnormal = VecU(magnitude + 0x1p14f) & 0xf;  // the last place of 2^14 is worth 2^-9
    const VecU bits = magnitude < 0x1p-6f ? subnormal : normal;
    const VecU sign = VecU(x) >> 31 << 7;
    return Vector<Storage, LANES>(narrow_to_bytes(VecI(bits | sign)));
  }

  static INLINE Size panel_index(Size column) { return column; }

  // Returns the scale that takes the largest of these magnitudes to MAX_VALUE.
  static INLINE float scale_for(VecF amax) { return reduce_max(max(amax, splat(1e-30f))) / MAX_VALUE; }
};

// What a widened element must still be multiplied by.
template <class Dtype>
constexpr float WIDEN_SCALE = std::is_same_v<Dtype, Float8> ? 256 : 1;

// Calls `body` with an instance of the type, which is float32, float16 or bfloat16.
INLINE void dispatch_dtype(Format format, auto body) {
  if (format == Format::FLOAT32) return body(Float32{});
  if (format == Format::FLOAT16) return body(Float16{});
  body(BFloat16{});
}

}  // namespace longstride::ISA
