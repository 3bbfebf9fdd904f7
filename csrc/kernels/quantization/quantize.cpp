// Quantizes weights as they are loaded, by the rules of Python's `weights.quantize`.
//
// int8 and FP8 round to the nearest, with the scale that fits the largest magnitude. int4 and int6 search among a few
// scales. While the scales are chosen, each lane holds one group, so nothing is summed across lanes.
#include "kernels/common/dtypes.h"
#include "kernels/common/kernel.h"

namespace longstride::ISA {
namespace {

// How far past the lowest code the search tries to put a group's largest weight.
constexpr float SCALE_SEARCH_OFFSETS[] = {-1, -0.5f, 0, 0.5f, 1};

// A weight's code is round(weight / divisor * multiplier), and `scale` is what is stored.
struct GroupScales {
  VecF scale, divisor, multiplier;
};

// Clamps and rounds. The result is ROUNDING_MAGIC too large, so its low bits hold the integer.
INLINE VecF clamp_and_round(VecF x, float lowest, float highest) {
  return min(max(x, splat(lowest)), splat(highest)) + ROUNDING_MAGIC;
}

GroupScales int8_scales(const VecF (&x)[GROUP_SIZE]) {
  VecF amax{};
  UNROLL
  for (const VecF weight : x) amax = max(abs(weight), amax);
  const VecF scale = half_to_float(float_to_half(amax / 127));
  return {.scale = scale, .divisor = scale > 0 ? scale : splat(INF), .multiplier = splat(1.f)};
}

// Tries each offset, fits the scale to that rounding by weighted least squares, and keeps the best fit. Codes are in
// [-code_limit, code_limit).
GroupScales search_scales(const VecF (&x)[GROUP_SIZE], float code_limit) {
  VecF signed_amax{};
  VecF amax{};
  VecF sum_of_squares{};
  UNROLL
  for (const VecF weight : x) {
    signed_amax = abs(weight) > amax ? weight : signed_amax;
    amax = max(abs(weight), amax);
    sum_of_squares = fma(weight, weight, sum_of_squares);
  }

  GroupScales best{.scale = VecF{}, .divisor = amax > 0 ? signed_amax : splat(INF), .multiplier = VecF{}};
  VecF relative[GROUP_SIZE];
  VecF importance[GROUP_SIZE];
  for (Size i = 0; i < GROUP_SIZE; ++i) {
    relative[i] = x[i] / best.divisor;
    importance[i] = sqrt(fma(x[i], x[i], sum_of_squares / GROUP_SIZE));
  }

  VecF best_fit{};
  for (const float offset : SCALE_SEARCH_OFFSETS) {
    const VecF multiplier = splat(-(code_limit + offset));
    VecF codes_dot_x{};
    VecF codes_dot_codes{};
    for (Size i = 0; i < GROUP_SIZE; ++i) {
      const VecF codes = clamp_and_round(relative[i] * multiplier, -code_limit, code_limit - 1) - ROUNDING_MAGIC;
      const VecF weighted_codes = importance[i] * codes;
      codes_dot_x = fma(weighted_codes, x[i], codes_dot_x);
      codes_dot_codes = fma(weighted_codes, codes, codes_dot_codes);
    }
    const VecF scale = codes_dot_x / codes_dot_codes;
    const VecF fit = codes_dot_x * scale;  // what the weighted squared error falls by
    best.scale = fit > best_fit ? scale : best.scale;
    best.multiplier = fit > best_fit ? multiplier : best.multiplier;
    best_fit = max(fit, best_fit);
  }
  return best;
}

INLINE float code_limit_of(Format format) {
  if (format == Format::INT8) return 128;
  if (format == Format::INT6) return 32;
  return 8;
}

// Quantizes up to LANES groups to integers.
template <class Dtype>
void quantize_groups(const typename Dtype::Storage* values, Size num_groups, Format format, std::byte* codes,
                     std::uint16_t* scales) {
  alignas(CACHE_LINE) float groups[LANES][GROUP_SIZE];
  for (Size g = 0; g < LANES; ++g) {
    const auto* group_values = values + min(g, num_groups - 1) * GROUP_SIZE;
    UNROLL
    for (Size i = 0; i < GROUP_SIZE; i += LANES) store(groups[g] + i, Dtype::widen(group_values + i));
  }

  VecF transposed[GROUP_SIZE];
  for (Size i = 0; i < GROUP_SIZE; ++i) {
    VecF column{};
    UNROLL
    for (Size g = 0; g < LANES; ++g) column[g] = groups[g][i];
    transposed[i] = column;
  }

  const float code_limit = code_limit_of(format);
  const float lowest_code = format == Format::INT8 ? -127 : -code_limit;
  const GroupScales chosen = format == Format::INT8 ? int8_scales(transposed) : search_scales(transposed, code_limit);
  const auto half_scales = float_to_half(chosen.scale);
  for (Size g = 0; g < num_groups; ++g) {
    scales[g] = half_scales[g];
    UNROLL
    for (Size i = 0; i < GROUP_SIZE; i += LANES) {
      const VecF scaled = load(groups[g] + i) / chosen.divisor[g] * chosen.multiplier[g];
      store(codes + g * GROUP_SIZE + i, narrow_to_bytes(VecI(clamp_and_round(scaled, lowest_code, code_limit - 1))));
    }
  }
}

// Quantizes one row to FP8, and returns its scale.
template <class Dtype>
float quantize_row_to_fp8(const typename Dtype::Storage* values, Size size, std::byte* codes) {
  VecF amax{};
  for (Size i = 0; i < size; i += LANES) amax = max(abs(Dtype::widen(values + i)), amax);
  const float scale = Float8::scale_for(amax);
  for (Size i = 0; i < size; i += LANES) store(codes + i, Float8::narrow(Dtype::widen(values + i) / scale));
  return scale;
}

}  // namespace

void quantize(Worker& worker, const std::byte* values, Format source_format, Size num_rows, Size in_features,
              Format target_format, std::byte* codes, std::byte* scales) {
  dispatch_dtype(source_format, [&]<class Dtype>(Dtype) {
    const auto* elements = reinterpret_cast<const typename Dtype::Storage*>(values);
    if (target_format == Format::FP8) {
      parallel_for(worker, num_rows, [&](Size row) {
        const Size offset = row * in_features;
        const float scale = quantize_row_to_fp8<Dtype>(elements + offset, in_features, codes + offset);
        store(scales + row * sizeof(float), scale);
      });
      return;
    }

    const Size num_groups = num_rows * in_features / GROUP_SIZE;
    parallel_for(worker, ceil_div(num_groups, LANES), [&](Size task) {
      const Size first_group = task * LANES;
      const Size offset = first_group * GROUP_SIZE;
      quantize_groups<Dtype>(elements + offset, min(LANES, num_groups - first_group), target_format, codes + offset,
                             reinterpret_cast<std::uint16_t*>(scales) + first_group);
    });
  });
}

}  // namespace longstride::ISA
