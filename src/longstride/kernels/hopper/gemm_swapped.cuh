// What gemm_swapped.cu gives to the header of a weight layout.
//
// That header defines `Stage`, whose member `x` is an `ActivationTile`, and these:
//
//   WEIGHT_BYTES, load_weights           what the weights' producer loads into a stage
//   X_SCALE_BYTES, load_x_scales         what the activations' producer loads beside `x`
//   multiply_stage, RESULT_SCALE         adds a stage's products to a warp's sums, which lack that factor
#pragma once
#include "gemm.cuh"

constexpr int PANEL_ROWS = 16;
constexpr int NUM_PANELS = NUM_CONSUMER_WARPS;
constexpr int NUM_ACCUMULATORS = TILE_M / 2;

// Accumulator 4j + 2h + e of a thread holds feature lane / 4 + 8h of its panel, and token 8j + 2 * (lane % 4) + e.
using Accumulators = float[NUM_ACCUMULATORS];
using ActivationTile = u8[STAGE_K_BLOCKS][TILE_M][K_BLOCK_BYTES];

struct OperandMaps {
  TensorMap x;
  TensorMap w;
  TensorMap scales;
  TensorMap extra;  // whatever else the format has, such as zero points
};

// Where a stage lies in the operands.
struct StageOrigin {
  int token;
  int feature;
  int k_block;
};
