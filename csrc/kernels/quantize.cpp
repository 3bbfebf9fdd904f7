// Mirrors `weights.quantize`.
#include "kernels/kernels.h"
#include "kernels/tile.h"

namespace longstride::ISA {
namespace {

constexpr int VECTORS = GROUP / LANES;
constexpr float STRETCHES[] = {-1, -0.5f, 0, 0.5f, 1};

INLINE F nearest(F x, float lowest, float highest) {
  return (min(max(x, splat(lowest)), splat(highest)) + ROUNDER) - ROUNDER;
}

// The first value of the largest magnitude.
INLINE float peak_of(const F (&x)[VECTORS]) {
  F above{}, below{};
  UNROLL for (const F v : x) above = max(v, above), below = max(-v, below);
  const float high = max_of(above), low = max_of(below);
  for (Size i = 0; high == low && i < GROUP; ++i) {
    if (__builtin_fabsf(x[i / LANES][i % LANES]) == high) return x[i / LANES][i % LANES];
  }
  return high > low ? high : -low;
}

// Each turns a group into its codes, and returns its scale.
INLINE float round_to_peak(F (&x)[VECTORS]) {
  const F scale = from_halves(to_halves(splat(__builtin_fabsf(peak_of(x)) / 127)));
  UNROLL for (F& v : x) v = scale[0] > 0 ? nearest(v / scale, -127, 127) : F{};
  return scale[0];
}

INLINE float search(F (&x)[VECTORS], float limit) {
  const float peak = peak_of(x);
  F squares{}, importance[VECTORS], weighted[VECTORS];
  UNROLL for (const F v : x) squares = fma(v, v, squares);
  const float mean_square = sum_of(squares) / GROUP;
  UNROLL for (int i = 0; i < VECTORS; ++i) {
    importance[i] = sqrt(fma(x[i], x[i], splat(mean_square)));
    weighted[i] = importance[i] * x[i];
    x[i] = peak != 0 ? x[i] / peak : F{};
  }
  F best_factor{}, best_scale{}, best_fit{};  // the same in every lane, so that choosing needs no branch
  UNROLL for (const float stretch : STRETCHES) {
    const F factor = splat(-(limit + stretch));
    F match{}, energy{};
    UNROLL for (int i = 0; i < VECTORS; ++i) {
      const F codes = nearest(x[i] * factor, -limit, limit - 1);
      match = fma(weighted[i], codes, match);
      energy = fma(importance[i] * codes, codes, energy);
    }
    const float total = sum_of(match), scale = total / sum_of(energy);
    const F fit = splat(total * scale);
    const I better = fit > best_fit;
    best_factor = better ? factor : best_factor;
    best_scale = better ? splat(scale) : best_scale;
    best_fit = better ? fit : best_fit;
  }
  UNROLL for (F& v : x) v = nearest(v * best_factor, -limit, limit - 1);
  return best_scale[0];
}

}  // namespace

void quantize(Worker& worker, const std::byte* values, Format from, Size groups, Format to, std::int8_t* codes,
              std::uint16_t* scales) {
  with_element(from, [&]<class Element>(Element) {
    for_share(worker, groups, [&](Size g) {
      const auto* group = reinterpret_cast<const typename Element::Bits*>(values) + g * GROUP;
      F x[VECTORS];
      UNROLL for (int i = 0; i < VECTORS; ++i) x[i] = Element::widen(group + i * LANES);
      scales[g] = to_halves(splat(to == Format::INT8 ? round_to_peak(x) : search(x, to == Format::INT6 ? 32 : 8)))[0];
      UNROLL for (int i = 0; i < VECTORS; ++i) store(codes + g * GROUP + i * LANES, low_bytes(I(x[i] + ROUNDER)));
    });
  });
}

}  // namespace longstride::ISA
