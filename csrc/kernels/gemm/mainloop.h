// The GEMM's main loop along K: the order in which a panel group's blocks are read, and their prefetching.
#pragma once

#include "kernels/gemm/epilogue.h"

namespace longstride::ISA {

// How far prefetching runs ahead, in bytes: of the next block with several streams, and of the present one with one.
constexpr Size MULTI_STREAM_DISTANCE = 128;
constexpr Size SINGLE_STREAM_DISTANCE = 4096;
constexpr Size SINGLE_STREAM_DISTANCE_FOR_TILES = 8192;  // with more rows, which ask for a block's lines less evenly

// As a template argument, this says that the number of rows is not a constant.
constexpr int DYNAMIC_ROWS = 0;

// Zeroes `sums`. Then, for each block of each panel, it calls
// multiply_block(block, its rows' activations, their sums, prefetcher, the bytes to prefetch meanwhile).
template <class Packing, int Rows>
INLINE void mainloop(const Gemm& args, const PanelGroup group, Size panel_bytes, float* sums, auto multiply_block) {
  constexpr Size BLOCK_AND_HEADER_BYTES = Packing::HEADER_BYTES + Packing::BLOCK_BYTES;
  const Size num_rows = Rows == DYNAMIC_ROWS ? args.num_rows : Rows;
  const Size num_blocks = blocks_per_panel(args.weight);
  const Size prefetch_bytes = panel_bytes / (num_blocks * group.count);

  if constexpr (Rows == DYNAMIC_ROWS) {
    zero_floats(sums, group.count * num_rows * PANEL_WIDTH);
  } else {
    UNROLL
    for (Size i = 0; i < PANELS_PER_GROUP * Rows * PANEL_WIDTH; i += LANES) store(sums + i, VecF{});
  }

  Prefetcher prefetcher = make_prefetcher(args.weight, group, panel_bytes);
  prefetcher.start_at(BLOCK_AND_HEADER_BYTES + MULTI_STREAM_DISTANCE);
  const auto* first_panel = static_cast<const std::byte*>(prefetcher.streams[0]);
  const auto* x = reinterpret_cast<const typename Packing::Activations*>(args.activations);
  BlockCursor<Packing> cursor(args.weight);
  typename Packing::Reader reader(args.weight);

  for (Size block = 0; block < num_blocks; ++block) {
    if (Rows == DYNAMIC_ROWS) {
      prefetch_outputs(args, group, even_part(num_rows, block, num_blocks));
    }
    if constexpr (SINGLE_STREAM) {
      constexpr Size DISTANCE = Rows == DYNAMIC_ROWS ? SINGLE_STREAM_DISTANCE_FOR_TILES : SINGLE_STREAM_DISTANCE;
      SequentialPrefetcher ahead{first_panel + cursor.values_offset + DISTANCE};
      multiply_block(cursor.block_in(first_panel, reader), x, sums, ahead, BLOCK_AND_HEADER_BYTES);
    } else {
      const std::byte* panel = first_panel;
      float* panel_sums = sums;
      for (Size p = 0; p < group.count; ++p) {
        multiply_block(cursor.block_in(panel, reader), x, panel_sums, prefetcher, prefetch_bytes);
        panel += group.stride * panel_bytes;
        panel_sums += num_rows * PANEL_WIDTH;
      }
    }
    x += num_rows;
    cursor.advance();
  }
}

}  // namespace longstride::ISA
