// Paged attention's online softmax (Milakov and Gimelshein, "Online normalizer calculation for softmax", 2018).
//
// Scores are scaled by log2(e) beforehand, so that the exponential is a power of 2.
#pragma once

#include "kernels/attention/kv_gemm.h"
#include "simd/functions.h"

namespace longstride::ISA {

constexpr float LN_2 = 0.693147181f;

// One query's attention over some keys. Its weighted sum of values, not yet divided by `sum`, follows it in memory.
struct alignas(CACHE_LINE) AttentionState {
  float max_score;
  float sum;  // of 2^(score - max_score)

  INLINE float* output() { return reinterpret_cast<float*>(this + 1); }
};

// Turns the `visible` ones of `width` scores into unnormalized probabilities, and the rest, which may be NaN, into
// zeros. `width` is a multiple of STRIP_WIDTH, and it calls prefetch() once for each strip.
INLINE AttentionState masked_softmax(float* scores, Range visible, Size width, auto prefetch) {
  for (Size i = 0; i < min(visible.begin, width); ++i) scores[i] = -INF;
  for (Size i = max(visible.end, 0) / LANES * LANES; i < width; i += LANES) {
    store(scores + i, lane_indices() < std::int32_t(visible.end - i) ? load(scores + i) : splat(-INF));
  }

  const auto panel_max = [&](Size i) INLINE_LAMBDA { return max(load(scores + i), load(scores + i + LANES)); };
  VecF maxima = splat(-__FLT_MAX__);
  for (Size i = 0; i < width; i += STRIP_WIDTH) maxima = max(max(panel_max(i), panel_max(i + PANEL_WIDTH)), maxima);
  const float max_score = reduce_max(maxima);

  VecF sums{};
  for (Size i = 0; i < width; i += STRIP_WIDTH) {
    prefetch();
    VecF probs[4];
    UNROLL
    for (int v = 0; v < 4; ++v) probs[v] = load(scores + i + v * LANES) - max_score;
    exp2_in_place(probs);
    UNROLL
    for (int v = 0; v < 4; ++v) store(scores + i + v * LANES, probs[v]);
    sums += (probs[0] + probs[1]) + (probs[2] + probs[3]);
  }
  return {max_score, reduce_sum(sums)};
}

// Adds a score that has no value to the sum. Returns the factor that the state's output is then due.
inline float add_sink(AttentionState& state, float score) {
  const float max_score = state.max_score > score ? state.max_score : score;
  VecF scales[] = {splat(state.max_score - max_score), splat(score - max_score)};
  exp2_in_place(scales);

  state.sum = state.sum * scales[0][0] + scales[1][0];
  state.max_score = max_score;
  return scales[0][0];
}

// Makes `into` the state over its own keys and those of `from`.
inline void merge_states(AttentionState& into, AttentionState& from, Size head_dim) {
  const float max_score = into.max_score > from.max_score ? into.max_score : from.max_score;
  VecF scales[] = {splat(into.max_score - max_score), splat(from.max_score - max_score)};
  exp2_in_place(scales);
  const VecF into_scale = scales[0];
  const VecF from_scale = scales[1];

  into.sum = into.sum * into_scale[0] + from.sum * from_scale[0];
  into.max_score = max_score;
  for (Size d = 0; d < head_dim; d += LANES) {
    store(into.output() + d, fma(load(into.output() + d), into_scale, load(from.output() + d) * from_scale));
  }
}

}  // namespace longstride::ISA
