// Chooses the scales and zero points of INT4_AFFINE, as Python's `affine.quantize_affine` does. Each lane holds a
// group.
#pragma once

#include "kernels/gemm/formats/int_encodings.h"

namespace longstride::ISA {

// Clamps and rounds. The result is ROUNDING_MAGIC too large, so its low bits hold the integer.
INLINE VecF clamp_and_round(VecF x, float lowest, float highest) {
  return min(max(x, splat(lowest)), splat(highest)) + ROUNDING_MAGIC;
}

// A weight is (value - zero_point) * scale.
struct AffineFit {
  VecF scale, zero_point;

  static INLINE VecF round_scale(VecF scale) {
    constexpr std::uint16_t MASK = AffineEncoding::ZERO_POINT_MASK;
    const VecF rounded = half_to_float((float_to_half(scale) + std::uint16_t((MASK + 1) / 2)) & std::uint16_t(~MASK));
    return abs(scale) < INF ? rounded : scale;
  }

  static INLINE VecF count_steps(VecF zero_point) {
    constexpr float MAX_STEPS = AffineEncoding::ZERO_POINT_MASK;
    const VecF steps = (zero_point - AffineEncoding::LOWEST_ZERO_POINT) / AffineEncoding::ZERO_POINT_STEP;
    return clamp_and_round(steps, -MAX_STEPS, MAX_STEPS) - ROUNDING_MAGIC;
  }

  static INLINE VecF round_zero_point(VecF zero_point) {
    return count_steps(zero_point) * AffineEncoding::ZERO_POINT_STEP + AffineEncoding::LOWEST_ZERO_POINT;
  }

  // Returns the fit of the same weights whose zero point a word can hold.
  INLINE AffineFit mirrored_if_low() const {
    const auto is_low = zero_point < AffineEncoding::LOWEST_ZERO_POINT;
    return {is_low ? -scale : scale, is_low ? 2 * AffineEncoding::LOWEST_ZERO_POINT - zero_point : zero_point};
  }

  INLINE auto words() const {
    return float_to_half(scale) | __builtin_convertvector(count_steps(zero_point), Vector<std::uint16_t, LANES>);
  }
};

inline AffineFit fit_affine(const VecF (&x)[GROUP_SIZE], const VecF (&importance)[GROUP_SIZE]) {
  constexpr float RANGE_OFFSETS[] = {-0.4f, 0, 0.4f};

  VecF lowest{};
  VecF highest{};
  VecF sum_1{};
  VecF sum_x{};
  for (Size i = 0; i < GROUP_SIZE; ++i) {
    lowest = min(x[i], lowest);
    highest = max(x[i], highest);
    sum_1 += importance[i];
    sum_x = fma(importance[i], x[i], sum_x);
  }
  const VecF span = highest - lowest;

  AffineFit best{AffineFit::round_scale(span / 15),
                 AffineFit::round_zero_point(span > 0 ? -lowest / span * 15 - 8 : 0)};
  VecF best_error = splat(INF);
  for (const float low_offset : RANGE_OFFSETS) {
    for (const float high_offset : RANGE_OFFSETS) {
      const VecF multiplier = (15 + low_offset + high_offset) / span;
      const VecF addend = -lowest * multiplier - (8 + low_offset);
      VecF sum_v{};
      VecF sum_vv{};
      VecF sum_vx{};
      for (Size i = 0; i < GROUP_SIZE; ++i) {
        const VecF value = clamp_and_round(fma(x[i], multiplier, addend), -8, 7) - ROUNDING_MAGIC;
        const VecF weighted = importance[i] * value;
        sum_v += weighted;
        sum_vv = fma(weighted, value, sum_vv);
        sum_vx = fma(weighted, x[i], sum_vx);
      }

      const VecF scale = AffineFit::round_scale((sum_1 * sum_vx - sum_v * sum_x) / (sum_1 * sum_vv - sum_v * sum_v));
      const VecF zero = AffineFit::round_zero_point((sum_v - sum_x / scale) / sum_1);

      // The weighted squared error, less a constant.
      const VecF error = scale * (scale * (sum_vv - zero * (2 * sum_v - zero * sum_1)) - 2 * (sum_vx - zero * sum_x));
      const auto is_better = (error < best_error) & (scale > 0);
      best.scale = is_better ? scale : best.scale;
      best.zero_point = is_better ? zero : best.zero_point;
      best_error = is_better ? error : best_error;
    }
  }
  return best.mirrored_if_low();
}

}  // namespace longstride::ISA
