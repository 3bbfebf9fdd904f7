// 4-bit integer weights in gemm_swapped.cu, after Marlin (arXiv:2408.11743).
//
// A warp dequantises its panel in registers, from which tensor cores take their left operand. Up to 16 tokens take
// mma.sync, and more take wgmma.
#pragma once
#include "dequantize.cuh"
#include "gemm_swapped.cuh"

constexpr int K_BLOCK = K_BLOCK_BYTES / 2;
constexpr int STAGE_K = STAGE_K_BLOCKS * K_BLOCK;
constexpr int STAGE_GROUPS = ceil_div(STAGE_K, GROUP_SIZE);
static_assert(IS_BFLOAT16 && TILE_N == PANEL_ROWS * NUM_PANELS);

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

using Fragments = u32[MMAS_PER_K_BLOCK][4];

DEVICE void multiply_k_block(Accumulators& acc, Fragments& weights, const u8 (&x)[TILE_M][K_BLOCK_BYTES]) {
#if TILE_M <= 16
  int row = lane_index() % 8;
  UNROLL
  for (int mma = 0; mma < MMAS_PER_K_BLOCK; mma += 2) {
    int swizzled_chunk = (2 * mma + lane_index() / 8) ^ row;
    UNROLL
    for (int j = 0; j < TILE_M / 8; ++j) {
      u32 tokens[4];
      load_four_matrices(tokens, &x[8 * j + row][16 * swizzled_chunk]);
      mma_m16n8k16(&acc[4 * j], weights[mma], &tokens[0]);
      mma_m16n8k16(&acc[4 * j], weights[mma + 1], &tokens[2]);
    }
  }
#else
  u64 descriptor = wgmma_descriptor(x);
  pin_registers(weights);
  pin_registers(acc);
  wgmma_fence();
  UNROLL
  for (int mma = 0; mma < MMAS_PER_K_BLOCK; ++mma) {
    wgmma(acc, weights[mma], advance_descriptor(descriptor, mma * MMA_K_BYTES), true);
  }
#endif
}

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
  if constexpr (TILE_M > 16) {
    wgmma_commit_and_wait();
    pin_registers(acc);
  } else {
    fence_async_proxy();
  }
}
