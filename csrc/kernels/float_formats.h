// The weight formats that multiply in floating point.
#pragma once

#include "kernels/block.h"

namespace longstride::ISA {

struct NothingToDecode {
  static constexpr int ROWS = TILE_ROWS;
  static constexpr Size HEADER = 0;
  using Packed = Stored;
  using Expanded = Stored;
};

template <class Element>
struct Dense : NothingToDecode {
  using Value = typename Element::Bits;
  static constexpr Size BYTES = GROUP * PANEL * sizeof(Value);

  static INLINE void write(std::byte* block, Size column, const Value* values) {
    Value* to = reinterpret_cast<Value*>(block) + Element::place(column);
    UNROLL for (Size k = 0; k < GROUP; ++k) to[k * PANEL] = values[k];
  }

  static INLINE void read(Stored block, Size column, float* out) {
    Value values[GROUP];
    for (Size k = 0; k < GROUP; ++k)
      values[k] = reinterpret_cast<const Value*>(block.values)[k * PANEL + Element::place(column)];
    for (Size k = 0; k < GROUP; k += LANES) store(out + k, Element::widen(values + k));
  }

  struct Input {
    float values[GROUP];
  };

  static INLINE void encode(const float* x, Input& input) { __builtin_memcpy(&input, x, sizeof input); }

  template <int Rows, class P = Prefetcher>
  static INLINE void tile(Stored block, const Input* x, float* sums, P* prefetcher = nullptr, Size pace = 0) {
    const auto* weights = reinterpret_cast<const Value*>(block.values);
    multiply_tile<Element, Rows>({x->values, GROUP}, {weights, PANEL}, GROUP, 1, {sums, PANEL}, prefetcher,
                                 pace / (GROUP / 8));
  }
};

#ifdef ISA_BFLOAT_DOT
// Each lane holds two consecutive inputs' weights, and activations are rounded to bfloat16.
struct PairedBFloat16 : NothingToDecode {
  using Value = std::uint16_t;
  static constexpr Size BYTES = GROUP * PANEL * sizeof(Value);

  static INLINE void write(std::byte* block, Size column, const Value* values) {
    for (Size k = 0; k < GROUP / 2; ++k) store(block + 4 * (k * PANEL + column), load<std::uint32_t>(values + 2 * k));
  }

  static INLINE void read(Stored block, Size column, float* out) {
    Value values[GROUP];
    for (Size k = 0; k < GROUP / 2; ++k)
      store(values + 2 * k, load<std::uint32_t>(block.values + 4 * (k * PANEL + column)));
    for (Size k = 0; k < GROUP; k += LANES) store(out + k, BFloat16::widen(values + k));
  }

  struct Input {
    std::int32_t pairs[GROUP / 2];
  };

  static INLINE void encode(const float* x, Input& input) {
    for (Size k = 0; k < GROUP; k += LANES) store(input.pairs + k / 2, BFloat16::narrow(load(x + k)));
  }

  template <int Rows, class P = Prefetcher>
  static INLINE void tile(Stored block, const Input* x, float* sums, P* prefetcher = nullptr, Size pace = 0) {
    F dots[Rows][2] = {};
    UNROLL for (Size k = 0; k < GROUP / 2; ++k) {
      if (prefetcher) prefetcher->advance(pace / (GROUP / 2));
      const I weights[] = {load<I>(block.values + 4 * k * PANEL), load<I>(block.values + 4 * (k * PANEL + LANES))};
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < 2; ++v) dots[r][v] = dot_bfloats(dots[r][v], weights[v], splat(x[r].pairs[k]));
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v)
          store(sums + r * PANEL + v * LANES, load(sums + r * PANEL + v * LANES) + dots[r][v]);
    }
  }
};
#else
using PairedBFloat16 = Dense<BFloat16>;
#endif

// A header is a float32 scale for each output.
struct ScaledFloat8 : Dense<Float8> {
  using Scale = float;
  static constexpr Size HEADER = PANEL * sizeof(Scale);

  static INLINE void write_header(std::byte* header, Size column, Scale scale, int) {
    store(header + column * sizeof(Scale), scale * UNIT<Float8>);
  }

  static INLINE void read(Stored block, Size column, float* out) {
    Dense::read(block, column, out);
    for (Size k = 0; k < GROUP; k += LANES)
      store(out + k, load(out + k) * load<Scale>(block.header + column * sizeof(Scale)));
  }

  struct Expanded {
    alignas(LINE) Float16::Bits halves[GROUP * PANEL];
    const std::byte* header;

    INLINE explicit Expanded(Stored block) : header(block.header) {
      Float8::expand(block.values, GROUP * PANEL, halves);
    }
  };
  using Packed = Expanded;

  // The two halves of the depth are summed side by side, or one row would wait for each sum.
  static constexpr int ROWS = TILE_ROWS / 2;

  template <int Rows, class P = Prefetcher>
  static INLINE void tile(const Expanded& block, const Input* x, float* sums, P* prefetcher = nullptr, Size pace = 0) {
    constexpr Size HALF = GROUP / 2;
    if (prefetcher) prefetcher->advance(pace);
    F early[Rows][2] = {}, late[Rows][2] = {};
    _Pragma("GCC unroll 4") for (Size k = 0; k < HALF; ++k) {
      add_step<Float16>({x->values, GROUP}, {block.halves, PANEL}, k, early);
      add_step<Float16>({x->values, GROUP}, {block.halves, PANEL}, k + HALF, late);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) {
        float* sum = sums + r * PANEL + v * LANES;
        store(sum, fma(early[r][v] + late[r][v], load(block.header + v * sizeof(F)), load(sum)));
      }
    }
  }
};

}  // namespace longstride::ISA
