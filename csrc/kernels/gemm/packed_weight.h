// Each format's packing, and the sizes of a packed matrix.
#pragma once

#include "kernels/gemm/formats/float_packings.h"
#include "kernels/gemm/formats/grid_packing.h"
#include "kernels/gemm/formats/int_packing.h"

namespace longstride::ISA {

// Calls `body` with an instance of the format's packing.
INLINE void dispatch_packing(Format format, auto body) {
  switch (format) {
    case Format::FLOAT32:
      return body(FloatPacking<Float32>{});
    case Format::BFLOAT16:
      return body(BFloat16Packing{});
    case Format::FLOAT16:
      return body(FloatPacking<Float16>{});
    case Format::INT8:
      return body(IntPacking<IntEncoding<8>>{});
    case Format::INT6:
      return body(IntPacking<IntEncoding<6>>{});
    case Format::INT5:
      return body(IntPacking<IntEncoding<5>>{});
    case Format::INT4:
      return body(IntPacking<IntEncoding<4>>{});
    case Format::INT4_AFFINE:
      return body(IntPacking<AffineEncoding>{});
    case Format::INT8_ZEROS:
      return body(IntPacking<ZeroPointEncoding<8>>{});
    case Format::INT4_ZEROS:
      return body(IntPacking<ZeroPointEncoding<4>>{});
    case Format::FP8:
    case Format::FP8_W8A8:
      return body(Fp8Packing{});
    case Format::MXFP4:
      return body(IntPacking<Mxfp4Encoding>{});
    case Format::INT4_K:
      return body(IntPacking<KQuantMinEncoding<4>>{});
    case Format::INT5_K:
      return body(IntPacking<KQuantMinEncoding<5>>{});
    case Format::INT6_K:
      return body(IntPacking<Q6KEncoding>{});
    case Format::IQ4:
      return body(IntPacking<IQ4Encoding>{});
    case Format::GRID3:
      return body(GridPacking<3>{});
    case Format::GRID2:
      return body(GridPacking<2>{});
    case Format::INT3_K:
      return body(IntPacking<Q3KEncoding>{});
    case Format::INT2_K:
      return body(IntPacking<Q2KEncoding>{});
    case Format::NVFP4:
      return body(IntPacking<Nvfp4Encoding>{});
  }
}

// Whether this is a gated weight whose gate and up projections are packed apart. Its sizes below are then the gate's.
INLINE bool has_halves(const Weight& weight) { return weight.up.data; }

// Returns the plain matrix of one half, given that half's storage.
INLINE Weight select_half(const Weight& weight, const WeightStorage& storage) {
  Weight half{};
  static_cast<WeightStorage&>(half) = storage;
  half.out_features = weight.out_features / 2;
  half.in_features = weight.in_features;
  half.num_experts = weight.num_experts;
  half.output_scale = 1;
  return half;
}

INLINE Size panels_per_matrix(const Weight& weight) {
  return ceil_div(has_halves(weight) ? weight.out_features / 2 : weight.out_features, PANEL_WIDTH);
}

INLINE Size blocks_per_panel(const Weight& weight) { return ceil_div(weight.in_features, BLOCK_K); }

inline Size bytes_per_panel(const Weight& weight) {
  Size block_bytes = 0;
  Size header_bytes = 0;
  dispatch_packing(weight.format, [&]<class Packing>(Packing) {
    block_bytes = Packing::Reader::block_bytes(weight);
    header_bytes = Packing::HEADER_BYTES;
  });
  const Size num_groups = weight.in_features / weight.group_size;
  return blocks_per_panel(weight) * block_bytes + num_groups * header_bytes;
}

// Returns the precision to which a GEMM rounds its input.
inline int activation_bits(Format format) {
  if (format == Format::FP8_W8A8) return 8;  // they are held in float32 once they are rounded
  int bits = 0;
  dispatch_packing(format, [&]<class Packing>(Packing) { bits = Packing::Activations::BITS; });
  return bits;
}

inline Size packed_weight_bytes(const Weight& weight) {
  return weight.num_experts * panels_per_matrix(weight) * bytes_per_panel(weight);
}

// Returns one expert's matrix.
inline Weight select_expert(Weight weight, Size expert) {
  weight.data += expert * panels_per_matrix(weight) * bytes_per_panel(weight);
  if (has_halves(weight)) {
    weight.up.data += expert * panels_per_matrix(weight) * bytes_per_panel(select_half(weight, weight.up));
  }
  if (weight.bias) weight.bias += expert * weight.out_features;
  if (weight.input_permutation) weight.input_permutation += expert * weight.in_features;
  weight.num_experts = 1;
  return weight;
}

}  // namespace longstride::ISA
