// Rounds a group of activations to FP8 (e4m3), with the scale that takes its largest magnitude to the format's.
#pragma once
#include "eight.cuh"

class Fp8Rounder {
 public:
  // NUM_LANES consecutive lanes hold the group, and each gives the largest magnitude of its part.
  template <int NUM_LANES>
  static DEVICE Fp8Rounder of_group(float absmax) {
    return Fp8Rounder(fmaxf(max_over_lanes<NUM_LANES>(absmax), 1e-30f) / E4M3_MAX);
  }

  DEVICE float scale() const { return scale_; }

  DEVICE u32 round_four(const float* values) const {
    return round_two(values[0], values[1]) | u32(round_two(values[2], values[3])) << 16;
  }

 private:
  static constexpr float E4M3_MAX = 448;

  DEVICE explicit Fp8Rounder(float scale) : scale_(scale), reciprocal_(1 / scale) {}

  // One correction of the product with the reciprocal gives the rounded quotient, in a third of a division's time.
  DEVICE float divide(float value) const {
    float estimate = value * reciprocal_;
    return fmaf(fmaf(-estimate, scale_, value), reciprocal_, estimate);
  }

  DEVICE u16 round_two(float low, float high) const {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(divide(high)), "f"(divide(low)));
    return pair;
  }

  float scale_;
  float reciprocal_;
};
