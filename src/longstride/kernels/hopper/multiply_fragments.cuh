// Multiplies weights that a warp has dequantised in registers, from which tensor cores take their left operand.
//
// Up to 16 tokens take mma.sync, and more take wgmma.
#pragma once
#include "gemm_swapped.cuh"

constexpr int K_BLOCK = K_BLOCK_BYTES / 2;
constexpr int STAGE_K = STAGE_K_BLOCKS * K_BLOCK;
static_assert(IS_BFLOAT16 && TILE_N == PANEL_ROWS * NUM_PANELS);

using Fragments = u32[MMAS_PER_K_BLOCK][4];

DEVICE void multiply_k_block(Accumulators& acc, Fragments& weights, const u8 (&x)[TILE_M][K_BLOCK_BYTES]) {
#if TILE_M <= 16
  int row = lane_index() % 8;
  UNROLL
  for (int mma = 0; mma < MMAS_PER_K_BLOCK; mma += 2) {
    int lane_offset = row * K_BLOCK_BYTES + 16 * ((2 * mma + lane_index() / 8) ^ row);
    UNROLL
    for (int j = 0; j < TILE_M / 8; ++j) {
      u32 tokens[4];
      load_four_matrices(tokens, x[8 * j] + lane_offset);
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

// Follows a stage's last `multiply_k_block`, after which the stage may be released.
DEVICE void finish_stage(Accumulators& acc) {
  if constexpr (TILE_M > 16) {
    wgmma_commit_and_wait();
    pin_registers(acc);
  } else {
    fence_async_proxy();
  }
}
