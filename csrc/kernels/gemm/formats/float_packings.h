// The weight formats that multiply in floating point. packing.h describes their members.
#pragma once

#include "kernels/gemm/formats/packing.h"

namespace longstride::ISA {

// What the formats without scales share.
struct UnscaledPacking {
  static constexpr int MAX_TILE_ROWS = TILE_ROWS;
  static constexpr Size VALUES_PER_BLOCK = BLOCK_K;
  static constexpr Size HEADER_BYTES = 0;
  using PackedBlock = BlockPointer;
  using DecodedBlock = BlockPointer;
};

// A block is [BLOCK_K][PANEL_WIDTH] elements, and activations stay in float32.
template <class Dtype>
struct FloatPacking : UnscaledPacking {
  using Value = typename Dtype::Storage;
  static constexpr Size BLOCK_BYTES = BLOCK_K * PANEL_WIDTH * sizeof(Value);
  using Reader = PlainReader<BLOCK_BYTES>;

  static INLINE void write_block(std::byte* block, Size column, const Value* values) {
    Value* to = reinterpret_cast<Value*>(block) + Dtype::panel_index(column);
    UNROLL
    for (Size k = 0; k < BLOCK_K; ++k) to[k * PANEL_WIDTH] = values[k];
  }

  static INLINE void read_block(BlockPointer block, Size column, float* out) {
    const auto* stored = reinterpret_cast<const Value*>(block.values);
    Value values[BLOCK_K];
    for (Size k = 0; k < BLOCK_K; ++k) values[k] = stored[k * PANEL_WIDTH + Dtype::panel_index(column)];
    for (Size k = 0; k < BLOCK_K; k += LANES) store(out + k, Dtype::widen(values + k));
  }

  struct Activations {
    static constexpr int BITS = 32;

    float values[BLOCK_K];

    INLINE void pack(const float* x) { __builtin_memcpy(values, x, sizeof values); }
  };

  template <int Rows, class AnyPrefetcher = Prefetcher>
  static INLINE void microkernel(BlockPointer block, const Activations* x, float* sums,
                                 AnyPrefetcher* prefetcher = nullptr, Size prefetch_bytes = 0) {
    const PanelView<Dtype> weights{reinterpret_cast<const Value*>(block.values), PANEL_WIDTH};
    gemm_tile<Rows, 2>({x->values, BLOCK_K}, weights, BLOCK_K, /*beta=*/1, {sums, PANEL_WIDTH}, prefetcher,
                       prefetch_bytes / (BLOCK_K / K_UNROLL));
  }
};

#ifdef ISA_BF16_DOT
// The VNNI layout: each 32-bit lane holds the weights of two consecutive inputs. Activations are rounded to bfloat16.
struct BFloat16Packing : UnscaledPacking {
  using Value = std::uint16_t;
  using Pair = std::uint32_t;
  static constexpr Size NUM_PAIRS = BLOCK_K / 2;
  static constexpr Size BLOCK_BYTES = BLOCK_K * PANEL_WIDTH * sizeof(Value);
  using Reader = PlainReader<BLOCK_BYTES>;

  static INLINE Size pair_offset(Size pair, Size column) { return 4 * (pair * PANEL_WIDTH + column); }

  static INLINE void write_block(std::byte* block, Size column, const Value* values) {
    for (Size pair = 0; pair < NUM_PAIRS; ++pair)
      store(block + pair_offset(pair, column), load<Pair>(values + 2 * pair));
  }

  static INLINE void read_block(BlockPointer block, Size column, float* out) {
    Value values[BLOCK_K];
    for (Size pair = 0; pair < NUM_PAIRS; ++pair) {
      store(values + 2 * pair, load<Pair>(block.values + pair_offset(pair, column)));
    }
    for (Size k = 0; k < BLOCK_K; k += LANES) store(out + k, BFloat16::widen(values + k));
  }

  struct Activations {
    static constexpr int BITS = 16;

    std::int32_t pairs[NUM_PAIRS];

    INLINE void pack(const float* x) {
      for (Size k = 0; k < BLOCK_K; k += LANES) store(pairs + k / 2, BFloat16::narrow(load(x + k)));
    }
  };

  template <int Rows, class AnyPrefetcher = Prefetcher>
  static INLINE void microkernel(BlockPointer block, const Activations* x, float* sums,
                                 AnyPrefetcher* prefetcher = nullptr, Size prefetch_bytes = 0) {
    VecF acc[Rows][2] = {};
    UNROLL
    for (Size pair = 0; pair < NUM_PAIRS; ++pair) {
      if (prefetcher) prefetcher->advance(prefetch_bytes / NUM_PAIRS);
      const VecI weights[] = {load<VecI>(block.values + pair_offset(pair, 0)),
                              load<VecI>(block.values + pair_offset(pair, LANES))};
      UNROLL
      for (int r = 0; r < Rows; ++r) {
        UNROLL
        for (int v = 0; v < 2; ++v) {
          acc[r][v] = dot_bf16(acc[r][v], weights[v], splat(x[r].pairs[pair]));
          keep_in_register(acc[r][v]);  // or the compiler would gather the prefetches into one burst
        }
      }
    }
    store_accumulators(acc, /*beta=*/1, {sums, PANEL_WIDTH});
  }
};
#else
using BFloat16Packing = FloatPacking<BFloat16>;
#endif

// FP8 weights, which are expanded to float16 a block at a time. A header is a float32 scale for each column.
struct Fp8Packing : FloatPacking<Float8> {
  using Scale = float;
  static constexpr Size HEADER_BYTES = PANEL_WIDTH * sizeof(Scale);

  static INLINE void write_header(std::byte* header, Size column, Scale scale, int /*zero_point*/) {
    store(header + column * sizeof(Scale), scale * WIDEN_SCALE<Float8>);
  }

  static INLINE void read_block(BlockPointer block, Size column, float* out) {
    FloatPacking::read_block(block, column, out);
    const Scale scale = load<Scale>(block.header + column * sizeof(Scale));
    for (Size k = 0; k < BLOCK_K; k += LANES) store(out + k, load(out + k) * scale);
  }

  struct DecodedBlock {
    alignas(CACHE_LINE) Float16::Storage halves[BLOCK_K * PANEL_WIDTH];
    const std::byte* header;

    INLINE explicit DecodedBlock(BlockPointer block) : header(block.header) {
      Float8::expand_to_float16(block.values, BLOCK_K * PANEL_WIDTH, halves);
    }
  };
  using PackedBlock = DecodedBlock;

  // The two halves of K have accumulators of their own, or a single row would wait for each FMA in turn.
  static constexpr int MAX_TILE_ROWS = TILE_ROWS / 2;

  template <int Rows, class AnyPrefetcher = Prefetcher>
  static INLINE void microkernel(const DecodedBlock& block, const Activations* x, float* sums,
                                 AnyPrefetcher* prefetcher = nullptr, Size prefetch_bytes = 0) {
    constexpr Size HALF_K = BLOCK_K / 2;
    if (prefetcher) prefetcher->advance(prefetch_bytes);

    const PanelView<Float16> weights{block.halves, PANEL_WIDTH};
    VecF first_half[Rows][2] = {};
    VecF second_half[Rows][2] = {};
    UNROLL_BY(4)
    for (Size k = 0; k < HALF_K; ++k) {
      add_outer_product({x->values, BLOCK_K}, weights, k, first_half);
      add_outer_product({x->values, BLOCK_K}, weights, k + HALF_K, second_half);
    }

    UNROLL
    for (int r = 0; r < Rows; ++r) {
      UNROLL
      for (int v = 0; v < 2; ++v) {
        float* sum = sums + r * PANEL_WIDTH + v * LANES;
        const VecF scales = load(block.header + v * sizeof(VecF));
        store(sum, fma(first_half[r][v] + second_half[r][v], scales, load(sum)));
      }
    }
  }
};

}  // namespace longstride::ISA
