// Mirrors `weights.quantize`. While scales are chosen each lane holds a group, so nothing is summed across lanes.
#include "kernels/kernels.h"
#include "kernels/tile.h"

namespace longstride::ISA {
namespace {

constexpr float STRETCHES[] = {-1, -0.5f, 0, 0.5f, 1};

// A weight's code is nearest(weight / divisor * factor).
struct Scaling {
  F scale, divisor, factor;
};

// Clamps and rounds. The result is ROUNDER too large.
INLINE F nearest(F x, float lowest, float highest) { return min(max(x, splat(lowest)), splat(highest)) + ROUNDER; }

Scaling round_to_peak(const F (&x)[GROUP]) {
  F peak{};
  UNROLL for (const F v : x) peak = max(magnitude(v), peak);
  const F scale = from_halves(to_halves(peak / 127));
  return {scale, scale > 0 ? scale : splat(INF), splat(1.f)};
}

Scaling search(const F (&x)[GROUP], float limit) {
  F peak{}, largest{}, squares{};
  UNROLL for (const F v : x) {
    peak = magnitude(v) > largest ? v : peak;
    largest = max(magnitude(v), largest);
    squares = fma(v, v, squares);
  }
  Scaling best{F{}, largest > 0 ? peak : splat(INF), F{}};
  F relative[GROUP], importance[GROUP], best_fit{};
  for (Size i = 0; i < GROUP; ++i) {
    relative[i] = x[i] / best.divisor;
    importance[i] = sqrt(fma(x[i], x[i], squares / GROUP));
  }
  for (const float stretch : STRETCHES) {
    const F factor = splat(-(limit + stretch));
    F match{}, energy{};
    for (Size i = 0; i < GROUP; ++i) {
      const F codes = nearest(relative[i] * factor, -limit, limit - 1) - ROUNDER, weighted = importance[i] * codes;
      match = fma(weighted, x[i], match);
      energy = fma(weighted, codes, energy);
    }
    const F scale = match / energy, fit = match * scale;
    best.scale = fit > best_fit ? scale : best.scale;
    best.factor = fit > best_fit ? factor : best.factor;
    best_fit = max(fit, best_fit);
  }
  return best;
}

// Up to LANES groups.
template <class Element>
void quantize_groups(const typename Element::Bits* values, Size count, Format to, std::byte* codes,
                     std::uint16_t* scales) {
  const float limit = to == Format::INT8 ? 128 : to == Format::INT6 ? 32 : 8;
  alignas(LINE) float groups[LANES][GROUP];
  for (Size g = 0; g < LANES; ++g) {
    UNROLL for (Size i = 0; i < GROUP; i += LANES)
        store(groups[g] + i, Element::widen(values + min(g, count - 1) * GROUP + i));
  }
  F x[GROUP];
  for (Size i = 0; i < GROUP; ++i) {
    F column{};
    UNROLL for (Size g = 0; g < LANES; ++g) column[g] = groups[g][i];
    x[i] = column;
  }
  const Scaling scaling = to == Format::INT8 ? round_to_peak(x) : search(x, limit);
  const auto halves = to_halves(scaling.scale);
  for (Size g = 0; g < count; ++g) {
    scales[g] = halves[g];
    UNROLL for (Size i = 0; i < GROUP; i += LANES) {
      const F exact = load(groups[g] + i) / scaling.divisor[g] * scaling.factor[g];
      store(codes + g * GROUP + i, low_bytes(I(nearest(exact, to == Format::INT8 ? -127 : -limit, limit - 1))));
    }
  }
}

// Returns the row's scale.
template <class Element>
float quantize_to_fp8(const typename Element::Bits* values, Size size, std::byte* codes) {
  F peaks{};
  for (Size i = 0; i < size; i += LANES) peaks = max(magnitude(Element::widen(values + i)), peaks);
  const float scale = Float8::scale_for(peaks);
  for (Size i = 0; i < size; i += LANES) store(codes + i, Float8::narrow(Element::widen(values + i) / scale));
  return scale;
}

}  // namespace

void quantize(Worker& worker, const std::byte* values, Format from, Size rows, Size inputs, Format to, std::byte* codes,
              std::byte* scales) {
  with_element(from, [&]<class Element>(Element) {
    const auto* elements = reinterpret_cast<const typename Element::Bits*>(values);
    if (to == Format::FP8) {
      return for_share(worker, rows, [&](Size row) {
        store(scales + row * sizeof(float),
              quantize_to_fp8<Element>(elements + row * inputs, inputs, codes + row * inputs));
      });
    }
    const Size groups = rows * inputs / GROUP;
    for_share(worker, ceil_div(groups, LANES), [&](Size batch) {
      const Size g = batch * LANES;
      quantize_groups<Element>(elements + g * GROUP, min(LANES, groups - g), to, codes + g * GROUP,
                               reinterpret_cast<std::uint16_t*>(scales) + g);
    });
  });
}

}  // namespace longstride::ISA
