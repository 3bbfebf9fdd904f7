// Dequantises 4-bit weights in registers, from the layout that triton/gemm/packing.py describes.
#pragma once
#include "ptx.cuh"

constexpr int UNIT_K = 32;  // a warp loads a unit of 16 x 32 weights at once, as two words a lane

// One group of a panel's 16 features. Element r is of features r and r + 8.
using GroupScales = u32[8];  // float16
using GroupZeros = u16[8];   // int8

// Returns a number that bfloat16 holds exactly, in both halves. Unlike `pack_halves`, it costs nothing on a constant.
DEVICE u32 exact_pair(float value) { return (__float_as_uint(value) >> 16) * 0x10001; }

// The two parts of a word of INT4_AFFINE (kernels/affine.py), which is in the low half. The zero point is a code.
DEVICE float affine_scale(u32 word) { return float16_to_float(word & ~31); }
DEVICE float affine_zero_point(u32 word) {
  constexpr float LAST_PLACE_IS_A_QUARTER = 0x1p21f;
  return __uint_as_float((word & 31) | __float_as_uint(LAST_PLACE_IS_A_QUARTER)) - (LAST_PLACE_IS_A_QUARTER - 7.5f);
}

// Turns the codes of one panel and group into bfloat16 weights, times 2^-23 and rounded once.
//
// A code u in the low bits of a bfloat16 reads as u * 2^-133, and one in the next four bits as 16 times that. So a
// mask and a multiply-add make two weights.
template <bool WITH_ZEROS, bool AFFINE = false>
class Int4Dequantizer {
 public:
  static constexpr float RESULT_SCALE = 0x1p23f;  // undoes the 2^-23

  DEVICE void start_group(const GroupScales& scales, const GroupZeros& zeros) {
    int r = lane_index() / 4;
    UNROLL
    for (int h = 0; h < 2; ++h) {
      u32 word = scales[r] >> 16 * h;
      float scale = AFFINE ? affine_scale(word) : float16_to_float(word);
      if constexpr (WITH_ZEROS) {
        float zero = 8 + static_cast<signed char>(zeros[r] >> 8 * h);
        factors_[h][0] = exact_pair(0x1p110f);
        factors_[h][1] = exact_pair(0x1p106f);
        addends_[h] = twice(zero * -0x1p-23f);
        scales_[h] = twice(scale);
      } else {  // the scale folds in, without more rounding if the zero point is 8
        u32 offset = AFFINE ? twice(affine_zero_point(word) * -0x1p-23f) : exact_pair(8 * -0x1p-23f);
        u32 rounded = twice(scale);
        factors_[h][0] = fma_bfloat16_pairs(rounded, exact_pair(0x1p110f), NEGATIVE_ZEROS);
        factors_[h][1] = fma_bfloat16_pairs(rounded, exact_pair(0x1p106f), NEGATIVE_ZEROS);
        addends_[h] = fma_bfloat16_pairs(rounded, offset, NEGATIVE_ZEROS);
      }
    }
  }

  // Turns a lane's words of a unit into the left operands of its two MMAs.
  DEVICE void convert(uint2 words, u32 (*fragments)[4]) const {
    UNROLL
    for (int h = 0; h < 2; ++h) {
      UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        u32 codes = (h ? words.y : words.x) >> 8 * (pair / 2) & 0x000F000F << 4 * (pair % 2);
        u32 weights = fma_bfloat16_pairs(codes, factors_[h][pair % 2], addends_[h]);
        fragments[pair / 2][2 * (pair % 2) + h] = WITH_ZEROS ? fma_bfloat16_pairs(weights, scales_[h], 0) : weights;
      }
    }
  }

 private:
  static constexpr u32 NEGATIVE_ZEROS = 0x80008000;
  static DEVICE u32 twice(float value) { return pack_halves(value, value); }

  u32 factors_[2][2];
  u32 addends_[2];
  u32 scales_[2];
};

// One unit of an MXFP4 panel. Element 2r + h is the exponent of feature r + 8h.
using Mxfp4Scales = u8[16];
constexpr float MXFP4_RESULT_SCALE = 0x1p23f;

// Turns NUM_UNITS consecutive units of an MXFP4 panel into bfloat16 weights, times 2^-23.
//
// A rotation and a mask give a pair that reads 2^126 times too small; see triton/gemm/mxfp4_words.py.
template <int NUM_UNITS>
class Mxfp4Dequantizer {
 public:
  // A unit's scales are a row of a matrix. With two units in alternate rows, its transpose gives each lane both.
  DEVICE explicit Mxfp4Dequantizer(const Mxfp4Scales (&scales)[NUM_UNITS]) {
    constexpr u32 EXPONENTS = 0x7F807F80;
    UNROLL
    for (int first = 0; first < NUM_UNITS; first += 8) {
      u32 bytes[4];
      int own_unit = first + lane_index() / 8 * 2 + lane_index() % 2;
      load_four_matrices_transposed(bytes, scales[min(own_unit, NUM_UNITS - 1)]);
      UNROLL
      for (int unit = first; unit < first + 8 && unit < NUM_UNITS; unit += 2) {
        factors_[unit / 2][0] = multiply(bytes[unit % 8 / 2] << 7 & EXPONENTS, exact_pair(0x1p103f));
        factors_[unit / 2][1] = multiply(bytes[unit % 8 / 2] >> 1 & EXPONENTS, exact_pair(0x1p103f));
      }
    }
  }

  // Turns a lane's words of a unit into the left operands of its two MMAs.
  DEVICE void convert(int unit, uint2 words, u32 (*fragments)[4]) const {
    UNROLL
    for (int h = 0; h < 2; ++h) {
      u32 word = h ? words.y : words.x;
      u32 factor = repeat_half(factors_[unit / 2][h], unit % 2);
      u32 pairs[4] = {word, word << 6, __funnelshift_r(word, word, 6), with_fractions(word << 4, word >> 4)};
      UNROLL
      for (int p = 0; p < 4; ++p) fragments[p / 2][2 * (p % 2) + h] = multiply(pairs[p] & 0x81C081C0, factor);
    }
  }

 private:
  static DEVICE u32 multiply(u32 a, u32 b) { return fma_bfloat16_pairs(a, b, 0x80008000); }

  // The assembler folds this into the instruction that reads it.
  static DEVICE u32 repeat_half(u32 pair, int index) {
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[index]));
    return pair;
  }

  // Takes the fraction bits from the second word. In C++ it would merge with the mask that follows, and cost more.
  static DEVICE u32 with_fractions(u32 pair, u32 fractions) {
    asm("lop3.b32 %0, %0, %1, 0x00400040, 0xD8;" : "+r"(pair) : "r"(fractions));
    return pair;
  }

  u32 factors_[NUM_UNITS / 2][2];  // of two units each
};
