// The grid formats, which kernels/grids.py defines. A block is expanded to 4-bit codebook indices in the L1 cache, and
// then multiplied as in any codebook format.
//
// A stored block is [NumWords][PANEL_WIDTH] words, and then [num_sub_scales][PANEL_WIDTH] bytes. A grid's points stay
// where their lookups leave them, two to a word. The signs and the activations are put in that order instead, once.
#pragma once

#include "kernels/gemm/formats/grid_table.h"
#include "kernels/gemm/formats/int_packing.h"

namespace longstride::ISA {

// With points of 8 weights, magnitudes are up to 43 and a block has two sub-scales. With 4, up to 31 and one.
template <int NumWords>
using ExpandedGridPacking = IntPacking<CodebookEncoding<NumWords == 2 ? 7 : 6, NumWords == 2 ? 2 : 1>>;

// Where a block's bits and inputs lie. Bit 4n + c of the stored signs belongs to nibble n of expanded word c.
template <int NumWords>
struct GridOrder {
  static constexpr int POINTS_PER_OCTET = NumWords - 1;

  static constexpr int sign_bit(int octet, int weight) {
    if (POINTS_PER_OCTET == 2) return 4 * weight + octet;
    const int nibble = octet % 2 * 4 + weight / 4 * 2 + weight % 2;
    return 4 * nibble + octet / 2 * 2 + weight / 2 % 2;
  }

  // Returns the parity of each octet's signs, in the bit of its first sign.
  static INLINE VecU sign_parities(VecU signs) {
    constexpr std::uint32_t FIRST_SIGNS = POINTS_PER_OCTET == 2 ? 15 : 0x00050005;
    signs ^= signs >> sign_bit(0, 4);
    signs ^= signs >> sign_bit(0, 2);
    return (signs ^ signs >> sign_bit(0, 1)) & FIRST_SIGNS;
  }

  // Maps a byte of signs, in the order of kernels/grids.py, to the stored signs of octet 0.
  struct SignTable {
    std::uint32_t words[256] = {};

    constexpr SignTable() {
      for (int byte = 0; byte < 256; ++byte) {
        for (int bit = 0; bit < 8; ++bit) words[byte] |= (byte >> bit & 1u) << sign_bit(0, bit % 4 * 2 + bit / 4);
      }
    }
  };

  // Returns the input that an expanded weight multiplies. The two orders are transposes of squares of short runs.
  static constexpr int input_of(int weight) {
    constexpr int RUN = POINTS_PER_OCTET == 2 ? 2 : 4;
    constexpr int SIDE = 8 / RUN;
    const int run = weight / RUN;
    const int square_start = run / (SIDE * SIDE) * SIDE * SIDE;
    return (square_start + run % SIDE * SIDE + run / SIDE % SIDE) * RUN + weight % RUN;
  }

  // Exchanges either order for the other. It stores whole vectors, or the loads that follow would stall.
  static INLINE void reorder_inputs(const float* from, float* to) {
    const auto gather = [&]<std::size_t... Lane>(int first, std::index_sequence<Lane...>)
                            INLINE_LAMBDA { return QuadVecF{from[input_of(first + Lane)]...}; };
    UNROLL
    for (int k = 0; k < BLOCK_K; k += QUAD_LANES) store(to + k, gather(k, std::make_index_sequence<QUAD_LANES>{}));
  }
};

template <int NumWords, int NumSubScales>
struct GridExpander {
  using Expanded = ExpandedGridPacking<NumWords>;
  using Order = GridOrder<NumWords>;
  static constexpr int POINTS_PER_OCTET = Order::POINTS_PER_OCTET;
  static constexpr int NUM_HIGH_BITS = NumSubScales / POINTS_PER_OCTET;
  static constexpr Size ROW_BYTES = PANEL_WIDTH * 4;  // of one word of every column

  // All lookups come before the codes are stored, so that they can share their loads of the table.
  static NOINLINE void expand(const std::byte* stored, const GridTable& grid, std::byte* expanded) {
    const std::byte* bytes = stored + NumWords * ROW_BYTES;
    std::byte* sub_scales = expanded + Expanded::CODE_BYTES;
    if constexpr (NumSubScales > 0) store_sub_scales(bytes, sub_scales);

    VecU signs[2];
    VecU parities[2];
    VecU points[2][POINT_VECTORS];
    UNROLL
    for (int v = 0; v < 2; ++v) {
      const std::byte* words = stored + v * sizeof(VecU);
      signs[v] = load<VecU>(words + POINTS_PER_OCTET * ROW_BYTES);
      parities[v] = NumSubScales < 2 ? Order::sign_parities(signs[v]) : VecU{};
      signs[v] ^= parities[v] << Order::sign_bit(0, 7);

      // Each half has the high bits of its index in vector i of `points`, from bit 2 * NUM_HIGH_BITS * i on.
      VecU high_bits = parities[v];
      if constexpr (NumSubScales == 2) {
        high_bits = VecU(load_u8_as_i32(bytes + PANEL_WIDTH + v * LANES));
        high_bits |= high_bits << (16 - NUM_HIGH_BITS);
      }

      UNROLL
      for (int i = 0; i < POINT_VECTORS; ++i) {
        points[v][i] = grid.lookup<NUM_HIGH_BITS>(words + i / 2 * ROW_BYTES, i % 2, high_bits, 2 * NUM_HIGH_BITS * i);
      }
    }

    UNROLL
    for (int v = 0; v < 2; ++v) {
      if constexpr (NumSubScales == 0) store_parity_sub_scales(parities[v], sub_scales + v * LANES);
      UNROLL
      for (int c = 0; c < 4; ++c) {
        const VecU codes = unpack_ranks(points[v], c) | (signs[v] << (3 - c) & 0x88888888);
        store(expanded + c * ROW_BYTES + v * sizeof(VecU), codes);
      }
    }
  }

 private:
  // The vectors that one vector of columns fills, with a point in each half.
  static constexpr int POINT_VECTORS = 2 * POINTS_PER_OCTET;

  // Returns the ranks of expanded word c.
  static INLINE VecU unpack_ranks(const VecU* points, int c) {
    return POINTS_PER_OCTET == 2 ? points[c] : points[c / 2] >> 2 * (c % 2) & 0x33333333;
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
    const VecU nibble = POINTS_PER_OCTET == 2 ? parities : (parities | parities >> 15) & 15;
    UNROLL
    for (int s = 0; s < Expanded::NUM_SUB_BLOCKS; ++s) {
      store(to + s * PANEL_WIDTH, narrow_to_bytes(VecI(2 * nibble + (1 + SIGNED_BYTE_BIAS))));
    }
  }
};

template <int NumWords>
struct GridPacking : ExpandedGridPacking<NumWords> {
  using Expanded = ExpandedGridPacking<NumWords>;
  using Order = GridOrder<NumWords>;
  using Value = std::uint32_t;
  static constexpr Size VALUES_PER_BLOCK = NumWords;
  static constexpr Size WORD_BYTES = NumWords * PANEL_WIDTH * sizeof(Value);
  static constexpr Size BLOCK_BYTES = WORD_BYTES + 2 * PANEL_WIDTH;

  struct Activations : Expanded::Activations {
    INLINE void pack(const float* x) {
      float reordered[BLOCK_K];
      Order::reorder_inputs(x, reordered);
      Expanded::Activations::pack(reordered);
    }
  };

  // Of each four points, a stored word has the indices of the first, third, second and fourth.
  static INLINE void write_block(std::byte* block, Size column, const Value* words) {
    constexpr int POINTS_PER_OCTET = Order::POINTS_PER_OCTET;
    static constexpr typename Order::SignTable SIGN_TABLE;
    const auto octet_byte = [&](int word, int octet) INLINE_LAMBDA { return words[word] >> 8 * octet & 0xff; };

    Value stored[NumWords] = {};
    UNROLL
    for (int point = 0; point < 4 * POINTS_PER_OCTET; ++point) {
      const Value index = octet_byte(point % POINTS_PER_OCTET, point / POINTS_PER_OCTET);
      stored[point / 4] |= index << (point % 2 * 16 + point / 2 % 2 * 8);
    }
    UNROLL
    for (int octet = 0; octet < 4; ++octet) {
      stored[NumWords - 1] |= SIGN_TABLE.words[octet_byte(NumWords - 1, octet)] << Order::sign_bit(octet, 0);
    }
    for (Size i = 0; i < NumWords; ++i) store(block + (i * PANEL_WIDTH + column) * sizeof(Value), stored[i]);
  }

  static INLINE void read_block(BlockPointer block, Size column, float* out) {
    float reordered[BLOCK_K];
    Expanded::read_block(block, column, reordered);
    Order::reorder_inputs(reordered, out);
  }

  static INLINE void write_sub_scales(std::byte* block, Size column, const std::int8_t* bytes, Size count) {
    for (Size i = 0; i < count; ++i) store(block + WORD_BYTES + i * PANEL_WIDTH + column, bytes[i]);
  }

  class Reader {
   public:
    static INLINE Size block_bytes(const Weight& weight) { return WORD_BYTES + weight.num_sub_scales * PANEL_WIDTH; }

    INLINE explicit Reader(const Weight& weight)
        : codebook_(Expanded::load_codebook(weight)),
          grid_(weight.grid, weight.num_sub_scales / Order::POINTS_PER_OCTET),
          expand_(select_expander(weight)) {}

    // The result is valid until the next call.
    INLINE BlockPointer read(const std::byte* values, const std::byte* header) {
      expand_(values, grid_, expanded_);
      return {.values = expanded_,
              .header = header,
              .sub_scales = expanded_ + Expanded::CODE_BYTES,
              .codebook = &codebook_};
    }

   private:
    using Expander = void (*)(const std::byte*, const GridTable&, std::byte*);

    static INLINE Expander select_expander(const Weight& weight) {
      if (weight.num_sub_scales == 0) return GridExpander<NumWords, 0>::expand;
      if constexpr (NumWords == 2) {
        if (weight.num_sub_scales == 1) return GridExpander<NumWords, 1>::expand;
      }
      return GridExpander<NumWords, 2>::expand;
    }

    alignas(CACHE_LINE) std::byte expanded_[Expanded::BLOCK_BYTES];
    const Codebook codebook_;
    const GridTable grid_;
    const Expander expand_;
  };
};

}  // namespace longstride::ISA
