// The grid formats, which kernels/grids.py defines. A block is expanded to 4-bit codebook indices in the L1 cache, and
// then multiplied as in any codebook format.
//
// A stored block is [NumWords][PANEL_WIDTH] words, and then [num_sub_scales][PANEL_WIDTH] bytes. An octet's byte of a
// word is also its byte of a quad, so the words expand without a shuffle.
#pragma once

#include "kernels/gemm/formats/int_packing.h"

namespace longstride::ISA {

// With points of 8 weights, magnitudes are up to 43 and a block has two sub-scales. With 4, up to 31 and one.
template <int NumWords>
using ExpandedGridPacking = IntPacking<CodebookEncoding<NumWords == 2 ? 7 : 6, NumWords == 2 ? 2 : 1>>;

// Trades the high byte of each half of `a` for the low byte of that half of `b`.
INLINE void transpose_bytes(VecU& a, VecU& b) {
  const VecU low_bytes = (a & 0x00ff00ff) | (b << 8 & 0xff00ff00);
  b = (a >> 8 & 0x00ff00ff) | (b & 0xff00ff00);
  a = low_bytes;
}

// Returns the parity of each byte, in that byte.
INLINE VecU byte_parities(VecU x) {
  x ^= x >> 4;
  x ^= x >> 2;
  return (x ^ x >> 1) & 0x01010101;
}

// Moves bits 2p and 2p + 1 of a byte to byte p.
INLINE VecU spread_bit_pairs(VecU x) {
  x = (x | x << 12) & 0x000f000f;
  return (x | x << 6) & 0x03030303;
}

template <int NumWords, int NumSubScales>
struct GridExpander {
  using Expanded = ExpandedGridPacking<NumWords>;
  static constexpr int POINTS_PER_OCTET = NumWords - 1;
  static constexpr int NUM_HIGH_BITS = NumSubScales / POINTS_PER_OCTET;
  static constexpr Size ROW_BYTES = PANEL_WIDTH * 4;  // of one word of every column

  // Each stage takes both vectors, since the lookups of one would wait for its indices.
  static NOINLINE void expand(const std::byte* stored, const std::uint16_t* grid, std::byte* expanded) {
    const std::byte* bytes = stored + NumWords * ROW_BYTES;
    std::byte* sub_scales = expanded + Expanded::CODE_BYTES;
    if constexpr (NumSubScales > 0) store_sub_scales(bytes, sub_scales);

    VecU signs[2];
    VecU points[2 * POINT_VECTORS];
    UNROLL
    for (int v = 0; v < 2; ++v) {
      const std::byte* words = stored + v * sizeof(VecU);
      signs[v] = load<VecU>(words + POINTS_PER_OCTET * ROW_BYTES);
      const VecU parities = NumSubScales < 2 ? byte_parities(signs[v]) : VecU{};
      signs[v] ^= parities << 7;
      if constexpr (NumSubScales == 0) store_parity_sub_scales(parities, sub_scales + v * LANES);

      VecU high_bits = NumSubScales == 1 ? parities : VecU{};
      if constexpr (NumSubScales == 2)
        high_bits = spread_bit_pairs(VecU(load_u8_as_i32(bytes + PANEL_WIDTH + v * LANES)));
      load_indices(words, high_bits, points + v * POINT_VECTORS);
    }

    lookup_halves<256 << NUM_HIGH_BITS>(grid, points);

    UNROLL
    for (int v = 0; v < 2; ++v) {
      VecU codes[4];
      unpack_ranks(points + v * POINT_VECTORS, codes);
      UNROLL
      for (int c = 0; c < 4; ++c) codes[c] |= signs[v] << (3 - c) & 0x88888888;
      store_codes(codes, expanded + v * sizeof(VecU));
    }
  }

 private:
  static constexpr int POINT_VECTORS =
      2 * POINTS_PER_OCTET;  // that one vector of columns fills, with a point in each half

  static INLINE void load_indices(const std::byte* words, VecU high_bits, VecU* indices) {
    UNROLL
    for (int i = 0; i < POINTS_PER_OCTET; ++i) {
      indices[2 * i] = load<VecU>(words + i * ROW_BYTES);
      indices[2 * i + 1] = POINTS_PER_OCTET == 1 ? high_bits : high_bits >> i & 0x01010101;
      transpose_bytes(indices[2 * i], indices[2 * i + 1]);
    }
  }

  // Word c gets the ranks of weights 2c and 2c + 1 of each octet, which are quads 2c and 2c + 1.
  static INLINE void unpack_ranks(const VecU* points, VecU (&ranks)[4]) {
    UNROLL
    for (int i = 0; i < POINT_VECTORS; i += 2) {
      ranks[i] = points[i];
      ranks[i + 1] = points[i + 1];
      transpose_bytes(ranks[i], ranks[i + 1]);
    }
    if constexpr (POINTS_PER_OCTET == 1) {
      ranks[3] = ranks[1] >> 2 & 0x33333333;
      ranks[2] = ranks[1] & 0x33333333;
      ranks[1] = ranks[0] >> 2 & 0x33333333;
      ranks[0] &= 0x33333333;
    }
  }

  // With two sub-blocks, it trades halves as `regroup_by_sub_block` does.
  static INLINE void store_codes(const VecU (&codes)[4], std::byte* to) {
    constexpr bool REGROUP = Expanded::NUM_SUB_BLOCKS == 2;
    UNROLL
    for (int c = 0; c < 2; ++c) {
      const VecU low = codes[c];
      const VecU high = codes[c + 2];
      store(to + c * ROW_BYTES, REGROUP ? (low & 0xffff) | high << 16 : low);
      store(to + (c + 2) * ROW_BYTES, REGROUP ? low >> 16 | (high & 0xffff0000) : high);
    }
  }

  // Takes a whole panel's bytes.
  static INLINE void store_sub_scales(const std::byte* bytes, std::byte* to) {
    using Bytes = Vector<std::uint32_t, PANEL_WIDTH / 4>;
    UNROLL
    for (int s = 0; s < Expanded::NUM_SUB_BLOCKS; ++s) {
      const Bytes nibbles = load<Bytes>(bytes) >> 4 * s & 0x0f0f0f0f;
      store(to + s * PANEL_WIDTH, 2 * nibbles + (1 + SIGNED_BYTE_BIAS) * 0x01010101u);
    }
  }

  static INLINE void store_parity_sub_scales(VecU parities, std::byte* to) {
    const VecU pairs = parities | parities >> 7;
    const VecU nibble = (pairs | pairs >> 14) & 15;
    UNROLL
    for (int s = 0; s < Expanded::NUM_SUB_BLOCKS; ++s) {
      store(to + s * PANEL_WIDTH, narrow_to_bytes(VecI(2 * nibble + (1 + SIGNED_BYTE_BIAS))));
    }
  }
};

template <int NumWords>
struct GridPacking : ExpandedGridPacking<NumWords> {
  using Expanded = ExpandedGridPacking<NumWords>;
  using Value = std::uint32_t;
  static constexpr Size VALUES_PER_BLOCK = NumWords;
  static constexpr Size WORD_BYTES = NumWords * PANEL_WIDTH * sizeof(Value);
  static constexpr Size BLOCK_BYTES = WORD_BYTES + 2 * PANEL_WIDTH;

  static INLINE void write_block(std::byte* block, Size column, const Value* words) {
    for (Size i = 0; i < NumWords; ++i) store(block + (i * PANEL_WIDTH + column) * sizeof(Value), words[i]);
  }

  static INLINE void write_sub_scales(std::byte* block, Size column, const std::int8_t* bytes, Size count) {
    for (Size i = 0; i < count; ++i) store(block + WORD_BYTES + i * PANEL_WIDTH + column, bytes[i]);
  }

  class Reader {
   public:
    static INLINE Size block_bytes(const Weight& weight) { return WORD_BYTES + weight.num_sub_scales * PANEL_WIDTH; }

    INLINE explicit Reader(const Weight& weight)
        : codebook_(Expanded::load_codebook(weight)), grid_(weight.grid), expand_(select_expander(weight)) {}

    // The result is valid until the next call.
    INLINE BlockPointer read(const std::byte* values, const std::byte* header) {
      expand_(values, grid_, expanded_);
      return {.values = expanded_,
              .header = header,
              .sub_scales = expanded_ + Expanded::CODE_BYTES,
              .codebook = &codebook_};
    }

   private:
    using Expander = void (*)(const std::byte*, const std::uint16_t*, std::byte*);

    static INLINE Expander select_expander(const Weight& weight) {
      if (weight.num_sub_scales == 0) return GridExpander<NumWords, 0>::expand;
      if constexpr (NumWords == 2) {
        if (weight.num_sub_scales == 1) return GridExpander<NumWords, 1>::expand;
      }
      return GridExpander<NumWords, 2>::expand;
    }

    alignas(CACHE_LINE) std::byte expanded_[Expanded::BLOCK_BYTES];
    const Codebook codebook_;
    const std::uint16_t* const grid_;
    const Expander expand_;
  };
};

}  // namespace longstride::ISA
