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

// The compiler would load two bytes at once, and part them in the integer pipeline, which limits the speed.
DEVICE u32 load_shared_byte(const u8* byte) {
  u32 value;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(shared_address(byte)));
  return value;
}

// Turns a lane's words of a unit into the left operands of its two MMAs: bfloat16 weights, times 2^-23.
//
// One multiplication moves a code's sign and its other three bits to their places in a bfloat16, which then reads 2^126
// times too small.
DEVICE void dequantize_mxfp4(uint2 words, const Mxfp4Scales& scales, u32 (*fragments)[4]) {
  constexpr u32 NEGATIVE_ZEROS = 0x80008000;
  constexpr u32 BOTH_EXPONENTS = 1 << 7 | 1 << 23;
  constexpr u32 BOTH_SHIFTS = 1 << 6 | 1 << 12;
  UNROLL
  for (int h = 0; h < 2; ++h) {
    u32 scale = load_shared_byte(&scales[2 * (lane_index() / 4) + h]) * BOTH_EXPONENTS;
    u32 factor = fma_bfloat16_pairs(scale, pack_halves(0x1p103f, 0x1p103f), NEGATIVE_ZEROS);
    UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      u32 codes = (h ? words.y : words.x) >> 8 * (pair / 2) & 0x000F000F << 4 * (pair % 2);
      u32 aligned = codes * (BOTH_SHIFTS >> 4 * (pair % 2)) & 0x81C081C0;
      fragments[pair / 2][2 * (pair % 2) + h] = fma_bfloat16_pairs(aligned, factor, NEGATIVE_ZEROS);
    }
  }
}
