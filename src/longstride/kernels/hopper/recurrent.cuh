// What the kernels of recurrent layers share. They are given NUM_K_HEADS and NUM_V_HEADS.
//
// They hold a head's state transposed, as [values, keys]: each warp has 16 values in its MMA accumulators. That is also
// its order in memory (triton/gdn/ssm_state.py), and once rounded it is the left operand of the next MMA.
#pragma once
#include "eight.cuh"
#include "work_list.cuh"

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

DEVICE float softplus(float x) {
  float small = fast_exp(-fabsf(x));
  float series = small * (1 - small * (0.5f - small * (1.0f / 3)));  // log(1 + small) would lose its low bits
  return fmaxf(x, 0) + (small < 1e-2f ? series : __logf(1 + small));
}

// The sum over this lane and those before it, among NUM_LANES lanes.
template <int NUM_LANES>
DEVICE float prefix_sum(float value) {
  UNROLL
  for (int distance = 1; distance < NUM_LANES; distance *= 2) {
    float earlier = __shfl_up_sync(~0u, value, distance, NUM_LANES);
    if (lane_index() % NUM_LANES >= distance) value += earlier;
  }
  return value;
}
