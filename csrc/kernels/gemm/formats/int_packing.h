// The weight formats that multiply in integers. packing.h describes their members.
//
// The microkernel takes a block's dot products with the quantized activations exactly, in integers. It then converts
// them to float32, applies both operands' scales, and adds them to the rows' sums.
#pragma once

#include "kernels/gemm/formats/int_activations.h"
#include "kernels/gemm/formats/int_weights.h"

namespace longstride::ISA {

template <class Encoding>
struct IntPacking : IntWeights<Encoding> {
  using Activations = IntActivations<Encoding>;
  using Arithmetic = IntArithmetic<Encoding>;
  using DecodedBlock = typename IntWeights<Encoding>::DecodedBlock;
  using Encoding::NUM_SUB_BLOCKS;
  static constexpr int NUM_STEPS = Arithmetic::NUM_STEPS;
  static constexpr int MAX_TILE_ROWS = INT_TILE_ROWS;

  // Adds the two 16-bit halves of each lane.
  static INLINE VecI add_halves(VecI x) { return madd_i16(x, splat(0x10001)); }

  // Adds one step of one row.
  static INLINE void accumulate_step(VecI (&acc)[2], const VecI (&codes)[2], const std::int32_t* words, int step) {
#ifdef ISA_BY_LANE
    const VecI x = load<VecI>(words + step / LANES * LANES);
    UNROLL
    for (int v = 0; v < 2; ++v) {
      acc[v] = dot_int8(acc[v], codes[v], x, step % LANES);
      keep_in_register(acc[v]);
    }
#elif defined(ISA_INT8_DOT)
    UNROLL
    for (int v = 0; v < 2; ++v) {
      acc[v] = dot_int8(acc[v], codes[v], splat(words[step]));
      keep_in_register(acc[v]);
    }
#else
    // Both multiplications come before either addition, which loads Zen 3's pipes more evenly.
    VecI products[2];
    UNROLL
    for (int v = 0; v < 2; ++v) {
      if constexpr (Arithmetic::INT16_ACTIVATIONS) {
        products[v] = madd_i16(codes[v], splat(words[step]));
      } else {
        products[v] = madd_u8_i8(codes[v], splat(words[step]));
        if (!Arithmetic::INT16_SUMS) products[v] = add_halves(products[v]);
      }
      keep_in_register(products[v]);
    }
    UNROLL
    for (int v = 0; v < 2; ++v) {
      acc[v] = Arithmetic::INT16_SUMS ? VecI(VecU16(acc[v]) + VecU16(products[v])) : acc[v] + products[v];
      keep_in_register(acc[v]);
    }
#endif
  }

  // Takes each row's dot products with one sub-block. It calls prefetch(step) before each step.
  template <int Rows>
  static INLINE void dot_products(const auto& block, int sub_block, const Activations* x, VecI (&acc)[Rows][2],
                                  auto prefetch) {
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      const VecI initial_sum = splat(Encoding::OFFSET ? x[r].initial_sums[sub_block] : 0);
      acc[r][1] = initial_sum;
      acc[r][0] = initial_sum;
    }
    UNROLL
    for (int i = 0; i < NUM_STEPS / NUM_SUB_BLOCKS; ++i) {
      const int step = sub_block * NUM_STEPS / NUM_SUB_BLOCKS + i;
      prefetch(step);
      const VecI codes[] = {block.codes(step, 0), block.codes(step, 1)};
      // Loading a word again is cheaper than keeping it.
      if (Rows > 2 && step == NUM_QUADS - 1 && !MULTIPLIES_BY_LANE) compiler_barrier();
      UNROLL
      for (int r = 0; r < Rows; ++r) accumulate_step(acc[r], codes, x[r].words, step);
    }
  }

  // Takes the same dot products by Winograd's trick. The sums may wrap, and then wrap back.
  template <int Rows>
  static INLINE void dot_products(const DecodedBlock& block, int /*sub_block*/, const Activations* x,
                                  VecI (&acc)[Rows][2], auto /*prefetch*/)
    requires Arithmetic::USE_WINOGRAD
  {
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      UNROLL
      for (int v = 0; v < 2; ++v) {
        acc[r][v] = VecI(VecU(splat(x[r].winograd_initial_sum())) - VecU(block.winograd_terms[v]));
      }
    }
    UNROLL
    for (int quad = 0; quad < NUM_QUADS; ++quad) {
      UNROLL
      for (int r = 0; r < Rows; ++r) {
        const VecU16 even_x = VecU16(splat(x[r].words[quad]));
        const VecU16 odd_x = VecU16(splat(x[r].words[quad + NUM_QUADS]));
        UNROLL
        for (int v = 0; v < 2; ++v) {
          const VecU16 right = VecU16(block.codes(quad + NUM_QUADS, v)) + even_x;
          const VecU16 left = VecU16(block.codes(quad, v)) + odd_x;
          const VecI product = madd_i16(VecI(left), VecI(right));
          acc[r][v] = VecI(VecU(acc[r][v]) + VecU(product));
          keep_in_register(acc[r][v]);
        }
      }
    }
  }

  // Scales one row's integer dot products with a sub-block, and adds them to its sums.
  static INLINE void dequantize_and_add(const VecI (&acc)[2], const VecF (&scales)[2], const VecF (&shifts)[2],
                                        const Activations& x, int sub_block, float* sums) {
    const VecF x_scale = splat(x.scale);
    UNROLL
    for (int v = 0; v < 2; ++v) {
      VecF dots = to_float(Arithmetic::INT16_SUMS ? add_halves(acc[v]) : acc[v]);
      VecF sum = load(sums + v * LANES);
      if constexpr (Encoding::HAS_ZERO_POINTS) dots = fma(shifts[v], splat(x.sums[sub_block]), dots);
      if constexpr (Encoding::HAS_MINS) sum = fma(shifts[v], splat(x.sums[sub_block]), sum);
      store(sums + v * LANES, fma(dots, scales[v] * x_scale, sum));
    }
  }

  template <int Rows, class AnyPrefetcher = Prefetcher>
  static INLINE void microkernel(const auto& block, const Activations* x, float* sums,
                                 AnyPrefetcher* prefetcher = nullptr, Size prefetch_bytes = 0) {
    // An AVX-512 block has too many cache lines to ask for at once.
    constexpr int NUM_PREFETCHES = LANES == 16 ? 8 : 1;
    constexpr int STEPS_PER_PREFETCH = NUM_STEPS / NUM_PREFETCHES;
    const auto prefetch = [&](int step) INLINE_LAMBDA {
      if (prefetcher && step % STEPS_PER_PREFETCH == 0) {
        prefetcher->advance((prefetch_bytes + step / STEPS_PER_PREFETCH) / NUM_PREFETCHES);
      }
    };

    UNROLL
    for (int s = 0; s < NUM_SUB_BLOCKS; ++s) {
      VecI acc[Rows][2];
      if (s > 0 && Rows > 2) compiler_barrier();
      dot_products<Rows>(block, s, x, acc, prefetch);

      const VecF scales[] = {block.scales(s, 0), block.scales(s, 1)};
      const VecF shifts[] = {block.shifts(s, 0), block.shifts(s, 1)};
      UNROLL
      for (int r = 0; r < Rows; ++r) dequantize_and_add(acc[r], scales, shifts, x[r], s, sums + r * PANEL_WIDTH);
    }
  }
};

}  // namespace longstride::ISA
