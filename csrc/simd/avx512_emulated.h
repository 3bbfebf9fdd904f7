// The AVX-512 intrinsics in software, to test those instruction sets on a machine with AVX2 only.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7's alias for this one takes the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe lacks these. Where one has a mask, avx512.h gives it a full one.
#undef _mm512_maskz_cvtepi32_epi8
#undef _mm512_maskz_sqrt_ps
#undef _mm512_maskz_cvtepu8_epi32
#undef _mm512_maskz_cvtepu16_epi32
#undef _mm512_maskz_cvtph_ps
#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_cvtepi32_epi8(mask, x) emulated_cvtepi32_epi8(x)
#define _mm512_maskz_sqrt_ps(mask, x) simde_mm512_sqrt_ps(x)
#define _mm512_maskz_cvtepu8_epi32(mask, x) emulated_cvtepu8_epi32(x)
#define _mm512_maskz_cvtepu16_epi32(mask, x) emulated_cvtepu16_epi32(x)
#define _mm512_maskz_cvtph_ps(mask, x) emulated_cvtph_ps(x)
#define _mm512_maskz_cvtps_ph(mask, x, mode) emulated_cvtps_ph<mode>(x)

static inline __m128i emulated_cvtepi32_epi8(simde__m512i x) {
  int lanes[16];
  char bytes[16];
  simde_mm512_storeu_si512(lanes, x);
  for (int i = 0; i < 16; ++i) bytes[i] = char(lanes[i]);
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
}

static inline simde__m512i emulated_cvtepu8_epi32(__m128i x) {
  const __m256i parts[] = {_mm256_cvtepu8_epi32(x), _mm256_cvtepu8_epi32(_mm_srli_si128(x, 8))};
  return simde_mm512_loadu_si512(parts);
}

static inline simde__m512i emulated_cvtepu16_epi32(__m256i x) {
  const __m256i parts[] = {_mm256_cvtepu16_epi32(_mm256_castsi256_si128(x)),
                           _mm256_cvtepu16_epi32(_mm256_extracti128_si256(x, 1))};
  return simde_mm512_loadu_si512(parts);
}

static inline simde__m512 emulated_cvtph_ps(__m256i x) {
  const __m256 parts[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(x)), _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))};
  return simde_mm512_loadu_ps(parts);
}

template <int Mode>
static inline __m256i emulated_cvtps_ph(simde__m512 x) {
  __m256 parts[2];
  simde_mm512_storeu_ps(parts, x);
  return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], Mode), _mm256_cvtps_ph(parts[0], Mode));
}
