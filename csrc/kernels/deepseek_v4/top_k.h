// A streaming top-k, which keeps the best of a long run of scores in bounded memory, and sorts nothing.
#pragma once

#include "kernels/common/bump_allocator.h"

namespace longstride::ISA {

constexpr std::int32_t MAX_SCORE = 0x7fffffff;
constexpr std::int32_t MIN_SCORE = -MAX_SCORE;

// Maps floats to integers in the same order, strictly between MIN_SCORE and MAX_SCORE. The two zeros tie, and a NaN
// ties with an infinity.
INLINE VecI to_integer_scores(VecF x) {
  constexpr std::int32_t INF_BITS = 0x7f800000;
  const VecI bits = VecI(x) & 0x7fffffff;
  const VecI magnitude = bits < INF_BITS ? bits : splat(INF_BITS);
  return VecI(x) < 0 ? -magnitude : magnitude;
}

// Indices are pushed in rising order and stay so, and a tie goes to the earlier. Those whose score passes the threshold
// pile up until they fill the capacity. They are then pruned to k, which raises the threshold.
struct TopK {
  Size k, capacity;
  Size count = 0;
  std::int32_t threshold = MIN_SCORE;
  std::int32_t* scores;
  std::int32_t* indices;

  TopK(BumpAllocator& allocator, Size k, Size capacity)
      : k(k),
        capacity(capacity),
        scores(allocator.allocate<std::int32_t>(capacity + LANES)),
        indices(allocator.allocate<std::int32_t>(capacity)) {}

  void clear() {
    count = 0;
    threshold = MIN_SCORE;
  }

  // It always writes, and counts only what passes, so that no branch depends on the score.
  INLINE void push(std::int32_t score, std::int32_t index) {
    scores[count] = score;
    indices[count] = index;
    count += score > threshold;
    if (count == capacity) prune();
  }

  void prune() {
    if (count <= k) return;
    store(scores + count, splat(MIN_SCORE));  // pads the last vector

    // A binary search finds the k-th best score.
    Size high = MAX_SCORE;
    while (threshold < high) {
      const Size middle = (threshold + high) >> 1;
      if (count_above(middle) < k) {
        high = middle;
      } else {
        threshold = middle + 1;
      }
    }

    Size ties_to_keep = k - count_above(threshold);
    Size num_kept = 0;
    for (Size i = 0; i < count; ++i) {
      const std::int32_t score = scores[i];
      scores[num_kept] = score;
      indices[num_kept] = indices[i];
      const bool is_tie = score == threshold;
      ties_to_keep -= is_tie;
      num_kept += (score > threshold) | (is_tie & (ties_to_keep >= 0));
    }
    count = num_kept;
  }

  // Writes the k best indices, padded with -1.
  void write_indices(std::int32_t* out) {
    prune();
    for (Size i = 0; i < k; ++i) out[i] = i < count ? indices[i] : -1;
  }

  // Writes what `write_indices` does, and then their k scores.
  void write_indices_and_scores(std::int32_t* out) {
    write_indices(out);
    for (Size i = 0; i < k; ++i) out[k + i] = i < count ? scores[i] : MIN_SCORE;
  }

  // The most words that `serialize` writes.
  static Size serialized_words(Size k) { return 1 + 2 * k; }

  // Writes the count, and then a score and an index for each of the best. Returns the end.
  std::int32_t* serialize(std::int32_t* to) {
    prune();
    *to++ = count;
    for (Size i = 0; i < count; ++i) {
      *to++ = scores[i];
      *to++ = indices[i];
    }
    return to;
  }

  // Pushes what `serialize` wrote. Returns its end.
  const std::int32_t* push_serialized(const std::int32_t* from) {
    const Size num_pairs = *from++;
    for (Size i = 0; i < num_pairs; ++i) push(from[2 * i], from[2 * i + 1]);
    return from + 2 * num_pairs;
  }

 private:
  Size count_above(std::int32_t score) const {
    VecI counts{};
    for (Size i = 0; i < count; i += LANES) counts -= load<VecI>(scores + i) > score;  // true is -1
    return reduce_sum(counts);
  }
};

}  // namespace longstride::ISA
