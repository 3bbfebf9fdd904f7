// Chooses each token's experts, and groups the tokens by expert.
#pragma once

#include "kernels/product.h"

namespace longstride::ISA {

struct Choice {
  std::int32_t expert;
  float factor;
};

// Up to BATCH consecutive picks of one expert.
struct Batch {
  Size expert, first, rows;
};

struct Batches {
  Batch* data;
  Size count;

  const Batch* begin() const { return data; }
  const Batch* end() const { return data + count; }
};

// Writes `top` choices, and one more if there is a shared expert, which counts as the last expert.
inline void choose_experts(const float* scores, const Mixture& mixture, Choice* choices) {
  const Size experts = mixture.up.experts, top = mixture.top;
  for (Size expert = 0; expert < experts; ++expert) {
    const float score = scores[expert];
    if (expert >= top && !(score > choices[top - 1].factor)) continue;
    Size place = min(expert, top - 1);
    for (; place > 0 && score > choices[place - 1].factor; --place) choices[place] = choices[place - 1];
    choices[place] = {std::int32_t(expert), score};
  }
  const float peak = choices[0].factor;
  float total = 0;
  for (Size i = 0; i < top; ++i) total += choices[i].factor = exp(splat(choices[i].factor - peak))[0];
  if (!mixture.renormalize) {
    F totals{};
    for (Size i = 0; i < experts; i += LANES) totals += exp(load_some(scores + i, experts - i, -INF) - peak);
    total = sum_of(totals);
  }
  for (Size i = 0; i < top; ++i) choices[i].factor /= total;
  if (mixture.shared_up.data) choices[top] = {std::int32_t(experts), sigmoid(splat(scores[experts]))[0]};
}

// Sorts the tokens' choices, `each` a token, into `picks`, and cuts those into `batches`.
// `places` is room for a number for each of `experts`.
inline void group_by_expert(const Choice* choices, Size tokens, Size each, Size experts, Size* places, Pick* picks,
                            Batches& batches) {
  __builtin_memset(places, 0, experts * sizeof(Size));
  for (Size i = 0; i < tokens * each; ++i) ++places[choices[i].expert];
  batches.count = 0;
  for (Size expert = 0, first = 0; expert < experts; ++expert) {
    Size left = places[expert];
    places[expert] = first;
    while (left > 0) {
      const Size rows = left <= BATCH ? left : min(BATCH, round_up(left / 2, 8));  // no batch is left with a few
      batches.data[batches.count++] = {expert, first, rows};
      first += rows, left -= rows;
    }
  }
  for (Size token = 0; token < tokens; ++token) {
    for (Size i = token * each; i < (token + 1) * each; ++i)
      picks[places[choices[i].expert]++] = {std::int32_t(token), choices[i].factor};
  }
}

}  // namespace longstride::ISA
