// Eight consecutive values of a token, which a thread loads or stores as halves in one instruction.
#pragma once
#include "ptx.cuh"

struct Eight {
  float values[8];

  static DEVICE Eight load(const float* source) {
    float4 low = reinterpret_cast<const float4*>(source)[0];
    float4 high = reinterpret_cast<const float4*>(source)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  static DEVICE Eight of_halves(uint4 packed) {
    u32 words[4] = {packed.x, packed.y, packed.z, packed.w};
    Eight result;
    UNROLL
    for (int i = 0; i < 8; ++i) result.values[i] = unpack_half(words[i / 2], i % 2);
    return result;
  }

  DEVICE uint4 to_halves() const {
    u32 words[4];
    UNROLL
    for (int i = 0; i < 4; ++i) words[i] = pack_halves(values[2 * i], values[2 * i + 1]);
    return {words[0], words[1], words[2], words[3]};
  }

  DEVICE float sum_of_squares() const {
    float sum = 0;
    UNROLL
    for (int i = 0; i < 8; ++i) sum = fmaf(values[i], values[i], sum);
    return sum;
  }
};

// Sums over each NUM_LANES consecutive lanes.
template <int NUM_LANES>
DEVICE float sum_over_lanes(float value) {
  UNROLL
  for (int distance = NUM_LANES / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// Takes the maximum over each NUM_LANES consecutive lanes.
template <int NUM_LANES>
DEVICE float max_over_lanes(float value) {
  UNROLL
  for (int distance = NUM_LANES / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}
