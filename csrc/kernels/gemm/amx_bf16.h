// The bfloat16 GEMM on Intel AMX.
//
// One vector of a packed block is already a tile's right operand, and a block of packed activations is its left. Up to
// 32 rows by one panel make 2 by 2 tiles of sums. One instruction adds each block to the sums, and sums pass through
// memory unchanged, so no bit depends on how rows or blocks are grouped.
#pragma once

#include "kernels/gemm/mainloop.h"
#include "simd/amx.h"

namespace longstride::ISA {

static_assert(LANES == 16 && BLOCK_K == 32);

struct AmxBf16Gemm {
  using Activations = BFloat16Packing::Activations;
  static constexpr Size BLOCK_BYTES = BFloat16Packing::BLOCK_BYTES;
  static constexpr Size ROW_BYTES = PANEL_WIDTH * 4;  // of the sums, and of a block's weights
  static constexpr Size ROWS_PER_PASS = 2 * AMX_TILE_ROWS;

  // The tile registers. Sums and weights have one for each vector of the panel.
  enum { UPPER_SUMS = 0, LOWER_SUMS = 2, UPPER_X = 4, LOWER_X = 5, WEIGHTS = 6 };

  static INLINE void configure(AmxScope& amx, Size upper_rows, Size lower_rows) {
    const AmxScope::TileShape upper{upper_rows, CACHE_LINE};
    const AmxScope::TileShape lower{lower_rows, CACHE_LINE};
    const AmxScope::TileShape weights{BLOCK_K / 2, CACHE_LINE};
    amx.configure({upper, upper, lower, lower, upper, lower, weights, weights});
  }

  // Calls body(tile register as a constant, its sums in memory) for each tile of sums.
  static INLINE void for_each_sum_tile(float* sums, bool has_lower, auto body) {
    body(Constant<UPPER_SUMS>{}, sums);
    body(Constant<UPPER_SUMS + 1>{}, sums + LANES);
    if (has_lower) {
      float* lower_sums = sums + AMX_TILE_ROWS * PANEL_WIDTH;
      body(Constant<LOWER_SUMS>{}, lower_sums);
      body(Constant<LOWER_SUMS + 1>{}, lower_sums + LANES);
    }
  }

  static INLINE void begin_sums(float* sums, bool has_lower, bool from_zero) {
    for_each_sum_tile(sums, has_lower, [&](auto tile, float* from) INLINE_LAMBDA {
      if (from_zero) {
        zero_tile<tile.value>();
      } else {
        load_tile<tile.value>(from, ROW_BYTES);
      }
    });
  }

  static INLINE void store_sums(float* sums, bool has_lower) {
    for_each_sum_tile(sums, has_lower,
                      [&](auto tile, float* to) INLINE_LAMBDA { store_tile<tile.value>(to, ROW_BYTES); });
  }

  static INLINE void multiply_block(const std::byte* block, const Activations* x, bool has_lower) {
    load_tile<UPPER_X>(x, sizeof(Activations));
    load_tile<WEIGHTS>(block, ROW_BYTES);
    dot_bf16_tiles<UPPER_SUMS, UPPER_X, WEIGHTS>();
    load_tile<WEIGHTS + 1>(block + CACHE_LINE, ROW_BYTES);
    dot_bf16_tiles<UPPER_SUMS + 1, UPPER_X, WEIGHTS + 1>();
    if (has_lower) {
      load_tile<LOWER_X>(x + AMX_TILE_ROWS, sizeof(Activations));
      dot_bf16_tiles<LOWER_SUMS, LOWER_X, WEIGHTS>();
      dot_bf16_tiles<LOWER_SUMS + 1, LOWER_X, WEIGHTS + 1>();
    }
  }
};

inline void amx_bf16_kernel(const Gemm& args, const PanelGroup& group, Size panel_bytes) {
  using Amx = AmxBf16Gemm;
  const Size num_rows = args.num_rows;
  const Size num_blocks = blocks_per_panel(args.weight);
  // Sums stay in their tiles for this many blocks: few when memory-bound, and otherwise as many as leave a pass's
  // activations in the L1 cache.
  const Size blocks_per_pass = num_rows <= MAX_MEMORY_BOUND_ROWS ? 2 : 8;
  const Size prefetch_bytes = ceil_div(Amx::BLOCK_BYTES, group.count * ceil_div(num_rows, Amx::ROWS_PER_PASS));

  alignas(CACHE_LINE) float sums[NUM_PREFETCH_STREAMS * BLOCK_M * PANEL_WIDTH];
  Prefetcher prefetcher = make_prefetcher(args.weight, group, panel_bytes);
  prefetcher.start_at(blocks_per_pass * Amx::BLOCK_BYTES);
  AmxScope amx;
  Size configured_height = 0;

  for (Size begin = 0; begin < num_blocks; begin += blocks_per_pass) {
    const Size end = min(begin + blocks_per_pass, num_blocks);
    prefetch_outputs(args, group, {begin * num_rows / num_blocks, end * num_rows / num_blocks});

    for (Size row = 0; row < num_rows; row += Amx::ROWS_PER_PASS) {
      const Size height = min(Amx::ROWS_PER_PASS, num_rows - row);
      const Size lower_rows = max(height - AMX_TILE_ROWS, 0);
      const bool has_lower = lower_rows > 0;
      if (height != configured_height) Amx::configure(amx, height - lower_rows, lower_rows);
      configured_height = height;

      for (Size p = 0; p < group.count; ++p) {
        float* pass_sums = sums + (p * num_rows + row) * PANEL_WIDTH;
        Amx::begin_sums(pass_sums, has_lower, /*from_zero=*/begin == 0);
        const std::byte* block = args.weight.data + group[p] * panel_bytes + begin * Amx::BLOCK_BYTES;
        const auto* x = reinterpret_cast<const Amx::Activations*>(args.activations) + begin * num_rows + row;
        for (Size i = begin; i < end; ++i) {
          Amx::multiply_block(block, x, has_lower);
          prefetcher.advance(prefetch_bytes);
          block += Amx::BLOCK_BYTES;
          x += num_rows;
        }
        Amx::store_sums(pass_sums, has_lower);
      }
    }
  }
  epilogue(args, group, sums);
}

}  // namespace longstride::ISA
