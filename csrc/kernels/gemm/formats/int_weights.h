// Stores and loads a block of integer weights.
//
// A column's eight quads are squeezed into BITS words:
//
//   8 bits   a word for each quad
//   6 bits   a word for each of the first six quads; the other two lie in the top two bits of three words each
//   5 bits   as for 4 bits, and then one word with all the fifth bits
//   4 bits   a word for each two quads, in its low and its high nibbles
//   3 bits   as for 4 bits, but the last two quads lie in the top bits of the three words' nibbles
//   2 bits   a word for each four quads
//
// A block is [BITS][PANEL_WIDTH] words, and then any sub-scales, which are [NUM_SUB_SCALES][PANEL_WIDTH] bytes.
#pragma once

#include "kernels/gemm/formats/int_encodings.h"
#include "kernels/gemm/formats/int_layout.h"

namespace longstride::ISA {

// What a format without sub-scales reads in their place.
constexpr auto SUB_SCALES_OF_1 = VecU{} + (1 + SIGNED_BYTE_BIAS) * 0x01010101u;
static_assert(sizeof SUB_SCALES_OF_1 == 2 * PANEL_WIDTH);

template <class Encoding>
struct IntWeights : Encoding {
  using Encoding::BITS, Encoding::OFFSET, Encoding::NUM_SUB_BLOCKS;
  using Encoding::HAS_ZERO_POINTS, Encoding::NUM_SUB_SCALES, Encoding::HAS_MINS;
  using Arithmetic = IntArithmetic<Encoding>;
  using Value = std::uint8_t;
  static constexpr Size VALUES_PER_BLOCK = BLOCK_K;
  static constexpr Size CODE_BYTES = BITS * PANEL_WIDTH * 4;
  static constexpr Size BLOCK_BYTES = CODE_BYTES + NUM_SUB_SCALES * PANEL_WIDTH;

  // Loads quad i of one column, or of a vector of columns.
  template <class Word>
  static INLINE Word load_quad(const std::byte* words, int i) {
    const auto word = [&](int j) INLINE_LAMBDA { return load<Word>(words + j * PANEL_WIDTH * 4); };
    if constexpr (BITS == 8) {
      return word(i);
    } else if constexpr (BITS == 6) {
      if (i < 6) return word(i) & 0x3f3f3f3f;
      const int j = (i - 6) * 3;
      return (word(j) >> 6 & 0x03030303) | (word(j + 1) >> 4 & 0x0c0c0c0c) | (word(j + 2) >> 2 & 0x30303030);
    } else if constexpr (BITS == 3) {
      if (i < 6) return word(i / 2) >> (i % 2 * 4) & 0x07070707;
      const Word nibbles = (word(0) >> 3 & 0x11111111) | (word(1) >> 2 & 0x22222222) | (word(2) >> 1 & 0x44444444);
      return nibbles >> (i % 2 * 4) & 0x07070707;
    } else if constexpr (BITS == 2) {
      return word(i / 4) >> (i % 4 * 2) & 0x03030303;
    } else {
      const Word nibbles = word(i / 2) >> (i % 2 * 4) & 0x0f0f0f0f;
      if constexpr (BITS == 4) return nibbles;
      const Word fifth_bits = i < 4 ? word(4) << (4 - i) : word(4) >> (i - 4);
      return nibbles | (fifth_bits & 0x10101010);
    }
  }

  static INLINE void write_block(std::byte* block, Size column, const Value* values) {
    using Bytes = Vector<std::uint8_t, BLOCK_K>;
    using Quads = Vector<std::uint32_t, NUM_QUADS>;
    const Bytes c = (load<Bytes>(values) + Encoding::STORAGE_BIAS) & std::uint8_t((1 << BITS) - 1);
    auto quads = Quads(Bytes{c[0],  c[8],  c[16], c[24], c[1],  c[9],  c[17], c[25], c[2],  c[10], c[18],
                             c[26], c[3],  c[11], c[19], c[27], c[4],  c[12], c[20], c[28], c[5],  c[13],
                             c[21], c[29], c[6],  c[14], c[22], c[30], c[7],  c[15], c[23], c[31]});
    if (NUM_SUB_BLOCKS > 1) regroup_by_sub_block(&quads);

    UNROLL
    for (int j = 0; j < BITS; ++j) {
      std::uint32_t word = quads[j];
      if (BITS <= 5 && j < 4) word = (quads[2 * j] & 0x0f0f0f0f) | (quads[2 * j + 1] & 0x0f0f0f0f) << 4;
      if (BITS == 5 && j == 4) word = reduce_sum((quads >> 4 & 0x01010101) << Quads{0, 1, 2, 3, 4, 5, 6, 7});
      if (BITS == 3) word |= (quads[6] | quads[7] << 4) << (3 - j) & 0x88888888;
      if (BITS == 2)
        word = reduce_sum(load<FourQuads>(reinterpret_cast<FourQuads*>(&quads) + j) << FourQuads{0, 2, 4, 6});
      if (BITS == 6) word |= quads[6 + j / 3] << (6 - j % 3 * 2) & 0xc0c0c0c0;
      store(block + (j * PANEL_WIDTH + column) * 4, word);
    }
  }

  static INLINE void write_sub_scales(std::byte* block, Size column, const std::int8_t* sub_scales, Size count) {
    for (Size i = 0; i < count; ++i) {
      store(block + CODE_BYTES + i * PANEL_WIDTH + column, std::uint8_t(sub_scales[i] + Encoding::SUB_SCALE_BIAS));
    }
  }

  static INLINE Codebook load_codebook(const Weight& weight) {
    if constexpr (!Encoding::HAS_CODEBOOK) return Codebook{ByteTable{}, 1};
    return {load<ByteTable>(weight.codebook) + std::uint8_t(OFFSET), weight.codebook_unit};
  }

  class Reader {
   public:
    static INLINE Size block_bytes(const Weight& weight) { return lacks_sub_scales(weight) ? CODE_BYTES : BLOCK_BYTES; }

    INLINE explicit Reader(const Weight& weight)
        : codebook_(load_codebook(weight)), lacks_sub_scales_(lacks_sub_scales(weight)) {}

    INLINE BlockPointer read(const std::byte* values, const std::byte* header) const {
      const bool use_ones = Encoding::MAY_LACK_SUB_SCALES && lacks_sub_scales_;
      return {.values = values,
              .header = header,
              .sub_scales = use_ones ? reinterpret_cast<const std::byte*>(&SUB_SCALES_OF_1) : values + CODE_BYTES,
              .codebook = &codebook_};
    }

   private:
    static INLINE bool lacks_sub_scales(const Weight& weight) {
      return Encoding::MAY_LACK_SUB_SCALES && weight.num_sub_scales == 0;
    }

    const Codebook codebook_;
    const bool lacks_sub_scales_;
  };

  // Decodes each vector of a block when it is asked for.
  struct PackedBlock {
    BlockPointer block;

    INLINE const std::byte* sub_scales(int vector) const { return block.sub_scales + vector * LANES; }

    INLINE VecF scales(int sub_block, int vector) const {
      VecF result = Encoding::load_scales(block.header, vector);
      if constexpr (Encoding::HAS_CODEBOOK) result *= block.codebook->unit;
      if constexpr (NUM_SUB_SCALES > 0) result *= Encoding::load_sub_scales(sub_scales(vector), sub_block);
      return result;
    }

    INLINE VecF mins(int sub_block, int vector) const {
      return Encoding::load_mins(block.header, vector) * Encoding::load_sub_mins(sub_scales(vector), sub_block);
    }

    // Returns what multiplies the activations' sum: the zero points, or with mins the weight that OFFSET stands for.
    INLINE VecF shifts(int sub_block, int vector) const {
      if constexpr (HAS_ZERO_POINTS) return Encoding::load_zero_points(block.header, vector);
      if constexpr (HAS_MINS && OFFSET == 0) return mins(sub_block, vector);
      if constexpr (HAS_MINS) return fma(scales(sub_block, vector), splat(float(OFFSET)), mins(sub_block, vector));
      return VecF{};
    }

    INLINE VecI codes(int step, int vector) const {
      const VecU quad = load_quad<VecU>(block.values + vector * LANES * 4, step % NUM_QUADS);
      const VecU bytes = Encoding::decode(quad, block.codebook);
      if constexpr (!Arithmetic::INT16_ACTIVATIONS) return VecI(bytes);
      return VecI(step < NUM_QUADS ? VecU16(bytes) & 0xff : VecU16(bytes) >> 8);
    }
  };

  // Decodes a whole block at once, for many rows.
  struct UnpackedBlock {
    VecI all_codes[Arithmetic::NUM_STEPS][2];
    VecI winograd_terms[2] = {};  // the sum of a b
    VecF all_scales[NUM_SUB_BLOCKS][2];
    VecF all_shifts[NUM_SUB_BLOCKS][2];

    INLINE explicit UnpackedBlock(BlockPointer block) {
      const PackedBlock packed{block};
      UNROLL
      for (int v = 0; v < 2; ++v) {
        UNROLL
        for (int s = 0; s < NUM_SUB_BLOCKS; ++s) {
          all_scales[s][v] = packed.scales(s, v);
          if constexpr (Arithmetic::NEEDS_ACTIVATION_SUM) all_shifts[s][v] = packed.shifts(s, v);
        }
        UNROLL
        for (int step = 0; step < Arithmetic::NUM_STEPS; ++step) {
          all_codes[step][v] = packed.codes(step, v);
          if (Arithmetic::USE_WINOGRAD && step >= NUM_QUADS) {
            winograd_terms[v] += madd_i16(all_codes[step - NUM_QUADS][v], all_codes[step][v]);
          }
        }
      }
    }

    INLINE VecF scales(int sub_block, int vector) const { return all_scales[sub_block][vector]; }
    INLINE VecF shifts(int sub_block, int vector) const {
      return Arithmetic::NEEDS_ACTIVATION_SUM ? all_shifts[sub_block][vector] : VecF{};
    }
    INLINE VecI codes(int step, int vector) const { return all_codes[step][vector]; }
  };

  static constexpr bool NEEDS_DECODING = BITS < 8 || Arithmetic::INT16_ACTIVATIONS;
  using DecodedBlock = std::conditional_t<NEEDS_DECODING, UnpackedBlock, PackedBlock>;

  static INLINE void read_block(BlockPointer block, Size column, float* out) {
    const PackedBlock packed{block};
    const Size vector = column / LANES;
    const Size lane = column % LANES;
    const float zero_point = HAS_MINS ? 0 : OFFSET + packed.shifts(0, vector)[lane];

    std::uint32_t quads[max(LANES, NUM_QUADS)] = {};
    UNROLL
    for (int i = 0; i < NUM_QUADS; ++i) quads[i] = load_quad<std::uint32_t>(block.values + column * 4, i);
    if (NUM_SUB_BLOCKS > 1) regroup_by_sub_block(quads);
    for (Size i = 0; i < NUM_QUADS; i += LANES)
      store(quads + i, Encoding::decode(load<VecU>(quads + i), block.codebook));

    UNROLL
    for (int k = 0; k < BLOCK_K; k += QUAD_LANES) {
      const QuadVecU words = load<QuadVecU>(quads + k % NUM_QUADS);
      const int shift = k / NUM_QUADS * 8;
      const QuadVecI codes = OFFSET ? QuadVecI(words >> shift & 0xff) : QuadVecI(words << (24 - shift)) >> 24;
      const int sub_block = k * NUM_SUB_BLOCKS / BLOCK_K;
      const float scale = packed.scales(sub_block, vector)[lane];
      QuadVecF weights = (__builtin_convertvector(codes, QuadVecF) - zero_point) * scale;
      if constexpr (HAS_MINS) weights += packed.mins(sub_block, vector)[lane];
      store(out + k, weights);
    }
  }
};

}  // namespace longstride::ISA
