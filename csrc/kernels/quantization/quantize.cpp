// Quantizes weights as they are loaded, by the rules of Python's `weights.quantize`.
//
// int8 and FP8 round to the nearest, with the scale that fits the largest magnitude. The other integers search among a
// few scales. While the scales are chosen, each lane holds one group, so nothing is summed across lanes.
#include "kernels/common/dtypes.h"
#include "kernels/common/kernel.h"
#include "kernels/quantization/affine.h"

namespace longstride::ISA {
namespace {

// How far past the lowest code the search tries to put a group's largest weight.
constexpr float SCALE_SEARCH_OFFSETS[] = {-1, -0.5f, 0, 0.5f, 1};

// A weight's code is round(weight / divisor * multiplier), and `scale` is what is stored.
struct GroupScales {
  VecF scale, divisor, multiplier;
};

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

// Loads LANES groups, one to a lane. group_at(g) returns where group g lies.
template <class Dtype>
INLINE void load_transposed(auto group_at, VecF (&transposed)[GROUP_SIZE]) {
  for (Size i = 0; i < GROUP_SIZE; i += LANES) {
    VecF square[LANES];
    UNROLL
    for (Size g = 0; g < LANES; ++g) square[g] = Dtype::widen(group_at(g) + i);
    transpose(square);
    UNROLL
    for (Size j = 0; j < LANES; ++j) transposed[i + j] = square[j];
  }
}

// Quantizes up to LANES groups to INT4_AFFINE. importance_at(g) returns where the importance of group g lies.
template <class Dtype>
void quantize_affine_groups(const typename Dtype::Storage* values, Size num_groups, auto importance_at,
                            std::byte* codes, std::uint16_t* words) {
  VecF transposed[GROUP_SIZE];
  VecF importance[GROUP_SIZE];
  load_transposed<Dtype>([&](Size g) { return values + min(g, num_groups - 1) * GROUP_SIZE; }, transposed);
  load_transposed<Float32>([&](Size g) { return importance_at(min(g, num_groups - 1)); }, importance);

  const AffineFit fit = fit_affine(transposed, importance);
  const VecF inverse_scale = fit.scale != 0 ? 1 / fit.scale : 0;
  const auto fit_words = fit.words();
  for (Size g = 0; g < num_groups; ++g) {
    words[g] = fit_words[g];
    UNROLL
    for (Size i = g * GROUP_SIZE; i < (g + 1) * GROUP_SIZE; i += LANES) {
      const VecF scaled = fma(Dtype::widen(values + i), splat(inverse_scale[g]), splat(fit.zero_point[g]));
      store(codes + i, narrow_to_bytes(VecI(clamp_and_round(scaled, -8, 7))));
    }
  }
}

// Quantizes up to LANES groups to symmetric integers.
template <class Dtype>
void quantize_groups(const typename Dtype::Storage* values, Size num_groups, Format format, std::byte* codes,
                     std::uint16_t* scales) {
  VecF transposed[GROUP_SIZE];
  load_transposed<Dtype>([&](Size g) { return values + min(g, num_groups - 1) * GROUP_SIZE; }, transposed);

  const float code_limit = code_limit_of(format);
  const float lowest_code = format == Format::INT8 ? -127 : -code_limit;
  const GroupScales chosen = format == Format::INT8 ? int8_scales(transposed) : search_scales(transposed, code_limit);
  const auto half_scales = float_to_half(chosen.scale);
  for (Size g = 0; g < num_groups; ++g) {
    scales[g] = half_scales[g];
    UNROLL
    for (Size i = 0; i < GROUP_SIZE; i += LANES) {
      const VecF scaled = Dtype::widen(values + g * GROUP_SIZE + i) / chosen.divisor[g] * chosen.multiplier[g];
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
              Format target_format, const float* importance, Size rows_per_matrix, std::byte* codes,
              std::byte* scales) {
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
      const Size count = min(LANES, num_groups - first_group);
      auto* task_scales = reinterpret_cast<std::uint16_t*>(scales) + first_group;
      if (target_format != Format::INT4_AFFINE) {
        return quantize_groups<Dtype>(elements + offset, count, target_format, codes + offset, task_scales);
      }

      const auto importance_at = [&](Size g) {
        const Size element = offset + g * GROUP_SIZE;
        return importance + element / (rows_per_matrix * in_features) * in_features + element % in_features;
      };
      quantize_affine_groups<Dtype>(elements + offset, count, importance_at, codes + offset, task_scales);
    });
  });
}

}  // namespace longstride::ISA
