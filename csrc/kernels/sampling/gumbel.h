// Sampling by the Gumbel-max trick: the argmax of the scores plus Gumbel noise is a draw from their softmax.
//
// The noise is a hash of the seed, the position and the token id, so it depends on nothing else in the batch.
#pragma once

#include "kernels/sampling/scores.h"

namespace longstride::ISA {

// The uniform numbers behind Python's `sampling.gumbel_noise`.
class UniformNoise {
 public:
  UniformNoise(std::uint32_t seed_low, std::uint32_t seed_high, std::uint32_t position)
      : first_key_(fmix32(fmix32(fmix32(position + 0x9E3779B9) ^ seed_low) + seed_high)),
        second_key_(fmix32(fmix32(first_key_ ^ seed_high) + position) ^ seed_low) {}

  // Returns a number strictly between 0 and 1 for each token.
  VecF operator()(VecU token_ids) const {
    const VecU bits = fmix32(fmix32(token_ids + first_key_) ^ second_key_);
    return (to_float(VecI(bits >> 9)) + 0.5f) * 0x1p-23f;
  }

 private:
  // A bijection of 32-bit words that mixes their bits, with MurmurHash3's constants.
  template <class T>
  static T fmix32(T x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  }

  std::uint32_t first_key_, second_key_;
};

// Returns the column with the best score plus noise, among scores of at least `threshold`. The plain `argmax` is one of
// those.
inline Size gumbel_argmax(Scores scores, TokenMap token_map, float threshold, Size argmax, const UniformNoise& noise) {
  // These bound the noise that 23 bits can give.
  constexpr float MAX_NOISE = 17;
  constexpr float MIN_NOISE = -3;

  Size winner = argmax;
  float best = scores.data[argmax] + MIN_NOISE;
  for (Size i = 0; i < scores.size; i += LANES) {
    const VecF score = scores.load_vector(i);
    if (!any((score >= threshold) & (score >= best - MAX_NOISE))) continue;

    // The noise is below -log(1 - uniform), which rules out most tokens without a logarithm.
    const VecF uniform = noise(token_map.tokens_from(i));
    const VecI may_win = (score >= threshold) & ((score >= best) | (1.f - uniform < 2.f * exp(score - best)));
    if (!any(may_win)) continue;

    for (Size lane = 0; lane < LANES; ++lane) {
      if (!may_win[lane]) continue;
      const float noisy_score = score[lane] - __builtin_logf(-__builtin_logf(uniform[lane]));
      if (noisy_score > best) {
        best = noisy_score;
        winner = i + lane;
      }
    }
  }
  return winner;
}

}  // namespace longstride::ISA
