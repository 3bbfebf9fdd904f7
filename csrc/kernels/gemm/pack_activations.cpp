// The GEMM's prologue: RMSNorm, the weight's input permutation, and the conversion of activations to its format's type.
#include "kernels/gemm/gemm.h"

namespace longstride::ISA {
namespace {

// Returns the normalized activations that the block at input k multiplies, padded with zeros. They are in `buffer`
// unless `x` already holds them.
INLINE const float* load_block_inputs(const Weight& weight, const float* x, const RMSNorm& norm, float inv_rms, Size k,
                                      float* buffer) {
  const Size remaining = weight.in_features - k;
  if (weight.input_permutation) {
    for (Size i = 0; i < BLOCK_K; ++i) {
      const Size input = weight.input_permutation[k + min(i, remaining - 1)];
      if (i >= remaining || input < 0) {
        buffer[i] = 0;
      } else {
        buffer[i] = norm.weight ? x[input] * inv_rms * norm.weight[input] : x[input];
      }
    }
    return buffer;
  }

  if (!norm.weight && remaining >= BLOCK_K) return x + k;
  UNROLL
  for (Size i = 0; i < BLOCK_K; i += LANES) {
    const VecF inputs = load_partial(x + k + i, remaining - i);
    store(buffer + i, norm.weight ? inputs * inv_rms * load_partial(norm.weight + k + i, remaining - i) : inputs);
  }
  return buffer;
}

// Rounds one group of packed activations to FP8 and back, as Python's `round_to_fp8` does. A NaN stays.
void round_group_to_fp8(Fp8Packing::Activations* blocks, Size num_blocks, Size block_stride) {
  const auto for_each_vector = [&](auto body) INLINE_LAMBDA {
    for (Size block = 0; block < num_blocks; ++block) {
      for (Size i = 0; i < BLOCK_K; i += LANES) body(blocks[block * block_stride].values + i);
    }
  };

  VecF amax{};
  for_each_vector([&](float* x) INLINE_LAMBDA { amax = max(abs(load(x)), amax); });
  const float scale = Float8::scale_for(amax);

  for_each_vector([&](float* x) INLINE_LAMBDA {
    const VecF scaled = load(x) / scale;
    const auto codes = Float8::narrow(scaled);
    const VecF rounded =
        Float8::widen(reinterpret_cast<const Float8::Storage*>(&codes)) * (WIDEN_SCALE<Float8> * scale);
    store(x, scaled == scaled ? rounded : scaled);
  });
}

}  // namespace

Size activation_block_bytes(const Weight& weight) {
  Size num_bytes = has_halves(weight) ? activation_block_bytes(select_half(weight, weight.up)) : 0;
  dispatch_packing(weight.format, [&]<class Packing>(Packing) { num_bytes += sizeof(typename Packing::Activations); });
  return num_bytes;
}

void pack_activations(const Weight& weight, const float* x, const RMSNorm& norm, std::byte* packed, Size row,
                      Size num_rows) {
  if (has_halves(weight)) {
    const Weight gate = select_half(weight, weight);
    std::byte* up_packed = packed + num_rows * packed_row_bytes(gate);
    pack_activations(gate, x, norm, packed, row, num_rows);
    pack_activations(select_half(weight, weight.up), x, norm, up_packed, row, num_rows);
    return;
  }

  const float inv_rms = norm.weight ? inverse_rms(x, weight.in_features, norm.eps) : 1;
  dispatch_packing(weight.format, [&]<class Packing>(Packing) {
    auto* block = reinterpret_cast<typename Packing::Activations*>(packed) + row;
    for (Size k = 0; k < weight.in_features; k += BLOCK_K) {
      alignas(CACHE_LINE) float buffer[BLOCK_K];
      block->pack(load_block_inputs(weight, x, norm, inv_rms, k, buffer));
      block += num_rows;
    }
  });

  if (weight.format == Format::FP8_W8A8) {
    auto* blocks = reinterpret_cast<Fp8Packing::Activations*>(packed) + row;
    for (Size k = 0; k < weight.in_features; k += weight.group_size) {
      round_group_to_fp8(blocks + k / BLOCK_K * num_rows, weight.group_size / BLOCK_K, num_rows);
    }
  }
}

}  // namespace longstride::ISA
