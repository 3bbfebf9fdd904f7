// Elementary functions, activation functions and short reductions.
#pragma once

#include "simd/vector.h"

namespace longstride::ISA {

// Adding this to a float below 2^22 rounds it to an integer, which the low bits of the sum then hold.
constexpr float ROUNDING_MAGIC = 0x1.8p23f;

// The same, but the low bits then hold the exponent field of 2 to the power of that integer.
constexpr float EXPONENT_MAGIC = ROUNDING_MAGIC + 127;

// e^x within two units in the last place, for x up to 88. It is exactly 1 at 0, and exactly 0 below -88.
// With x = n ln 2 + r, it is 2^n times a polynomial in r.
INLINE VecF exp(VecF x) {
  constexpr float LOG2_E = 1.44269504f;
  constexpr float LN_2_HIGH = 0.693359375f;  // short enough that its product with n is exact
  constexpr float LN_2_LOW = -2.12194440e-4f;

  x = max(splat(-88.f), x);
  const VecF exponent = fma(x, splat(LOG2_E), splat(EXPONENT_MAGIC));
  const VecF n = exponent - EXPONENT_MAGIC;
  const VecF r = fma(n, splat(-LN_2_LOW), fma(n, splat(-LN_2_HIGH), x));

  VecF polynomial = splat(1.38368e-3f);
  polynomial = fma(polynomial, r, splat(8.37482e-3f));
  polynomial = fma(polynomial, r, splat(4.166823e-2f));
  polynomial = fma(polynomial, r, splat(1.666642e-1f));
  polynomial = fma(polynomial, r, splat(4.999999e-1f));
  polynomial = fma(polynomial, r, splat(1.f));
  polynomial = fma(polynomial, r, splat(1.f));
  return polynomial * VecF(VecU(exponent) << 23);
}

// Replaces each x by 2^x, within two units in the last place, for x up to 0. It is exactly 1 at 0, and exactly 0 from
// -127 down. Several vectors go through each stage together, since the stages of one wait for each other.
template <int N>
INLINE void exp2_in_place(VecF (&x)[N]) {
  VecF exponent[N];
  VecF polynomial[N];
  UNROLL
  for (int i = 0; i < N; ++i) {
    x[i] = max(splat(-127.f), x[i]);
    exponent[i] = x[i] + EXPONENT_MAGIC;
  }
  UNROLL
  for (int i = 0; i < N; ++i) {
    x[i] -= exponent[i] - EXPONENT_MAGIC;
    polynomial[i] = splat(1.32647272e-3f);
  }

  constexpr float COEFFICIENTS[] = {9.67151281e-3f, 5.55073374e-2f, 0.240222421f, 0.693146978f, 1};
  UNROLL
  for (const float coefficient : COEFFICIENTS) {
    UNROLL
    for (int i = 0; i < N; ++i) {
      polynomial[i] = fma(polynomial[i], x[i], splat(coefficient));
      keep_in_register(polynomial[i]);
    }
  }
  UNROLL
  for (int i = 0; i < N; ++i) x[i] = polynomial[i] * VecF(VecU(exponent[i]) << 23);
}

INLINE VecF sigmoid_denominator(VecF x) { return 1.f + exp(-max(splat(-88.f), x)); }
INLINE VecF sigmoid(VecF x) { return 1.f / sigmoid_denominator(x); }
INLINE VecF silu(VecF x) { return x / sigmoid_denominator(x); }
INLINE VecF tanh(VecF x) { return 2.f * sigmoid(2.f * x) - 1.f; }

// log(1 + e^x), as max(x, 0) + log(1 + u) with u = e^-|x|. The logarithm is the series of 2 atanh(u / (2 + u)).
INLINE VecF softplus(VecF x) {
  const VecF u = exp(-abs(x));
  const VecF z = u / (2.f + u);
  VecF series{};
  UNROLL
  for (int n = 15; n > 0; n -= 2) series = fma(series, z * z, splat(2.f / n));
  return fma(series, z, max(VecF{}, x));
}

INLINE float dot(const float* a, const float* b, Size size) {
  VecF even{};
  VecF odd{};
  Size i = 0;
  for (; i + 2 * LANES <= size; i += 2 * LANES) {
    even = fma(load(a + i), load(b + i), even);
    odd = fma(load(a + i + LANES), load(b + i + LANES), odd);
  }
  for (; i < size; i += LANES) even = fma(load_partial(a + i, size - i), load_partial(b + i, size - i), even);
  return reduce_sum(even + odd);
}

// Returns the factor by which RMSNorm multiplies x.
INLINE float inverse_rms(const float* x, Size size, float eps) {
  return 1 / __builtin_sqrtf(dot(x, x, size) / size + eps);
}

}  // namespace longstride::ISA
