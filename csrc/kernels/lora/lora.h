// LoRA adapters (Hu et al., 2021) inside a dense layer's GEMM. lora.cpp describes the algorithm.
#pragma once

#include "types.h"
#include "worker.h"

namespace longstride {

// A few tokens that share an adapter and a row block of the GEMM. They are consecutive in the sorted order.
struct LoraTile {
  Size first, height;
  Size index;  // of their adapter
  Size rank;   // of its B
};

// One thread's view of a step's adapters, for one weight.
struct LoraSchedule {
  const LoraWeights& weights;
  Size num_panels;                // of the weight's outputs
  std::int32_t* order = nullptr;  // the tokens whose adapters change this weight, by row block and then by adapter
  LoraTile* tiles = nullptr;
  Size* first_tiles = nullptr;  // of each row block, and then the number of tiles
  Size num_adapted = 0;
  Size num_tiles = 0;
  float* inputs = nullptr;    // one tile's normalized inputs, each padded with zeros to whole panels
  float* low_rank = nullptr;  // [num_adapted][parts][max_rank], which the caller allocates in shared scratch
};

}  // namespace longstride

namespace longstride::ISA_BASE {

// The schedule lies in the thread's scratch.
LoraSchedule sort_by_adapter(Worker&, const LoraWeights&, const std::int32_t* indices, Size num_tokens,
                             Size in_features, Size num_panels);

// Writes this thread's part of `low_rank`. A barrier must follow.
void lora_shrink(Worker&, const LoraSchedule&, const Tensor& x, const RMSNorm&);

// Adds the adapters' terms to one row block's sums of one panel, which are [rows][PANEL_WIDTH].
void lora_expand(const LoraSchedule&, Size row_block, Size panel, float* sums);

}  // namespace longstride::ISA_BASE
