// Chooses a token's experts by top-k, and weighs them by a softmax over the chosen. One warp does it all.
#pragma once
#include "eight.cuh"

// The router's output, perhaps as partial sums. A logit after the experts' gates the shared expert.
struct RouterLogits {
  const float* data;
  int token_stride;
  int split_stride;

  // It reads past the L1 cache, as a kernel may call it ahead of its PDL wait.
  DEVICE float load(int token, int index) const {
    float sum = 0;
    UNROLL
    for (int split = 0; split < ROUTER_SPLITS; ++split) {
      sum += __ldcg(data + i64(split) * split_stride + i64(token) * token_stride + index);
    }
    return sum;
  }

  DEVICE float shared_weight(int token) const { return HAS_SHARED_GATE ? sigmoid(load(token, NUM_EXPERTS)) : 1.0f; }
};

// Lane r < TOP_K holds the choice of rank r.
struct Choice {
  int expert;
  float weight;
};

// Maps a float's bits to an integer of the same order, and back. A warp finds the largest integer in one instruction.
DEVICE int flip_if_negative(int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }

// A tie goes to the lowest expert, and a NaN ranks last. Without the weights, `num_ranks` may be less than TOP_K.
DEVICE Choice choose_experts(const RouterLogits& logits, int token, int num_ranks = TOP_K) {
  constexpr int EXPERTS_PER_LANE = ceil_div(NUM_EXPERTS, WARP_SIZE);
  constexpr int NO_KEY = 0x80000000;
  static_assert(TOP_K <= WARP_SIZE);
  int lane = lane_index();

  int keys[EXPERTS_PER_LANE];
  UNROLL
  for (int i = 0; i < EXPERTS_PER_LANE; ++i) {
    int expert = WARP_SIZE * i + lane;
    float logit = fmaxf(logits.load(token, min(expert, NUM_EXPERTS - 1)), NEGATIVE_INFINITY);
    keys[i] = expert < NUM_EXPERTS ? flip_if_negative(__float_as_int(logit)) : NO_KEY;
  }

  int own_expert = 0;
  float own_logit = NEGATIVE_INFINITY;
  for (int rank = 0; rank < num_ranks; ++rank) {
    int best_key = keys[0];
    UNROLL
    for (int i = 1; i < EXPERTS_PER_LANE; ++i) best_key = max(best_key, keys[i]);
    best_key = __reduce_max_sync(~0u, best_key);

    int expert = NUM_EXPERTS;
    UNROLL
    for (int i = 0; i < EXPERTS_PER_LANE; ++i)
      expert = min(expert, keys[i] == best_key ? WARP_SIZE * i + lane : NUM_EXPERTS);
    expert = __reduce_min_sync(~0u, expert);

    UNROLL
    for (int i = 0; i < EXPERTS_PER_LANE; ++i) keys[i] = WARP_SIZE * i + lane == expert ? NO_KEY : keys[i];
    if (lane == rank) {
      own_expert = expert;
      own_logit = __int_as_float(flip_if_negative(best_key));
    }
  }

  float score = fast_exp2((own_logit - __shfl_sync(~0u, own_logit, 0)) * LOG2_E);
  return {own_expert, score / sum_over_lanes<WARP_SIZE>(score)};
}
