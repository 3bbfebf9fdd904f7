// 4-bit integer weights in gemm_swapped.cu, after Marlin (arXiv:2408.11743).
#pragma once
#include "dequantize.cuh"
#include "multiply_fragments.cuh"

constexpr int STAGE_GROUPS = ceil_div(STAGE_K, GROUP_SIZE);

struct alignas(1024) Stage {
  ActivationTile x;
  uint2 w[NUM_PANELS][STAGE_K / UNIT_K][WARP_SIZE];
  alignas(128) GroupScales scales[NUM_PANELS][STAGE_GROUPS];
  alignas(128) GroupZeros zeros[NUM_PANELS][STAGE_GROUPS];
};

using Dequantizer = Int4Dequantizer<HAS_ZEROS>;
constexpr float RESULT_SCALE = Dequantizer::RESULT_SCALE;
constexpr int WEIGHT_BYTES = sizeof(Stage::w) + sizeof(Stage::scales) + (HAS_ZEROS ? sizeof(Stage::zeros) : 0);
constexpr int X_SCALE_BYTES = 0;

// The maps count in elements of 8 bytes: one for each input of a panel, and four or two for each group.
DEVICE void load_weights(Stage& stage, const OperandMaps& maps, Mbarrier& barrier, StageOrigin origin, u64 policy) {
  int panel = origin.feature / PANEL_ROWS;
  int k = origin.k_block * K_BLOCK;
  int group = k / GROUP_SIZE;
  tma_load(stage.w, maps.w, barrier, panel, k, policy);
  tma_load(stage.scales, maps.scales, barrier, panel, 4 * group);
  if constexpr (HAS_ZEROS) tma_load(stage.zeros, maps.extra, barrier, panel, 2 * group);
}

DEVICE void load_x_scales(Stage&, const OperandMaps&, Mbarrier&, StageOrigin) {}

DEVICE void multiply_stage(Accumulators& acc, const Stage& stage, StageOrigin, int panel) {
  Dequantizer dequantizer;
  Fragments weights[STAGE_K_BLOCKS];  // wgmma reads them until the wait, so each k-block has its own
  UNROLL
  for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      int unit = 2 * block + half;
      int group = unit * UNIT_K / GROUP_SIZE;
      bool starts_group = unit * UNIT_K % GROUP_SIZE == 0;
      if (starts_group) dequantizer.start_group(stage.scales[panel][group], stage.zeros[panel][group]);
      dequantizer.convert(stage.w[panel][unit][lane_index()], &weights[block][2 * half]);
    }
    multiply_k_block(acc, weights[block], stage.x[block]);
  }
  finish_stage(acc);
}
