// Arm NEON with dot products (armv8.2-a+dotprod): 32 registers of 4 lanes.
#pragma once

#include <arm_neon.h>

#define ISA_INT8_DOT
#define ISA_BY_LANE

namespace longstride::ISA {

constexpr Size LANES = 4;
constexpr int TILE_ROWS = 8;  // a row also has a register for four of its inputs
constexpr int INT_TILE_ROWS = 8;
constexpr bool ADD_IS_FASTER_THAN_MULTIPLY = false;

using VecF = Vector<float, LANES>;
using VecI = Vector<std::int32_t, LANES>;
using VecU = Vector<std::uint32_t, LANES>;

INLINE VecF fma(VecF a, VecF b, VecF c) { return vfmaq_f32(c, a, b); }
INLINE VecF max(VecF a, VecF b) {
  return vbslq_f32(vcgtq_f32(a, b), a, b);
}  // fmax and fmaxnm have other rules for NaN
INLINE VecF min(VecF a, VecF b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
INLINE VecF sqrt(VecF x) { return vsqrtq_f32(x); }
INLINE bool any(VecI mask) { return vmaxvq_u32(VecU(mask)); }

template <class V>
INLINE void keep_in_register(V& v) {
  asm volatile("" : "+w"(v));
}

INLINE VecI load_u8_as_i32(const void* bytes) {
  std::uint32_t word;
  __builtin_memcpy(&word, bytes, sizeof word);
  return VecI(vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(word))))));
}

INLINE VecU widen_u16(Vector<std::uint16_t, LANES> x) { return vmovl_u16(x); }

INLINE auto load_i8_as_i16(const void* bytes) {
  return Vector<std::uint16_t, 2 * LANES>(vmovl_s8(vld1_s8(static_cast<const std::int8_t*>(bytes))));
}

INLINE std::int32_t narrow_to_bytes(VecI x) {
  const auto low_byte_indices = uint8x16_t(vdupq_n_u32(0x0c080400));
  return VecI(vqtbl1q_u8(uint8x16_t(x), low_byte_indices))[0];
}

INLINE VecF half_to_float(Vector<std::uint16_t, LANES> halves) { return vcvt_f32_f16(float16x4_t(halves)); }
INLINE auto float_to_half(VecF x) { return Vector<std::uint16_t, LANES>(vcvt_f16_f32(x)); }

INLINE VecU lookup_bytes(ByteTable table, VecU bytes) { return VecU(vqtbl1q_u8(table, uint8x16_t(bytes))); }

INLINE VecI madd_i16(VecI a, VecI b) {
  const int16x8_t x = int16x8_t(a);
  const int16x8_t y = int16x8_t(b);
  return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

// GCC 12 makes the intrinsic copy a lane to a register of its own if two instructions use it.
template <int Lane>
INLINE void fma_lane(VecF& sum, VecF a, VecF b) {
  asm volatile("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sum) : "w"(a), "w"(b), "n"(Lane));
}

template <int Lane>
INLINE void dot_lane(VecI& sum, VecI a, VecI b) {
  asm volatile("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sum) : "w"(a), "w"(b), "n"(Lane));
}

// sum + a * b[lane]. `lane` is a constant once the caller's loop is unrolled.
INLINE VecF fma(VecF a, VecF b, int lane, VecF sum) {
  if (lane == 0) fma_lane<0>(sum, a, b);
  if (lane == 1) fma_lane<1>(sum, a, b);
  if (lane == 2) fma_lane<2>(sum, a, b);
  if (lane == 3) fma_lane<3>(sum, a, b);
  return sum;
}

INLINE VecI dot_int8(VecI sum, VecI a, VecI b, int lane) {
  if (lane == 0) dot_lane<0>(sum, a, b);
  if (lane == 1) dot_lane<1>(sum, a, b);
  if (lane == 2) dot_lane<2>(sum, a, b);
  if (lane == 3) dot_lane<3>(sum, a, b);
  return sum;
}

}  // namespace longstride::ISA
