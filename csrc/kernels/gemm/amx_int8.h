// The integer GEMM on Intel AMX.
//
// Every block has scales of its own, so the tiles take only its integer dot products, which are exact. AVX-512 then
// scales those as it does its own, with the same bits. It is a software pipeline of four stages, so that none waits for
// what it has just asked for:
//
//   1. a block is decoded to signed bytes
//   2. the block before it is multiplied
//   3. the dot products before those are stored
//   4. the dot products before those are scaled, and added to the sums
#pragma once

#include "kernels/gemm/mainloop.h"
#include "simd/amx.h"

namespace longstride::ISA {

template <class Packing>
class AmxInt8Pipeline {
 public:
  using Activations = typename Packing::Activations;

  // Rows are cut into tiles of one height, of which the last may overlap its neighbour.
  INLINE explicit AmxInt8Pipeline(Size num_rows)
      : num_rows_(num_rows), tile_height_(ceil_div(num_rows, ceil_div(num_rows, AMX_TILE_ROWS))) {
    const AmxScope::TileShape dots{tile_height_, CACHE_LINE};
    const AmxScope::TileShape x{tile_height_, 4 * NUM_STEPS};
    const AmxScope::TileShape codes{NUM_STEPS, CACHE_LINE};
    amx_.configure({dots, dots, x, codes, codes});
  }

  // Adds a block times its rows to their sums, by the time that `drain` returns.
  INLINE void push(BlockPointer pointer, const Activations* x, float* sums) {
    using Bytes = Vector<std::uint8_t, 4 * LANES>;
    const typename Packing::PackedBlock packed{pointer};
    UNROLL
    for (int s = 0; s < NUM_SUB_BLOCKS; ++s) {
      SubBlock& weights = sub_blocks_[num_pushed_ % NUM_STAGES];
      ++num_pushed_;
      weights.index = s;
      UNROLL
      for (int v = 0; v < 2; ++v) {
        UNROLL
        for (int step = 0; step < NUM_STEPS; ++step) {
          weights.codes[step][v] = VecI(Bytes(packed.codes(s * NUM_STEPS + step, v)) - std::uint8_t(Packing::OFFSET));
        }
        weights.scales[v] = packed.scales(s, v);
        weights.shifts[v] = packed.shifts(s, v);
      }

      const int previous_sub_block = (s + NUM_SUB_BLOCKS - 1) % NUM_SUB_BLOCKS;
      if (decoded_.weights) multiply(decoded_, previous_sub_block);
      decoded_ = {.weights = &weights, .x = x, .sums = sums};
    }
  }

  INLINE void drain() {
    multiply(decoded_, NUM_SUB_BLOCKS - 1);
    for (int i = 0; i < 2; ++i) advance({});
  }

 private:
  static constexpr int NUM_STAGES = 4;
  static constexpr int NUM_SUB_BLOCKS = Packing::NUM_SUB_BLOCKS;
  static constexpr int NUM_STEPS = NUM_QUADS / NUM_SUB_BLOCKS;
  static constexpr Size ROW_BYTES = 2 * sizeof(VecI);  // of the codes, and of the dot products

  // The tile registers. Dot products and codes have one for each vector of the panel.
  enum { DOTS = 0, X = 2, CODES = 3 };

  struct SubBlock {
    VecI codes[NUM_STEPS][2];  // signed
    VecF scales[2];
    VecF shifts[2];
    int index;  // in its block
  };

  // A sub-block and some rows, on their way through the pipeline.
  struct Job {
    const SubBlock* weights = nullptr;  // null for a bubble
    const Activations* x = nullptr;
    float* sums = nullptr;
    Size num_overlapping_rows = 0;  // the tile before has already done these
  };

  INLINE void multiply(Job job, int sub_block) {
    load_tile<CODES>(&job.weights->codes[0][0], ROW_BYTES);
    load_tile<CODES + 1>(&job.weights->codes[0][1], ROW_BYTES);
    for (Size row = 0; row < num_rows_; row += tile_height_) {
      const Size first = min(row, num_rows_ - tile_height_);
      load_tile<X>(job.x[first].words + sub_block * NUM_STEPS, sizeof(Activations));
      advance({.weights = job.weights,
               .x = job.x + first,
               .sums = job.sums + first * PANEL_WIDTH,
               .num_overlapping_rows = row - first});
    }
  }

  // Runs stages 2 to 4 once. The operands of `next` are in their tiles.
  INLINE void advance(Job next) {
    store_tile<DOTS>(&dots_[buffer_][0][0], ROW_BYTES);
    zero_tile<DOTS>();
    dot_int8_tiles<DOTS, X, CODES>();
    store_tile<DOTS + 1>(&dots_[buffer_][0][1], ROW_BYTES);
    zero_tile<DOTS + 1>();
    dot_int8_tiles<DOTS + 1, X, CODES + 1>();

    buffer_ ^= 1;
    if (stored_.weights) scale_and_add(stored_);
    stored_ = multiplied_;
    multiplied_ = next;
  }

  INLINE void scale_and_add(const Job job) {
    const VecF scales[] = {job.weights->scales[0], job.weights->scales[1]};
    const VecF shifts[] = {job.weights->shifts[0], job.weights->shifts[1]};
    const int sub_block = NUM_SUB_BLOCKS > 1 ? job.weights->index : 0;
    const auto* dots = dots_[buffer_];
    const Size height = tile_height_;
    for (Size row = job.num_overlapping_rows; row < height; ++row) {
      Packing::dequantize_and_add(dots[row], scales, shifts, job.x[row], sub_block, job.sums + row * PANEL_WIDTH);
    }
  }

  const Size num_rows_;
  const Size tile_height_;
  unsigned num_pushed_ = 0;
  unsigned buffer_ = 0;  // the half of `dots_` that the tiles are stored to next
  Job decoded_, multiplied_, stored_;
  AmxScope amx_;
  SubBlock sub_blocks_[NUM_STAGES];
  VecI dots_[2][AMX_TILE_ROWS][2];
};

template <class Packing>
void amx_int8_kernel(const Gemm& args, const PanelGroup& group, Size panel_bytes) {
  AmxInt8Pipeline<Packing> pipeline(args.num_rows);
  alignas(CACHE_LINE) float sums[NUM_PREFETCH_STREAMS * BLOCK_M * PANEL_WIDTH];

  const auto multiply_block = [&](BlockPointer block, const auto* x, float* block_sums, Prefetcher& prefetcher,
                                  Size prefetch_bytes) INLINE_LAMBDA {
    prefetcher.advance(prefetch_bytes);
    pipeline.push(block, x, block_sums);
  };
  mainloop<Packing, DYNAMIC_ROWS>(args, group, panel_bytes, sums, multiply_block);
  pipeline.drain();
  epilogue(args, group, sums);
}

}  // namespace longstride::ISA
