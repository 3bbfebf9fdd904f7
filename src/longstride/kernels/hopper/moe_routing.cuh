// Chooses a token's experts by top-k, and weighs them, as `Router` in ops/moe.py describes. One warp does it all.
#pragma once
#include "eight.cuh"

// The router's output, perhaps as partial sums, and its tables. A logit after the experts' gates the shared expert.
struct RouterLogits {
  const float* data;
  const float* correction_bias;
  const float* expert_scales;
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

  // Before any softmax. A NaN gets the lowest.
  DEVICE float score(int token, int expert) const {
    float logit = fmaxf(load(token, expert), NEGATIVE_INFINITY);
    return IS_SIGMOID ? sigmoid(logit) : logit;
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

// Lane r < TOP_K gives the score of rank r, and gets its weight.
DEVICE float weigh(const RouterLogits& logits, int token, float score) {
  if constexpr (IS_SIGMOID) {
    if (lane_index() >= TOP_K) score = 0;
    return RENORMALIZE ? score / (sum_over_lanes<WARP_SIZE>(score) + 1e-20f) : score;
  }

  float best = __shfl_sync(~0u, score, 0);
  float power = fast_exp2((score - best) * LOG2_E);
  float total = RENORMALIZE ? power : 0;
  if constexpr (!RENORMALIZE) {
    for (int expert = lane_index(); expert < NUM_EXPERTS; expert += WARP_SIZE) {
      total += fast_exp2((logits.score(token, expert) - best) * LOG2_E);
    }
  }
  return power / sum_over_lanes<WARP_SIZE>(total);
}

// A tie goes to the lowest expert. Without the weights, `num_ranks` may be less than TOP_K.
DEVICE Choice choose_experts(const RouterLogits& logits, int token, int num_ranks = TOP_K) {
  constexpr int EXPERTS_PER_LANE = ceil_div(NUM_EXPERTS, WARP_SIZE);
  constexpr int NO_KEY = 0x80000000;
  static_assert(TOP_K <= WARP_SIZE);
  int lane = lane_index();

  int keys[EXPERTS_PER_LANE];
  UNROLL
  for (int i = 0; i < EXPERTS_PER_LANE; ++i) {
    int expert = WARP_SIZE * i + lane;
    float score = logits.score(token, min(expert, NUM_EXPERTS - 1));
    if constexpr (HAS_CORRECTION_BIAS) score += __ldg(logits.correction_bias + min(expert, NUM_EXPERTS - 1));
    keys[i] = expert < NUM_EXPERTS ? flip_if_negative(__float_as_int(score)) : NO_KEY;
  }

  int own_expert = 0;
  float own_score = NEGATIVE_INFINITY;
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
      own_score = __int_as_float(flip_if_negative(best_key));
    }
  }

  if constexpr (HAS_CORRECTION_BIAS) own_score = logits.score(token, own_expert);
  float weight = weigh(logits, token, own_score);
  return {own_expert, HAS_EXPERT_SCALES ? weight * __ldg(logits.expert_scales + own_expert) : weight};
}
