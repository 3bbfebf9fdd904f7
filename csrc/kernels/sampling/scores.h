// Scans over one row of logits or scores. Each is a vector loop that looks closely at few tokens. None sorts.
#pragma once

#include "simd/functions.h"

namespace longstride::ISA {

// Maps between the columns of the logits and token ids. A draft model may score only a subset of the vocabulary.
struct TokenMap {
  const std::int32_t* token_ids;  // rising; null if every column is its own id
  Size num_columns;

  Size token_of(Size column) const { return token_ids ? token_ids[column] : column; }

  // Returns the ids of a vector of columns.
  VecU tokens_from(Size first_column) const {
    if (!token_ids) return VecU(lane_indices()) + std::uint32_t(first_column);
    return VecU(load_partial(reinterpret_cast<const float*>(token_ids) + first_column, num_columns - first_column));
  }

  // Returns -1 if the token has no column.
  Size column_of(Size token) const {
    if (!token_ids) return token >= 0 && token < num_columns ? token : -1;
    Size column = 0;
    for (Size count = num_columns; count > 1; count -= count / 2) {
      column += token_ids[column + count / 2] <= token ? count / 2 : 0;
    }
    return token_ids[column] == token ? column : -1;
  }
};

struct Scores {
  const float* data;
  Size size;

  VecF load_vector(Size first) const { return load_partial(data + first, size - first, -INF); }

  // Calls body(column), in order, for each score above `threshold`, which `body` may raise.
  void for_each_above(const float& threshold, auto body) const {
    for (Size i = 0; i < size; i += LANES) {
      if (!any(load_vector(i) > threshold)) continue;
      for (Size column = i; column < min(i + LANES, size); ++column) {
        if (data[column] > threshold) body(column);
      }
    }
  }

  // A tie goes to the first.
  Size argmax() const {
    Size best_column = 0;
    float best_score = -INF;
    for_each_above(best_score, [&](Size column) {
      best_column = column;
      best_score = data[column];
    });
    return best_column;
  }

  // Returns the sum of exp(score - max_score) over the scores of at least `threshold`.
  double sum_exp(float threshold, float max_score) const {
    constexpr Size FLOAT32_RUN = 1024;  // this many are summed in float32 before they are added to the double
    double total = 0;
    for (Size start = 0; start < size; start += FLOAT32_RUN) {
      VecF sums{};
      for (Size i = start; i < min(start + FLOAT32_RUN, size); i += LANES) {
        const VecF scores = load_vector(i);
        if (any(scores >= threshold)) sums += scores >= threshold ? exp(scores - max_score) : VecF{};
      }
      total += reduce_sum(sums);
    }
    return total;
  }

  // Returns the highest threshold for which `is_reached` holds, by a binary search over the bits of a float. It must
  // hold for every lower one.
  static float bisect(auto is_reached) {
    // Keys are unsigned integers in the order of the floats.
    const auto key_to_score = [](std::uint32_t key) {
      const bool is_positive = key >> 31;
      return __builtin_bit_cast(float, is_positive ? key & 0x7fffffff : ~key);
    };

    std::uint32_t key = 0;
    for (std::uint32_t bit = 1u << 31; bit != 0; bit >>= 1) {
      if (is_reached(key_to_score(key | bit))) key |= bit;
    }
    return key_to_score(key);
  }

  // Returns the k-th largest score. It takes 32 passes.
  float kth_largest_by_bisection(Size k) const {
    return bisect([&](float threshold) {
      VecI counts{};
      for (Size i = 0; i < size; i += LANES) counts -= load_vector(i) >= threshold;  // true is -1
      return reduce_sum(counts) >= k;
    });
  }

  // Returns the k-th largest score, in one pass. Scores that may be among the largest gather in `candidates`, which has
  // room for `size`. Whenever they are many they are pruned, which raises the threshold.
  float kth_largest(Size k, float* candidates) const {
    const Size max_candidates = 4 * k + 256;
    float threshold = -INF;
    Size num_candidates = 0;
    const auto prune = [&] {
      threshold = Scores{candidates, num_candidates}.kth_largest_by_bisection(k);
      Size num_kept = 0;
      for (Size i = 0; i < num_candidates; ++i) {
        if (candidates[i] > threshold) candidates[num_kept++] = candidates[i];
      }
      num_candidates = num_kept;
    };

    for_each_above(threshold, [&](Size column) {
      candidates[num_candidates++] = data[column];
      if (num_candidates == max_candidates) prune();
    });
    if (num_candidates >= k) prune();
    return threshold;
  }
};

}  // namespace longstride::ISA
