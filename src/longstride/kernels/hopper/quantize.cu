// Rounds activations to FP8 with a scale for each group of 128, after an optional RMSNorm.
//
// A thread takes 8 values at a time, so 16 lanes share a group. With a norm, a block holds one whole token.
#include "eight.cuh"
#include "fp8.cuh"

constexpr int GROUP_SIZE = 128;

struct QuantizeArguments {
  const void* x;  // float32 with a norm, and otherwise halves
  const float* norm_weight;
  const int* num_tokens;
  u8* values;       // dense [tokens, WIDTH]
  float* scales;    // [groups, tokens]
  u16* normalized;  // dense [tokens, WIDTH], or null
  int x_stride;
  int scales_stride;
  float eps;
};

[[maybe_unused]] DEVICE float sum_over_block(float value) {
  constexpr int NUM_WARPS = NUM_THREADS / WARP_SIZE;
  __shared__ float warp_sums[NUM_WARPS];
  value = sum_over_lanes<WARP_SIZE>(value);
  if (lane_index() == 0) warp_sums[threadIdx.x / WARP_SIZE] = value;
  __syncthreads();
  return sum_over_lanes<WARP_SIZE>(lane_index() < NUM_WARPS ? warp_sums[lane_index()] : 0);
}

DEVICE void quantize_eight(const QuantizeArguments& args, int token, int column, const Eight& x) {
  float absmax = 0;
  UNROLL
  for (int i = 0; i < 8; ++i) absmax = fmaxf(absmax, fabsf(x.values[i]));
  Fp8Rounder rounder = Fp8Rounder::of_group<GROUP_SIZE / 8>(absmax);
  uint2 rounded = {rounder.round_four(x.values), rounder.round_four(x.values + 4)};

  if (column >= WIDTH) return;
  *reinterpret_cast<uint2*>(args.values + i64(token) * WIDTH + column) = rounded;
  if (column % GROUP_SIZE == 0) args.scales[column / GROUP_SIZE * args.scales_stride + token] = rounder.scale();
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS) KERNEL_NAME(const QuantizeArguments args) {
  constexpr int BLOCK_WIDTH = 8 * NUM_THREADS * NUM_PASSES;
  constexpr int BLOCKS_PER_TOKEN = ceil_div(WIDTH, BLOCK_WIDTH);
  static_assert(!HAS_NORM || BLOCKS_PER_TOKEN == 1);
  int token = blockIdx.x / BLOCKS_PER_TOKEN;
  int first_column = blockIdx.x % BLOCKS_PER_TOKEN * BLOCK_WIDTH + 8 * threadIdx.x;
  auto column = [&](int pass) { return first_column + pass * 8 * NUM_THREADS; };
  auto loaded_column = [&](int pass) { return min(column(pass), WIDTH - 8); };

  pdl_launch_dependents();
  Eight weights[NUM_PASSES];
  if constexpr (HAS_NORM) {  // no kernel writes them, and they are seldom in a cache
    UNROLL
    for (int pass = 0; pass < NUM_PASSES; ++pass) weights[pass] = Eight::load(args.norm_weight + loaded_column(pass));
  }
  pdl_wait();
  if (token >= 16 && token >= *args.num_tokens) return;  // a small step does not wait for that load

  Eight x[NUM_PASSES];
  UNROLL
  for (int pass = 0; pass < NUM_PASSES; ++pass) {
    i64 offset = i64(token) * args.x_stride + loaded_column(pass);
    if constexpr (HAS_NORM) {
      x[pass] = Eight::load(static_cast<const float*>(args.x) + offset);
    } else {
      x[pass] = Eight::of_halves(*reinterpret_cast<const uint4*>(static_cast<const u16*>(args.x) + offset));
    }
  }

  if constexpr (HAS_NORM) {
    float sum = 0;
    UNROLL
    for (int pass = 0; pass < NUM_PASSES; ++pass) sum += column(pass) < WIDTH ? x[pass].sum_of_squares() : 0;
    float inverse_rms = rsqrtf(sum_over_block(sum) * (1.0f / WIDTH) + args.eps);
    UNROLL
    for (int pass = 0; pass < NUM_PASSES; ++pass) {
      UNROLL
      for (int i = 0; i < 8; ++i) x[pass].values[i] = x[pass].values[i] * inverse_rms * weights[pass].values[i];
      uint4 halves = x[pass].to_halves();
      x[pass] = Eight::of_halves(halves);
      if (args.normalized && column(pass) < WIDTH) {
        *reinterpret_cast<uint4*>(args.normalized + i64(token) * WIDTH + column(pass)) = halves;
      }
    }
  }

  UNROLL
  for (int pass = 0; pass < NUM_PASSES; ++pass) quantize_eight(args, token, column(pass), x[pass]);
}
