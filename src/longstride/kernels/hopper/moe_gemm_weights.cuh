// The weight formats of moe_gemm.cu: what a stage holds, how TMA loads it, and how a warp multiplies it.
//
// `start_stage` takes mma.sync for up to MAX_MMA_SYNC_ROWS rows. For more it starts wgmmas, which the caller commits.
//
// Accumulator 4j + 2h + e of a thread holds feature lane / 4 + 8h of its panel, and row 8j + 2 * (lane % 4) + e.
#pragma once
#include "dequantize.cuh"
#include "moe_tiles.cuh"
#include "wgmma.cuh"

constexpr int K_BLOCK = K_BLOCK_BYTES / sizeof(u16);
constexpr int STAGE_K = STAGE_K_BLOCKS * K_BLOCK;
using KBlockRows = u8[TILE_M][K_BLOCK_BYTES];  // swizzled

#if IS_MXFP4

constexpr float RESULT_SCALE = MXFP4_RESULT_SCALE;
constexpr int MAX_MMA_SYNC_ROWS = 16;

struct alignas(1024) Stage {
  KBlockRows x[STAGE_K_BLOCKS];
  uint2 w[NUM_PANELS][STAGE_K / UNIT_K][WARP_SIZE];
  alignas(128) Mxfp4Scales scales[NUM_PANELS][STAGE_K / UNIT_K];
};
constexpr int WEIGHT_BYTES = sizeof(Stage::w) + sizeof(Stage::scales);

// The maps count in elements of 8 bytes: one for each input of a panel, and two for each unit's scales.
DEVICE void load_weights(Stage& stage, const Projection& projection, const Tile& tile, int k, Mbarrier& barrier,
                         u64 policy) {
  int panel = (tile.expert * projection.out_features + tile.feature) / PANEL_ROWS;
  tma_load(stage.w, projection.weights, barrier, panel, k, policy);
  tma_load(stage.scales, projection.scales, barrier, panel, 2 * k / UNIT_K);
}

template <int N>
DEVICE void start_stage(float (&acc)[N], const Stage& stage, int panel) {
  constexpr int NUM_ROWS = 2 * N;
  int lane = lane_index();
  u32 weights[STAGE_K_BLOCKS][MMAS_PER_K_BLOCK][4];  // wgmma reads them until the wait
  UNROLL
  for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      int unit = 2 * block + half;
      dequantize_mxfp4(stage.w[panel][unit][lane], stage.scales[panel][unit], &weights[block][2 * half]);
    }

    if constexpr (NUM_ROWS <= MAX_MMA_SYNC_ROWS) {
      UNROLL
      for (int mma = 0; mma < MMAS_PER_K_BLOCK; mma += 2) {
        UNROLL
        for (int j = 0; j < NUM_ROWS / 8; ++j) {
          u32 inputs[4];
          load_four_matrices(inputs, &stage.x[block][8 * j + lane % 8][16 * ((2 * mma + lane / 8) ^ lane % 8)]);
          mma_m16n8k16(&acc[4 * j], weights[block][mma], &inputs[0]);
          mma_m16n8k16(&acc[4 * j], weights[block][mma + 1], &inputs[2]);
        }
      }
    } else {
      u64 inputs = wgmma_descriptor(stage.x[block]);
      pin_registers(weights[block]);
      if (block == 0) {
        fence_async_proxy();  // for the copies of x
        pin_registers(acc);
      }
      wgmma_fence();
      UNROLL
      for (int mma = 0; mma < MMAS_PER_K_BLOCK; ++mma) {
        wgmma(acc, weights[block][mma], advance_descriptor(inputs, mma * MMA_K_BYTES), true);
      }
    }
  }
}

#else

constexpr float RESULT_SCALE = 1;
constexpr int MAX_MMA_SYNC_ROWS = 0;

struct alignas(1024) Stage {
  KBlockRows x[STAGE_K_BLOCKS];
  u8 w[STAGE_K_BLOCKS][TILE_N][K_BLOCK_BYTES];
};
constexpr int WEIGHT_BYTES = sizeof(Stage::w);

DEVICE void load_weights(Stage& stage, const Projection& projection, const Tile& tile, int k, Mbarrier& barrier,
                         u64 policy) {
  UNROLL
  for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
    tma_load_rows(stage.w[block], projection.weights, barrier, tile.expert, tile.feature, k / K_BLOCK + block, policy);
  }
}

template <int N>
DEVICE void start_stage(float (&acc)[N], const Stage& stage, int panel) {
  fence_async_proxy();  // for the copies of x
  pin_registers(acc);
  wgmma_fence();
  UNROLL
  for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
    u64 weights = wgmma_descriptor(stage.w[block][panel / 4 * WGMMA_M]);
    u64 inputs = wgmma_descriptor(stage.x[block]);
    UNROLL
    for (int offset = 0; offset < K_BLOCK_BYTES; offset += MMA_K_BYTES) {
      wgmma(acc, advance_descriptor(weights, offset), advance_descriptor(inputs, offset), true);
    }
  }
}

#endif
