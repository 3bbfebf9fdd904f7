// SwiGLU with a weight's `swiglu_limit`, whose bits the macro SWIGLU_LIMIT_BITS gives.
#pragma once
#include "ptx.cuh"

DEVICE float limited_swiglu(float gate, float up) {
  constexpr int NO_LIMIT_BITS = 0x7F800000;  // infinity
  if constexpr (SWIGLU_LIMIT_BITS == NO_LIMIT_BITS) return swiglu(gate, up);
  float limit = __int_as_float(SWIGLU_LIMIT_BITS);
  return swiglu(fminf(gate, limit), fminf(fmaxf(up, -limit), limit));
}
