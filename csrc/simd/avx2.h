// AVX2 with FMA and F16C, with or without AVX-VNNI: 16 registers of 8 lanes.
#pragma once

#include <immintrin.h>

namespace longstride::ISA {

constexpr Size LANES = 8;
constexpr int TILE_ROWS = 6;
constexpr int INT_TILE_ROWS = 4;
constexpr bool ADD_IS_FASTER_THAN_MULTIPLY = true;

using VecF = Vector<float, LANES>;
using VecI = Vector<std::int32_t, LANES>;
using VecU = Vector<std::uint32_t, LANES>;

INLINE VecF fma(VecF a, VecF b, VecF c) { return _mm256_fmadd_ps(a, b, c); }
INLINE VecF max(VecF a, VecF b) { return _mm256_max_ps(a, b); }
INLINE VecF min(VecF a, VecF b) { return _mm256_min_ps(a, b); }
INLINE VecF sqrt(VecF x) { return _mm256_sqrt_ps(x); }
INLINE bool any(VecI mask) { return _mm256_movemask_ps(VecF(mask)); }

template <class V>
INLINE void keep_in_register(V& v) {
  asm volatile("" : "+x"(v));
}

INLINE VecI load_u8_as_i32(const void* bytes) {
  return VecI(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(bytes))));
}

INLINE VecU widen_u16(Vector<std::uint16_t, LANES> x) { return VecU(_mm256_cvtepu16_epi32(__m128i(x))); }

INLINE auto load_i8_as_i16(const void* bytes) {
  return Vector<std::uint16_t, 2 * LANES>(_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(bytes))));
}

INLINE auto narrow_to_bytes(VecI x) {
  // The shuffle works within each 128-bit half, where it gathers bytes 0, 4, 8 and 12.
  const VecI gathered = VecI(_mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400)));
  return Vector<std::int32_t, 2>{gathered[0], gathered[4]};
}

INLINE VecF half_to_float(Vector<std::uint16_t, LANES> halves) { return _mm256_cvtph_ps(__m128i(halves)); }
INLINE auto float_to_half(VecF x) {
  return Vector<std::uint16_t, LANES>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE VecU lookup_bytes(ByteTable table, VecU bytes) {
  return VecU(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(bytes)));
}

INLINE VecI madd_u8_i8(VecI a, VecI b) { return VecI(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
INLINE VecI madd_i16(VecI a, VecI b) { return VecI(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

#if defined(ISA_INT8_DOT) && defined(LONGSTRIDE_EMULATE)
// The even and the odd bytes are multiplied apart, so that no 16-bit sum saturates.
INLINE VecI dot_int8(VecI sum, VecI a, VecI b) {
  const VecI even = madd_u8_i8(a & 0x00ff00ff, b);
  const VecI odd = madd_u8_i8(a & ~0x00ff00ff, b);
  const VecI ones = VecI{} + 0x10001;
  return sum + madd_i16(even, ones) + madd_i16(odd, ones);
}
#elif defined(ISA_INT8_DOT)
INLINE VecI dot_int8(VecI sum, VecI a, VecI b) {
  return VecI(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}
#endif

}  // namespace longstride::ISA
