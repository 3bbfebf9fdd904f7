// Four lanes in the compiler's own vector types, for any machine.
#pragma once

#ifndef ISA_LANES
#define ISA_LANES 4  // the tests take 16 for their emulation of AMX
#endif

namespace longstride::ISA {

constexpr Size LANES = ISA_LANES;
constexpr int TILE_ROWS = 4;
constexpr int INT_TILE_ROWS = 4;
constexpr bool ADD_IS_FASTER_THAN_MULTIPLY = true;

using VecF = Vector<float, LANES>;
using VecI = Vector<std::int32_t, LANES>;
using VecU = Vector<std::uint32_t, LANES>;

INLINE VecF fma(VecF a, VecF b, VecF c) { return a * b + c; }
INLINE VecF max(VecF a, VecF b) { return a > b ? a : b; }
INLINE VecF min(VecF a, VecF b) { return a < b ? a : b; }
INLINE VecF sqrt(VecF x) {
  UNROLL
  for (int i = 0; i < LANES; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

INLINE VecI load_u8_as_i32(const void* bytes) {
  VecI wide{};
  UNROLL
  for (int i = 0; i < LANES; ++i) wide[i] = static_cast<const std::uint8_t*>(bytes)[i];
  return wide;
}
INLINE VecU widen_u16(Vector<std::uint16_t, LANES> x) { return __builtin_convertvector(x, VecU); }

INLINE auto load_i8_as_i16(const void* bytes) {
  Vector<std::int8_t, 2 * LANES> narrow;
  __builtin_memcpy(&narrow, bytes, sizeof narrow);
  return __builtin_convertvector(narrow, Vector<std::uint16_t, 2 * LANES>);
}
INLINE auto narrow_to_bytes(VecI x) { return __builtin_convertvector(x, Vector<std::int8_t, LANES>); }
INLINE bool any(VecI mask) {
  UNROLL
  for (int i = 1; i < LANES; ++i) mask[0] |= mask[i];
  return mask[0];
}

template <class V>
INLINE void keep_in_register(V&) {}

// float32's exponent bias less float16's, in the place of float32's exponent.
constexpr int HALF_REBIAS = 112 << 23;

INLINE VecF half_to_float(Vector<std::uint16_t, LANES> halves) {
  const VecU bits = __builtin_convertvector(halves, VecU);
  const VecU magnitude = bits & 0x7fff;
  const VecU normal = (magnitude << 13) + HALF_REBIAS;
  const VecU subnormal = VecU(__builtin_convertvector(VecI(magnitude), VecF) * 0x1p-24f);
  const VecU normal_or_special = magnitude < 0x7c00 ? normal : normal | 0x7f800000;
  const VecU sign = bits >> 15 << 31;
  return VecF((magnitude < 0x400 ? subnormal : normal_or_special) | sign);
}

// Rounds to the nearest, and a tie to even.
INLINE Vector<std::uint16_t, LANES> float_to_half(VecF x) {
  constexpr int SMALLEST_NORMAL = 113 << 23;  // 2^-14
  constexpr int TOO_LARGE = 143 << 23;        // 2^16
  const VecU magnitude = VecU(x) & 0x7fffffff;
  const VecU normal = (magnitude - HALF_REBIAS + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const VecU subnormal = VecU(VecF(magnitude) + 0.5f) & 0x7ff;  // the last place of 0.5 is worth 2^-24
  const VecU nan_or_inf = magnitude > 0x7f800000 ? VecU{} + 0x7e00 : VecU{} + 0x7c00;
  const VecU normal_or_special = magnitude < TOO_LARGE ? normal : nan_or_inf;
  const VecU bits = magnitude < SMALLEST_NORMAL ? subnormal : normal_or_special;
  const VecU sign = VecU(x) >> 31 << 15;
  return __builtin_convertvector(bits | sign, Vector<std::uint16_t, LANES>);
}

INLINE VecU lookup_bytes(ByteTable table, VecU bytes) {
  auto result = Vector<std::uint8_t, 4 * LANES>(bytes);
  for (int i = 0; i < 4 * LANES; ++i) result[i] = table[result[i]];
  return VecU(result);
}

INLINE VecI madd_u8_i8(VecI unsigned_bytes, VecI signed_bytes) {
  using Signed = Vector<std::int16_t, 2 * LANES>;
  using Unsigned = Vector<std::uint16_t, 2 * LANES>;
  const Unsigned a = Unsigned(unsigned_bytes);
  const Unsigned b = Unsigned(signed_bytes);
  const Signed even = Signed(a & 0xff) * (Signed(b << 8) >> 8);
  const Signed odd = Signed(a >> 8) * (Signed(b) >> 8);
  return VecI(even + odd);
}

INLINE VecI madd_i16(VecI a, VecI b) {
  const VecI even = (VecI(VecU(a) << 16) >> 16) * (VecI(VecU(b) << 16) >> 16);
  const VecI odd = (a >> 16) * (b >> 16);
  return even + odd;
}

}  // namespace longstride::ISA
