// Dynamic, symmetric quantization of activations, with a scale for each row and block.
#pragma once

#include "kernels/gemm/formats/int_layout.h"
#include "simd/functions.h"

namespace longstride::ISA {

template <class Encoding>
struct IntActivations {
  static constexpr int BITS = IntArithmetic<Encoding>::INT16_ACTIVATIONS ? 16 : 8;

  using Arithmetic = IntArithmetic<Encoding>;
  static constexpr int NUM_SUB_BLOCKS = Encoding::NUM_SUB_BLOCKS;
  struct Unused {};

  // A word for each step: a quad, or two 16-bit activations.
  std::int32_t words[Arithmetic::NUM_STEPS];
  // What each sub-block's accumulator starts from, to cancel the weights' OFFSET.
  // Winograd's trick has one more, which also cancels the sum of x y.
  std::int32_t initial_sums[NUM_SUB_BLOCKS + (Arithmetic::USE_WINOGRAD ? 1 : 0)];
  float scale;
  // With zero points, minus the sum of each sub-block's integers. With mins, that sum times the scale.
  [[no_unique_address]] std::conditional_t<Arithmetic::NEEDS_ACTIVATION_SUM, float[NUM_SUB_BLOCKS], Unused> sums;

  INLINE std::int32_t winograd_initial_sum() const { return initial_sums[NUM_SUB_BLOCKS]; }

  INLINE void pack(const float* x) {
    // A 16-bit activation leaves room for Winograd's trick to add a weight.
    constexpr float MAX_CODE = Arithmetic::INT16_ACTIVATIONS ? 32767 - 255 : 127;
    const float amax = find_amax(x);
    const float inverse_scale = amax > 1e-30f ? MAX_CODE / amax : 0;

    QuadVecU low_sums{};   // of bytes 0 and 1 of each quad
    QuadVecU high_sums{};  // of bytes 2 and 3
    QuadVecU winograd_terms{};
    UNROLL
    for (int i = 0; i < NUM_QUADS; i += QUAD_LANES) {
      QuadVecU q[4];
      UNROLL
      for (int j = 0; j < 4; ++j) q[j] = round_to_int(load<QuadVecF>(x + NUM_QUADS * j + i) * inverse_scale);
      if constexpr (Arithmetic::INT16_ACTIVATIONS) {
        store(words + i, (q[0] & 0xffff) | q[2] << 16);
        store(words + i + NUM_QUADS, (q[1] & 0xffff) | q[3] << 16);
      } else {
        store(words + i, (q[0] & 0xff) | (q[1] & 0xff) << 8 | (q[2] & 0xff) << 16 | q[3] << 24);
      }
      low_sums += q[0] + q[1];
      high_sums += q[2] + q[3];
      winograd_terms += q[0] * q[1] + q[2] * q[3];
    }
    scale = amax * (1 / MAX_CODE);

    if constexpr (NUM_SUB_BLOCKS == 1) {
      set_sums(0, low_sums, high_sums);
    } else {
      split_into_sub_blocks();
    }
    if constexpr (Arithmetic::USE_WINOGRAD) initial_sums[NUM_SUB_BLOCKS] = initial_sums[0] - reduce_sum(winograd_terms);
  }

 private:
  // The magnitudes are compared as integers, so that a NaN wins and reaches the result.
  static INLINE float find_amax(const float* x) {
    const auto larger = [](QuadVecI a, QuadVecI b) INLINE_LAMBDA { return a > b ? a : b; };
    QuadVecI magnitudes{};
    UNROLL
    for (int k = 0; k < BLOCK_K; k += QUAD_LANES) magnitudes = larger(magnitudes, load<QuadVecI>(x + k) & 0x7fffffff);
    return QuadVecF(reduce(magnitudes, larger))[0];
  }

  static INLINE QuadVecU round_to_int(QuadVecF x) {
    return QuadVecU(x + ROUNDING_MAGIC) - QuadVecU(QuadVecF{} + ROUNDING_MAGIC);
  }

  // Returns what cancels the weights' OFFSET.
  static INLINE std::uint32_t offset_correction(auto low_sums, auto high_sums) {
    if constexpr (Arithmetic::INT16_SUMS) {
      // Each half of the accumulator has its own correction. Adding the low one's sign undoes what it borrowed.
      const std::uint32_t corrections = reduce_sum(low_sums + (high_sums << 16)) * -Encoding::OFFSET;
      return corrections + ((corrections & 0x8000) << 1);
    } else {
      return reduce_sum(low_sums + high_sums) * -Encoding::OFFSET;
    }
  }

  INLINE void set_sums(int sub_block, auto low_sums, auto high_sums) {
    initial_sums[sub_block] = offset_correction(low_sums, high_sums);
    if constexpr (Arithmetic::NEEDS_ACTIVATION_SUM) {
      sums[sub_block] = std::int32_t(reduce_sum(low_sums + high_sums)) * (Encoding::HAS_ZERO_POINTS ? -1 : scale);
    }
  }

  INLINE void split_into_sub_blocks() {
    regroup_by_sub_block(words);
    UNROLL
    for (int s = 0; s < NUM_SUB_BLOCKS; ++s) {
      const auto signed_byte = [&](int j) INLINE_LAMBDA {
        const FourQuads at_top = load<FourQuads>(words + 4 * s) << (24 - 8 * j);
        return FourQuads(Vector<std::int32_t, 4>(at_top) >> 24);
      };
      set_sums(s, signed_byte(0) + signed_byte(1), signed_byte(2) + signed_byte(3));
    }
  }
};

}  // namespace longstride::ISA
