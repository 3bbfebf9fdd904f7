// A weight's activation, with the operations and so the bits of triton/gemm/epilogue.py. activation.py gives the
// macros.
#pragma once
#include "ptx.cuh"

enum class Activation { IDENTITY, SILU, GELU_TANH, RELU2, SWIGLU_OAI };
constexpr Activation ACTIVATION = Activation::ACTIVATION_NAME;

DEVICE float activate(float x) {
  constexpr float TWICE_SQRT_2_OVER_PI = 1.5957691216057308f;
  constexpr float SWIGLU_OAI_ALPHA = 1.702f;
  if constexpr (ACTIVATION == Activation::SILU) return x * sigmoid(x);
  if constexpr (ACTIVATION == Activation::RELU2) return x * fmaxf(x, 0);
  if constexpr (ACTIVATION == Activation::SWIGLU_OAI) return x * sigmoid(x * SWIGLU_OAI_ALPHA);
  if constexpr (ACTIVATION == Activation::GELU_TANH) {
    return x * sigmoid(x * TWICE_SQRT_2_OVER_PI * (1 + 0.044715f * x * x));
  }
  return x;
}

DEVICE float activate_and_multiply(float gate, float up) {
  constexpr int NO_LIMIT_BITS = 0x7F800000;  // infinity
  if constexpr (SWIGLU_LIMIT_BITS != NO_LIMIT_BITS) {
    float limit = __int_as_float(SWIGLU_LIMIT_BITS);
    gate = fminf(gate, limit);
    up = fminf(fmaxf(up, -limit), limit);
  }
  if constexpr (ACTIVATION == Activation::SWIGLU_OAI) up += 1;
  return activate(gate) * up;
}

// The biases of two features of a matrix that lie 8 apart as it is stored. If GATED they are a gate and its up.
class BiasPair {
 public:
  // Biases of -0, which change no sum.
  DEVICE BiasPair() : biases_{-0.0f, -0.0f} {}

  // `feature` is the first of them. Features past the matrix's end get some other's bias.
  DEVICE BiasPair(const float* bias, int feature, int out_features, bool is_gated = GATED) {
    if constexpr (!HAS_BIAS) return;
    int first = is_gated ? feature / 16 * 8 + feature % 8 : feature;
    int second = first + (is_gated ? out_features / 2 : 8);
    biases_[0] = __ldg(bias + min(first, out_features - 1));
    biases_[1] = __ldg(bias + min(second, out_features - 1));
  }

  DEVICE float add(float sum, int index) const { return HAS_BIAS ? sum + biases_[index] : sum; }
  DEVICE float ungated(float sum, int index) const { return activate(add(sum, index)); }
  DEVICE float gated(float gate, float up) const { return activate_and_multiply(add(gate, 0), add(up, 1)); }

 private:
  float biases_[2];
};
