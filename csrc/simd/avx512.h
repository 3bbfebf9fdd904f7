// AVX-512 F, BW, DQ and VL, with or without VNNI and BF16: 32 registers of 16 lanes.
#pragma once

#ifdef LONGSTRIDE_EMULATE
#include "simd/avx512_emulated.h"
#else
#include <immintrin.h>
#endif

namespace longstride::ISA {

constexpr Size LANES = 16;
constexpr int TILE_ROWS = 12;
constexpr int INT_TILE_ROWS = 8;
constexpr bool ADD_IS_FASTER_THAN_MULTIPLY = false;

using VecF = Vector<float, LANES>;
using VecI = Vector<std::int32_t, LANES>;
using VecU = Vector<std::uint32_t, LANES>;

// The forms with a full mask are the same instructions, and spare GCC 12's false warnings about the plain ones.
INLINE VecF fma(VecF a, VecF b, VecF c) { return _mm512_fmadd_ps(a, b, c); }
INLINE VecF max(VecF a, VecF b) { return _mm512_maskz_max_ps(0xffff, a, b); }
INLINE VecF min(VecF a, VecF b) { return _mm512_maskz_min_ps(0xffff, a, b); }
INLINE VecF sqrt(VecF x) { return _mm512_maskz_sqrt_ps(0xffff, x); }

INLINE VecI load_u8_as_i32(const void* bytes) {
  return VecI(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128(static_cast<const __m128i*>(bytes))));
}
INLINE VecU widen_u16(Vector<std::uint16_t, LANES> x) { return VecU(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))); }

INLINE auto load_i8_as_i16(const void* bytes) {
  return Vector<std::uint16_t, 2 * LANES>(_mm512_cvtepi8_epi16(_mm256_loadu_si256(static_cast<const __m256i*>(bytes))));
}
INLINE auto narrow_to_bytes(VecI x) {
  return Vector<std::int8_t, LANES>(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x)));
}
INLINE bool any(VecI mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

template <class V>
INLINE void keep_in_register([[maybe_unused]] V& v) {
#ifndef LONGSTRIDE_EMULATE
  asm volatile("" : "+v"(v));
#endif
}

INLINE VecF half_to_float(Vector<std::uint16_t, LANES> halves) {
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));
}
INLINE auto float_to_half(VecF x) {
  return Vector<std::uint16_t, LANES>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE VecU lookup_bytes(ByteTable table, VecU bytes) {
  return VecU(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, __m128i(table)), __m512i(bytes)));
}

#define ISA_PERMUTES_HALVES

// One permutation looks up 64 elements, and the indices' higher bits choose among its results. It beats a gather.
template <int N>
INLINE VecU permute_halves(const std::uint16_t* table, VecU halves) {
  if constexpr (N == 64) {
    return VecU(_mm512_permutex2var_epi16(_mm512_loadu_si512(table), __m512i(halves), _mm512_loadu_si512(table + 32)));
  } else {
    const __mmask32 is_high = _mm512_test_epi16_mask(__m512i(halves), _mm512_set1_epi16(N / 2));
    const VecU low = permute_halves<N / 2>(table, halves);
    const VecU high = permute_halves<N / 2>(table + N / 2, halves);
    return VecU(_mm512_mask_blend_epi16(is_high, __m512i(low), __m512i(high)));
  }
}

INLINE VecI madd_u8_i8(VecI a, VecI b) { return VecI(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
INLINE VecI madd_i16(VecI a, VecI b) { return VecI(_mm512_madd_epi16(__m512i(a), __m512i(b))); }

#ifdef ISA_INT8_DOT
INLINE VecI dot_int8(VecI sum, VecI a, VecI b) {
  return VecI(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}
#endif
#ifdef ISA_BF16_DOT
INLINE VecF dot_bf16(VecF sum, VecI a, VecI b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
#endif

}  // namespace longstride::ISA
