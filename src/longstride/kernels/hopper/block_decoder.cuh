// Dequantises K-quants, codebook formats, FP8 and wider integers into registers, with the bits of triton/gemm.
//
// A lane holds a few of each row's 32 weights in a unit, so four lanes would all work out the same scales. Instead lane
// 4r + c works out those of unit c in each four, for rows r and r + 8 at once, and shuffles them to its neighbours.
#pragma once
#include "dequantize.cuh"
#include "pair_table.cuh"

constexpr int NUM_SUB_BLOCKS = HAS_SUB_BLOCKS ? 2 : 1;
constexpr bool HAS_WIDE_SCALES = HAS_MINS || EXPONENT_BITS > 0;
constexpr bool HAS_ADDENDS = HAS_MINS || IS_AFFINE;
constexpr u32 NEGATIVE_ZEROS = 0x80008000;
constexpr float UNDERSCALE = 0x1p-23f;  // no bfloat16 factor is large enough to undo all of a subnormal's 2^-133

// The code that stands for a weight of zero, or with mins for a weight near it.
constexpr int ZERO_CODE = EXPONENT_BITS ? 0 : IS_LOOKED_UP ? 128 : 1 << (WEIGHT_BITS - 1);
// How many times too small a code reads as a bfloat16, times UNDERSCALE.
constexpr float CODE_FACTOR = EXPONENT_BITS == 2 ? 0x1p103f : EXPONENT_BITS == 4 ? 0x1p97f : 0x1p110f;

// A panel's parts of a unit and of a group, as triton/gemm/packing.py lays them out.
struct alignas(16) UnitWords {
  u32 words[16 * WEIGHT_BITS];
};
struct alignas(16) UnitSubScales {
  u8 bytes[8][2][NUM_SUB_SCALES > 0 ? NUM_SUB_SCALES : 1];
};
struct alignas(16) PanelScales {
  u32 words[8][HAS_WIDE_SCALES ? 2 : 1];
};

DEVICE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

// Returns half h of a pair in both halves. It compiles to an operand's modifier.
DEVICE u32 broadcast_half(u32 pair, int h) {
  u32 result;
  if (h == 0) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(result) : "r"(pair));
  if (h == 1) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(result) : "r"(pair));
  return result;
}

DEVICE u32 multiply_pairs(u32 pair, float power_of_two) {
  return fma_bfloat16_pairs(pair, exact_pair(power_of_two), NEGATIVE_ZEROS);
}

// The conversion instruction is slow, so the byte becomes the last bits of the float 2^23.
DEVICE float signed_byte_to_float(u32 word, int byte) {
  return __uint_as_float(permute_bytes(word ^ 0x80808080, 0x4B000000, 0x7440 + byte)) - (0x1p23f + 128);
}

// Returns the two low bytes as a pair of float16 numbers.
DEVICE u32 widen_e4m3_pair(u16 bytes) {
  u32 result;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(bytes));
  return result;
}

// Returns the sub-scale bytes of rows r and r + 8, in that order.
DEVICE u32 load_sub_scale_bytes(const UnitSubScales& unit) {
  const void* bytes = unit.bytes[lane_index() / 4];
  if constexpr (NUM_SUB_SCALES == 0) return 0;
  return NUM_SUB_SCALES == 1 ? *static_cast<const u16*>(bytes) : *static_cast<const u32*>(bytes);
}

// Grid formats; see kernels/grids.py.

DEVICE uint2 load_grid_words(const UnitWords& unit, int index) {
  return reinterpret_cast<const uint2*>(unit.words)[8 * index + lane_index() / 4];
}

DEVICE u32 byte_parities(u32 x) {
  x ^= x >> 4;
  x ^= x >> 2;
  return (x ^ x >> 1) & 0x01010101;
}

// Looks up the lane's four pairs of row r + 8h.
DEVICE void expand_grid(const UnitWords& unit, u32 sub_scale_bytes, int h, u32 (&pairs)[4]) {
  int c = lane_index() % 4;
  int point_word = WEIGHT_BITS == 3 ? c / 2 : 0;
  uint2 both_points = load_grid_words(unit, point_word);
  uint2 both_signs = load_grid_words(unit, WEIGHT_BITS - 1);
  u32 points = h ? both_points.y : both_points.x;
  u32 signs = h ? both_signs.y : both_signs.x;

  u32 high_bits = 0;  // of octet p's index, in byte p
  if constexpr (NUM_SUB_SCALES == 2) {
    u32 byte = sub_scale_bytes >> (16 * h + 8 + point_word) & (WEIGHT_BITS == 3 ? 0x55 : 0xFF);
    u32 nibbles = byte * 0x1001 & 0x000F000F;
    high_bits = nibbles * 0x41 & 0x03030303;
  } else {
    u32 parities = byte_parities(signs);
    signs ^= parities << 7;
    if constexpr (NUM_SUB_SCALES == 1) high_bits = parities;
  }

  u32 even_signs = signs << (7 - c);  // at the top of each byte
  u32 odd_signs = signs << (3 - c);
  UNROLL
  for (int p = 0; p < 4; ++p) {
    u32 two_indices = permute_bytes(points, high_bits, p / 2 ? 0x7362 : 0x5140);
    u32 negative = NUM_SUB_SCALES ? look_up_half(two_indices, p % 2) : look_up_byte(points, p);
    pairs[p] = negative ^ (permute_bytes(even_signs, odd_signs, 0x4000 + 0x1010 * p) & NEGATIVE_ZEROS);
  }
}

DEVICE float grid_sub_scale(const UnitWords& unit, u32 sub_scale_bytes, int h, int sub_block) {
  u32 nibble = sub_scale_bytes >> (8 * NUM_SUB_SCALES * h + 4 * sub_block) & 15;
  if constexpr (NUM_SUB_SCALES == 0) {
    uint2 signs = load_grid_words(unit, WEIGHT_BITS - 1);
    nibble = byte_parities(h ? signs.y : signs.x) * 0x01020408 >> 24;
  }
  return signed_byte_to_float(2 * nibble + 1, 0);
}

// Scales.

// What turns the codes of one unit into weights. Each word has rows r and r + 8 in its halves.
struct UnitScales {
  u32 factors[NUM_SUB_BLOCKS];
  u32 addends[NUM_SUB_BLOCKS];  // the weight of code 0, if that is not simply -ZERO_CODE times the scale

  DEVICE UnitScales(const PanelScales& group, const UnitSubScales& sub_scales, const UnitWords& unit) {
    const auto& words = group.words[lane_index() / 4];
    u32 bytes = load_sub_scale_bytes(sub_scales);
    UNROLL
    for (int s = 0; s < NUM_SUB_BLOCKS; ++s) {
      float scales[2];
      float offsets[2];
      UNROLL
      for (int h = 0; h < 2; ++h) {
        u32 word = HAS_WIDE_SCALES ? words[h] : words[0] >> 16 * h;
        float scale = EXPONENT_BITS ? __uint_as_float(word) : IS_AFFINE ? affine_scale(word) : float16_to_float(word);
        scales[h] = scale * (CODE_FACTOR / CODEBOOK_DIVISOR) * sub_scale(bytes, unit, h, s);
        if constexpr (IS_AFFINE) offsets[h] = affine_zero_point(word) * -UNDERSCALE * scale;
        if constexpr (HAS_MINS) offsets[h] = float16_to_float(word >> 16) * UNDERSCALE * sub_min(bytes, h, s);
      }
      factors[s] = pack_halves(scales[0], scales[1]);

      // With mins, the addend makes up for the scale's rounding, so that ZERO_CODE keeps its weight.
      UNROLL
      for (int h = 0; HAS_MINS && h < 2; ++h) {
        constexpr float ZERO = ZERO_CODE * (UNDERSCALE / CODE_FACTOR);
        offsets[h] = fmaf(-ZERO, unpack_half(factors[s], h), fmaf(ZERO, scales[h], offsets[h]));
      }
      if constexpr (HAS_ADDENDS) addends[s] = pack_halves(offsets[0], offsets[1]);
    }
  }

  // Returns the scales that lane c of this lane's four has.
  DEVICE UnitScales from_lane(int c) const {
    UnitScales result = *this;
    UNROLL
    for (int s = 0; s < NUM_SUB_BLOCKS; ++s) {
      result.factors[s] = __shfl_sync(~0u, factors[s], c, 4);
      if constexpr (HAS_ADDENDS) result.addends[s] = __shfl_sync(~0u, addends[s], c, 4);
    }
    return result;
  }

 private:
  static DEVICE float sub_scale(u32 bytes, const UnitWords& unit, int h, int s) {
    if constexpr (HAS_GRID) return grid_sub_scale(unit, bytes, h, s);
    if constexpr (NUM_SUB_SCALES == 0) return 1;
    int byte = NUM_SUB_SCALES * h + s;
    if constexpr (EXPONENT_BITS > 0) return float16_to_float(widen_e4m3_pair(bytes >> 16 * h) >> 16 * s);
    return signed_byte_to_float(HAS_MINS && HAS_SUB_BLOCKS ? bytes & 0x0F0F0F0F : bytes, byte);
  }

  static DEVICE float sub_min(u32 bytes, int h, int s) {
    if constexpr (NUM_SUB_SCALES == 0) return 1;
    if constexpr (HAS_SUB_BLOCKS) return signed_byte_to_float(bytes >> 4 & 0x0F0F0F0F, 2 * h + s);
    return signed_byte_to_float(bytes, 2 * h + 1);
  }
};

// Codes.

// Returns bytes `first` and `first + 2` as a pair.
DEVICE u32 select_byte_pair(u32 bytes, int first) { return permute_bytes(bytes, 0, 0x4240 + 0x101 * first); }

// Returns how many bits up pair p's codes are left, to save a shift. Any number below 256 reads rightly as a bfloat16.
DEVICE int code_offset(int p) {
  if (IS_LOOKED_UP || EXPONENT_BITS > 0) return 0;
  constexpr int NIBBLES_BY_WIDTH[] = {0, 0, 0x6420, 0x2530, 0x4040, 0x1000, 0, 0, 0};
  return NIBBLES_BY_WIDTH[WEIGHT_BITS] >> 4 * p & 15;
}

// Returns one plane's part of pair p of row r + 8h; see triton/gemm/planes.py.
template <int BITS_PER_CODE>
DEVICE u32 load_plane(const u32* words, int plane, int h, int p) {
  auto own_byte = [=](u64 bytes) { return int(bytes >> 8 * (4 * plane + p) & 0xFF); };
  u32 mask = (own_byte(PLANE_MASKS) << code_offset(p)) * 0x10001u;
  int shift = own_byte(PLANE_SHIFTS) - code_offset(p);
  if (mask == 0) return 0;

  int lane = lane_index();
  if constexpr (BITS_PER_CODE == 4) {
    uint2 both_rows = reinterpret_cast<const uint2*>(words)[lane];
    return (h ? both_rows.y : both_rows.x) >> shift & mask;
  } else if constexpr (BITS_PER_CODE == 2) {
    return words[lane] >> (8 * h + shift) & mask;
  } else {  // a rotation, since the shift may be negative
    return __funnelshift_r(words[lane / 2], words[lane / 2], 8 * h + 4 * (lane % 2) + shift) & mask;
  }
}

// Returns the codes of pair p of row r + 8h, for up to 6 bits.
DEVICE u32 load_codes(const UnitWords& unit, int h, int p) {
  constexpr int FIRST_BITS = WEIGHT_BITS >= 4 ? 4 : 2;
  return load_plane<FIRST_BITS>(unit.words, 0, h, p) |
         load_plane<WEIGHT_BITS - FIRST_BITS>(unit.words + 16 * FIRST_BITS, 1, h, p);
}

// One multiplication moves an e2m1 number's magnitude and its sign to their places.
DEVICE u32 align_e2m1_pair(u32 word, int p) {
  u32 codes = word >> 8 * (p / 2) & 0x000F000F << 4 * (p % 2);
  return codes * (0x1040 >> 4 * (p % 2)) & 0x81C081C0;
}

// Whether pair p comes from the table, whose codes are signed. Shared memory would be the limit if it gave all of a
// 4-bit codebook's pairs, and the integer units if it gave none.
DEVICE bool is_from_table(int p) { return HAS_GRID || (IS_LOOKED_UP && p >= 2); }

// Looks up pair 0 or 1 of a word of indices. An index of 8 or more selects 0 from a table of bytes below 128.
DEVICE u32 look_up_in_registers(u32 indices, int p) {
  u32 zero = threadIdx.y;  // with plain constants, the compiler would copy one to a register for every lookup
  u32 negative = permute_bytes(CODEBOOK_0 + zero, CODEBOOK_1, indices);
  u32 positive = permute_bytes(CODEBOOK_2 + zero, CODEBOOK_3, indices ^ 0x8888);
  u32 four_codes = positive - negative + ZERO_CODE * 0x01010101u;
  return permute_bytes(four_codes, 0, p ? 0x4342 : 0x4140);
}

// Loads the four pairs of row r + 8h, as bfloat16 numbers that are the codes times UNDERSCALE / CODE_FACTOR.
DEVICE void load_pairs(const UnitWords& unit, const UnitSubScales& sub_scales, int h, u32 (&pairs)[4]) {
  if constexpr (HAS_GRID) {
    expand_grid(unit, load_sub_scale_bytes(sub_scales), h, pairs);
  } else if constexpr (WEIGHT_BITS == 4 && (IS_LOOKED_UP || EXPONENT_BITS > 0)) {
    uint2 words = reinterpret_cast<const uint2*>(unit.words)[lane_index()];
    u32 word = h ? words.y : words.x;
    UNROLL
    for (int p = 0; p < 4; ++p) {
      if constexpr (IS_LOOKED_UP) {
        pairs[p] = is_from_table(p) ? look_up_byte(word, p) : look_up_in_registers(word, p);
      } else {
        pairs[p] = align_e2m1_pair(word, p);
      }
    }
  } else if constexpr (WEIGHT_BITS == 8) {
    uint4 words = reinterpret_cast<const uint4*>(unit.words)[lane_index()];
    UNROLL
    for (int p = 0; p < 4; ++p) {
      pairs[p] = select_byte_pair(h ? (p / 2 ? words.w : words.z) : (p / 2 ? words.y : words.x), p % 2);
      if constexpr (EXPONENT_BITS > 0) pairs[p] = pairs[p] * 16 + (pairs[p] & 0x00800080) * (256 - 16);  // e4m3
    }
  } else {
    UNROLL
    for (int p = 0; p < 4; ++p) pairs[p] = load_codes(unit, h, p);
  }
}

// Turns a unit into the left operands of its two MMAs. They are the weights times UNDERSCALE.
DEVICE void decode_unit(const UnitWords& unit, const UnitSubScales& sub_scales, const UnitScales& scales,
                        u32 (*fragments)[4]) {
  UNROLL
  for (int h = 0; h < 2; ++h) {
    u32 pairs[4];
    load_pairs(unit, sub_scales, h, pairs);
    UNROLL
    for (int p = 0; p < 4; ++p) {
      int s = p / 2 % NUM_SUB_BLOCKS;
      u32 factors = scales.factors[s];
      u32 addends = NEGATIVE_ZEROS;
      if constexpr (HAS_ADDENDS) {
        addends = scales.addends[s];
      } else if (ZERO_CODE != 0 && !is_from_table(p)) {  // it is a power of two, so this is exact
        addends = multiply_pairs(factors, -ZERO_CODE * (UNDERSCALE / CODE_FACTOR));
      }
      if (code_offset(p) > 0) factors = multiply_pairs(factors, 1.0f / (1 << code_offset(p)));
      fragments[p / 2][2 * (p % 2) + h] =
          fma_bfloat16_pairs(pairs[p], broadcast_half(factors, h), broadcast_half(addends, h));
    }
  }
}
