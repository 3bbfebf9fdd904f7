// 16-bit and block-FP8 weights in gemm_swapped.cu. wgmma reads them from shared memory, and sums as in gemm.cu.
//
// A tile may have fewer features than wgmma's 64, so that every SM gets as many. wgmma then reads on into whatever
// follows, and those rows of the result are not used.
#pragma once
#include "gemm_swapped.cuh"

static_assert(NUM_PANELS == 4 && TILE_N % 8 == 0);

// There is a scale for every 8 features. TMA starts only at multiples of four of them.
constexpr int SCALE_ALIGNMENT = 4;
constexpr int STAGE_SCALES = WGMMA_M / 8 + SCALE_ALIGNMENT;

struct alignas(1024) Stage {
  u8 w[STAGE_K_BLOCKS][TILE_N][K_BLOCK_BYTES];
  ActivationTile x;
#if IS_FP8
  alignas(128) float x_scales[STAGE_K_BLOCKS][TILE_M];
  alignas(128) float w_scales[STAGE_K_BLOCKS][STAGE_SCALES];
#endif
};
static_assert(NUM_STAGES * sizeof(Stage) - sizeof(Stage::x) + (WGMMA_M - TILE_N) * K_BLOCK_BYTES <= SHARED_BYTES);

constexpr float RESULT_SCALE = 1;
constexpr int WEIGHT_BYTES = sizeof(Stage::w) + IS_FP8 * STAGE_K_BLOCKS * STAGE_SCALES * sizeof(float);
constexpr int X_SCALE_BYTES = IS_FP8 * STAGE_K_BLOCKS * TILE_M * sizeof(float);

DEVICE void load_weights(Stage& stage, const OperandMaps& maps, Mbarrier& barrier, StageOrigin origin, u64 policy) {
  tma_load_swizzled(stage.w, maps.w, barrier, origin.feature, origin.k_block, policy);
#if IS_FP8
  tma_load(stage.w_scales, maps.scales, barrier, origin.k_block, origin.feature / 8 & -SCALE_ALIGNMENT);
#endif
}

DEVICE void load_x_scales(Stage& stage, const OperandMaps& maps, Mbarrier& barrier, StageOrigin origin) {
#if IS_FP8
  tma_load(stage.x_scales, maps.extra, barrier, origin.k_block, origin.token);
#endif
}

#if IS_FP8
DEVICE void multiply_stage(Accumulators& acc, const Stage& stage, StageOrigin origin, int panel) {
  float block_sums[STAGE_K_BLOCKS][NUM_ACCUMULATORS];
  wgmma_fence();
  UNROLL
  for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
    start_k_block(block_sums[block], stage.w[block], stage.x[block], false);
  }

  int first_scale = origin.feature / 8 % SCALE_ALIGNMENT + 2 * panel;
  float scales[STAGE_K_BLOCKS][NUM_ACCUMULATORS];
  UNROLL
  for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
    UNROLL
    for (int i = 0; i < NUM_ACCUMULATORS; ++i) {
      int token = 8 * (i / 4) + 2 * (lane_index() % 4) + i % 2;
      scales[block][i] = stage.w_scales[block][first_scale + i / 2 % 2] * stage.x_scales[block][token];
    }
  }
  fence_async_proxy();  // for the loads of the scales
  wgmma_commit_and_wait();
  pin_registers(block_sums);

  UNROLL
  for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
    UNROLL
    for (int i = 0; i < NUM_ACCUMULATORS; ++i) acc[i] = fmaf(block_sums[block][i], scales[block][i], acc[i]);
  }
}
#else
DEVICE void multiply_stage(Accumulators& acc, const Stage& stage, StageOrigin, int) {
  pin_registers(acc);
  wgmma_fence();
  UNROLL
  for (int block = 0; block < STAGE_K_BLOCKS; ++block) start_k_block(acc, stage.w[block], stage.x[block], true);
  wgmma_commit_and_wait();
  pin_registers(acc);
}
#endif
