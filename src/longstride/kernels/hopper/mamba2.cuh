// What the kernels of Mamba-2 share (Dao and Gu, "Transformers are SSMs", 2024).
//
// In the words of recurrent.cuh, b is the key and x the value, and a group is a key head.
#pragma once
#include "recurrent.cuh"

constexpr int HEAD_DIM = 64;
constexpr int STATE_SIZE = 128;
constexpr int HEADS_PER_GROUP = NUM_V_HEADS / NUM_K_HEADS;
constexpr int NUM_PANELS = HEAD_DIM / 16;

// A matrix with a row for each token.
struct TokenMatrix {
  const u16* data;
  i64 stride;

  DEVICE const u16* at(int token, int column) const { return data + token * stride + column; }
};

struct Mamba2Arguments {
  TokenMatrix x, b, c, z, dt;
  const float* decay_rate;
  const float* dt_bias;
  const float* skip;
  float* ssm_state;
  i64 ssm_state_stride;
  float* out;  // dense [tokens, heads, HEAD_DIM]

  DEVICE float* out_at(int token, int head, int dim) const {
    return out + (i64(token) * NUM_V_HEADS + head) * HEAD_DIM + dim;
  }
};

DEVICE float gated_output(float result, float x, float z, float skip) { return swiglu(z, fmaf(x, skip, result)); }

// A warp's 16 values of a head's state. Element 4j + 2h + e is value lane / 4 + 8h and key 8j + 2 * (lane % 4) + e.
struct WarpState {
  float values[STATE_SIZE / 2];

  // It may load ahead of the PDL wait.
  DEVICE void load(const Mamba2Arguments& args, int slot, int head, bool has_state) {
    const float4* source = stored(args, slot, head);
    UNROLL
    for (int j = 0; j < STATE_SIZE / 8; ++j) {
      float* four = &values[4 * j];
      four[0] = four[1] = four[2] = four[3] = 0;
      if (!has_state) continue;
      asm volatile("ld.global.cg.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3])
                   : "l"(source + WARP_SIZE * j), "l"(EVICT_FIRST));
    }
  }

  DEVICE void store(const Mamba2Arguments& args, int slot, int head) const {
    float4* target = stored(args, slot, head);
    UNROLL
    for (int j = 0; j < STATE_SIZE / 8; ++j) {
      target[WARP_SIZE * j] = {values[4 * j], values[4 * j + 1], values[4 * j + 2], values[4 * j + 3]};
    }
  }

  DEVICE void decay(float factor) {
    UNROLL
    for (float& value : values) value *= factor;
  }

  // Rounds 16 keys to a left operand.
  DEVICE void round(u32 (&fragments)[4], int step) const {
    UNROLL
    for (int i = 0; i < 4; ++i) fragments[i] = pack_halves(values[8 * step + 2 * i], values[8 * step + 2 * i + 1]);
  }

  static DEVICE float4* stored(const Mamba2Arguments& args, int slot, int head) {
    int panel = head * NUM_PANELS + threadIdx.x / WARP_SIZE % NUM_PANELS;
    float* data = args.ssm_state + slot * args.ssm_state_stride + panel * 16 * STATE_SIZE;
    return reinterpret_cast<float4*>(data) + lane_index();
  }
};
