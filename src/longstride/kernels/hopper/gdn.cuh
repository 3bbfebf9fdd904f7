// What the kernels of the gated delta rule share (Gated Delta Networks, arXiv:2412.06464).
#pragma once
#include "recurrent.cuh"

constexpr int HEAD_DIM = 128;
constexpr int GROUP_SIZE = NUM_V_HEADS / NUM_K_HEADS;
constexpr float QUERY_SCALE = 0.08838834764831845f;  // 1 / sqrt(HEAD_DIM)

// A matrix of [tokens, heads * HEAD_DIM], or of [tokens, heads] for a and b.
struct TokenRows {
  const u16* data;
  i64 stride;

  DEVICE u16 scalar(int token, int head) const { return data[token * stride + head]; }

  DEVICE uint4 eight(int token, int head, int first) const {
    return *reinterpret_cast<const uint4*>(data + token * stride + head * HEAD_DIM + first);
  }
};

struct GdnArguments {
  TokenRows q, k, v, z, a, b;
  const float* decay_rate;
  const float* dt_bias;
  const float* norm_weight;
  float* ssm_state;
  i64 ssm_state_stride;
  u16* out;  // dense [tokens, value heads, HEAD_DIM]
  float eps;
  int max_tokens;
};

DEVICE float inverse_l2_norm(float sum_of_squares) { return fast_rsqrt(sum_of_squares + 1e-6f); }

// Of a head of which each of 16 lanes has 8 values.
DEVICE float head_sum_of_squares(const Eight& x) { return sum_over_lanes<16>(x.sum_of_squares()); }

// The norm's weight times SiLU(z), or sigmoid(z).
DEVICE Eight weighted_gates(uint4 packed_z, const Eight& weight) {
  Eight gates = Eight::of_halves(packed_z);
  UNROLL
  for (int i = 0; i < 8; ++i) {
    float z = gates.values[i];
    gates.values[i] = SIGMOID_GATE ? sigmoid(z) * weight.values[i] : swiglu(z, weight.values[i]);
  }
  return gates;
}

// `sum_of_squares` is that of the whole head.
DEVICE uint4 gated_rms_norm(Eight x, float sum_of_squares, const Eight& gates, float eps) {
  float inverse_rms = fast_rsqrt(sum_of_squares * (1.0f / HEAD_DIM) + eps);
  UNROLL
  for (int i = 0; i < 8; ++i) x.values[i] = gates.values[i] * (x.values[i] * inverse_rms);
  return x.to_halves();
}

// The store is predicated in PTX: given an `if`, the compiler would not interleave the arithmetic of several.
DEVICE void store_output_if(bool is_live, const GdnArguments& args, int token, int head, int first, uint4 values) {
  u16* target = args.out + (i64(token) * NUM_V_HEADS + head) * HEAD_DIM + first;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(target),
               "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w), "r"(int(is_live)));
}

// A warp's 16 values of a head's state. Component 2h + e of [j][lane] is value lane / 4 + 8h and key
// 8j + 2 * (lane % 4) + e.
using StatePanel = float4[HEAD_DIM / 8][WARP_SIZE];

DEVICE StatePanel& stored_state(const GdnArguments& args, int slot, int head, int warp) {
  return reinterpret_cast<StatePanel*>(args.ssm_state + slot * args.ssm_state_stride)[head * HEAD_DIM / 16 + warp];
}
